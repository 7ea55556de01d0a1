import numpy as np
import pytest

import radedge
from radedge.phantoms import breast, ultrasound
from radedge.phantoms.dicom import write_cine, write_volume
from radedge.pipelines.dbt.tissue import is_turned


def middle(values, box):
    x, y = (box.x0 + box.x1) // 2, (box.y0 + box.y1) // 2
    return values[y - 6 : y + 6, x - 6 : x + 6].mean()


@pytest.mark.parametrize("seed", range(4))
def test_a_cine_reads_back_with_a_dark_lesion_in_each_box(seed, tmp_path):
    frames = ultrasound.sweep(np.random.default_rng(seed), ultrasound.LABELS[1 + seed % 2], 3)
    write_cine(tmp_path / "cine.dcm", [pixels for pixels, _ in frames])
    for frame, (pixels, box) in zip(radedge.read(tmp_path / "cine.dcm"), frames, strict=True):
        assert np.array_equal(np.asarray(frame)[frame.region.slices], pixels)
        assert middle(pixels, box) < 0.6 * pixels[box.slices[0]].mean()


@pytest.mark.parametrize("side", "LR")
def test_a_volume_reads_back_on_its_side_with_each_lesion_in_its_box_and_slice(side, tmp_path):
    slices, lesions = breast.volume(np.random.default_rng(ord(side)), breast.LABELS, side)
    write_volume(tmp_path / "volume.dcm", slices[:2], side, compressed=side == "L")
    volume = radedge.read(tmp_path / "volume.dcm")
    assert np.array_equal(volume.decode(1), slices[1])
    assert (volume.laterality, volume.depths, is_turned(volume, side)) == (side, (0, 1), False)
    for _, box, own in lesions:
        assert abs(np.argmax([middle(values, box) for values in slices]) - own) <= 2

"""Finding volumes in folders, and joining those stored one file per slice."""

import shutil

import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from radedge.core.volumes import Volume
from radedge.errors import InputError, WrongKindError
from radedge.readers import discover_volumes, read, read_volume, series
from support.dicom import picture, write_ultrasound
from support.volumes import breast, write_series, write_volume

SLICES = breast(6, 16, 16)
MAMMOGRAM = uid.DigitalMammographyXRayImageStorageForPresentation
either_order = pytest.mark.parametrize("positions", [True, False], ids=["positions", "numbers"])


def summary(*inputs, **options):
    found = discover_volumes(inputs, **options)
    return [len(each) if isinstance(each, Volume) else each.status for each in found]


def failure(folder):
    """The reason that the series fails, once it is known that no reader gives a volume."""
    assert set(summary(folder)) <= {"failed", "skipped"}
    with pytest.raises(InputError) as caught:
        read(folder)
    assert not isinstance(caught.value, WrongKindError)
    return str(caught.value)


@either_order
def test_a_series_is_one_volume(tmp_path, positions):
    paths = write_series(tmp_path, SLICES, positions=positions, laterality="R")
    (tmp_path / "notes.txt").write_text("Screening")
    for volume in (
        read(tmp_path),
        read_volume(tmp_path),
        read_volume(paths[::-1]),
        *discover_volumes(sorted(paths)),
    ):
        np.testing.assert_array_equal(volume, SLICES)
        assert (volume.source, volume.depths, volume.identity.view) == (str(paths[0]), tuple(range(6)), "rcc")
        assert volume.codestreams.largest == 1023
        assert "no total" in volume.notes[0]
    assert summary(tmp_path, paths[2]) == summary(paths[2], tmp_path) == ["skipped", 6]
    assert "single slice" in read(paths[3]).notes[0]


@pytest.mark.parametrize(
    ("kept", "header", "doubted"),
    [
        (6, {}, False),
        (4, {}, True),
        (1, {}, True),
        (6, {"positions": False, "SliceThickness": 1}, False),
        (4, {"positions": False, "SliceThickness": 1}, True),
        (4, {"SliceThickness": 3}, False),  # Slabs that overlap.
        (2, {"positions": False, "SliceThickness": 3}, True),
        (2, {"positions": False, "SliceThickness": 3, "SpacingBetweenSlices": 3}, False),
    ],
)
def test_a_series_with_no_total_is_whole_only_if_it_spans_the_breast(tmp_path, kept, header, doubted):
    write_series(tmp_path, SLICES[:kept], BodyPartThickness=6, **header)
    assert read(tmp_path).notes[-1].endswith(series.UNCOUNTED) == doubted


def test_position_comes_before_instance_number(tmp_path):
    for index, number in enumerate([30, 10, 20]):
        write_volume(
            tmp_path / str(number), SLICES[index : index + 1], depths=[index / 2], InstanceNumber=number
        )
    np.testing.assert_array_equal(read(tmp_path), SLICES[:3])


def test_series_and_views_are_kept_apart(tmp_path):
    write_series(tmp_path, SLICES)
    write_series(tmp_path / "a50", SLICES[:2])  # walked in the midst of the other's files
    write_series(tmp_path, SLICES[:3], name="b", SeriesInstanceUID="1.2.3")
    write_series(tmp_path, SLICES[:4], name="c", SeriesInstanceUID="1.2.3", view="mlo")
    write_series(tmp_path, SLICES[:5], name="d", SeriesInstanceUID="1.2.3", laterality="R")
    assert summary(tmp_path) == [2, 6, 3, 4, 5]
    assert len({volume.source for volume in discover_volumes([tmp_path])}) == 5
    with pytest.raises(WrongKindError, match="folder of 4 tomosynthesis series"):
        read(tmp_path)
    with pytest.raises(WrongKindError, match="hold 4 volumes"):
        read_volume(tmp_path.glob("*.dcm"))


@pytest.mark.parametrize(
    ("options", "found"),
    [
        ({"SOPClassUID": MAMMOGRAM, "positions": False}, [3]),
        ({"SOPClassUID": uid.CTImageStorage, "ImageType": None}, [3]),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage, "ImageType": None}, [3]),
        ({"SOPClassUID": MAMMOGRAM, "ImageType": None, "positions": False}, ["skipped"] * 3),
        ({"SOPClassUID": MAMMOGRAM, "ImageType": ["ORIGINAL", "PRIMARY", "TOMO_PROJ"]}, ["skipped"] * 3),
        ({"SOPClassUID": uid.CTImageStorage, "Modality": "CT"}, ["skipped"] * 3),
    ],
)
def test_which_single_frames_are_slices(tmp_path, options, found):
    write_series(tmp_path, SLICES[:3], **options)
    assert summary(tmp_path) == found


def test_a_synthetic_view_may_hold_the_first_number(tmp_path):
    paths = write_series(tmp_path, SLICES, SeriesInstanceUID="1.2.3")
    kind = ["DERIVED", "PRIMARY", "TOMOSYNTHESIS", "GENERATED_2D"]
    write_volume(paths[0], SLICES[:1], SeriesInstanceUID="1.2.3", InstanceNumber=1, ImageType=kind)
    assert summary(tmp_path) == ["skipped", 5]


@either_order
@pytest.mark.parametrize("index", [0, 1, 4, 5])
def test_a_missing_slice(tmp_path, positions, index):
    paths = write_series(tmp_path, SLICES, positions=positions, ImagesInAcquisition=6 if index == 5 else None)
    paths[index].unlink()
    assert f"frame {index} " in failure(tmp_path)
    assert "missing" in failure(tmp_path)


@either_order
def test_a_duplicated_slice(tmp_path, positions):
    shutil.copy(write_series(tmp_path, SLICES, positions=positions)[5], tmp_path / "copy")
    assert "frame 5 is duplicated" in failure(tmp_path)


def test_a_slice_of_another_size(tmp_path):
    paths = write_series(tmp_path, SLICES, SeriesInstanceUID="1.2.3")
    write_volume(paths[2], SLICES[:1, :8], depths=[2], InstanceNumber=3, SeriesInstanceUID="1.2.3")
    assert f"frame 2 ({paths[2]}) is 16×8, but frame 0 is 16×16" in failure(tmp_path)


def test_a_slice_that_strays_to_another_view_leaves_a_gap(tmp_path):
    paths = write_series(tmp_path, SLICES, positions=False, SeriesInstanceUID="1.2.3")
    write_volume(paths[2], SLICES[:1], InstanceNumber=3, SeriesInstanceUID="1.2.3", view=None)
    assert set(summary(tmp_path)) == {"failed", 1}


def test_slices_in_no_known_order(tmp_path):
    write_series(tmp_path, SLICES, positions=False, InstanceNumber=None)
    assert "order is unknown" in failure(tmp_path)


@pytest.mark.parametrize(
    "options", [{}, {"SOPClassUID": MAMMOGRAM, "ImageType": None}], ids=["own", "borrowed"]
)
def test_the_last_slice_cut_anywhere_fails_the_series(tmp_path, options):
    last = write_series(tmp_path, SLICES[:4], **options)[-1]
    data = last.read_bytes()
    boundaries = [data.index(tag) for tag in (b"\x20\0\x0e\0", b"\x28\0\x02\0US", b"\xe0\x7f\x10\0")]
    for length in [0, *boundaries, *np.random.default_rng(5).integers(0, len(data), 25)]:
        last.write_bytes(data[:length])
        assert set(summary(tmp_path)) <= {"failed", "skipped"}, length


def test_a_slice_with_bad_pixels_names_its_file(tmp_path):
    paths = write_series(tmp_path, SLICES)
    paths[3].write_bytes(paths[3].read_bytes().replace(b"\xff\xd9", b"\0\0"))
    with pytest.raises(InputError, match=rf"{paths[3].name}\): frame 3: "):
        np.asarray(read(tmp_path))


def test_unrelated_damage_spares_a_series(tmp_path):
    write_series(tmp_path, SLICES)
    (tmp_path / "LOCKFILE").touch()
    (tmp_path / "._a37.dcm").write_bytes(b"\0\x05\x16\x07" + bytes(40))
    whole = write_volume(tmp_path / "whole.dcm", SLICES)
    whole.write_bytes(whole.read_bytes()[:-50])
    assert summary(tmp_path) == ["skipped", "failed", "failed", 6]


def test_statuses(tmp_path):
    write_volume(tmp_path / "a.dcm", SLICES)
    Image.fromarray(picture()).save(tmp_path / "b.png")
    scan = write_ultrasound(tmp_path / "c.dcm", picture())
    (tmp_path / "empty").mkdir()
    assert summary(tmp_path) == [6, 1, "skipped"]
    assert summary(scan, tmp_path / "missing", tmp_path / "empty") == ["failed"] * 3
    with pytest.raises(WrongKindError, match="no tomosynthesis series"):
        read_volume(tmp_path)


def test_discovery_is_lazy(tmp_path):
    write_series(tmp_path / "a", SLICES)
    write_volume(tmp_path / "b.dcm", SLICES)
    later = write_volume(tmp_path / "c.dcm", SLICES)
    found = discover_volumes([tmp_path])
    assert len(next(found)) == 6
    later.unlink()
    assert list(found)[-1].status == "failed"


def test_each_sidecar_is_looked_at_once_however_many_series_lie_beside_it(tmp_path, monkeypatch):
    for name in "abcd":
        write_series(tmp_path, SLICES[:2], name=name)
        (tmp_path / f"{name}.json").write_text("{}")
    looked, identify = [], series.identify
    monkeypatch.setattr(series, "identify", lambda path: looked.append(path) or identify(path))
    assert summary(tmp_path) == ["skipped"] * 4 + [2] * 4
    assert len(looked) == 4

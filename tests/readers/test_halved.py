"""Decoding JPEG 2000 slices at a lower resolution."""

import io

import imagecodecs
import numpy as np
import pytest
from PIL import Image

import radedge
from radedge.errors import InputError
from radedge.readers.jpeg import halved_jpeg_2000
from support.volumes import breast, write_volume


def encoded(values, **options):
    Image.fromarray(values).save(file := io.BytesIO(), "JPEG2000", no_jp2=True, num_resolutions=4, **options)
    return file.getvalue()


def low_pass(values):
    """One step of the reversible wavelet (T.800, F.4.8.1), down the columns and then along the rows."""
    for _ in range(2):
        x = np.pad(values.astype(int), ((2, 3), (0, 0)), "reflect")
        high = x[1:-1:2] - (x[:-2:2] + x[2::2]) // 2
        values = (x[2::2][: len(high) - 1] + (high[:-1] + high[1:] + 2) // 4)[: (len(values) + 1) // 2].T
    return values


LAYERS = {"quality_layers": [20, 5, 0]}
PRECINCTS = {"precinct_size": (32, 32), "codeblock_size": (16, 16)}


@pytest.mark.parametrize("shape", [(97, 64), (70, 81)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"plt": True},
        PRECINCTS,
        {"progression": "RLCP", **LAYERS},
        {"progression": "RPCL", **LAYERS, **PRECINCTS},
        {"progression": "CPRL", **LAYERS},
    ],
)
def test_a_halved_codestream_is_the_wavelets_low_band(shape, options):
    values = breast(1, *shape)[0] + 500
    halved = imagecodecs.jpeg2k_decode(halved_jpeg_2000(encoded(values, **options)))
    np.testing.assert_array_equal(halved, low_pass(values))


@pytest.mark.parametrize(
    "options", [LAYERS, {"progression": "PCRL", **PRECINCTS}, {"tile_size": (32, 32)}, {"irreversible": True}]
)
def test_a_codestream_whose_detail_does_not_come_last_is_not_halved(options):
    assert halved_jpeg_2000(encoded(breast(1, 96, 64)[0], **options)) is None


def test_damage_in_the_detail_that_is_not_decoded_is_still_found(tmp_path):
    slices = breast(1, 96, 64)
    data = bytearray(encoded(slices[0]))
    data[-300:-200] = bytes(100)
    volume = radedge.read(write_volume(tmp_path / "a.dcm", slices, encoded=[bytes(data)]))
    with pytest.raises(InputError, match="zeroed"):
        volume.codestreams.halved(0)


def test_values_beyond_the_stored_bits_are_left_to_the_full_decoder(tmp_path):
    slices = breast(1, 96, 64)
    volume = radedge.read(write_volume(tmp_path / "a.dcm", slices, encoded=[encoded(slices[0] * 3)]))
    assert volume.codestreams.halved(0) is None

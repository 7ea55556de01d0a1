"""JPEG 2000 on the GPU: our calls against the real nvImageCodec, and our guards against a faulty one."""

from dataclasses import replace

import imagecodecs
import numpy as np
import pytest

import radedge
from radedge.cuda.arrays import GpuImage
from radedge.cuda.jpeg2000 import GpuDecoder, open_decoder
from radedge.errors import InputError
from support.detectors import assert_same_findings, phantom
from support.gpu_decoder import with_decoder
from support.places import real_gpu
from support.volumes import write_volume

SLICES = np.stack([phantom(seed, (150, 122)) for seed in range(11)])


@pytest.fixture
def volume(tmp_path):
    return radedge.read(write_volume(tmp_path / "a.dcm", SLICES, laterality="R"))


def test_what_the_gpu_decodes_wrongly_or_not_at_all_comes_from_the_cpu(dbt_bundle, simulator, volume):
    def spoil(number, values):
        return {2: values * 0, 4: None, 5: values * 64, 9: values[:-1]}.get(number, values)

    with (
        with_decoder(dbt_bundle, simulator, spoil) as (model, decoder),
        radedge.load(dbt_bundle, "cpu") as cpu,
    ):
        done = []
        result = model(volume, done.append)
        assert (len(decoder.addresses), sum(done), result.turned, result.notes) == (10, 11, True, ())
        assert_same_findings(result, cpu(volume))


def test_a_decoder_that_fails_the_first_slice_is_not_used(dbt_bundle, simulator, volume, caplog):
    with with_decoder(dbt_bundle, simulator, sound=False) as (model, decoder):
        assert len({finding.slice for finding in model(volume).findings}) > 1
    assert not decoder.addresses
    assert "does not reproduce frame 0" in caplog.text


def test_a_cut_frame_is_named_on_the_gpu_too(dbt_bundle, simulator, tmp_path):
    encoded = [imagecodecs.jpeg2k_encode(values, codecformat="j2k", reversible=True) for values in SLICES]
    encoded[9] = encoded[9][:-500]
    path = write_volume(tmp_path / "cut.dcm", SLICES, encoded=encoded)
    with with_decoder(dbt_bundle, simulator) as (model, _), pytest.raises(InputError, match="frame 9"):
        model(radedge.read(path))


def test_our_calls_suit_the_real_library(volume):
    """Through its CPU decoder, as no other starts without a driver."""
    library = pytest.importorskip("nvidia.nvimgcodec")
    backends = [library.Backend(library.BackendKind.CPU_ONLY)]
    decoder = GpuDecoder(
        library, library.Decoder(device_id=library.NVIMGCODEC_DEVICE_CPU_ONLY, backends=backends)
    )
    assert decoder.reproduces(volume.codestreams.fetch(3), SLICES[3])
    assert not decoder.reproduces(volume.codestreams.fetch(3), SLICES[4])
    (image,) = decoder._decode([volume.codestreams.fetch(3)])
    assert np.array_equal(decoder.download(GpuImage(0, image.shape, (), None, None, image)), SLICES[3])
    assert decoder.decode([b"not a codestream"]) == [None]


@pytest.mark.gpu
def test_nvimagecodec_decodes_on_a_gpu(dbt_bundle, volume):
    real_gpu()
    pytest.importorskip("nvidia.nvimgcodec")
    assert open_decoder(0).reproduces(volume.codestreams.fetch(3), SLICES[3])
    with radedge.load(dbt_bundle, "cuda") as model:
        assert_same_findings(model(volume), model(replace(volume, codestreams=None)))

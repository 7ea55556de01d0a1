"""Volumes that a GPU decodes and keeps: the kernels, our guards against a faulty decoder, and the budgets."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
from PIL import Image

import radedge
from radedge.core import contrast
from radedge.core.geometry import Box
from radedge.cuda.arrays import GpuImage
from radedge.cuda.jpeg2000 import GpuDecoder, open_decoder
from radedge.errors import DeviceError, InputError
from radedge.pipelines.dbt import model as dbt_model
from radedge.pipelines.dbt.cuda_steps import CudaSlices
from radedge.pipelines.dbt.previews import mean_of_squares
from radedge.pipelines.dbt.tissue import Cells, surveyed
from support.detectors import assert_same_findings, phantom
from support.gpu_decoder import decoding_on, with_decoder
from support.places import real_gpu, simulated
from support.steps import put
from support.volumes import write_volume

SLICES = np.stack([phantom(seed, (150, 42)) for seed in range(7)])


@pytest.fixture(autouse=True)
def few_findings(monkeypatch):
    """Random detectors find dozens of things, and the simulator is slow to explain them."""
    monkeypatch.setattr(dbt_model, "MAX_FINDINGS", 8)


@pytest.fixture
def volume(tmp_path):
    return radedge.read(write_volume(tmp_path / "a.dcm", SLICES, laterality="R"))


@pytest.fixture(scope="module")
def cpu(dbt_bundle):
    with radedge.load(dbt_bundle, "cpu") as model:
        yield model


def image_of(gpu, values):
    return GpuImage.from_interface(put(gpu, values).__cuda_array_interface__, None)


def counting(volume):
    """The volume, and a list of the slices that the CPU decodes."""
    decoded = []
    return replace(volume, decode=lambda index: decoded.append(index) or volume.decode(index)), decoded


def assert_identical(result, expected):
    assert result.to_dict() == expected.to_dict()
    for ours, theirs in zip(result.findings, expected.findings, strict=True):
        assert np.array_equal(ours.crop, theirs.crop)


@pytest.mark.parametrize(("shape", "top"), [((9, 300), 2000), ((40, 31), 65535), ((1130, 3), 200)])
def test_a_survey_gives_the_span_what_the_stretch_leaves_lit_the_edges_and_the_cells(gpu, shape, top):
    random, slices = np.random.default_rng(1), np.full((2, *shape), 7, np.uint16)
    for values in slices:
        values.flat[random.integers(values.size, size=6)] += (
            np.array([255, 0.9, 0.99, 1, 1.01, 0.5]) * (top - 7) / 255
        ).astype(np.uint16)
    found = CudaSlices(gpu).survey([image_of(gpu, values) for values in slices])
    for values, (survey, cells) in zip(slices, found, strict=True):
        ys, xs = np.nonzero(contrast.stretch(values))
        assert survey.tissue == (xs.min(), ys.min(), xs.max() + 1, ys.max() + 1)
        assert survey.edges == (values[:, 0].sum(), values[:, -1].sum())
        assert survey == surveyed(values).survey
        assert np.array_equal(cells.lows, Cells.of(values).lows)
        assert np.array_equal(cells.highs, Cells.of(values).highs)


@pytest.mark.parametrize("as_published", [False, True])
def test_slices_that_need_cleaning_give_the_hosts_results_and_are_decoded_once(
    dbt_bundle, simulator, tmp_path, as_published
):
    slices = SLICES[:4] // 2
    slices[0, :36, -3:], slices[2, 70, 10] = 1023, 1023
    volume = radedge.read(write_volume(tmp_path / "a.dcm", slices))
    counted, decoded = counting(volume)
    with with_decoder(dbt_bundle, simulator, as_published=as_published) as (model, _):
        result = model(counted)
        assert_identical(result, model(replace(volume, codestreams=None)))
    assert any(note.startswith("Set aside") for note in result.notes) != as_published
    assert decoded == [0]


def test_crops_are_the_hosts_to_the_bit(gpu):
    values = (60000 * np.random.default_rng(0).random((140, 300)) ** 3).astype(np.uint16) + 9
    values[:8, :8] = 500
    image, span = image_of(gpu, values), contrast.span_of(values)
    boxes = [Box(0, 0, 300, 140), Box(0, 0, 8, 8), Box(299, 139, 300, 140), Box(17, 5, 20, 8)]
    targets = [gpu.array((box.height, box.width), np.uint8) for box in boxes]
    steps = CudaSlices(gpu)
    steps.cut_crops([(image.part(box), span) for box in boxes], [target.address for target in targets])
    for box, target in zip(boxes, targets, strict=True):
        assert np.array_equal(gpu.read(target), contrast.stretch(contrast.stretch(values)[box.slices]))


@pytest.mark.parametrize("factor", [1, 3, 4, 13])
def test_a_reduced_slice_is_the_mean_of_each_square(gpu, factor):
    random = np.random.default_rng(factor)
    slices, shades = (
        random.integers(0, 1024, (2, 59, 83), np.uint16),
        random.integers(0, 256, (2, 1024), "u1"),
    )
    expected = np.array([mean_of_squares(shades[n][slices[n]], factor) for n in range(2)])
    np.testing.assert_allclose(expected[0], Image.fromarray(shades[0][slices[0]]).reduce(factor), atol=1)
    images, target = [image_of(gpu, values) for values in slices], gpu.array(expected.shape, np.uint8)
    assert np.array_equal(CudaSlices(gpu).reduce(images, shades, factor, target), expected)


def test_crops_and_previews_come_from_the_gpu_and_are_the_hosts(dbt_bundle, simulator, volume, monkeypatch):
    monkeypatch.setattr("radedge.pipelines.dbt.previews._SIDE", 40)
    counted, decoded = counting(volume)
    with with_decoder(dbt_bundle, simulator) as (model, _):
        result = model(counted, previews=True)
        assert_identical(result, model(replace(volume, codestreams=None)))
    assert result.turned
    assert decoded == [0]
    assert result.previews.keys() == set(range(len(volume)))
    for index, preview in result.previews.items():
        assert np.array_equal(preview, mean_of_squares(volume.display(index), 3))


def test_what_the_gpu_decodes_wrongly_or_not_at_all_comes_from_the_cpu(
    dbt_bundle, simulator, volume, cpu, caplog
):
    def spoil(number, values):
        """In the second volume, so that a silent failure finds the first one's slice in its place."""
        faults = {0: values * 0, 2: None, 3: values * 64, 4: ..., 6: values[:-1]}
        return faults.get(number - 1 - len(SLICES), values)

    (counted, decoded), done = counting(volume), []
    with with_decoder(dbt_bundle, simulator, spoil) as (model, _):
        model(volume)
        result = model(counted, done.append)
    assert set(decoded) == {0, 1, 2, 3, 4, 6}
    assert sum(done) == len(SLICES)
    assert caplog.text.count("nvImageCodec fails on frame") == 1
    assert_same_findings(result, cpu(volume))


def test_nothing_is_used_from_a_decoder_that_is_one_bit_out(dbt_bundle, simulator, volume, cpu, caplog):
    def spoil(number, values):
        values[-1, -1] ^= 1
        return values if number == 1 else values[::-1]

    done = []
    with with_decoder(dbt_bundle, simulator, spoil) as (model, _):
        result = model(volume, done.append, previews=True)
    assert "does not reproduce frame 0" in caplog.text
    assert sum(done) == len(SLICES)
    assert result.previews.keys() == set(range(len(SLICES)))
    assert_same_findings(result, cpu(volume))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [("decode", TypeError("no such argument"), "no such argument"), ("allocate", DeviceError(), "has no")],
)
def test_the_cpu_takes_over_if_the_library_fails_or_memory_is_short(
    dbt_bundle, simulator, tmp_path, caplog, monkeypatch, call, error, message
):
    def fail(*arguments, **options):
        raise error

    volume, done = radedge.read(write_volume(tmp_path / "a.dcm", SLICES[:2])), []
    with with_decoder(dbt_bundle, simulator) as (model, codec):
        expected = model(replace(volume, codestreams=None))
        monkeypatch.setattr(codec if call == "decode" else simulator, call, fail)
        assert_identical(model(volume, done.append), expected)
    assert sum(done) == 2
    assert message in caplog.text


def test_the_detectors_do_not_wait_for_the_check(dbt_bundle, simulator, volume):
    searched = threading.Event()

    def late(index):
        assert searched.wait(60)
        return volume.decode(index)

    with with_decoder(dbt_bundle, simulator) as (model, _):
        assert model(replace(volume, decode=late), lambda count: searched.set()).findings


def test_a_cut_frame_is_named_on_the_gpu_too(dbt_bundle, simulator, tmp_path):
    encoded = [imagecodecs.jpeg2k_encode(values, codecformat="j2k", reversible=True) for values in SLICES]
    encoded[5] = encoded[5][:-500]
    path = write_volume(tmp_path / "cut.dcm", SLICES, encoded=encoded)
    with with_decoder(dbt_bundle, simulator) as (model, _), pytest.raises(InputError, match="frame 5"):
        model(radedge.read(path))


def test_a_volume_that_does_not_fit_stays_within_its_memory(
    dbt_bundle, simulator, tmp_path, cpu, monkeypatch
):
    slices = np.concatenate([SLICES, SLICES[:, ::-1], SLICES[:, ::-1] // 2, SLICES[:4] // 2])
    volume = radedge.read(write_volume(tmp_path / "deep.dcm", slices))
    monkeypatch.setattr(dbt_model, "_MOST_BYTES", budget := 25 * slices[0].nbytes)
    with with_decoder(dbt_bundle, simulator) as (model, codec):
        result = model(volume, previews=True)
        assert sum(memory._size for memory in model._memories) <= budget
    assert codec.decoded == len(slices)
    assert 0 < len(result.previews) < len(slices)
    assert_same_findings(result, cpu(volume))


def test_results_depend_neither_on_batch_mates_nor_on_other_volumes(dbt_bundle, simulator, tmp_path, cpu):
    simulator.processors = 132
    orders = [0, 1, 2, 3, 4], [4, 2, 0]
    volumes = [
        radedge.read(write_volume(tmp_path / f"{number}.dcm", SLICES[order]))
        for number, order in enumerate(orders)
    ]
    with with_decoder(dbt_bundle, simulator) as (model, _):
        alone = [model(volume) for volume in volumes]
        with ThreadPoolExecutor(2) as pool:
            together = list(pool.map(model, volumes))
    for volume, result, expected in zip(volumes, together, alone, strict=True):
        assert_identical(result, expected)
        assert_same_findings(result, cpu(volume))


def test_a_volume_keeps_to_its_budgets_of_waits_and_bytes(dbt_bundle, simulator, tmp_path, monkeypatch):
    """A wait stalls every volume in flight, and whole slices must stay on the GPU."""
    simulator.processors = 132
    monkeypatch.setattr("radedge.pipelines.dbt.previews._SIDE", 150)
    volume = radedge.read(write_volume(tmp_path / "a.dcm", np.stack([phantom(0, (1200, 340))] * 5)))
    with with_decoder(dbt_bundle, simulator, region=True) as (model, _):
        model(volume)
        simulator.calls.clear()
        simulator.downloaded = 0
        result = model(volume, previews=True)
        calls, downloaded = simulator.calls.copy(), simulator.downloaded
    searches, classifications = math.ceil(len(volume) / 4), math.ceil(len(result.findings) / 8)
    decodings, reductions = math.ceil(len(volume) / 16), math.ceil(len(result.previews) / 16)
    assert reductions
    assert calls["wait"] + calls["synchronize"] <= decodings + searches + classifications + reductions + 3
    previews = sum(preview.nbytes for preview in result.previews.values())
    downloaded -= 102_400 * len(volume)  # The cells.
    assert downloaded <= 2_200 * decodings + 200_000 * searches + 1_640_000 * classifications + previews + 140
    assert not calls["allocate"] + calls["allocate_pinned"] + calls["free"]


def test_a_decoder_can_be_tried_on_one_slice(simulator, volume):
    with decoding_on(simulator):
        decoder = open_decoder(0)
    assert decoder.reproduces(volume.codestreams.fetch(3), SLICES[3])
    assert not decoder.reproduces(volume.codestreams.fetch(3), SLICES[4])


def test_our_calls_suit_the_real_library(volume):
    """Through its CPU decoder and host memory, as no other starts without a driver."""
    library = pytest.importorskip("nvidia.nvimgcodec")
    backends = [library.Backend(library.BackendKind.CPU_ONLY)]
    real = library.Decoder(device_id=library.NVIMGCODEC_DEVICE_CPU_ONLY, backends=backends)
    target = np.zeros((*SLICES[3].shape, 1), np.uint16)
    with simulated() as device:
        decoder = GpuDecoder(library, real, device)
        assert decoder.decode([volume.codestreams.fetch(3)], [target], 0) == [True]
        assert np.array_equal(target[:, :, 0], SLICES[3])
        assert decoder.decode([b"not a codestream"], [target], 0) == [False]


@pytest.mark.gpu
def test_nvimagecodec_decodes_on_a_gpu(dbt_bundle, volume):
    real_gpu()
    pytest.importorskip("nvidia.nvimgcodec")
    assert open_decoder(0).reproduces(volume.codestreams.fetch(3), SLICES[3])
    counted, decoded = counting(volume)
    with radedge.load(dbt_bundle, "cuda") as model:
        assert_identical(model(counted), model(replace(volume, codestreams=None)))
    assert decoded == [0]

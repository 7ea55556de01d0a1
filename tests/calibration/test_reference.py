"""The reference: what it declines, how it is added to a bundle, and what the gate asks of it."""

import shutil

import numpy as np
import onnx
import pytest
from PIL import Image

import radedge
from radedge.bundle import Bundle
from radedge.bundle.answers import KnownAnswers
from radedge.errors import BundleError, CheckpointError, DeclinedError
from radedge.pipelines.base import graphs_of
from radedge.pipelines.dbt.sequence import DetectionSequence
from radedge.pipelines.dbt.settings import NARROW_SLICE, Settings
from radedge.pipelines.domain import Reference
from radedge_calibration.cases import Data
from radedge_calibration.graphs import OrtRunner
from radedge_calibration.measures import compare_distances
from radedge_calibration.reference import Example, add_reference, fit, write_reference
from radedge_calibration.stage_means import add_output, stage_ends, with_stage_means
from radedge_calibration.ultrasound import UltrasoundComparator
from support.detectors import ClassicYolo, export_onnx, phantom
from support.models import save, scan, small_radformer
from support.places import on_gpu, options_for
from support.shared import ROOT, shared
from support.sketches import Sketch, check, native_device
from support.variants import contents, lowered, manifest_of, measures_of

CHANNELS = [8, 24, 64]


def features(seed, count, scanner=0):
    """A few causes move all channels together, and each scanner has its own usual values."""
    own, random = np.random.default_rng([1, scanner]), np.random.default_rng([2, seed])
    usual, causes = own.normal(0, 0.3, 96), np.random.default_rng(3).normal(0, 0.2, (5, 96))
    logs = usual + random.normal(size=(count, 5)) @ causes + random.normal(0, 0.05, (count, 96))
    return np.exp(logs).astype(np.float32)


def fitted(rows):
    return fit([Example(row[None], str(number)) for number, row in enumerate(rows)], CHANNELS, 0.95)


def other_scanner(seed):
    """Its speckle is drawn out sideways."""
    return np.asarray(Image.fromarray(scan(seed, 200, 50)).resize((200, 200), Image.Resampling.BILINEAR))


def write(folder, pictures):
    folder.mkdir()
    for number, pixels in enumerate(pictures):
        Image.fromarray(pixels).save(folder / f"{number}.png", compress_level=1)
    return folder


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    return write(tmp_path_factory.mktemp("own") / "scans", (scan(seed, 200, 200) for seed in range(24)))


@pytest.fixture(scope="module")
def referenced(small_bundle, own):
    """It had FP16 and INT8 variants before it got its reference."""
    before = Bundle.open(lowered(small_bundle, "int8", own.with_name("int8")))
    return add_reference(before, Data([own]), copy=own.with_name("bundle"), device="cpu").bundle.path


@pytest.mark.parametrize("count", [20, 60, 400])
@pytest.mark.parametrize("shift", [0, -0.5])  # SiLU's means can be negative.
def test_a_set_keeps_its_own_kind_and_declines_another(count, shift):
    reference = Reference([fitted(features(count, count) + shift)])
    assert np.mean(reference.distances(features(1, 1000) + shift) > 1) <= 0.08
    assert np.mean(reference.distances(features(1, 1000, scanner=1) + shift) > 1) > 0.99


def test_a_further_set_widens_the_reference_and_leaves_the_space_between():
    first, second = fitted(features(0, 60)), fitted(features(0, 60, scanner=1))
    both, rows = Reference([first, second]), np.vstack([features(1, 200, scanner) for scanner in range(3)])
    alone = [Reference([each]).distances(rows) for each in (first, second)]
    np.testing.assert_allclose(both.distances(rows), np.minimum(*alone), rtol=1e-5)
    assert both.distance(rows[:200]) < 1
    assert both.distance(rows[200:400]) < 1
    assert both.distance(np.sqrt(rows[:200] * rows[200:400])) > 1


def test_a_stray_image_in_a_small_set_does_not_let_its_kind_in(caplog):
    reference = Reference([fitted(np.vstack([features(0, 20), features(0, 1, scanner=1)]))])
    assert np.mean(reference.distances(features(1, 200, scanner=1)) > 1) > 0.99
    assert "far from all the others" in caplog.text


def test_one_patients_near_copies_do_not_tighten_the_limit():
    rows = features(0, 20).repeat(10, axis=0) * np.random.default_rng(0).uniform(1, 1.01, (200, 96))
    gaussians = fit(
        [Example(row[None], str(number // 10)) for number, row in enumerate(rows)], CHANNELS, 0.95
    )
    assert np.mean(Reference([gaussians]).distances(features(1, 1000)) > 1) <= 0.08


@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf])
def test_an_overflow_has_no_distance(fault):
    row = features(1, 1)[0]
    row[5] = fault
    assert np.isnan(Reference([fitted(features(0, 20))]).distance(row))


def test_the_command_adds_a_reference_in_place_and_then_widens_it(cli, small, own, tmp_path):
    with radedge.load(small, "cpu") as model:
        before = model(scan(99, 200, 200))
    assert before.distance is None
    inputs = shutil.copytree(own, tmp_path / "own")
    Image.fromarray(np.tile(np.arange(0, 240, 30, np.uint8).repeat(25), (200, 1))).save(inputs / "bars.png")
    status, told, messages = cli("reference", small, inputs, "--anatomy", "breast", "--device", "cpu")
    manifest = manifest_of(small)
    assert status == 0
    assert "from 24 inputs" in told
    assert "left out" in next(line for line in messages.splitlines() if "bars.png" in line)
    assert manifest["format"] == 4
    assert manifest["settings"]["anatomy"] == "breast"
    assert {str(name) for name, data in contents(small).items() if data} == {
        *manifest["files"],
        "manifest.json",
    }
    with radedge.load(small, "cpu") as model:
        after = model(scan(99, 200, 200))
        with pytest.raises(DeclinedError, match="unlike"):
            model(other_scanner(99))
    np.testing.assert_allclose(after.logits["fusion"], before.logits["fusion"], rtol=1e-5)

    shutil.rmtree(inputs)
    others = write(tmp_path / "others", map(other_scanner, range(22)))
    assert "declined 22 of them before" in cli("reference", small, others, "--device", "cpu")[1]
    assert manifest_of(small)["variants"] == manifest["variants"]
    with radedge.load(small, "cpu") as model:
        assert model(other_scanner(99)).distance < 1
        assert model(scan(99, 200, 200)).distance == pytest.approx(after.distance)


def test_a_call_that_cannot_work_changes_nothing(cli, small, own):
    before = contents(small)
    for arguments, message in [
        (sorted(own.iterdir())[:19], "at least 20 patients, and these inputs have 19"),
        ([own, "--anatomy", "brest"], "no anatomy 'brest'"),
        ([own, "-o", own], "it exists"),
    ]:
        status, _, messages = cli("reference", small, *arguments)
        assert status == 2
        assert message in messages
    assert contents(small) == before


def test_a_changed_reference_is_a_damaged_bundle(referenced, tmp_path):
    bundle = shutil.copytree(referenced, tmp_path / "copy")
    fitted(features(0, 20)).save(bundle / "reference/set.npz")
    with pytest.raises(BundleError, match=r"set\.npz: the bundle is damaged"):
        radedge.load(bundle, "cpu")


@pytest.mark.parametrize(
    ("place", "precision"),
    [("openvino", "int8"), ("torch", "fp32"), ("simulator", "fp16"), ("simulator", "int8")],
)
def test_every_variant_gives_nearly_the_same_distance(referenced, place, precision):
    with radedge.load(referenced, "cpu", "fp32") as model:
        expected = model(scan(99, 200, 200)).distance
    with options_for(place) as options, radedge.load(referenced, precision=precision, **options) as model:
        assert model(scan(99, 200, 200)).distance == pytest.approx(expected, abs=0.1)


def test_calibrate_stores_a_reference_where_there_is_none(cli, small, own):
    cli("calibrate", small, own, "--no-fallback", "--method", "minmax", "--device", "cpu")
    assert manifest_of(small)["settings"]["reference"] == [{"file": "reference/set.npz", "inputs": 24}]
    assert measures_of(small)["declines_changed"] == 0
    assert 0 < measures_of(small)["distance_shift"] < 0.2
    with radedge.load(small, "cpu", "int8") as model, pytest.raises(DeclinedError):
        model(other_scanner(99))


def test_a_variant_may_cross_the_limit_only_from_near_it():
    def changed(old, new):
        return compare_distances([old], [new]).values["declines_changed"]

    assert [changed(0.95, 1.2), changed(1.05, 0.8), changed(3, 2), changed(0.4, 0.9)] == [0] * 4
    assert [changed(0.85, 1.01), changed(1.15, 0.99), changed(0.95, np.nan)] == [1] * 3


def test_stage_means_are_those_of_the_resnets_four_layers(small_checkpoint, referenced):
    import torch

    from radedge_build.radformer.build import load_radformer

    resnet, means = load_radformer(small_checkpoint)[0].resnet, []
    for number in range(1, 5):
        last = getattr(resnet, f"layer{number}")[-1]
        last.register_forward_hook(lambda module, inputs, output: means.append(output.mean(dim=(2, 3))))
    known = KnownAnswers.load(Bundle.open(referenced).graphs("fp32")["global"])
    resnet(torch.from_numpy(known.inputs["image"]))
    np.testing.assert_allclose(known.outputs["stage_means"], torch.cat(means, 1), atol=1e-4)


@pytest.mark.parametrize("shape", [None, (320, 256)])
def test_a_detector_that_came_as_onnx_gives_stage_means(dbt_parts, tmp_path, shape):
    from radedge_build.dbt.build import build_dbt

    detector = export_onnx(ClassicYolo(focus=bool(shape)), tmp_path / "classic.onnx", shape)
    bundle = build_dbt([detector], dbt_parts[1], tmp_path / "plain", size=None if shape else 320)
    graph = bundle.graphs("fp32")["detector0"]
    ends = stage_ends(onnx.load(graph.path), *graph.signature.inputs.values())
    assert [end.stride for end in ends] == [8, 16, 32]
    draft = with_stage_means(bundle, "detector0", ends, 114 / 255, tmp_path / "draft", in_place=False)
    with radedge.load(draft, "cpu") as model:
        assert model(phantom()).stage_means.shape == (1, sum(end.channels for end in ends))


@pytest.mark.parametrize("place", ["orin", *on_gpu("gpu")])
def test_the_native_engine_gives_a_detectors_means(place, tmp_path):
    sketch = Sketch(2, 1, 32, 64)
    x = sketch.silu(sketch.conv("x", 8, 1, 3, strides=[2, 2]))
    for _ in range(2):
        x = sketch.silu(sketch.conv(x, 8, 8, 3, strides=[2, 2]))
    model = sketch.model(x)
    model.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("x", 1, ["batch", 1, 32, 64]))
    add_output(model, stage_ends(model, (1, 32, 64)), 114 / 255)
    with native_device(place) as device:
        check(device, model, np.where(sketch.x < 0, np.float32(114 / 255), sketch.x), tmp_path, 1e-5)


def test_a_detector_gets_known_answers_for_every_size_of_slice_and_variant(dbt_bundle, tmp_path):
    bundle = Bundle.open(dbt_bundle)
    graph = bundle.graphs("fp32")["detector0"]
    ends = stage_ends(onnx.load(graph.path), *graph.signature.inputs.values())
    assert [end.stride for end in ends] == [4, 8, 16, 32]
    draft = with_stage_means(bundle, "detector0", ends, 114 / 255, tmp_path, in_place=True)
    for precision in ("fp32", "fp16"):
        sequence = DetectionSequence(draft, Settings.of(draft), graphs_of(draft, precision), NARROW_SLICE)
        graph = sequence.graphs["detector0"]
        known = KnownAnswers.load(graph)
        assert graph.answers.name == "detector0-320x256.npz"
        assert "stage_means" in known.outputs
        assert known.disagreement(OrtRunner.of(onnx.load(graph.path)), graph) is None


def test_a_detectors_means_ignore_padding_and_the_black_around_the_breast():
    run = OrtRunner(Bundle.open(ROOT / "engines/demo-dbt").graphs("fp32")["detector0"].path)
    image = np.zeros((1, 1, 320, 384), np.float32)
    image[0, 0, :, :128] = phantom(0, (320, 128)) / 1023
    padded = np.where(np.arange(384) < 368, image, np.float32(114 / 255))
    narrow, wide = (run({"detector0_image": x})["stage_means"] for x in (image[..., :160].copy(), padded))
    assert np.linalg.norm(wide - narrow) < 0.05 * np.linalg.norm(narrow)


def test_the_tomosynthesis_demo_keeps_new_phantoms_and_declines_real_slices():
    from radedge.phantoms import breast

    with radedge.load(ROOT / "engines/demo-dbt", "cpu") as model:
        assert model(breast.volume(np.random.default_rng(5), ["cancer"], "L")[0][8:12]).distance < 1
        for path in sorted(shared("data/mammography/malignant").iterdir())[:3]:
            with pytest.raises(DeclinedError, match="unlike"):
                model(np.asarray(Image.open(path).convert("L")))


def test_build_carries_the_reference_that_training_left_beside_its_checkpoint(small_checkpoint, tmp_path):
    from radedge.core.geometry import Box, Window
    from radedge.pipelines.radformer.host_steps import HostSteps
    from radedge_build.radformer.build import build_radformer, export, load_radformer

    checkpoint = shutil.copy(small_checkpoint, tmp_path / "weights.safetensors")
    model, settings = load_radformer(checkpoint)

    def prepare(seed):
        image = np.empty((1, 3, 224, 224), np.float32)
        shown = scan(seed, 200, 200), Window.centre_crop(Box(0, 0, 200, 200), 224)
        HostSteps(settings).prepare_input([shown], image)
        return image[0]

    write_reference(
        checkpoint,
        lambda: export(model, "global"),
        [(n, str(n)) for n in range(24)],
        prepare,
        UltrasoundComparator.backbone,
    )
    with radedge.load(build_radformer(checkpoint, tmp_path / "bundle", half=True).path, "cpu") as built:
        assert built(scan(99, 200, 200)).distance < 1
        with pytest.raises(DeclinedError):
            built(other_scanner(99))
    with pytest.raises(CheckpointError, match="not the reference of"):
        build_radformer(save(small_radformer(seed=1), checkpoint), tmp_path / "another")

"""Detectors and ProtoPNets as users have them, and files that must be refused."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import types
import zipfile

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import radedge
from radedge.bundle import Bundle
from radedge.core.geometry import Letterbox
from radedge.errors import CheckpointError, UsageError
from radedge.pipelines.dbt.settings import Settings
from radedge_build.dbt.build import build_dbt
from radedge_build.dbt.classifier import load_protopnet
from radedge_build.dbt.yolo import import_ultralytics, load_yolo
from support.detectors import (
    ClassicYolo,
    as_detected,
    assert_rtx_builds,
    assert_same_findings,
    export_onnx,
    phantom,
    small_protopnet,
)
from support.models import save
from support.shared import shared

CROP = (phantom(5, (224, 224)) // 4).astype(np.uint8)


@pytest.fixture
def build(dbt_parts, tmp_path):
    def run(detectors=dbt_parts[0][:1], classifier=dbt_parts[1], **options):
        return build_dbt(detectors, classifier, tmp_path / "bundle", **{"size": 320, "force": True} | options)

    return run


def pickle_as_the_authors(model, path, owners, *, dropout, zipped=True, last=nn.Sigmoid, change=None):
    """A whole module, whose classes are then nowhere to be found."""

    def cls(module, name):
        made = type(name, (nn.Module,), {"__module__": module})
        vars(sys.modules.setdefault(module, types.ModuleType(module)))[name] = made
        return made

    net, features, block = (
        cls("model", "PPNet")(),
        cls("resnet_features", "ResNet_features")(),
        cls("resnet_features", "BasicBlock"),
    )
    for name, child in model.features.named_children():
        if name.startswith("layer"):
            copy = block()
            copy._modules.update(child[0]._modules)
            child = nn.Sequential(copy)
        features.add_module(name, child)
    features.relu, features.maxpool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    layers = []
    for unit in model.units:
        layers += [*filter(None, unit), nn.ReLU(), *[nn.Dropout2d()] * dropout]
    net.features, net.add_on_layers = features, nn.Sequential(*layers[: -1 - dropout], last())
    net.prototype_vectors, net.last_layer = model.prototype_vectors, model.last_layer
    net.ones = nn.Parameter(torch.ones_like(model.prototype_vectors))
    net.prototype_class_identity = nn.functional.one_hot(torch.tensor(owners)).float()
    net.img_size, net.epsilon, net.prototype_activation_function = 224, 1e-4, model.activation
    if change:
        change(net)
    try:
        torch.save(net, path, _use_new_zipfile_serialization=zipped)
    finally:
        del sys.modules["model"], sys.modules["resnet_features"]
    return path


@pytest.mark.filterwarnings("ignore:Couldn't retrieve source")
@pytest.mark.parametrize(
    ("berti", "zipped", "activation"), [(True, True, "log"), (False, True, "linear"), (False, False, "log")]
)
def test_pruned_pickles_of_either_layout_and_format(build, tmp_path, berti, zipped, activation):
    original, owners = small_protopnet(1, 5, norms=berti, activation=activation), [0, 1, 1, 1, 1]
    path = pickle_as_the_authors(
        original, tmp_path / "10_3prune0.7.pth", owners, dropout=berti, zipped=zipped
    )
    expected = original(torch.from_numpy(CROP / np.float32(127.5) - 1).expand(1, 3, -1, -1))
    with radedge.load(build(classifier=path).path, "cpu") as model:
        lesion = model.classify_crop(CROP)
    np.testing.assert_allclose(lesion.logits, expected["logits"][0], atol=1e-4)
    np.testing.assert_allclose(lesion.similarity_maps, expected["similarity_maps"][0], atol=1e-4)
    assert sorted((p.id, p.label) for p in lesion.prototypes) == [
        (0, "benign"),
        *((n, "cancer") for n in range(1, 5)),
    ]


def test_add_on_layers_that_the_weights_would_misdescribe_are_refused(tmp_path):
    path = pickle_as_the_authors(
        small_protopnet(), tmp_path / "a.pth", [0, 0, 0, 1, 1, 1], dropout=True, last=nn.ReLU
    )
    with pytest.raises(CheckpointError, match="ending in a sigmoid"):
        load_protopnet(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda net: setattr(net.features.layer4[0].conv1, "stride", (1, 1)),
            "layer4.0.conv1 has the stride",
        ),
        (lambda net: setattr(net.features.layer3[0].conv2, "dilation", (2, 2)), "has the dilation"),
        (lambda net: setattr(net.features.conv1, "padding_mode", "reflect"), "padding_mode reflect"),
        (lambda net: setattr(net.features.bn1, "eps", 1e-3), "features.bn1 has the eps"),
        (lambda net: setattr(net.add_on_layers[0], "padding", (1, 1)), "add_on_layers.0 has the padding"),
        (lambda net: setattr(net.features.maxpool, "ceil_mode", True), "maxpool has the ceil_mode"),
        (lambda net: delattr(net.features, "maxpool"), "no max pooling"),
        (lambda net: setattr(net.features, "relu", nn.Sigmoid()), "features.relu is a Sigmoid"),
        (lambda net: net.features.layer4.append(nn.MaxPool2d(2)), "layer4.1 is a MaxPool2d"),
        (lambda net: setattr(net, "proto_layer_rf_info", [14, 16, 307, 0.5]), "grid is 14×14"),
        (lambda net: setattr(net, "topk_k", 5), "best 5 patches"),
        (lambda net: setattr(net, "temperature", 0.1), "attribute temperature"),
        (lambda net: setattr(net, "img_size", 448), "size 448"),
        (lambda net: setattr(net, "mean", (0.485, 0.456, 0.406)), "mean 0.485"),
    ],
)
def test_all_that_a_pickle_records_is_checked(tmp_path, change, message):
    path = pickle_as_the_authors(
        small_protopnet(), tmp_path / "a.pth", [0, 0, 0, 1, 1, 1], dropout=True, change=change
    )
    with pytest.raises(CheckpointError, match=message):
        load_protopnet(path)


def test_a_state_dict_with_a_finer_grid_is_refused():
    with pytest.raises(CheckpointError, match=r"add_on_layers\.0 has no weights.*upsampling"):
        load_protopnet(shared("data/reports/protopnet_upsample_state.pth"))


@pytest.mark.parametrize(("first", "second"), [(1, 3), (0, 1), (0, 4)])
def test_gaps_in_a_state_dicts_numbers_give_away_other_layers(tmp_path, first, second):
    numbers = {"add_on_layers.0": f"add_on_layers.{first}", "add_on_layers.2": f"add_on_layers.{second}"}
    state = small_protopnet(norms=False).state_dict()
    torch.save({numbers.get(k[:15], k[:15]) + k[15:]: v for k, v in state.items()}, tmp_path / "a.pth")
    with pytest.raises(CheckpointError, match="no weights"):
        load_protopnet(tmp_path / "a.pth")


def test_a_detector_runs_at_the_size_that_it_records(cli, dbt_parts, tmp_path):
    model = load_yolo(dbt_parts[0][0]).model
    torch.save({"model": model, "train_args": {"imgsz": [150, 120]}}, tmp_path / "a.pt")
    files = "--detector", tmp_path / "a.pt", "--classifier", dbt_parts[1], "-o", tmp_path / "bundle"
    status, _, messages = cli("build", "dbt", *files)
    assert status == 0
    assert Settings.of(Bundle.open(tmp_path / "bundle")).detectors[0].limit == (160, 160)
    read, assumed = messages.split("Read from the files:")[1].split("Assumed")
    assert "a.pt: size 160" in read
    assert "7×7 grid" in assumed


def test_safetensors_need_their_prototypes_classes_once_pruned(build, tmp_path):
    pruned = small_protopnet(0, 4, classes=2)
    pruned.last_layer.weight[:, 1] = torch.tensor([-0.5, 1])
    with pytest.raises(CheckpointError, match="may have been pruned"):
        build(classifier=save(pruned, tmp_path / "a.safetensors"))
    recorded = {"prototype_class_identity": "[[1,0],[0,1],[0,1],[0,1]]", "classes": '["cyst", "mass"]'}
    recorded["positive"] = "mass"
    path = save(pruned, tmp_path / "b.safetensors", **recorded)
    settings = Settings.of(build(classifier=path))
    assert (settings.classifier.prototype_classes, settings.classes) == ((0, 1, 1, 1), ("cyst", "mass"))
    with pytest.raises(UsageError, match="Leave out --classes"):
        build(classifier=path, classes=["a", "b"])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "prototype-img-original4.png").unlink(), "original4"),
        (lambda folder: np.save(folder / "bb10.npy", np.load(folder / "bb10.npy")[:8]), "10 prototypes"),
        (lambda folder: np.save(folder / "bb10.npy", np.load(folder / "bb10.npy")[::-1]), "classes"),
        (
            lambda folder: [
                shutil.copy(shared("vectors/protopnet_crops/crop_3.png"), p) for p in folder.glob("*.png")
            ],
            "does not find",
        ),
        (shutil.rmtree, "No such file"),
    ],
)
def test_pictures_that_are_not_this_models_are_refused(build, authors_protopnet, tmp_path, spoil, message):
    folder = shutil.copytree(
        shared("vectors/protopnet_img/epoch-10"), tmp_path / "img", copy_function=shutil.copyfile
    )
    folder.chmod(0o700)
    spoil(folder)
    with pytest.raises(CheckpointError, match=message):
        build(classifier=authors_protopnet, prototypes=folder)
    assert not (tmp_path / "bundle").exists()


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("load", [load_yolo, load_protopnet])
def test_no_checkpoint_runs_code(tmp_path, load, zipped):
    marker, tasks = tmp_path / "ran", import_ultralytics().nn.tasks
    # Ultralytics' own class is on the list, and its constructor evaluates this entry.
    layout = {"nc": 1, "activation": f"open({str(marker)!r}, 'w')", "backbone": [], "head": []}
    for payload in (Call(os.mkdir, str(marker)), Call(tasks.DetectionModel, layout)):
        torch.save({"model": payload}, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
        with pytest.raises(CheckpointError, match=r"a\.pt"):
            load(tmp_path / "a.pt")
    assert not marker.exists()


@pytest.mark.parametrize("name", ["a.pt", "a.onnx"])
def test_a_detector_that_is_missing_cut_or_no_model_is_named(build, dbt_parts, tmp_path, name):
    whole = dbt_parts[0][0] if name == "a.pt" else export_onnx(ClassicYolo(), tmp_path / "whole.onnx")
    for content in (None, b"", whole.read_bytes()[:3000], b"hello", pickle.dumps([1])):
        if content is not None:
            (tmp_path / name).write_bytes(content)
        with pytest.raises(CheckpointError, match=name):
            build([tmp_path / name])


def test_an_old_pickle_cannot_have_pytorch_write_a_source_patch(tmp_path):
    def text(value):
        return b"X" + len(value.encode()).to_bytes(4, "little") + value.encode()

    head = b"".join(pickle.dumps(part, 2) for part in (torch.serialization.MAGIC_NUMBER, 1001, {}))
    marked = b"N}(" + text("__name__") + text(str(tmp_path / "marker")) + text("dump_patches") + b"\x88u\x86b"
    body = (
        b"\x80\x02("
        + text("module")
        + b"ctorch._utils\n_rebuild_parameter\n"
        + marked
        + 2 * text("x")
        + b"tQ."
    )
    (tmp_path / "a.pth").write_bytes(head + body + pickle.dumps([], 2))
    with pytest.raises(CheckpointError):
        load_protopnet(tmp_path / "a.pth")
    assert [path.name for path in tmp_path.iterdir()] == ["a.pth"]


def test_a_detector_that_was_saved_through_dill_loads(dbt_parts, tmp_path):
    with zipfile.ZipFile(dbt_parts[0][0]) as source, zipfile.ZipFile(tmp_path / "a.pt", "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith("data.pkl"):
                assert b"c__builtin__\nset\n" in content
                content = content.replace(
                    b"c__builtin__\nset\n", b"cdill._dill\n_load_type\nX\3\0\0\0set\x85R"
                )
            target.writestr(name, content)
    assert load_yolo(tmp_path / "a.pt").tree == load_yolo(dbt_parts[0][0]).tree


def test_odd_detector_checkpoints_say_what_is_odd(build, dbt_parts, tmp_path):
    model = load_yolo(dbt_parts[0][0]).model
    torch.save({"model": model}, tmp_path / "a.pt", pickle_protocol=4)
    with pytest.raises(CheckpointError, match="protocol 4"):
        build([tmp_path / "a.pt"])
    model.model[0].conv.weight.data = model.model[0].conv.weight.data[:3]
    torch.save({"model": model}, tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match=r"a\.pt: not a YOLO"):
        build([tmp_path / "a.pt"])


def test_an_export_that_the_torch_engine_cannot_run_is_announced(build, tmp_path, caplog):
    class InPlace(ClassicYolo):
        def forward(self, x):
            rows = super().forward(x)
            rows[..., :2] = rows[..., :2] + 1
            return rows

    build([export_onnx(InPlace(), tmp_path / "a.onnx", (320, 288))])
    assert "not on the torch or native engine" in caplog.text


def test_other_yolos_are_refused_by_name(build, tmp_path, monkeypatch):
    tasks = import_ultralytics().nn.tasks
    monkeypatch.setitem(sys.modules, "models", types.ModuleType("models"))
    monkeypatch.setitem(sys.modules, "models.yolo", classic := types.ModuleType("models.yolo"))
    classic.Model = type("Model", (nn.Module,), {"__module__": "models.yolo"})
    for model, message in [
        (tasks.DetectionModel("yolo12n.yaml", nc=1, verbose=False), "A2C2f"),
        (classic.Model(), r"classic YOLOv5.*export\.py"),
    ]:
        torch.save({"model": model}, tmp_path / "a.pt")
        with pytest.raises(CheckpointError, match=message):
            build([tmp_path / "a.pt"])


def test_a_fused_model_in_a_training_checkpoint_gives_the_same_boxes(build, dbt_parts, tmp_path):
    with radedge.load(build().path, "cpu") as model:
        expected = model(phantom())
    fused = import_ultralytics().YOLO(dbt_parts[0][0]).model.fuse(verbose=False)
    fused.args = import_ultralytics().cfg.get_cfg()
    fused.criterion = fused.init_criterion()
    torch.save(
        {"model": None, "ema": fused, "best_fitness": np.float64(0.5), "git": tmp_path}, tmp_path / "last.pt"
    )
    with radedge.load(build([tmp_path / "last.pt"]).path, "cpu") as model:
        assert_same_findings(model(phantom()), expected)


def test_the_order_of_the_detectors_does_not_matter_and_licences_are_kept(build, dbt_parts, dbt_bundle):
    bundle = build(dbt_parts[0][::-1], classifier_licence="MIT")
    settings = Settings.of(bundle)
    assert [each.family for each in settings.detectors] == ["yolov5u", "yolov8"]
    assert all(each.weights.licence.startswith("AGPL-3.0 (https") for each in settings.detectors)
    assert settings.classifier.weights.licence == "MIT"
    assert bundle.manifest.files == json.loads((dbt_bundle / "manifest.json").read_text())["files"]


def test_channels_are_folded_and_boxes_and_distances_stay_in_fp32(dbt_bundle):
    for path in (dbt_bundle / "fp16").iterdir():
        graph = onnx.load(path).graph
        stored = {tensor.name: tensor for tensor in graph.initializer}
        convolutions = [node for node in graph.node if node.op_type == "Conv"]
        assert stored[convolutions[0].input[1]].dims[1] == 1
        in_half = [node.op_type for node in graph.node if node.output[0].endswith(".fp16")]
        assert not {"Softmax", "MatMul", "Log", "Sub", "ReduceSum", "Gemm"} & set(in_half)
        assert len(convolutions) - in_half.count("Conv") == (2 if path.stem == "classifier" else 0)


def test_ultralytics_own_export_gives_the_checkpoints_findings(build, dbt_parts, dbt_bundle, tmp_path):
    threads, exports = torch.get_num_threads(), []
    for path in dbt_parts[0][::-1]:
        yolo = import_ultralytics().YOLO(shutil.copy(path, tmp_path))
        exports.append(
            tmp_path / yolo.export(format="onnx", imgsz=320, dynamic=True, simplify=False, opset=12)
        )
    torch.set_num_threads(threads)
    bundle = build(exports)
    assert [each.family for each in Settings.of(bundle).detectors] == ["yolov5u", "yolov8"]
    assert list(bundle.manifest.variants) == ["fp32", "fp16"]
    assert_rtx_builds(bundle)
    with radedge.load(dbt_bundle, "cpu") as model:
        expected = model(phantom())
    for engine in ("openvino", "torch"):
        with radedge.load(bundle.path, "cpu", engine=engine) as model:
            assert_same_findings(model(phantom()), expected)


@pytest.mark.parametrize(("shape", "focus"), [(None, False), ((256, 256), True)])
def test_classic_yolov5_comes_in_as_onnx(build, tmp_path, caplog, shape, focus):
    import cv2
    from torchvision.ops import box_convert, nms

    classic, values = ClassicYolo(focus), phantom(3, (333, 201))
    bundle = build([export_onnx(classic, tmp_path / "V5.ONNX", shape)])
    assert ("takes only 256×256" in caplog.text) == bool(shape)
    canvas = np.full((*(shape or (320, 224)), 3), 114, "f4")
    place = Letterbox.fit(values.shape, shape or (320, 320), canvas.shape[:2])
    canvas[place.box.slices] = cv2.resize(as_detected(values), (place.width, place.height))
    rows = classic(torch.from_numpy(canvas / 255).permute(2, 0, 1)[None])[0].detach()
    rows = rows[rows[:, 4] * rows[:, 5] > 0.1]
    corners, scores = box_convert(rows[:, :4], "cxcywh", "xyxy"), rows[:, 4] * rows[:, 5]
    kept = nms(corners, scores, 0.1)
    boxes = place.to_fractions(corners[kept].numpy()) * ([201, 333] * 2)
    inside = (boxes[:, 2:] > boxes[:, :2]).all(1)
    for engine in ("openvino", "torch"):
        with radedge.load(bundle.path, "cpu", engine=engine) as model:
            findings = model(values).findings
        assert len(findings) == inside.sum() > 2
        assert np.abs([finding.box for finding in findings] - boxes[inside]).max() <= 1
        np.testing.assert_allclose([finding.score for finding in findings], scores[kept][inside], atol=1e-5)
    assert_rtx_builds(bundle)


def test_an_export_with_nms_is_not_taken_for_a_classic_one(build, tmp_path):
    class Suppressed(ClassicYolo):
        def forward(self, x):
            rows = super().forward(x)
            return rows[:, rows[0, :, 4].topk(300).indices]

    with pytest.raises(CheckpointError, match=r"picks its own boxes, and not from a head"):
        build([export_onnx(Suppressed(), tmp_path / "a.onnx", (320, 320))])


def test_onnx_detectors_and_protopnet_build_without_ultralytics(dbt_parts, tmp_path):
    code = "import sys; sys.modules['ultralytics'] = None; from radedge.cli.app import main; main()"

    def build(detector):
        options = (
            "--detector",
            detector,
            "--classifier",
            dbt_parts[1],
            "-o",
            tmp_path / detector.stem,
            "--size",
            "64",
        )
        return subprocess.run(
            [sys.executable, "-c", code, "build", "dbt", *options], capture_output=True, text=True
        )

    assert build(export_onnx(ClassicYolo(), tmp_path / "a.onnx")).returncode == 0
    refused = build(dbt_parts[0][0])
    assert refused.returncode == 2
    assert "pip install 'radedge[build]'" in refused.stderr

"""``radedge calibrate`` as users call it, and what it leaves in the bundle."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import radedge
from radedge.bundle import Bundle, rewrite
from radedge.bundle.manifest import Report, Variant
from radedge.core.volumes import Identity, Volume
from radedge.engines import selection
from radedge.engines.base import Target, hardware_of
from radedge.engines.selection import ENGINES
from radedge.errors import DeviceError, UsageError
from radedge_calibration.tomosynthesis import VolumeLabels
from support import bare
from support.models import scan
from support.variants import contents, drop_variant, manifest_of, measures_of

QUICK = "--no-fallback", "--method", "minmax", "--device", "cpu"


@pytest.fixture
def few(tmp_path):
    (folder := tmp_path / "few").mkdir()
    for seed in range(6):
        Image.fromarray(scan(seed)).save(folder / f"{seed}.png")
    return folder


def is_tidy(folder):
    files = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    return files == {"manifest.json", *Bundle.open(folder).manifest.files}


def test_too_few_cases_fail_and_only_no_fallback_keeps_the_variant(cli, small, few, caplog):
    before = contents(small)
    status, table, messages = cli("calibrate", small, few)
    assert (status, "FAILED" in table, "--no-fallback" in messages) == (1, True, True)
    assert contents(small) == before

    done = bare.radedge("torch", "calibrate", small, few, "--no-fallback")  # With no network, either.
    assert done.returncode == 1, done.stderr
    manifest = manifest_of(small)
    (report,) = manifest["variants"]["int8"]["reports"]
    assert (manifest["format"], manifest["variants"]["int8"]["gate"]) == (4, "failed")
    assert (report["engine"], report["device"]) == ("openvino", hardware_of(None))
    assert report["speed_up"] > 0
    assert Image.open(small / report["figures"]["plot"]).width > 500
    assert str(few) not in (small / "manifest.json").read_text()
    assert is_tidy(small)
    with radedge.load(small, "cpu") as model:
        assert model.provenance.precision == "fp32"
    assert "gate: failed" in cli("classify", small, few, "-o", few / "out", "--precision", "int8")[2]


def test_a_format_1_bundle_keeps_its_format_and_its_hash(small_bundle):
    import hashlib
    import json

    stored = manifest_of(small_bundle)
    assert (stored.pop("format"), set(stored["variants"]["fp16"])) == (1, {"gate", "graphs"})
    assert (
        Bundle.open(small_bundle).hash
        == hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()
    )


def test_calibrating_again_replaces_the_variant_and_leaves_no_litter(cli, small, few, tmp_path):
    (small / "notes.txt").write_text("mine")
    cli("calibrate", small, few, *QUICK)
    first = manifest_of(small)["variants"]["int8"]["graphs"]
    cli("calibrate", small, few / "0.png", *QUICK)  # However few.
    second = manifest_of(small)["variants"]["int8"]["graphs"]
    assert (first["fusion"], measures_of(small)["cases"]) == (second["fusion"], 0)
    assert first["global"] != second["global"]
    (small / "notes.txt").unlink()
    assert is_tidy(small)

    before = contents(small)
    cli(
        "calibrate",
        small,
        few,
        "--precision",
        "fp16",
        "-o",
        tmp_path / "copy",
        "--no-fallback",
        "--device",
        "cpu",
    )
    assert (contents(small), is_tidy(tmp_path / "copy")) == (before, True)
    variants = manifest_of(tmp_path / "copy")["variants"]
    assert variants["fp16"]["graphs"] == manifest_of(small)["variants"]["fp16"]["graphs"]
    # The CPU would compute it in FP32, and so see no rounding.
    assert (variants["fp16"]["reports"][0]["engine"], variants["fp16"]["reports"][0]["speed_up"]) == (
        "onnxruntime",
        None,
    )
    assert measures_of(tmp_path / "copy", "fp16")["probability_shift"] > 0


@pytest.mark.parametrize("stop", [KeyboardInterrupt, OSError(28, "No space left on device")])
def test_an_interrupted_calibration_leaves_the_bundle_as_it_was(cli, small, few, monkeypatch, stop):
    before, copy, calls = contents(small), rewrite._copy, []

    def failing(source, target):
        copy(source, target)
        calls.append(target)
        if len(calls) == 3:
            raise stop

    monkeypatch.setattr(rewrite, "_copy", failing)
    assert cli("calibrate", small, few, *QUICK)[0] not in (0, None)
    assert (len(calls), contents(small)) == (3, before)


def test_bad_inputs_cost_only_themselves_and_copies_and_cines_count_once(cli, small, few):
    from radedge.phantoms.dicom import write_cine

    (few / "cut.png").write_bytes((few / "0.png").read_bytes()[:500])
    Image.new("L", (99, 99)).save(few / "blank.png")
    Image.open(few / "1.png").convert("RGB").save(few / "copy.bmp")
    write_cine(few / "cine.dcm", [scan(seed) for seed in range(10, 70)])
    _, _, messages = cli("calibrate", small, few, *QUICK)
    assert all(part in messages for part in ("cut.png", "blank.png", "were left out: 2"))
    calibrated = manifest_of(small)["variants"]["int8"]["calibration"]["inputs"].split()
    assert len(calibrated) + measures_of(small)["cases"] == 7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--precision", "fp32"], "Choose from int8, fp16, bf16"),
        (["--method", "best"], "no method 'best'"),
        (["--limit", "roi_iou=0.5"], "only be tightened"),
        (["--limit", "same_class=99"], "as fractions"),
        (["--limit", "roi_iou"], "a name and a number"),
        (["--limit", "findings_kept=1"], "no limit 'findings_kept'"),
        (["--engine", "torch"], "does not run INT8"),
        (["--gate-only"], "no int8 variant yet"),
        (["--paths", "x.csv"], "for a DBT bundle"),
    ],
)
def test_a_wrong_call_is_explained(cli, small, few, arguments, message):
    status, _, messages = cli("calibrate", small, few, *arguments)
    assert (status, message in messages) == (2, True)


def test_an_installed_bundle_needs_a_copy(cli, few):
    assert "-o DIR" in cli("calibrate", "demo-ultrasound", few)[2]


def test_the_gate_runs_again_on_the_target_and_each_engine_keeps_its_verdict(
    cli, demo, scans, simulator, monkeypatch
):
    monkeypatch.setattr("radedge_calibration.ultrasound.UltrasoundComparator.timed_runs", 2)
    graphs = manifest_of(demo)["variants"]["int8"]["graphs"]
    arguments = "calibrate", demo, scans, "--gate-only", "--device", "cuda", "--limit", "word_overlap=1"
    assert cli(*arguments)[0] == 1
    variant = manifest_of(demo)["variants"]["int8"]
    assert [(r["engine"], r["gate"]) for r in variant["reports"]] == [
        ("openvino", "passed"),
        ("tensorrt", "failed"),
    ]
    assert (variant["graphs"], variant["reports"][1]["device"]) == (graphs, "Simulated GPU, 8 SMs")
    assert is_tidy(demo)
    for device, precision in (("cuda", "fp16"), ("cpu", "int8")):
        with radedge.load(demo, device) as model:
            assert model.provenance.precision == precision
    # Kinder inputs or limits do not undo a failure.
    before = contents(demo)
    status, table, messages = cli(*arguments[:-2])
    assert (status, "the gate passed" in table, "--force" in messages, contents(demo)) == (
        1,
        True,
        True,
        before,
    )


def test_a_patients_images_stay_on_one_side(cli, small, tmp_path):
    from support.dicom import write_ultrasound

    (folder := tmp_path / "in").mkdir()
    for seed in range(8):
        write_ultrasound(folder / f"{seed}.dcm", scan(seed), PatientID=f"patient-{seed // 7}")
    assert "share a patient" in cli("calibrate", small, folder, *QUICK)[2]
    assert measures_of(small)["cases"] <= 1
    assert "patient-" not in (small / "manifest.json").read_text()


def test_a_pass_counts_on_a_gpu_only_if_its_engine_gives_the_known_answers(demo, simulator, caplog):
    drop_variant(demo, "fp16")
    with radedge.load(demo, "cuda") as model:
        assert (model.provenance.precision, model.provenance.gate) == ("int8", "passed")
    exact = []

    def wrong_in_int8(outputs):
        if "channel_sum" in outputs and not exact:
            exact.append(True)  # The next engine to be proved is FP32's.
            outputs["channel_sum"] = outputs["channel_sum"] * np.float32(0.7)

    simulator.tensorrt.tamper = wrong_in_int8
    with radedge.load(demo, "cuda", any_image=True) as model:
        assert model(scan()).to_dict()["precision"] == "fp32"
    assert "Using fp32, as int8 cannot be used here" in caplog.text
    exact.clear()
    with pytest.raises(DeviceError, match="channel_sum is off"):
        radedge.load(demo, "cuda", "int8")


def test_auto_takes_the_fastest_variant_that_passed_and_that_the_engine_accelerates(small_bundle, simulator):
    bundle, gpu, cpu = (
        Bundle.open(small_bundle),
        Target(simulator, ENGINES["tensorrt"]),
        Target(None, ENGINES["openvino"]),
    )

    def order(place, share=1.0, **reports):
        graphs = bundle.manifest.variants["fp32"].graphs
        variants = {
            name: Variant(
                "passed",
                graphs,
                {},
                {"share": share if name == "int8" else 1.0},
                reports=tuple(Report(*p.where, *r, {}) for p, *r in rows),
            )
            for name, rows in reports.items()
        }
        manifest = replace(bundle.manifest, variants={**bundle.manifest.variants, **variants})
        return selection.candidates(replace(bundle, manifest=manifest), "auto", place)

    passed = [(cpu, "passed", 1.5)]
    assert order(gpu, bf16=passed) == ["fp32"]  # TensorRT has none on Orin.
    assert order(Target(simulator, ENGINES["native"]), bf16=passed) == ["bf16", "fp32"]
    simulator.capability = 8, 6
    assert order(gpu) == ["fp32"]  # The build's FP16 has met no gate.
    assert order(gpu, int8=passed, fp16=passed, bf16=passed) == ["int8", "fp16", "bf16", "fp32"]
    # Its float layers run in FP32, as this FP16 variant has narrowed no stage.
    assert order(gpu, 0.4, int8=passed, fp16=passed) == ["fp16", "int8", "fp32"]
    assert order(Target(simulator, ENGINES["torch"]), int8=passed, fp16=passed) == ["fp16", "fp32"]
    assert order(cpu, fp16=passed) == order(Target(None, ENGINES["torch"]), int8=passed) == ["fp32"]
    assert order(gpu, int8=[(gpu, "passed", 2.0)], fp16=[(gpu, "passed", 3.0)]) == ["fp16", "int8", "fp32"]
    assert order(gpu, int8=[(gpu, "passed", 0.9)]) == order(gpu, int8=[(cpu, "failed", 2.0)]) == ["fp32"]
    assert order(gpu, int8=[(cpu, "failed", 0.9), (gpu, "passed", 2.0)]) == ["int8", "fp32"]


@pytest.mark.parametrize(
    "table",
    [
        "PatientID,StudyUID,View,Normal,Actionable,Benign,Cancer\nP,S,lcc,0,0,0,1\nP,S,rcc,0,0,1,0\n",
        "\ufeffStudyUID;View;Class\nS;LCC;Cancer\nS;lcc;benign\nS;rcc;benign\n",
        "Title\nfile,Label\nlcc.dcm,Malignant\nrcc.dcm,normal\n",
    ],
)
def test_volumes_are_labelled_by_any_usual_table(tmp_path, table):
    def volume(view):
        (path := tmp_path / f"{view}.dcm").touch()
        return Volume(str(path), (0,), None, None, identity=Identity("P", "S", view))

    volumes = [volume(view) for view in ("lcc", "rcc", "lmlo")]
    (path := tmp_path / "labels.csv").write_text(table, encoding="utf-8")
    labels = VolumeLabels(path, None, ("benign", "cancer"))
    assert [labels.of(each)[:2] for each in volumes] == [(1, "P"), (0, "P"), (None, "P")]
    shutil.copy(volumes[0].source, tmp_path / "x.dcm")
    path.write_text("path,label\nx.dcm,cancr\n")
    with pytest.raises(UsageError, match="line 2: the label 'cancr' is unknown"):
        VolumeLabels(path, None, ("benign", "cancer"))


def test_asking_for_the_region_on_a_gpu_does_not_put_fp32_first(demo_dbt, simulator):
    order = selection.candidates(
        Bundle.open(demo_dbt), "auto", Target(simulator, ENGINES["tensorrt"]), mode="region"
    )
    assert order == ["int8", "fp16", "fp32"]

"""``radedge calibrate --region``, and what its verdict decides."""

import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

import radedge
from radedge.bundle import Bundle
from radedge.bundle.manifest import Report
from radedge.engines.base import Target, hardware_of
from radedge.errors import DeviceError
from radedge.execution.model import Runners
from radedge.pipelines.dbt.region import Regions
from radedge_calibration.measures import Measure
from support.detectors import phantom
from support.variants import manifest_of

QUICK = "--no-fallback", "--method", "minmax", "--device", "cpu"


def narrow(seed):
    return np.pad(phantom(seed, (307, 100)), ((0, 0), (0, 150)))


def test_the_verdict_is_stored_proves_engines_and_goes_with_its_variant(
    cli, dbt_bundle, tmp_path, simulator, monkeypatch
):
    monkeypatch.setattr(Regions, "shapes", [(320, 128)])
    monkeypatch.setattr("radedge_calibration.screener._region_margin", lambda *arguments: 0)
    monkeypatch.setattr("radedge_calibration.calibrate.plot", lambda sheet: sheet.title.encode())
    bundle, folder = shutil.copytree(dbt_bundle, tmp_path / "dbt"), tmp_path / "in"
    folder.mkdir()
    for seed in range(2):
        Image.fromarray(narrow(seed)).save(folder / f"{seed}.png")
    status, table, _ = cli("calibrate", bundle, folder, "--region", *QUICK)
    assert (status, "int8: the gate failed" in table, "int8 with the region: the gate" in table) == (
        1,
        True,
        True,
    )
    (report,) = manifest_of(bundle)["variants"]["int8"]["region"]
    assert {each["name"]: each["value"] for each in report["figures"]["measures"]}["in_region"] > 0
    with radedge.load(bundle, "cuda", "int8", region=True) as model:
        simulator.tensorrt.tamper = lambda outputs: outputs.get("detector0_boxes", np.zeros(1)).fill(0)
        with pytest.raises(DeviceError, match="known answers: detector0_boxes"):
            model(narrow(0))

    assert "add --remake" in cli("calibrate", bundle, folder, "--region", *QUICK)[2]
    cli("calibrate", bundle, folder, *QUICK)
    assert "region" not in manifest_of(bundle)["variants"]["int8"]
    assert not [*bundle.glob("int8/region*"), *bundle.glob("int8/*320x128*")]

    monkeypatch.setattr(Measure, "passed", True)  # Two slices are too few.
    assert cli("calibrate", bundle, folder, "--region", "--precision", "fp32", "--device", "cpu")[0] == 0
    with radedge.load(bundle, "cpu") as model:
        result = model(narrow(0))
    assert (model.region, result.region is None, result.provenance.gate) == (True, False, "reference")


@pytest.mark.parametrize(
    ("whole", "region", "asked", "expected"),
    [
        ("passed", "passed", None, ("int8", True, "passed")),
        ("passed", "passed", False, ("int8", False, "passed")),
        ("passed", "failed", None, ("int8", False, "passed")),
        ("passed", None, None, ("int8", False, "passed")),
        ("passed", "failed", True, ("fp32", True, "not run")),
        ("failed", "passed", None, ("fp32", False, "reference")),
    ],
)
def test_no_variant_runs_by_default_in_a_mode_that_it_did_not_pass(
    dbt_bundle, monkeypatch, caplog, tmp_path, whole, region, asked, expected
):
    monkeypatch.setenv("RADEDGE_CACHE", str(tmp_path))  # Nothing is really verified here.
    monkeypatch.setattr(Runners, "get", lambda *arguments, **options: Mock())
    monkeypatch.setattr(Target, "accelerates", lambda *arguments: True)
    bundle, hardware = Bundle.open(dbt_bundle), hardware_of(None)
    fp32 = bundle.manifest.variants["fp32"]
    reports = (Report("openvino", hardware, region, 2.0, {}),) if region else ()
    variants = {"fp32": fp32, "int8": replace(fp32, gate=whole, modes={"region": reports})}
    bundle = replace(bundle, manifest=replace(bundle.manifest, variants=variants))
    model = radedge.load(bundle, "cpu", batch=1, region=asked)
    assert (model.provenance.precision, model.region, model.provenance.gate) == expected
    assert ("calibrate --region" in caplog.text) == (expected[2] == "not run")


def test_ultrasound_has_no_region(cli, small, tmp_path):
    status, _, messages = cli("calibrate", small, tmp_path, "--region")
    assert (status, "for a DBT bundle" in messages) == (2, True)

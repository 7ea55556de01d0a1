import os
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest

import radedge
from radedge.bundle import Bundle
from radedge.bundle.answers import KnownAnswers
from radedge.engines import base, openvino
from radedge.engines.selection import ENGINES
from radedge.errors import BundleError, DeviceError
from radedge.system import cache
from support.models import scan


@pytest.fixture
def work(tmp_path, monkeypatch):
    """What has been compiled and verified, with a cache that starts empty."""
    monkeypatch.setenv("RADEDGE_CACHE", str(tmp_path / "cache"))
    done, build, load = [], openvino._compile, KnownAnswers.load
    monkeypatch.setattr(
        openvino, "_compile", lambda g, *rest: done.append(f"compile {g.name}") or build(g, *rest)
    )
    monkeypatch.setattr(KnownAnswers, "load", lambda g: done.append(f"verify {g.name}") or load(g))
    return done


def start(graph, answers=None):
    buffers = {name: np.zeros((1, *shape), "f4") for name, shape in graph.signature.tensors.items()}
    run = ENGINES["openvino"].load_on_cpu(graph, buffers)

    def infer(inputs):
        for name, value in inputs.items():
            buffers[name][...] = value
        run()
        return buffers

    base.verify(replace(graph, answers=answers or graph.answers), infer, "openvino", 1, identity=run.identity)


@pytest.fixture
def fusion(small_bundle):
    return Bundle.open(small_bundle).graphs("fp32")["fusion"]


def test_a_second_load_compiles_and_verifies_nothing_and_answers_the_same(small_bundle, work):
    results = []
    for expected in (6, 0):
        work.clear()
        with radedge.load(small_bundle, "cpu", "fp32") as model:
            results.append(model(scan(0)).to_dict())
        assert len(work) == expected
    assert results[0] == results[1]


def test_a_damaged_plan_is_rebuilt_and_verified_again(fusion, work, caplog):
    start(fusion)
    (plan,) = (cache.folder() / "openvino").iterdir()
    content = bytearray(plan.read_bytes())
    content[len(content) // 2] ^= 1
    plan.write_bytes(content)
    start(fusion)
    assert work == ["compile fusion", "verify fusion"] * 2
    assert "damaged" in caplog.text


def test_a_pass_stands_only_for_the_same_cpu_and_answers(fusion, work, monkeypatch, tmp_path):
    start(fusion)
    with np.load(fusion.answers) as stored:
        np.savez(tmp_path / "wrong.npz", **{**stored, "word_scores": -stored["word_scores"]})
    for _ in range(2):  # A failure leaves no record.
        with pytest.raises(DeviceError, match="word_scores is off"):
            start(fusion, tmp_path / "wrong.npz")
    work.clear()
    monkeypatch.setattr(openvino, "cpu_info", lambda: ("Another", "sse2"))
    start(fusion)
    assert work == ["compile fusion", "verify fusion"]


def test_with_no_cache_every_load_is_verified(fusion, work, caplog):
    cache.folder().write_text("a file in the folder's place")
    start(fusion)
    start(fusion)
    assert work == ["compile fusion", "verify fusion"] * 2
    assert "cannot be written" in caplog.text


def test_detectors_that_have_passed_wait_for_a_slice(dbt_bundle, work):
    radedge.load(dbt_bundle, "cpu", "fp32").close()
    assert {"verify detector0", "verify detector1"} <= set(work)
    shutil.rmtree(cache.folder() / "openvino")
    work.clear()
    with radedge.load(dbt_bundle, "cpu", "fp32") as model:
        assert work == ["compile classifier", "verify classifier"]
        model.prepare()
    assert {"verify detector0", "verify detector1"} <= set(work)


def test_trimming_keeps_what_was_used_last(work):
    entries = [cache.Entry("kind", name) for name in "abc"]
    for age, entry in enumerate(entries):
        entry.write(bytes(1000))
        os.utime(entry.path, (age, age))
    entries[0].touch()
    cache.trim("kind", "?", 2500)
    assert [entry.path.exists() for entry in entries] == [True, False, True]


def test_trimming_spares_files_that_are_not_plans(fusion, work, monkeypatch):
    theirs = [cache.folder() / "openvino" / name for name in ("model.bin", "my.plan", "models/partial")]
    leftover = cache.folder() / "openvino" / f".fusion-{32 * 'a'}.plan.1f.partial"
    for path in (*theirs, leftover):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("content")
    monkeypatch.setattr(base, "PLAN_BYTES", 0)
    start(fusion)
    assert {path for path in cache.folder().glob("openvino/**/*") if path.is_file()} == set(theirs)


def test_a_graph_replaced_after_the_load_is_refused_and_not_cached(dbt_bundle, work, tmp_path):
    graphs = Bundle.open(shutil.copytree(dbt_bundle, tmp_path / "bundle")).graphs("fp32")
    graph = graphs["classifier"]
    model = onnx.load(graph.path)
    model.doc_string = "another model"
    onnx.save(model, graph.path)
    with pytest.raises(BundleError, match="changed since it was loaded"):
        start(graph)
    assert not list(cache.folder().glob("openvino/*"))


def test_a_user_with_no_home_can_still_load(fusion, work, monkeypatch, caplog):
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    for name in ("RADEDGE_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    start(fusion)
    assert "Set RADEDGE_CACHE" in caplog.text

import json
import os
import shutil

import numpy as np
import pytest

import radedge
from radedge.bundle import Bundle, folder
from radedge.errors import BundleError, DeviceError, RadedgeError
from support.manifests import mangled
from support.models import scan


@pytest.fixture
def copy(small_bundle, tmp_path):
    return shutil.copytree(small_bundle, tmp_path / "copy")


def edit(bundle, change):
    manifest = json.loads((bundle / "manifest.json").read_text())
    change(manifest)
    (bundle / "manifest.json").write_text(json.dumps(manifest, sort_keys=True))


def test_a_bundle_is_portable_and_its_hash_follows_its_content(small_bundle, copy):
    edit(copy, lambda manifest: None)
    with radedge.load(copy, "cpu") as model:
        assert model(scan()).provenance.bundle_hash == Bundle.open(small_bundle).hash
    edit(copy, lambda manifest: manifest["settings"].update(crop="paper"))
    assert Bundle.open(copy).hash != Bundle.open(small_bundle).hash


@pytest.mark.parametrize("name", ["fp32/local.onnx", "answers/fusion.npz", "manifest.json"])
@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 100)])
def test_a_missing_or_truncated_file_is_named(copy, name, damage):
    damage(copy / name)
    with pytest.raises(BundleError, match=name):
        radedge.load(copy, "cpu")


def test_a_manifest_past_its_limit_is_not_read_whole(copy):
    os.truncate(copy / "manifest.json", 1 << 31)
    with pytest.raises(BundleError, match="limit of 64 MiB"):
        Bundle.open(copy)


def test_openvino_must_give_the_known_answers_too(copy):
    stored = dict(np.load(path := copy / "answers/fusion.npz"))
    np.savez(path, **stored | {"word_scores": stored["word_scores"][:, ::-1]})
    edit(copy, lambda manifest: manifest["files"].update({"answers/fusion.npz": folder.sha256_of(path)}))
    with pytest.raises(DeviceError, match="known answers: word_scores is off"):
        radedge.load(copy, "cpu")


def test_one_changed_weight_is_noticed(copy):
    content = bytearray((copy / "fp32/global.onnx").read_bytes())
    content[len(content) // 2] ^= 1
    (copy / "fp32/global.onnx").write_bytes(content)
    with pytest.raises(BundleError, match="checksum"):
        radedge.load(copy, "cpu")


@pytest.mark.parametrize("change", ["an edit that keeps the CRCs", "decay that keeps the times", "manifest"])
def test_a_receipt_spares_hashing_only_while_nothing_has_changed(tmp_path, monkeypatch, change):
    path, content = tmp_path / "large", bytearray(np.random.default_rng(0).bytes(9_000_000))
    path.write_bytes(content)
    expected, status = folder.sha256_of(path), path.stat()
    assert folder.has_sha256(path, expected)
    with monkeypatch.context() as patch:
        patch.delattr(folder, "sha256_of")
        assert folder.has_sha256(path, expected)
    if change == "manifest":
        expected = expected[::-1]
    else:
        # Adding a multiple of the CRC's polynomial leaves it as it was.
        pattern = bytes.fromhex("410671db01" if "edit" in change else "0000000001")
        content[-5:] = bytes(a ^ b for a, b in zip(content[-5:], pattern, strict=True))
        path.write_bytes(content)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        if "decay" in change:
            monkeypatch.setattr(os, "fstat", lambda descriptor: status)
    assert not folder.has_sha256(path, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format=5), "format 5.*Upgrade"),
        (lambda m: m.update(pipeline="x-ray"), "no 'x-ray' pipeline"),
        (lambda m: m["variants"]["fp32"]["graphs"].update(local="../other/local.onnx"), "not a path inside"),
        (lambda m: m["graphs"]["local"].update(answers="/tmp/local.npz"), "not a path inside"),
        (lambda m: m["files"].update({"fp32/../../mine.txt": "0" * 64}), "not a path inside"),
        (lambda m: m["variants"]["fp16"].update(gate="reference"), "gate of fp16"),
        (lambda m: m["variants"]["fp16"].update(second_look=-1.0), "not a positive number"),
        (lambda m: m["variants"]["fp16"].update(narrowed=["local"]), "cannot narrow"),
        (lambda m: m["settings"].update(classes=["a", "malignant"]), "tensors are not those"),
        (lambda m: m["settings"].update(std=[0.0, 0.2, 0.2]), "deviation"),
    ],
)
def test_a_wrong_manifest_is_explained(copy, change, message):
    edit(copy, change)
    with pytest.raises(BundleError, match=message):
        radedge.load(copy, "cpu")


def test_any_mangled_manifest_gives_a_named_error_or_the_right_result(small_bundle, copy):
    with radedge.load(small_bundle, "cpu") as model:
        expected = model(scan()).logits["fusion"]
    refused = 0
    for _ in mangled(copy / "manifest.json", np.random.default_rng(0), 120):
        try:
            with radedge.load(copy, "cpu") as model:
                assert np.array_equal(model(scan()).logits["fusion"], expected)
        except RadedgeError:
            refused += 1
    assert refused > 60

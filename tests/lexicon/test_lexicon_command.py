"""``radedge lexicon``, from a table to named words."""

import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

import radedge
from radedge.bundle import Bundle
from radedge.bundle.rewrite import rewrite
from radedge.errors import BundleError, UsageError
from radedge.pipelines.radformer.lexicon_fitting import Evidence, read_annotated
from radedge.pipelines.radformer.model import RadFormerModel
from support.models import scan

STORED = {"rank": "gradient", "epsilon": 0.1, "terms": {"cyst": list(range(32))}}


@pytest.fixture
def bundle(small_bundle, tmp_path):
    return shutil.copytree(small_bundle, tmp_path / "bundle")


@pytest.fixture
def table(tmp_path):
    for seed in range(3):
        Image.fromarray(scan(seed)).save(tmp_path / f"patient{seed}.png")

    def write(*rows, header="path,terms"):
        (tmp_path / "terms.csv").write_text("\n".join([header, *rows]), encoding="utf-8")
        return tmp_path / "terms.csv"

    return write


@pytest.fixture
def no_inference(monkeypatch):
    monkeypatch.setattr(RadFormerModel, "__init__", lambda *_, **__: pytest.fail("A model was loaded."))


def manifest(bundle):
    return (bundle / "manifest.json").read_bytes()


def stored(bundle):
    return json.loads(manifest(bundle))["settings"]["lexicon"]


def plant(bundle, lexicon):
    data = json.loads(manifest(bundle))
    data["settings"]["lexicon"] = lexicon
    (bundle / "manifest.json").write_text(json.dumps(data))


def test_rows_cells_and_spellings_are_merged(table):
    rows = [
        'patient0.png,"Mural  layering; cyst, mass|"',
        "patient1.png,mural layering",
        "./patient1.png,CYST",
        "patient1.png,murallayering|mural layering|cyst",
        "patient2.png,",
    ]
    for order in (rows, rows[::-1]):
        found = {image.path.name: image.terms for image in read_annotated(table(*order))}
        assert found == {
            "patient0.png": {"mural layering", "cyst", "mass"},
            "patient1.png": {"mural layering", "cyst"},
            "patient2.png": set(),
        }


def test_results_name_the_terms_until_the_lexicon_is_removed(cli, bundle, table, tmp_path):
    before, files = manifest(bundle), sorted(bundle.rglob("*"))
    (bundle / "manifest.json").chmod(0o640)
    path = table("patient0.png,стенка", "patient1.png,x;y", "patient2.png,")
    status, report, _ = cli("lexicon", bundle, path, "--device", "cpu", "--epsilon", 0.999)
    assert status == 0
    assert "x (1 image): cannot be separated from y" in report
    assert "Frequent words with no term" in report
    assert b"patient" not in manifest(bundle)
    assert json.loads(manifest(bundle))["format"] == 1
    assert (bundle / "manifest.json").stat().st_mode & 0o777 == 0o640

    with radedge.load(bundle, "cpu", words=32) as model:
        result = model(scan(0))
    leading = sorted(word.id for word in result.words if word.weight >= 0.001 * result.words[0].weight)
    assert len(leading) > 10
    assert stored(bundle) == {"rank": "contribution", "epsilon": 0.999, "terms": {"стенка": leading}}
    assert result.to_dict()["words"][0]["lexicon"] == "стенка"
    for ranking in result.rankings.values():
        assert {word.id: word.lexicon for word in ranking.words if word.lexicon} == dict.fromkeys(
            leading, "стенка"
        )

    assert cli("lexicon", bundle, "--remove")[0] == 0
    assert (manifest(bundle), sorted(bundle.rglob("*"))) == (before, files)


def test_a_word_keeps_its_term_only_if_that_holds_on_held_out_images(cli, bundle, table, tmp_path):
    with radedge.load(bundle, "cpu") as model:
        tops = [{word.id for word in model(scan(seed)).words if word.weight > 0} for seed in (0, 1)]
    assert tops[0] - tops[1]
    assert tops[0] & tops[1]
    rows = ["patient0.png,cyst,train"]
    for number in range(8):
        shutil.copy(tmp_path / f"patient{number % 2}.png", tmp_path / f"{number}.png")
        rows.append(f"{number}.png,{('cyst', 'mass')[number % 2]},val")
    status, report, _ = cli("lexicon", bundle, table(*rows, header="path,terms,split"), "--epsilon", 0.999)
    assert status == 0
    assert stored(bundle)["terms"] == {"cyst": sorted(tops[0] - tops[1])}
    assert "(4/4, 0/4)" in report


@pytest.mark.parametrize(
    ("counts", "holds"),
    [((4, 4, 0, 4), True), ((3, 4, 1, 4), False), ((0, 0, 0, 0), False), ((5, 5, 6, 40), False)],
)
def test_evidence_must_be_significant_and_mostly_right(counts, holds):
    assert Evidence(*counts).holds == holds


def test_bad_images_cost_only_themselves_and_a_cine_counts_once(cli, bundle, table, tmp_path):
    Image.new("L", (240, 180)).save(tmp_path / "blank.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "patient0.png").read_bytes()[:999])
    frames = [Image.fromarray(pixels) for pixels in (np.zeros_like(scan()), scan(1), scan(2))]
    frames[0].save(tmp_path / "cine.tif", save_all=True, append_images=frames[1:])
    path = table("blank.png,cyst", "cut.png,cyst", "cine.tif,mass")
    status, report, messages = cli("lexicon", bundle, path, "--rank", "gradient", "--epsilon", 0)
    assert status == 1
    for text in (
        "line 2: ",
        "blank.png: the analysed area is blank",
        "line 3: ",
        "1 ok, 2 failed",
        "--rank gradient",
    ):
        assert text in messages
    assert "cyst (0 images): all its images failed" in report
    with radedge.load(bundle, rank="gradient") as model:
        assert stored(bundle)["terms"] == {
            "mass": [max(map(model, frames[1:]), key=lambda r: r.suspicion).words[0].id]
        }


def test_a_lexicon_is_replaced_only_with_force_and_only_by_another(cli, bundle, table):
    plant(bundle, "damaged")
    status, _, messages = cli("lexicon", bundle, table("patient0.png,mass"))
    assert (status, stored(bundle)) == (2, "damaged")
    assert "--force" in messages
    status, _, messages = cli("lexicon", bundle, table("patient0.png,x;y"), "--force")
    assert (status, stored(bundle)) == (1, "damaged")
    assert "nothing was stored" in messages
    assert cli("lexicon", bundle, table("patient0.png,mass"), "--force")[0] == 0
    assert list(stored(bundle)["terms"]) == ["mass"]


@pytest.mark.parametrize(
    ("header", "row", "options", "message"),
    [
        ("path,label", "patient1.png,x", [], "line 1 lacks terms"),
        ("path,terms", "gone.png,x", [], "line 3: path is 'gone.png'"),
        ("path,terms", "patient1.png,x", ["--images", "elsewhere"], "no such file in elsewhere"),
        ("path,terms", "patient1.png,a\x07b", [], "line 3: terms is"),
        ("path,terms", "patient1.png,;", [], "no image has a term"),
        ("path,terms", "patient1.png,x", ["--epsilon", "nan"], "--epsilon is nan"),
        ("path,terms", "patient1.png,x", ["--remove"], "either a TABLE"),
        ("path,terms", "patient1.png,x", ["-o", "."], "it exists"),
    ],
)
def test_wrong_calls_are_refused_at_once(cli, bundle, table, no_inference, header, row, options, message):
    status, _, messages = cli("lexicon", bundle, table("patient0.png,", row, header=header), *options)
    assert status == 2
    assert message in messages


@pytest.mark.parametrize("kind", ["read-only", "installed"])
def test_a_bundle_that_is_not_ours_to_change_is_refused(cli, bundle, table, no_inference, kind, monkeypatch):
    name = bundle
    if kind == "installed":
        name = "planted"
        (info := bundle.with_name("planted-1.dist-info")).mkdir()
        (info / "METADATA").write_text("Name: planted\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[radedge.bundles]\nplanted = bundle\n")
        monkeypatch.syspath_prepend(bundle.parent)
    else:
        (bundle / "manifest.json").chmod(0o444)
    status, _, messages = cli("lexicon", name, table("patient0.png,x"))
    assert status == 2
    assert kind in messages
    assert "-o DIR" in messages


def test_a_copy_gets_the_lexicon_and_shares_the_originals_engines(cli, bundle, table, tmp_path):
    plant(bundle, STORED)
    (bundle / "manifest.json").chmod(0o444)
    copy = tmp_path / "new/copy"
    assert cli("lexicon", bundle, table("patient0.png,mass"), "-o", copy)[0] == 0
    assert (stored(bundle), list(stored(copy)["terms"])) == (STORED, ["mass"])
    # Compiled engines are cached by their graph's checksum.
    old, new = ([graph.sha256 for graph in Bundle.open(b).graphs("fp16").values()] for b in (bundle, copy))
    assert old == new


def test_a_failed_or_stale_write_changes_nothing(bundle, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    stale = Bundle.open(bundle)
    plant(bundle, STORED)
    before = manifest(bundle), sorted(bundle.parent.rglob("*"))
    with pytest.raises(UsageError, match="changed the bundle meanwhile"):
        rewrite(stale, stale.manifest, None)
    monkeypatch.setattr(os, "fsync", full)
    for copy in (None, bundle.with_name("copy")):
        with pytest.raises(UsageError, match="No space left"):
            rewrite(Bundle.open(bundle), stale.manifest, copy)
    assert (manifest(bundle), sorted(bundle.parent.rglob("*"))) == before


@pytest.mark.parametrize(
    "lexicon",
    [
        None,
        {},
        STORED | {"rank": "luck"},
        STORED | {"epsilon": "small"},
        *(STORED | {"terms": {"cyst": words}} for words in (3, [32], [-1], [True], ["3"])),
        *(STORED | {"terms": {term: [3]}} for term in (" ", "a\nb", "\ud800")),
    ],
)
def test_a_damaged_lexicon_is_a_bundle_error(bundle, lexicon):
    plant(bundle, lexicon)
    with pytest.raises(BundleError, match=r"manifest\.json: the lexicon is damaged.*--remove"):
        radedge.load(bundle)


def test_classify_records_the_lexicon_and_says_if_it_is_for_another_ranking(cli, bundle, table, tmp_path):
    plant(bundle, STORED)
    status, _, messages = cli("classify", bundle, tmp_path / "patient0.png", "-o", out := tmp_path / "out")
    assert status == 0
    assert "made with --rank gradient" in messages
    assert json.loads((out / "run.json").read_text())["settings"]["lexicon"] == STORED
    assert {word["lexicon"] for word in json.loads((out / "results.jsonl").read_text())["words"]} == {"cyst"}

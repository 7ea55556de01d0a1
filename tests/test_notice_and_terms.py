"""A bundle's own text, its notice and its terms, in results, pictures and reports."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import radedge
from radedge.bundle import Bundle
from radedge.bundle.rewrite import rewrite
from radedge.core.classes import Classes
from radedge.core.decision import Decision
from radedge.core.findings import Finding, Prototype, Screening
from radedge.core.geometry import Box
from radedge.outputs import drawing
from radedge.outputs.drawing import BACKGROUND, MARGIN, NOTICE, font, legible, wrap
from radedge.pipelines.dbt.pictures import draw_finding
from radedge.pipelines.radformer.pictures import draw
from support.models import scan

SHORT = "Demonstration weights, not for diagnosis."
LONG = " ".join([SHORT] * 8) + " " + "W" * 150


@pytest.fixture(scope="module")
def bundle(small_bundle, tmp_path_factory):
    plain = Bundle.open(small_bundle)
    return rewrite(plain, replace(plain.manifest, notice=SHORT), tmp_path_factory.mktemp("notice"))


@pytest.fixture(scope="module")
def result(bundle):
    with radedge.load(bundle, "cpu") as model:
        return model(scan())


def screening(provenance):
    box, odds = Box(40, 40, 120, 120), np.float32([0.2, 0.8])
    maps = np.arange(49, dtype=np.float32).reshape(1, 7, 7)
    lesion = ("benign", "cancer"), odds, odds, (Prototype(0, "cancer", 2, 1, box),), maps, scan(1, 224, 224)
    return Screening(None, provenance, 1, (180, 240), False, (Finding(*lesion, box, 0, (0, 1), 0.9, box),))


def with_terms(result, *terms):
    ranking = result.rankings[result.rank]
    named = replace(ranking, terms=dict(zip(ranking.ids.tolist(), terms, strict=False)))
    return replace(result, rankings={result.rank: named})


def test_results_carry_the_notice_outside_their_findings(result):
    noticed, plain = (screening(replace(result.provenance, notice=n)).to_dict() for n in (SHORT, ""))
    assert result.to_dict()["notice"] == noticed.pop("notice") == SHORT
    assert noticed == plain


@pytest.mark.parametrize("kind", ["ultrasound", "dbt"])
def test_pictures_show_the_whole_notice_and_lose_nothing_to_it(result, kind):
    def picture(notice):
        origin = replace(result.provenance, notice=notice)
        if kind == "dbt":
            return np.asarray(draw_finding(scan(), screening(origin), 0))
        return np.asarray(draw(scan(), replace(result, provenance=origin)))

    plain, ink = picture(""), []
    for notice in (SHORT, LONG):
        band, rest = np.split(picture(notice), [-len(plain)])
        assert np.array_equal(rest, plain)
        letters = (band != NOTICE).any(axis=2)
        assert letters.sum() == letters[4:-4, MARGIN - 2 : 2 - MARGIN].sum()
        ink.append(letters.sum())
    assert ink[1] > 8 * ink[0] > 0


@pytest.mark.parametrize("kind", ["ultrasound", "dbt"])
def test_a_picture_says_when_the_operating_point_overrules_the_model(result, kind, monkeypatch):
    def words_on(threshold):
        written, decision = [], Decision(threshold=threshold)
        monkeypatch.setattr(drawing, "write", lambda pen, place, text, *_, **__: written.append(text))
        if kind == "dbt":
            found = screening(result.provenance)
            finding = replace(found.findings[0], classes=Classes(("benign", "cancer"), None, decision))
            draw_finding(scan(), replace(found, findings=(finding,)), 0)
        else:
            logits = {"fusion": np.float32([0, 0, 2])}
            draw(scan(), replace(result, classes=Classes(result.classes, None, decision), logits=logits))
        return " ".join(written)

    assert "overrules" not in words_on(-5)
    assert f"overrules the model's {'cancer' if kind == 'dbt' else 'malignant'}" in words_on(5)


def test_bench_reports_the_notice(cli, bundle, tmp_path, quick_bench):
    Image.fromarray(scan()).save(image := tmp_path / "scan.png")
    status, table, _ = cli(
        "bench",
        bundle,
        image,
        "--runs",
        1,
        "--only",
        "radedge-openvino",
        "--device",
        "cpu",
        "--json",
        tmp_path / "b.json",
    )
    assert status == 0
    assert table.splitlines()[0] == json.loads((tmp_path / "b.json").read_text())["notice"] == SHORT


@pytest.mark.parametrize(
    "term", ["W" * 500, "loss of interface " * 20, "утолщение стенки " * 9, "壁肥厚" * 40]
)
def test_a_term_stays_in_its_caption(result, term):
    # A full caption on the fifth word fixes the layout.
    without, named = (
        np.asarray(draw(scan(), with_terms(result, first, "", "", "", "W" * 99))) for first in (".", term)
    )
    changed = (without != named).any(axis=2)
    x0, y0, x1, y1 = Image.fromarray(changed).getbbox()
    assert x1 - x0 <= 210
    for row in (y0 - 1, y1):  # So it reaches neither the tile above nor the one below.
        assert (named[row, x0:x1] == BACKGROUND).all()


def test_wrapping_keeps_every_letter_or_says_that_it_does_not():
    lines = wrap(LONG, font(15), 200)
    assert "".join(lines).replace(" ", "") == LONG.replace(" ", "")
    assert max(map(font(15).getlength, lines)) <= 200
    first, last = wrap(LONG, font(15), 200, 2)
    assert (first, last[-3:]) == (lines[0], "...")


def test_with_no_font_for_it_text_is_simplified_or_replaced(monkeypatch):
    monkeypatch.setattr(drawing, "SYSTEM_FONTS", ("no-such-font.ttf",))
    assert legible("Stěna \u2014 3\nmm 壁", 15, "other") == ("Stena - 3 mm ?", font(15))
    assert legible("壁肥厚", 15, "other") == ("other", font(15))

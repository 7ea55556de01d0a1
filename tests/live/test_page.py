"""The page in Chromium. Screenshots are left in each test's temporary folder."""

import base64
import io
import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import radedge
from radedge.core.geometry import Box
from radedge.live.sources import ENDED, Gap, open_source
from support.browser import Tab, chromium
from support.screens import NAME, screen, write
from support.shared import shared

MARKUP = '<img src=x onerror="alert(1)"> </td>&amp;'
TOKEN = "a-token-for-this-test"


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        yield Tab(browser, offline=False, viewport={"width": 1024, "height": 600}, has_touch=True)


@pytest.fixture
def visit(tab, start):
    """It leaves the page before the server stops."""
    yield tab.visit
    tab.page.goto("about:blank")


def reaches(page, state, frame=None):
    page.wait_for_selector(
        f"body[data-state={state}]" + f" #scan[data-frame='{frame}']" * (frame is not None)
    )


def canvas_of(page):
    data = page.evaluate("document.getElementById('scan').toDataURL()").partition(",")[2]
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(data))).convert("RGB")).astype(int)


def has_verdict(page):
    seen = {page.is_visible(part) for part in ("#label", "#classes", "#words", "#scan")}
    assert seen == {not page.is_visible("#gap")} == {page.is_enabled("#freeze")} == {page.is_enabled("#save")}
    return seen.pop()


def test_a_real_cine_is_watched_frozen_and_saved(start, visit, tab, model, tmp_path):
    path = shared("data/dicom/us_cine_ybr422_jpeg_acuson.dcm")
    rig, frames = start(open_source(str(path))), radedge.read(path)
    page = visit(rig.server.url)
    page.wait_for_selector("#figures:has-text('p99')")
    page.screenshot(path=tmp_path / "live.png")
    assert page.text_content("#state") == "Playback"
    assert page.inner_text("#notice") == model.provenance.notice
    assert canvas_of(page).shape[:2] == (frames.region.height, frames.region.width)
    assert path.stem not in page.content()
    assert page.evaluate("document.documentElement.scrollHeight <= innerHeight")
    assert all(
        min(each.bounding_box()[side] for side in ("width", "height")) >= 48
        for each in page.locator("button:visible").all()
    )
    assert np.asarray(Image.open(tmp_path / "live.png").convert("L")).mean() < 64

    for width, height in [(800, 480), (600, 1024), (1024, 600)]:
        page.set_viewport_size({"width": width, "height": height})
        assert page.eval_on_selector("aside", "side => side.scrollHeight <= side.clientHeight"), width

    # In one turn of the page's loop, so that no frame comes between.
    on_screen = page.evaluate("freeze.click(), Number(scan.dataset.frame)")
    reaches(page, "frozen", on_screen)
    page.tap("#save")
    folder = rig.output / page.wait_for_selector("#outcome:has-text('Saved')").inner_text().split()[-1]
    page.screenshot(path=tmp_path / "frozen.png")
    line, expected = json.loads((folder / "results.jsonl").read_text()), model(frames[on_screen])
    assert line.items() >= json.loads(json.dumps(expected.to_dict())).items()
    assert page.inner_text("#label") == expected.label
    assert page.locator("#words td:first-child").all_inner_texts() == [f"Word {w.id}" for w in expected.words]
    assert np.abs(canvas_of(page) - np.asarray(Image.open(folder / line["picture"]))).mean() < 2
    page.tap("#freeze")
    reaches(page, "live")
    assert not tab.errors
    assert all(request.startswith(rig.server.url) for request in tab.requests)


def test_the_overlay_lies_on_its_own_frame(start, visit, scans):
    rig = start(region=Box(30, 50, 510, 450))
    page, boxes = visit(rig.server.url), set()
    for number, scan in enumerate([scans["benign"], scans["malignant"], scans["malignant"][:, ::-1]]):
        result = rig.feed(np.pad(scan, ((50, 0), (30, 0), (0, 0)))).result
        reaches(page, "live", number)
        canvas, roi = canvas_of(page), result.roi.box.shifted(-30, -50)
        rows, columns = np.nonzero((canvas == (255, 214, 64)).all(axis=2))
        assert (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1) == pytest.approx(roi, abs=1)
        assert np.abs(canvas - scan)[:, :30].mean() < 3  # Beside the analysed area.
        # Over grey, red less blue is the map's doing: there at its hottest cell, and not at its coldest.
        tint = (canvas[..., 0] - canvas[..., 2])[result.analysed_area.shifted(-30, -50).slices][
            28::57, 28::57
        ]
        assert tint.flat[result.heat_map.argmax()] > 30 > tint.flat[result.heat_map.argmin()]
        boxes.add(roi)
    assert len(boxes) == 3

    page.tap("#heat")
    rig.feed(np.pad(scans["benign"], ((50, 0), (30, 0), (0, 0))))
    reaches(page, "live", 3)
    assert np.median(np.abs(canvas_of(page) - scans["benign"])) <= 2
    box = page.locator("#scan").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] - 5, box["y"] + box["height"] + 5)
    page.mouse.up()
    size, region = page.inner_text("#pick").split()[1::2]
    assert (size, list(map(int, region.split(",")))) == ("510x450", pytest.approx([30, 250, 270, 450], abs=1))


def test_a_region_is_dragged_out_on_the_whole_screen_when_asked(start, visit, scans, tmp_path):
    rig, wide = start(), np.hstack([scans["malignant"], scans["malignant"][:, :-300:-1]])
    pixels, box, _ = screen(np.random.default_rng(0), wide, size=(1280, 720))
    page = visit(rig.server.url)
    rig.feed(pixels)
    reaches(page, "live")
    assert canvas_of(page).shape[:2] == (box.height, box.width)
    assert page.inner_text("#covered") == "Covered by 3 windows"
    page.screenshot(path=tmp_path / "wide.png")
    page.tap("#whole")
    reaches(page, "screen")
    assert not page.is_visible("#label")
    assert not page.is_enabled("#save")
    place = page.locator("#scan").bounding_box()
    page.mouse.move(place["x"] + place["width"] / 2, place["y"] + place["height"] / 2)
    page.mouse.down()
    page.mouse.move(place["x"] - 5, place["y"] - 5)
    page.mouse.up()
    page.screenshot(path=tmp_path / "screen.png")
    size, region = page.inner_text("#pick").split()[1::2]
    assert size == "1280x720"
    assert list(map(int, region.split(","))) == pytest.approx([0, 0, 640, 360], abs=2)
    page.tap("#freeze")
    reaches(page, "live")


def test_no_verdict_outlives_its_frame(start, visit, scans, tmp_path):
    rig = start()
    page = visit(rig.server.url)
    blank = np.zeros((400, 480, 3), np.uint8)
    write(menu := blank.copy(), NAME, 10, 60, 14)
    for cause, state in (
        (blank, "blank"),
        (menu, "declined"),
        (Gap("lost", "Unplugged."), "lost"),
        (ENDED, "ended"),
    ):
        rig.feed(scans["normal"])
        reaches(page, "live")
        assert has_verdict(page)
        gap = rig.feed(cause)
        reaches(page, state)
        assert not has_verdict(page)
        assert page.inner_text("#reason").lower() == gap.reason.lower()
    page.screenshot(path=tmp_path / "ended.png")

    # The server falls silent after one more frame, so only the page's own clock can take it down.
    rig.feed(scans["normal"])
    message, held = rig.post("/next")[1] | {"life": 1.5}, []
    page.route(
        "**/next", lambda route: held.append(route) or (len(held) == 1 and route.fulfill(json=message))
    )
    reaches(page, "stalled")
    assert not has_verdict(page)
    page.unroute_all(behavior="ignoreErrors")


def test_a_bundle_s_text_stays_text_and_a_token_opens_the_page(start, visit, model, scans, monkeypatch):
    def classify(frame):
        result = model(frame)
        ranking = replace(result.rankings[result.rank], terms={result.words[0].id: MARKUP})
        return replace(
            result, classes=tuple(MARKUP + name for name in result.classes), rankings={result.rank: ranking}
        )

    monkeypatch.setattr(model, "provenance", replace(model.provenance, notice=MARKUP, bundle_name=MARKUP))
    rig = start(classify=classify, token=TOKEN)
    rig.feed(scans["benign"])
    page = visit(rig.server.url)
    reaches(page, "refused")
    assert "#token=" in page.inner_text("#reason")
    visit(f"{rig.server.url}#token={TOKEN}")
    reaches(page, "live")
    assert page.url == rig.server.url
    page.tap("#freeze")
    reaches(page, "frozen")
    for part in ("#notice", "#provenance", "#label", "#classes", "#words", "#heads"):
        assert MARKUP in page.text_content(part)
    assert page.locator("img").count() == 0

    rig.output.write_text("In the way.")
    page.tap("#save")
    assert page.wait_for_selector("#outcome.failed").inner_text().startswith("Not saved.")

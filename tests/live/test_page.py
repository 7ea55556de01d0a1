"""The page in Chromium. Screenshots are left in each test's temporary folder."""

import base64
import io
import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image

import radedge
from radedge.core.classes import Classes
from radedge.core.decision import Decision
from radedge.core.geometry import Box
from radedge.live.sources import ENDED, Gap, open_source
from support.browser import Tab, chromium
from support.screens import NAME, screen, write
from support.shared import shared

MARKUP = '<img src=x onerror="alert(1)"> </td>&amp;'
TOKEN = "a-token-for-this-test"
SCREENS = [{"width": width, "height": height} for width, height in ((1024, 600), (1920, 1080), (800, 1280))]
BOUNCE = 550  # Milliseconds, after which a second press is no double tap.
ROI = (255, 214, 64)


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        yield Tab(browser, offline=False, viewport=SCREENS[0], has_touch=True)


@pytest.fixture
def visit(tab, start):
    """It leaves the page before the server stops."""
    yield tab.visit
    tab.page.goto("about:blank")
    tab.page.set_viewport_size(SCREENS[0])


def reaches(page, state, frame=None):
    page.wait_for_selector(
        f"body[data-state={state}]" + f" #scan[data-frame='{frame}']" * (frame is not None)
    )


def canvas_of(page):
    data = page.evaluate("document.getElementById('scan').toDataURL()").partition(",")[2]
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(data))).convert("RGB")).astype(int)


def has_verdict(page):
    seen = {page.is_visible(part) for part in ("#label", "#classes", "#scan")}
    seen |= {not page.is_visible("#gap"), page.is_enabled("#freeze"), page.is_enabled("#save")}
    assert len(seen) == 1
    return seen.pop()


def saved(rig, page):
    folder = rig.output / page.wait_for_selector("#outcome:has-text('Saved')").inner_text().split()[-1]
    return json.loads((folder / "results.jsonl").read_text())


def check_fit(page, path):
    """Nothing is hidden, small or glaring."""
    page.screenshot(path=path)
    assert page.evaluate("document.documentElement.scrollHeight <= innerHeight")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.eval_on_selector("aside", "side => side.scrollHeight <= side.clientHeight")
    sizes = "nodes => nodes.map(node => parseFloat(getComputedStyle(node).fontSize))"
    assert min(page.eval_on_selector_all("body *", sizes)) >= 14
    sides = "nodes => nodes.map(node => Math.min(node.offsetWidth, node.offsetHeight))"
    assert min(page.eval_on_selector_all("button:visible", sides)) >= 44
    levels, scan = np.array(Image.open(path).convert("L")), page.locator("#scan").bounding_box()
    levels[int(scan["y"]) :, int(scan["x"]) :][: int(scan["height"]) + 1, : int(scan["width"]) + 1] = 0
    assert cv2.blur(levels, (60, 24)).max() < 128


def test_a_real_cine_is_watched_and_what_is_seen_is_saved(start, visit, tab, model, tmp_path):
    path = shared("data/dicom/us_cine_ybr422_jpeg_acuson.dcm")
    rig, frames = start(open_source(str(path))), radedge.read(path)
    page = visit(f"{rig.server.url}?kiosk=1")
    page.wait_for_selector("#figures:has-text('p99')")
    page.screenshot(path=tmp_path / "live.png")
    assert page.text_content("#state") == "Playback"
    assert page.inner_text("#notice") == model.provenance.notice
    assert canvas_of(page).shape[:2] == (frames.region.height, frames.region.width)
    assert path.stem not in page.content()

    # In one turn of the page's loop, so that no frame comes between.
    press = "() => document.body.dataset.state === 'live' && (save.click(), label.textContent)"
    on_screen = page.wait_for_function(press).json_value()
    line = saved(rig, page)
    reaches(page, "frozen", line["frame"])
    assert line.items() >= json.loads(json.dumps(model(frames[line["frame"]]).to_dict())).items()
    assert page.inner_text("#label") == line["label"] == on_screen
    assert not tab.errors
    assert all(request.startswith(rig.server.url) for request in tab.requests)


@pytest.mark.parametrize("size", SCREENS, ids=lambda size: "{width}x{height}".format(**size))
def test_freeze_keeps_the_scan_s_size_and_shows_every_word(start, visit, model, scans, tmp_path, size):
    def classify(frame):
        result = model(frame)
        terms = {word.id: f"irregular margin {word.id}" for word in result.words[5:9]}
        return replace(result, rankings={result.rank: replace(result.rankings[result.rank], terms=terms)})

    rig = start(classify=classify)
    page = visit(rig.server.url)
    page.set_viewport_size(size)
    words = rig.feed(scans["malignant"]).verdict.result.words
    reaches(page, "live")
    check_fit(page, tmp_path / "live.png")
    places = [page.locator(part).bounding_box() for part in ("#scan", "#freeze", "#save")]
    page.tap("#freeze")
    reaches(page, "frozen")
    check_fit(page, tmp_path / "frozen.png")
    assert [page.locator(part).bounding_box() for part in ("#scan", "#freeze", "#save")] == places
    assert places[0]["height"] >= 450
    names = page.locator("#reasons button").all_inner_texts()
    assert len(names) == len(words)
    assert names[:4] == [word.lexicon for word in words[5:9]]
    whole = canvas_of(page)
    page.tap("#reasons button:last-child")
    assert np.abs(canvas_of(page) - whole).mean() > 1
    assert "gate" not in page.inner_text("body")
    page.tap("#details")
    assert "gate: " in page.inner_text("#facts")
    assert all(f"{word.id}\u00a0(" in page.inner_text("#facts") for word in words)
    check_fit(page, tmp_path / "details.png")


def test_the_overlay_lies_on_its_own_frame_and_a_normal_scan_has_none(start, visit, scans):
    rig = start(region=Box(30, 50, 510, 450))
    page, boxes = visit(rig.server.url), set()

    def shown(scan):
        view = rig.feed(np.pad(scan, ((50, 0), (30, 0), (0, 0))))
        reaches(page, "live", view.scan.frame.index)
        return view.verdict.result, canvas_of(page)

    for scan in (scans["benign"], scans["malignant"], scans["malignant"][:, ::-1]):
        result, canvas = shown(scan)
        roi = result.roi.box.shifted(-30, -50)
        rows, columns = np.nonzero((canvas == ROI).all(axis=2))
        assert (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1) == pytest.approx(roi, abs=1)
        assert np.abs(canvas - scan)[:, :30].mean() < 3  # Beside the analysed area.
        # Over grey, red less blue is the map's doing: there at its hottest cell, and not at its coldest.
        area = canvas[result.analysed_area.shifted(-30, -50).slices]
        tint = (area[..., 0] - area[..., 2])[28::57, 28::57]
        assert tint.flat[result.heat_map.argmax()] > 30 > tint.flat[result.heat_map.argmin()]
        boxes.add(roi)
    assert len(boxes) == 3

    assert shown(scans["normal"])[0].label == "normal"
    for state in ("live", "frozen"):
        reaches(page, state)
        assert np.ptp(canvas_of(page), axis=2).max() < 24  # No colour.
        assert page.inner_text("#reasons") == ""
        assert not page.is_visible("#roi")
        page.tap("#freeze")
        page.wait_for_timeout(BOUNCE)
    shown(scans["benign"])
    page.tap("#overlay")
    assert np.abs(canvas_of(page) - scans["benign"]).mean() < 3


def test_a_double_tap_freezes_once_and_keys_do_everything(start, visit, scans):
    rig = start()
    page = visit(rig.server.url)
    rig.feed(scans["benign"])
    reaches(page, "live")
    page.evaluate("for (const tap of [1, 2]) freeze.dispatchEvent(new PointerEvent('pointerdown'))")
    page.wait_for_timeout(BOUNCE)
    reaches(page, "frozen")
    for keys, focused in ((["Tab", "Enter"], "save"), (["Shift+Tab", "Space"], "freeze")):
        for key in keys:
            page.keyboard.press(key)
        page.wait_for_selector("#outcome:has-text('Saved')" if focused == "save" else "[data-state=live]")
        assert page.evaluate("document.activeElement.id") == focused
    page.wait_for_timeout(BOUNCE)
    page.keyboard.press("f")
    reaches(page, "frozen")
    page.focus("#reasons button")
    page.wait_for_timeout(BOUNCE)
    page.keyboard.press("Escape")
    reaches(page, "live")
    assert page.evaluate("document.activeElement.id") == "freeze"


def test_the_scan_area_is_seen_while_it_is_dragged_out_and_applies_at_once(start, visit, scans, tmp_path):
    rig, wide = start(), np.hstack([scans["malignant"], scans["malignant"][:, :-300:-1]])
    pixels, found, _ = screen(np.random.default_rng(0), wide, size=(1280, 720))
    page = visit(rig.server.url)
    rig.feed(pixels)
    reaches(page, "live")
    page.tap("#details")
    page.tap("#area")
    reaches(page, "screen")
    assert not page.is_visible("#label")
    assert not page.is_visible("#save")
    place, finger = page.locator("#scan").bounding_box(), page.context.new_cdp_session(page)
    scale = place["width"] / 1280

    def touch(kind, *point):
        points = [{"x": place["x"] + point[0] * scale, "y": place["y"] + point[1] * scale}] if point else []
        finger.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
        page.evaluate("new Promise(requestAnimationFrame)")

    def outlined():
        x, y, width, height = page.locator("#box").bounding_box().values()
        return np.subtract([x, y, x + width, y + height], [place["x"], place["y"]] * 2) / scale

    assert outlined() == pytest.approx(list(found), abs=1)
    # It starts on the old corner, as a user's will.
    wanted = Box(found.x0 + 20, found.y0 + 20, found.x1 - 200, found.y1 - 10)
    touch("Start", *wanted[:2])
    touch("Move", *wanted[2:])
    check_fit(page, tmp_path / "dragging.png")
    assert outlined() == pytest.approx(list(wanted), abs=2)
    touch("End")
    page.wait_for_selector("#outcome:has-text('will be kept')")
    (chosen,) = rig.feed(pixels).scan.panes
    assert chosen == pytest.approx(list(wanted), abs=2)

    touch("Start", chosen.x1 - 20, chosen.y1 - 20)
    touch("Move", chosen.x1 + 40, chosen.y1 - 20)
    touch("End")
    assert outlined() == pytest.approx(list(chosen._replace(x1=chosen.x1 + 60)), abs=2)
    chosen = Box(*outlined().round().astype(int).tolist())
    page.locator("#box button").first.press("ArrowUp")
    page.wait_for_selector(f"#pick:has-text('--size 1280x720 --region {chosen.x0},{chosen.y0 - 4},')")
    page.keyboard.press("Escape")  # The details are out of sight, so it is not they that close.
    page.wait_for_selector("body:not([data-state=screen])")
    page.tap("#details")
    assert rig.feed(pixels).scan.panes == (chosen._replace(y0=chosen.y0 - 4),)
    page.wait_for_selector("#hand")
    page.wait_for_timeout(BOUNCE)
    page.keyboard.press("a")
    page.tap("#automatic")
    page.wait_for_selector("#outcome:has-text('automatic again')")
    assert rig.feed(pixels).scan.panes == (found,)


def test_a_stream_that_sticks_shows_a_menu_and_changes_its_size(start, visit, camera, sweeps, tmp_path):
    moving, (box, *_), _ = zip(
        *(screen(np.random.default_rng(0), scan, size=(960, 600)) for scan in sweeps["benign"]), strict=True
    )
    camera.rate = 10
    camera.play(moving)
    rig = start(open_source(camera.address), region=box)
    page = visit(rig.server.url)
    reaches(page, "live")
    assert page.inner_text("#label") == "benign"
    assert not page.is_visible("#warning")

    camera.play(moving[:1] * 12, g="5", crf="30")
    page.wait_for_selector("#warning")
    check_fit(page, tmp_path / "stuck.png")
    assert page.text_content("#state") == "Stuck picture"
    page.tap("#save")
    assert saved(rig, page)["notes"] == [page.inner_text("#warning")]
    assert page.is_visible("#warning")
    page.tap("#freeze")

    (menu := moving[0].copy())[box.slices] = 40
    write(menu, NAME, box.x0 + 20, box.y0 + 60, 14)
    for frames, state in (([menu], "declined"), ([cv2.resize(moving[0], (1024, 768))], "unusable")):
        camera.play(frames)
        reaches(page, state)
        page.screenshot(path=tmp_path / f"{state}.png")
        assert not has_verdict(page)
    assert "is 1024×768, not 960×600" in page.inner_text("#reason")


def test_no_verdict_outlives_its_frame(start, visit, held, scans, tmp_path):
    rig = start(classify=held)
    page = visit(rig.server.url)
    blank = np.zeros((400, 480, 3), np.uint8)
    for cause, state in ((blank, "blank"), (Gap("lost", "Unplugged."), "lost"), (ENDED, "ended")):
        rig.feed(scans["normal"])
        reaches(page, "live")
        assert has_verdict(page)
        gap = rig.feed(cause)
        reaches(page, state)
        assert not has_verdict(page)
        assert page.inner_text("#reason").lower() == gap.reason.lower()

    # The picture goes on to another scene, and the model has yet to answer.
    rig.feed(scans["malignant"])
    reaches(page, "live")
    held.go.clear()
    for _ in range(2):
        rig.source.offer(scans["normal"])
    reaches(page, "analysing")
    page.screenshot(path=tmp_path / "analysing.png")
    assert not page.is_visible("#label")
    assert np.abs(canvas_of(page) - scans["normal"]).mean() < 3
    held.go.set()
    reaches(page, "live")

    # The server falls silent after one more frame, so only the page's own clock can take it down.
    message, asked = rig.post("/next")[1] | {"life": 2}, []
    message["verdict"]["life"] = 1
    page.route(
        "**/next", lambda route: asked.append(route) or (len(asked) == 1 and route.fulfill(json=message))
    )
    reaches(page, "late")
    assert not page.is_visible("#label")
    reaches(page, "stalled")
    assert not has_verdict(page)
    page.unroute_all(behavior="ignoreErrors")


def test_the_label_follows_the_operating_point_which_is_shown(start, visit, model, scans):
    def classify(frame):
        result = model(frame)
        classes = Classes(result.classes, decision=Decision(threshold=-2.0))
        return replace(result, classes=classes, logits=dict(result.logits, fusion=np.float32([-9, 1, 0])))

    rig = start(classify=classify)
    rig.feed(scans["benign"])
    reaches(page := visit(rig.server.url), "live")
    assert page.inner_text("#label") == "malignant"
    assert page.inner_text("#classes").split()[-2:] == ["malignant", "27%"]
    assert "malignant from 12%" in page.inner_text("#basis")


def test_a_bundle_s_text_stays_text_and_a_token_opens_the_page(start, visit, model, scans, monkeypatch):
    def classify(frame):
        result = model(frame)
        ranking = replace(result.rankings[result.rank], terms={result.words[0].id: MARKUP})
        return replace(
            result,
            classes=Classes([MARKUP + name for name in result.classes], MARKUP + result.classes[-1]),
            rankings={result.rank: ranking},
        )

    monkeypatch.setattr(model, "provenance", replace(model.provenance, notice=MARKUP, bundle_name=MARKUP))
    rig = start(classify=classify, token=TOKEN)
    rig.feed(scans["benign"])
    page = visit(rig.server.url)
    reaches(page, "refused")
    assert page.inner_text("#reason").startswith("A token is needed. Open this page with #token=")
    visit(f"{rig.server.url}#token=é{TOKEN}")
    page.wait_for_selector("#reason:has-text('The token is wrong.')")
    visit(f"{rig.server.url}#token={TOKEN}")
    reaches(page, "live")
    assert page.url == rig.server.url
    page.tap("#freeze")
    reaches(page, "frozen")
    page.tap("#details")
    for part in ("#notice", "#label", "#classes", "#reasons", "#rows"):
        assert MARKUP in page.text_content(part)
    assert page.locator("img").count() == 0

    rig.output.write_text("In the way.")
    page.tap("#save")
    assert page.wait_for_selector("#outcome.failed").inner_text().startswith("Not saved.")

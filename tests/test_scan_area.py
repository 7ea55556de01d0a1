"""Finding the scan on a screen, telling tissue from graphics, and taking tints off."""

import cv2
import numpy as np
import pytest
from PIL import Image

from radedge.core import scan_area
from radedge.core.geometry import Box
from radedge.core.scan_area import PaneTracker, find_panes
from radedge.core.tissue import untinted, why_not_a_scan
from radedge.phantoms import ultrasound
from support.screens import NAME, THEMES, background, fan, jpeg, noisy, rgb, screen, write
from support.shared import shared

LEVELS = np.arange(256)[:, None]
TINTS = {
    "sepia": LEVELS * (1, 0.8, 0.55),
    "blue": LEVELS * (0.6, 0.8, 1),
    "paling to white": 255 * (LEVELS / 255) ** np.array([0.85, 1, 1.35]),
}
SPOILT = {
    "jpeg": lambda random, pixels: jpeg(pixels, 70),
    "noise": noisy,
    "blur": lambda random, pixels: jpeg(cv2.GaussianBlur(pixels, (0, 0), 1.2), 85),
}


@pytest.fixture(scope="module")
def sweep():
    return [pixels for pixels, _ in ultrasound.sweep(np.random.default_rng(1), "malignant", 12)]


@pytest.fixture(scope="module")
def scans():
    random = np.random.default_rng(0)
    return [ultrasound.sweep(random, label)[0][0] for label in ultrasound.LABELS * 2]


def distance(found, wanted):
    assert len(found) == len(wanted)
    return np.abs(np.subtract(found, wanted)).max()


def tinted(scan, tint):
    return TINTS[tint].round().astype(np.uint8)[scan]


def card(colour, text, letters, lines=1):
    pixels = np.full((480, 640, 3), colour, np.uint8)
    for line in range(lines):
        write(pixels, text, 20, (240 if lines == 1 else 20) + line * letters * 8 // 5, letters)
    return pixels


def test_a_scan_is_left_whole_however_dark_smooth_or_compressed(scans):
    for scan in scans:
        shadowed = (scan * np.linspace(1.3, -0.6, len(scan)).clip(0, 1)[:, None]).astype(np.uint8)
        enlarged = cv2.resize(scan[::3, ::3], None, fx=6, fy=6)
        for pixels in (scan, rgb(scan), scan // 6, shadowed, enlarged, jpeg(scan, 30), tinted(scan, "sepia")):
            assert find_panes(pixels) == (Box.whole(pixels.shape),)


def test_a_border_of_any_width_and_level_is_removed_to_the_pixel(scans):
    random = np.random.default_rng(0)
    for scan in scans * 6:
        left, top, right, bottom = (2 ** random.uniform(0, 8, 4)).astype(int).tolist()
        level = random.choice([0, 0, 16, 128, 255])
        pixels = np.pad(scan, ((top, bottom), (left, right)), constant_values=level)
        assert find_panes(pixels) == (Box.whole(scan.shape).shifted(left, top),)


@pytest.mark.parametrize("theme", THEMES)
def test_a_scan_on_a_screen_is_found_to_the_pixel_and_nearly_so_in_poor_video(scans, theme):
    random = np.random.default_rng(THEMES.index(theme))
    for scan, spoil in zip(scans, SPOILT.values(), strict=False):
        pixels, box, name = screen(random, scan, theme)
        assert find_panes(pixels) == (box,)
        found = find_panes(spoil(random, pixels))
        assert distance(found, [box]) <= 8
        assert not found[0].shared_area(name)


def test_a_black_far_field_belongs_to_the_scan_if_the_screen_is_blacker(scans):
    scan = (scans[0] * np.linspace(2, -1, 400).clip(0, 1)[:, None]).astype(np.uint8).clip(1)
    assert find_panes(np.pad(scan, 50)) == (Box(50, 50, 530, 450),)


@pytest.mark.parametrize("apex", [0, 0.3, 0.8])
def test_a_fan_is_found_without_the_name_above_it(scans, apex):
    random = np.random.default_rng(2)
    for scan in scans[:4]:
        pixels, box, name = screen(random, fan(scan, apex))
        for version in (pixels, jpeg(pixels)):
            (found,) = find_panes(version)
            assert found.iou(box) > 0.85
            assert not found.shared_area(name)


@pytest.mark.parametrize("gap", [0, 2, 30])
@pytest.mark.parametrize("axis", [0, 1], ids=["stacked", "side by side"])
def test_a_dual_view_has_two_panes(scans, axis, gap):
    first = Box.whole(scans[0].shape)
    second = first.shifted(first.width + gap, 0) if axis else first.shifted(0, first.height + gap)
    both = np.zeros((second.y1, second.x1), np.uint8)
    both[first.slices], both[second.slices] = scans[1:3]
    assert distance(find_panes(both), [first, second]) <= 2
    pixels, box, _ = screen(np.random.default_rng(gap), both)
    assert distance(find_panes(pixels), [first.shifted(*box[:2]), second.shifted(*box[:2])]) <= 2


def test_a_much_smaller_second_pane_is_kept(scans):
    pixels = np.zeros((500, 1100), np.uint8)
    pixels[:, :800], pixels[90:410, 860:] = cv2.resize(scans[0], (800, 500)), scans[2][:320, 120:360]
    assert find_panes(np.pad(pixels, (0, 9))) == (Box(0, 0, 800, 500), Box(860, 90, 1100, 410))


@pytest.mark.parametrize(("x", "y", "height"), [(860, 90, 150), (100, 560, 280)], ids=["beside", "below"])
def test_a_second_pane_of_half_the_width_is_kept(scans, x, y, height):
    pixels, second = np.zeros((900, 1400), np.uint8), Box(x, y, x + 440, y + height)
    pixels[20:520, 20:820], pixels[second.slices] = cv2.resize(scans[0], (800, 500)), scans[2][:height, :440]
    assert find_panes(pixels) == (Box(20, 20, 820, 520), second)


def shaded(scan, x0, x1, top=0):
    """With the soft-edged, black shadow of a cancer."""
    light = np.ones(scan.shape, np.float32)
    light[top:, x0:x1] = 0
    return (scan * cv2.GaussianBlur(light, (0, 0), 5)).astype(np.uint8)


def test_a_shadow_from_the_skin_down_does_not_part_a_scan(scans):
    for seed, scan in enumerate(scans):
        pixels, box, _ = screen(np.random.default_rng(seed), shaded(scan, 190, 290))
        assert distance(find_panes(pixels), [box]) <= 2


def test_two_fans_are_not_taken_for_the_sides_of_a_shadow(scans):
    one = fan(scans[0], 0.8)
    assert len(find_panes(np.hstack([one, np.zeros((len(one), 10), np.uint8), one]))) == 2


def test_faint_tissue_beside_a_wide_shadow_gives_the_scan_its_depth(scans):
    light = cv2.ellipse(np.ones(scans[0].shape, np.float32), (300, 400), (200, 180), 0, 0, 360, 0, -1)
    scan = (scans[0] * cv2.GaussianBlur(light, (0, 0), 5)).astype(np.uint8)
    scan[:, :130] = cv2.blur(scan, (25, 25))[:, :130] // 3
    assert find_panes(np.pad(scan, 60))[0].height > 0.9 * len(scan)


def test_a_doppler_box_and_a_vessel_do_not_part_a_scan(scans):
    boxed = cv2.rectangle(rgb(scans[0]), (240, 4), (470, 200), (0, 255, 0), 2)
    crossed = cv2.line(scans[0].copy(), (0, 190), (480, 205), 0, 50)
    for scan in (boxed, crossed):
        pixels, box, _ = screen(np.random.default_rng(0), scan)
        assert find_panes(pixels) == (box,)


def test_a_trace_is_left_out_though_larger_than_the_scan(scans):
    pixels = np.zeros((768, 1024), np.uint8)
    pixels[60:340, 340:680] = scans[0][:280, :340]
    pixels[400:720, 40:1000] = cv2.resize(scans[1][:, :60], (960, 320))
    assert find_panes(pixels) == (Box(340, 60, 680, 340),)


def test_any_array_gives_boxes_inside_it(scans):
    random = np.random.default_rng(0)
    pixels = screen(random, scans[0], "grey")[0]
    for _ in range(150):
        (y0, y1), (x0, x1) = (np.sort(random.choice(side, 2, replace=False)) for side in pixels.shape[:2])
        part = pixels[y0:y1, x0:x1][:: random.choice([1, -1, 3]), :: random.choice([1, -1, 5])]
        assert all(box.within(part.shape[:2]) == box and box.area for box in find_panes(part))
        assert untinted(part).shape[:2] == part.shape[:2]


def test_what_is_not_a_scan_has_a_reason_and_no_pane(scans):
    random = np.random.default_rng(0)
    bars = np.uint8([(192, 192, 192), (192, 192, 0), (0, 192, 192), (0, 192, 0), (192, 0, 0), (0, 0, 192)])
    drawn = [
        card((0, 0, 160), "NO SIGNAL", 60),
        card(0, "LT BREAST", 20),
        card(40, NAME * 2, 12, lines=30),
        bars[None].repeat(480, 0).repeat(107, 1),
        background("gradient", 640, 480),
    ]
    for pixels in drawn:
        assert "no tissue" in why_not_a_scan(pixels)
        for version in (pixels, *(spoil(random, pixels) for spoil in SPOILT.values())):
            assert why_not_a_scan(version)
            assert find_panes(version) == ()
    for top in (6, 256):
        assert "noise" in why_not_a_scan(random.integers(0, top, (480, 640), np.uint8))
    assert "6×6" in why_not_a_scan(scans[0][:6, :6])
    assert "photograph" in why_not_a_scan(np.dstack(scans[:3]))


@pytest.mark.parametrize("tint", TINTS)
def test_a_tint_is_taken_off_and_doppler_is_not(scans, tint):
    for scan in scans[:3]:
        pixels = tinted(scan, tint)
        assert np.abs(untinted(pixels) - scan.astype(int)).mean() < 2
        assert np.abs(untinted(jpeg(pixels, 90)) - scan.astype(int)).mean() < 4
        plain = rgb(scan)
        for each in (pixels, plain):
            each[100:160, 100:220] = (230, 20, 10)
        assert untinted(scan) is scan
        assert untinted(plain) is plain
        assert np.abs(untinted(pixels) - plain.astype(int)).mean() < 2
        assert why_not_a_scan(plain) is None


def test_the_tracker_holds_still_and_seldom_searches(sweep, monkeypatch):
    searches, find = [], scan_area._find
    monkeypatch.setattr(scan_area, "_find", lambda pixels: searches.append(1) or find(pixels))
    for shape in (lambda scan: scan, lambda scan: fan(scan, 0.4)):
        tracker = PaneTracker()
        (pixels, box, _), frames = screen(np.random.default_rng(0), shape(sweep[0])), []
        for scan in sweep:
            pixels[box.slices] = rgb(shape(scan))
            frames.append(jpeg(pixels, 85))
        assert len({tracker.update(pixels) for pixels in frames * 2}) == 1
    assert len(searches) <= 8


def test_the_tracker_keeps_its_box_while_the_far_field_is_dark(sweep):
    tracker, lifted = PaneTracker(), (sweep[1] * np.linspace(2, -2, 400).clip(0, 1)[:, None]).astype(np.uint8)
    pixels, box, _ = screen(np.random.default_rng(0), sweep[0])
    assert tracker.update(pixels) == (box,)
    pixels[box.slices] = rgb(lifted)
    assert {tracker.update(pixels) for _ in range(50)} == {(box,)}
    write(pixels, NAME[:24], box.x0 + 10, box.y1 - 40, 16)
    assert tracker.update(pixels)[0].y1 < box.y1 - 56


def test_the_tracker_follows_any_change_of_layout_at_once(scans):
    random, tracker = np.random.default_rng(0), PaneTracker()
    for step in range(24):
        scan = cv2.resize(scans[step % 6], random.integers(300, 520, 2).tolist())
        pixels, box, _ = screen(random, scan, size=(1024, 768) if step % 5 else (1280, 720))
        assert distance(tracker.update(pixels), [box]) <= 3
        if step % 4 == 0:
            pixels[box.slices] = 0
            write(pixels, NAME, box.x0, box.y0 + 90, 20)
            assert tracker.update(pixels) == ()


def test_a_banner_that_drops_over_the_scan_is_left_out_at_once(scans):
    tracker = PaneTracker()
    pixels, box, _ = screen(np.random.default_rng(0), scans[0])
    tracker.update(pixels)
    pixels[box.y0 : box.y0 + 30, box.x0 : box.x1] = (20, 40, 90)
    write(pixels, NAME[:24], box.x0 + 10, box.y0 + 22, 14)
    assert tracker.update(pixels) == (box._replace(y0=box.y0 + 30),)


@pytest.mark.parametrize("folder", ["ultrasound", "breast"])
def test_real_scans_are_left_whole_and_found_again_on_a_screen(folder):
    for path in sorted(shared(f"data/{folder}").rglob("*.png"))[::6]:
        scan = np.asarray(Image.open(path))
        (alone,), (bordered,) = find_panes(scan), find_panes(np.pad(scan, 100))
        assert alone.iou(Box.whole(scan.shape)) > 0.97, path.name
        assert bordered.shifted(-100, -100).iou(alone) > 0.95, path.name


@pytest.mark.parametrize(
    ("pattern", "banner"), [("sononet_*", 64), ("flowave_*", 42), ("ctu_*", 60), ("cit_*", 40)]
)
def test_real_screens_lose_their_banners(pattern, banner):
    paths = list(shared("data/screens").rglob(f"{pattern}g"))
    assert paths
    for path in paths:
        (pane,) = find_panes(np.asarray(Image.open(path).convert("RGB")))
        assert pane.y0 >= banner, path.name

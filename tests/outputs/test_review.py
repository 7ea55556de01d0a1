"""Reading a study on the worklist: its pictures, scrolling, and marks from the key to the table."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.random import default_rng
from PIL import Image
from pydicom import uid

from radedge.archive.run import Run
from radedge.cli.progress import Progress
from radedge.cli.runs import config_of
from radedge.core.geometry import Box
from radedge.errors import WrongKindError
from radedge.outputs.folder import RunFolder
from radedge.phantoms import breast, ultrasound
from radedge.pipelines.dbt.previews import REACH, around, decode_preview
from radedge.readers import FilePaths, as_volume, read
from radedge.readers.labels import read_cases
from support.browser import Tab
from support.dicom import region, write_ultrasound
from support.firefox import firefox, until
from support.volumes import item, write_series, write_volume
from support.worklists import closed, finding, frame, opened, run_of, texts, volume

SIZES = [(1024, 600), (1920, 1080), (800, 1280), (390, 800)]


def carry_out(bundle, inputs, output, table=None):
    config = config_of(bundle, None, output, {"device": "cpu", "engine": "auto"}, "fp32")
    with Progress("", "", lambda lines: None) as progress:
        folder = RunFolder(output, [each.name for each in config.pipeline.tables])
        Run(config, [inputs], table, workers=0)(folder, progress)
    return output / "report.html"


def lines_of(report):
    return [json.loads(line) for line in report.with_name("results.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A cancer in the right breast, whose CC is stored turned and whose MLO is a file for each slice."""
    folder = tmp_path_factory.mktemp("study")
    (scans := folder / "scans").mkdir()
    slices, (lesion,) = breast.volume(default_rng(0), ["cancer"], "L")
    near, far = (
        slices[lesion.slice - 3 : lesion.slice + 4],
        slices[np.argsort(-abs(np.arange(22) - lesion.slice))[:3]],
    )
    shared = {"PixelMeasuresSequence": item(PixelSpacing=[0.25, 0.25])}
    common = {"StudyInstanceUID": "1.2.3", "syntax": uid.ExplicitVRLittleEndian, "shared": shared}
    write_volume(scans / "rcc.dcm", near, laterality="R", **common)
    write_volume(scans / "lcc.dcm", far, laterality="L", **common)
    mirrored = np.ascontiguousarray(near[2:5, ::-1, ::-1])
    write_series(scans / "rmlo", mirrored, laterality="R", view="mlo", ImagesInAcquisition=3, **common)
    (folder / "paths.csv").write_text("PatientID,StudyUID,View,classic_path\nP-17,1.2.3,rcc,scans/rcc.dcm")
    return carry_out("demo-dbt", scans, folder / "run", FilePaths.read(folder / "paths.csv"))


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """A cine under a white banner, with a blank frame, and a normal still."""
    folder = tmp_path_factory.mktemp("clip")
    (scans := folder / "scans").mkdir()
    frames = [pixels for pixels, _ in ultrasound.sweep(default_rng(0), "malignant", 6)]
    height, width = frames[0].shape
    frames = [np.vstack([np.full((40, width), 255, np.uint8), each]) for each in (*frames, 0 * frames[0])]
    tissue = [region(0, 40, width - 1, height + 39)]
    write_ultrasound(scans / "cine.dcm", frames, regions=tissue, FrameTime=40, Laterality="L")
    ((normal, _),) = ultrasound.sweep(default_rng(0), "normal")
    Image.fromarray(normal).save(scans / "normal.png")
    return carry_out("demo-ultrasound", scans, folder / "run")


@pytest.fixture
def fresh(browser):
    """A tab with a store of its own, on a touch screen."""
    own = Tab(browser, has_touch=True)
    yield own
    assert own.errors == []
    own.page.close()


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def saved(page, folder, selector=".save:visible"):
    with page.expect_download() as download:
        page.click(selector)
    download.value.save_as(path := folder / download.value.suggested_filename)
    return path


def rows_of(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def loaded(page, path):
    page.evaluate("document.getElementById('message').hidden = true")
    page.set_input_files("#file", path)
    return page.wait_for_selector("#message").inner_text()


def caption(page):
    return page.inner_text("#stage .caption")


def test_a_studys_views_hang_back_to_back_with_the_right_breast_on_the_left(fresh, study):
    page = fresh.visit(study)
    assert page.inner_text(".patient") == "P-17"
    opened(page)
    names = page.locator(".view").evaluate_all(
        "all => all.map(v => (v.querySelector('.title') ?? v).textContent)"
    )
    assert names == ["Right CC", "Left CC", "Right MLO", "No left MLO"]
    page.wait_for_load_state("networkidle")
    for view, wall in zip(page.locator(".view svg").all(), (-1, 0, -1), strict=True):
        with view.screenshot(path=(path := study.parent.parent / "view.png")) and Image.open(path) as shot:
            middle = np.asarray(shot.convert("L"))[shot.height // 2]
        assert middle[4:-4][wall] > 20
        assert middle[4:-4][-1 - wall] < 20


def test_a_finding_names_its_view_its_size_and_its_own_file(fresh, study):
    (line,) = (each for each in lines_of(study) if each["view"] == "rmlo")
    found, page = line["findings"][0], fresh.visit(study)
    page.select_option("#view", label="Right MLO")
    facts, box = opened(page).locator("#facts").inner_text(), Box(*found["box"])
    assert "Right MLO · Finding 1" in facts
    assert f"{int(box.width / 4 + 0.5)} × {int(box.height / 4 + 0.5)} mm" in facts
    assert f"a{(found['slice'] + 1) * 37 % 101}.dcm · Instance Number {found['slice'] + 1}" in facts


def test_slices_scroll_by_keys_wheel_and_touch_with_or_without_the_overlay(fresh, study):
    page = fresh.visit(study)
    page.select_option("#view", label="Right CC")
    opened(page)
    press(page, *["ArrowUp"] * 8, "ArrowDown")
    assert caption(page) == "Slice 2 of 7"
    page.hover("#stage")
    page.mouse.wheel(0, 100)
    page.wait_for_selector("#stage :text('Slice 3 of 7')")
    touch, (x, y, *_) = page.context.new_cdp_session(page), page.locator("#stage").bounding_box().values()
    for kind, points in (("Start", [0]), ("Move", [20]), ("Move", [40]), ("End", [])):
        points = [{"x": x + 50, "y": y + 50 + down} for down in points]
        touch.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
    page.wait_for_selector("#stage :text('Slice 5 of 7')")
    assert page.get_attribute("#stage image[visibility=visible]", "href").endswith("-00004.jpg")
    assert page.inner_text(".view[aria-pressed=true] .caption") == "Slice 5 of 7"
    assert page.locator("#stage .box").count() == 1
    page.tap("#overlay")
    assert page.locator(".box").count() == 0
    press(page, "e")
    assert page.locator("#stage img").evaluate("image => image.decode().then(() => image.naturalWidth)") > 0


def test_a_clip_steps_through_the_frames_around_the_one_that_decided(fresh, clip):
    page = fresh.visit(clip)
    assert texts(page, "#counts button") == ["2 inputs", "1 done", "1 done in part"]
    assert "1 of 7 frames skipped" in page.inner_text(".row")
    decides = next(line["frame"] for line in lines_of(clip) if "decides" in line)
    assert opened(page).locator("h2").inner_text() == "Left · Clip"
    assert caption(page) == f"Frame {decides + 1} of 7 · malignant · decides the clip"
    assert page.locator(".box").count() == 1
    press(page, "ArrowUp" if decides else "ArrowDown")
    assert caption(page) == f"Frame {decides or 2} of 7 · malignant"
    press(page, "n")
    assert page.inner_text("#facts .chip") == "normal"
    assert page.locator(".box").count() == 0


def test_the_terminal_counts_as_the_page_does(cli, clip):
    arguments = clip.parent.with_name("scans"), "-o", clip.parent, "--precision", "fp32", "--workers", 0
    assert "1 ok, 1 partial, 0 skipped, 0 failed" in cli("classify", "demo-ultrasound", *arguments)[2]


def test_frames_for_review_have_no_banner_and_are_never_taken_for_scans(clip):
    for path in (paths := list(clip.parent.glob("review/cine-*.jpg"))):
        with Image.open(path) as picture:
            assert np.asarray(picture)[0].mean() < 240
        with pytest.raises(WrongKindError, match="radedge drew"):
            read(path)
    assert 3 <= len(paths) <= 5


def test_a_normal_picture_has_nothing_that_reads_as_a_lesion(clip):
    for path in clip.parent.glob("pictures/*.png"):
        with Image.open(path) as picture:
            pixels = np.asarray(picture)[180:-110].astype(int)
        assert (np.ptp(pixels, axis=2) > 60).any() == path.name.startswith("cine")


def test_a_turned_volume_is_drawn_where_its_box_says(study):
    (line,) = (each for each in lines_of(study) if each["view"] == "rcc")
    assert line["turned"]
    with Image.open(study.parent / line["pictures"][0]) as picture:
        panel = np.asarray(picture)[198:650, 24:364]
    x0, y0, x1, y1 = line["findings"][0]["box"]
    rows, columns = np.nonzero((panel == (86, 190, 255)).all(axis=2))
    assert columns.mean() / 340 == pytest.approx((x0 + x1) / 2 / 512, abs=0.03)
    assert rows.mean() / 452 == pytest.approx((y0 + y1) / 2 / 640, abs=0.03)


def test_a_preview_hides_burned_in_text_and_keeps_a_clip():
    slices, _ = breast.volume(default_rng(1), [], "L")
    marked = slices[:1].copy()
    marked[0, 10:30, 470:500:4], marked[0, 300:304, 100:104] = 4095, 4095
    preview = decode_preview(as_volume(marked[0]), 0)
    assert not preview[10:30, 470:500].any()
    assert preview[300:304, 100:104].min() == 255
    assert preview[200:440, 20:200].mean() > 80


def test_neighbours_go_by_depth():
    depths = default_rng(0).permutation(40).tolist()
    assert [depths[index] for index in around([depths.index(9)], depths)] == list(
        range(9 - REACH, 10 + REACH)
    )
    assert around([], depths) == [depths.index(20)]


@pytest.mark.parametrize(("width", "height"), SIZES)
def test_it_fits_the_screen_and_can_be_marked_by_touch(fresh, study, width, height):
    fresh.page.set_viewport_size({"width": width, "height": height})
    page = fresh.visit(study)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.tap(".row")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    for control in page.locator("#marking button, #stage, #overlay").all():
        box = control.bounding_box()
        assert box["y"] + box["height"] <= height
    assert min(page.locator("#stage").bounding_box()[side] for side in ("width", "height")) >= 300
    page.tap("#truths [value=benign]")
    assert texts(page, "#items .mark") == ["wrong: benign"]
    page.tap("#unmark")
    assert texts(page, "#items .mark") == []


def test_marks_survive_a_moved_and_resumed_run_and_are_labels(cli, fresh, clip, tmp_path):
    page = fresh.visit(clip)
    opened(page)
    press(page, "r", "ArrowRight", "w")
    assert "asking" in page.get_attribute("#truths", "class")
    press(page, "2")
    page.reload()
    closed(page)
    assert texts(page, ".review") == ["1 right", "1 wrong"]
    assert "not yet saved" in page.inner_text(".tally:visible")

    scans, run = (shutil.copytree(clip.parent.with_name(name), tmp_path / name) for name in ("scans", "run"))
    Image.new("L", (300, 300)).save(scans / "added.png")
    page = fresh.visit(carry_out("demo-ultrasound", scans, run))
    assert texts(page, ".review") == ["1 right", "1 wrong", ""]
    table = saved(page, tmp_path)
    assert [(case.path, case.label) for case in read_cases(table)] == [
        (scans / "cine.dcm", "malignant"),
        (scans / "normal.png", "benign"),
    ]
    assert cli("evaluate", run, "--labels", table)[0] == 0
    assert json.loads((run / "evaluation.json").read_text())["classifier"]["accuracy"] == 0.5


def test_marked_findings_are_labels_and_boxes_to_train_on(cli, fresh, study, tmp_path):
    from radedge_build.train.marks import read_marks

    page = fresh.visit(study)
    page.select_option("#view", label="Right CC")
    opened(page)
    press(page, "r", "ArrowRight", "u")
    page.get_by_text("Right MLO · Finding 1").click()
    press(page, "1")
    table = saved(page, tmp_path)
    status, _, messages = cli("evaluate", study.parent, "--labels", table, "-o", tmp_path)
    assert status == 0, messages
    marks, _ = read_marks(table, None, None, ("benign", "cancer"))
    (found,) = (each["findings"][0] for each in lines_of(study) if each["view"] == "rcc")
    confirmed, dismissed = sorted(marks, key=lambda mark: mark.label)
    assert (confirmed.path.name, confirmed.patient, confirmed.label) == ("rcc.dcm", "P-17", "cancer")
    assert (confirmed.slice, confirmed.box) == (found["slice"], Box(*found["box"]))
    assert (dismissed.label, dismissed.box) == ("normal", None)


def test_a_mark_never_passes_to_another_result_or_run_and_is_not_lost(show, tmp_path):
    first = [
        frame("a", [0, 0, 9], digest="1"),
        frame("twin", [0, 0, 8], digest="1"),
        frame("b", [9, 0, 0], digest="2"),
    ]
    page = show(run_of("classify"), first, "report.html")
    opened(page)
    press(page, "r", "n", "n", "r")
    closed(page)
    assert texts(page, ".review") == ["1 right", "", "1 right"]
    table = saved(page, tmp_path)

    show(run_of("classify"), [*first[:2], frame("b", [9, 0, 0], digest="replaced")], "report.html")
    assert texts(page, ".review") == ["1 right", "", ""]
    assert "1 earlier mark " in page.inner_text("#orphans")
    assert "1 mark left out, for a result that has changed" in loaded(page, table)

    show(run_of("classify", id="another"), first, "elsewhere.html")
    assert texts(page, ".review") == ["", "", ""]
    assert page.is_hidden("#orphans")
    assert "2 marks left out, from another run" in loaded(page, table)

    show(run_of("classify", id="forced"), first, "report.html")
    assert sorted(row["source"] for row in rows_of(saved(page, tmp_path, "#save-orphans"))) == ["a", "b"]


def test_like_runs_of_an_earlier_release_keep_their_marks_apart(show):
    lines = [frame("a", [0, 0, 9])]
    opened(page := show(run_of("classify", id=None), lines, "one.html"))
    press(page, "r")
    assert texts(show(run_of("classify", id=None), lines, "two.html"), ".review") == [""]
    assert texts(show(run_of("classify", id=None), lines, "one.html"), ".review") == ["1 right"]


def test_a_table_loads_as_a_spreadsheet_saves_it(show, tmp_path):
    names = ['=1+1,"é";.png', "b", "c"]
    page = show(run_of("classify"), [frame(name, [0, 0, 9 - n]) for n, name in enumerate(names)])
    opened(page)
    press(page, "r", "n", "u", "n", "1")
    rows = rows_of(saved(page, tmp_path))
    assert rows[0]["path"] == f"'{names[0]}"
    press(page, "Delete", "p", "Delete", "p", "2")
    closed(page)

    rows[2]["label"] = "Malignant"
    with (table := tmp_path / "edited.csv").open("w", encoding="utf-16", newline="") as file:
        lines = [["My marks"], map(str.upper, rows[0]), *(row.values() for row in rows), []]
        csv.writer(file, delimiter=";").writerows(lines)
    assert loaded(page, table) == "edited.csv: 1 mark left out, marked again here since; 2 marks loaded."
    assert texts(page, ".review") == ["1 wrong", "1 unsure", "1 right"]
    page.select_option("#marked", "unsure")
    assert texts(page, ".name") == ["b"]
    assert "not a table of marks" in loaded(page, Path(__file__))


def test_a_full_store_is_said_and_its_marks_can_still_be_saved(show, tmp_path):
    page = show(run_of("classify"), [frame("a", [0, 0, 9])])
    page.evaluate("() => { Storage.prototype.setItem = () => { throw new DOMException('full'); }; }")
    opened(page)
    press(page, "r")
    assert page.is_visible("#alarm")
    assert not page.evaluate("dispatchEvent(new Event('beforeunload', {cancelable: true}))")
    assert [row["label"] for row in rows_of(saved(page, tmp_path))] == ["malignant"]
    assert page.evaluate("dispatchEvent(new Event('beforeunload', {cancelable: true}))")


def test_an_unclassified_finding_is_grave_and_can_be_given_a_class(show, tmp_path):
    unclassified = {
        **finding(0, 0.8),
        "label": "unclassified",
        "logits": [],
        "probabilities": {},
        "prototypes": [],
    }
    page = show(
        run_of("screen", settings={"classes": []}), [volume("v", {**unclassified, "detector_class": "mass"})]
    )
    assert texts(page, ".verdict .grave") == ["unclassified"]
    assert "detected as mass" in opened(page).inner_text()
    press(page, "3")
    (row,) = rows_of(saved(page, tmp_path))
    assert (row["mark"], row["label"], row["width"]) == ("right", "cancer", "29")
    assert (row["finding"], row["findings"]) == ("1", "1")


def test_the_main_path_in_firefox(study, tmp_path):
    with firefox(tmp_path) as page:
        page.call("Navigate", url=study.as_uri())
        page.click("#search")
        page.press(*"rcc.dcm")
        page.click(".row")
        page.press(*["ArrowDown"] * 7)
        page.wheel("#stage", -100)
        until(lambda: page.text("#stage .caption") == "Slice 6 of 7")
        page.press("2")
        page.call("Refresh")
        assert page.text("h2") == "Right CC · Finding 1"
        assert page.text("#items .mark") == "wrong: benign"
        assert page.text("#stage .missing") == ""
        page.press("Escape")
        until(lambda: page.evaluate("document.activeElement.className") == "row cells")
        page.click("#list .save")
        (row,) = until(lambda: (tmp_path / "marks.csv").exists() and rows_of(tmp_path / "marks.csv"))
    assert (row["view"], row["mark"], row["label"]) == ("rcc", "wrong", "benign")

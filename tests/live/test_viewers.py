import base64
import errno
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import radedge
from radedge.core.geometry import Box
from radedge.errors import UsageError
from radedge.live import viewers
from radedge.live.scans import AREAS, WITHHELD
from support.screens import NAME, screen, write
from support.shared import ROOT


def decoded(message):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(message["jpeg"]))))


def saved_line(rig, answer):
    return json.loads((rig.output / answer["folder"] / "results.jsonl").read_text())


def test_each_tab_freezes_and_saves_the_frame_that_it_was_shown(start, model, scans):
    rig, ids = start(), {}
    for tab, scan in scans.items():
        rig.feed(scan)
        ids[tab] = rig.post("/next", tab=tab)[1]["id"]
        rig.feed(scan[::-1])
        rig.post("/next", ids[tab], tab)  # On its way when Freeze is pressed.
    for tab, scan in scans.items():
        frozen, expected = rig.post("/freeze", ids[tab], tab)[1], model(scan)
        rig.feed(scan[:, ::-1])
        with ThreadPoolExecutor(3) as pool:
            answers = [answer for _, answer in pool.map(rig.post, ["/save"] * 3, [ids[tab]] * 3)]
        assert answers == answers[:1] * 3
        line, folder = saved_line(rig, answers[0]), rig.output / answers[0]["folder"]
        assert frozen["verdict"]["probabilities"] == expected.probabilities.tolist()
        assert list(line["probabilities"].values()) == expected.probabilities.tolist()
        assert np.array_equal(np.load(folder / line["arrays"])["heat_map"], expected.heat_map)
        assert np.array_equal(radedge.read(folder / line["scan"])[0], scan)
        assert line["notice"] == model.provenance.notice
    assert len(list(rig.output.iterdir())) == 3
    assert not any(path.stat().st_mode & 0o077 for path in [rig.output, *rig.output.rglob("*")])


@pytest.mark.parametrize("region", [Box(20, 60, 500, 460), None], ids=["given", "found"])
def test_nothing_outside_the_scan_area_is_sent_or_saved(start, scans, region):
    def outputs(banner):
        rig = start(region=region)
        rig.feed(np.pad(scans["benign"], ((60, 20), (20, 20), (0, 0)), constant_values=banner))
        moving = rig.post("/next")[1]
        frozen, answer = (rig.post(path, moving["id"])[1] for path in ("/freeze", "/save"))
        line, folder = saved_line(rig, answer), rig.output / answer["folder"]
        assert np.abs(decoded(moving) - scans["benign"].astype(int)).mean() < 3
        return [
            moving["jpeg"],
            frozen["jpeg"],
            *((folder / line[key]).read_bytes() for key in ("picture", "scan")),
        ]

    assert outputs(0) == outputs(230)


def test_both_panes_of_a_dual_view_are_sent_and_saved_but_nothing_between_them(start, scans):
    pixels = np.full((520, 1100, 3), 60, np.uint8)
    pixels[80:480, 20:500], pixels[80:480, 600:1080] = scans["normal"], scans["malignant"]
    rig = start()
    rig.feed(pixels)
    moving = rig.post("/next")[1]
    assert moving["region"] == [20, 80, 1080, 480]
    assert decoded(moving)[:, 490:570].max() < 8
    rig.post("/freeze", moving["id"])
    saved = np.asarray(Image.open(rig.output / rig.post("/save", moving["id"])[1]["folder"] / "scan.png"))
    assert not saved[:, 480:580].any()
    assert np.array_equal(saved[:, 580:], scans["malignant"])


def test_a_screen_with_no_scan_is_declined_and_shown_only_on_request(start, scans):
    menu, rig, fixed = np.zeros((400, 480, 3), np.uint8), start(), start(region=Box(0, 0, 480, 400))
    write(menu, NAME, 10, 60, 14)
    for each in (rig, fixed):
        each.feed(scans["benign"])
        each.feed(menu)
        message = each.post("/next")[1]
        assert message["state"] == "declined"
        assert "no tissue" in message["reason"]
        assert message["counts"] == [1, 1, 0]
        assert not message.keys() & {"jpeg", "verdict"}
    assert np.abs(decoded(rig.post("/screen")[1]) - menu.astype(int)).mean() < 2


def test_any_image_judges_a_screen_with_no_scan_but_does_not_show_it(start):
    write(menu := np.zeros((400, 480, 3), np.uint8), NAME, 10, 200, 14)
    with radedge.load(ROOT / "engines/demo-ultrasound", "cpu", any_image=True) as model:
        rig = start(classify=model, any_image=True)
        assert not rig.feed(menu).scan.pixels.any()
    assert rig.post("/next")[1]["verdict"]["notes"] == [WITHHELD]


def test_a_full_disk_is_reported_leaves_nothing_and_can_be_retried(start, scans, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    rig = start()
    rig.feed(scans["benign"])
    id = rig.post("/next")[1]["id"]
    rig.post("/freeze", id)
    with monkeypatch.context() as patch:
        patch.setattr(viewers.os, "fsync", full)
        assert rig.post("/save", id) == (507, {"error": "No space left on device. Check the output folder."})
    assert not list(rig.output.iterdir())
    assert saved_line(rig, rig.post("/save", id)[1])["frame"] == 0


def test_few_frames_are_held_and_an_earlier_run_names_none(start, scans, monkeypatch):
    monkeypatch.setattr(viewers, "TABS", 2)
    monkeypatch.setattr(viewers, "FROZEN", 1)
    rig, restarted, ids = start(), start(), []
    for tab, scan in scans.items():
        rig.feed(scan)
        ids.append(rig.post("/next", tab=tab)[1]["id"])
    assert [rig.post("/freeze", id, tab)[0] for id, tab in zip(ids, scans, strict=True)] == [410, 200, 200]
    assert [rig.post("/save", id)[0] for id in ids] == [410, 410, 200]
    restarted.feed(scans["benign"])
    assert restarted.post("/next", ids[0])[1]["state"] == "live"
    assert restarted.post("/freeze", ids[0])[0] == 410


def test_a_picture_that_runs_ahead_is_saved_with_the_verdict_that_was_seen(start, held, sweeps, until):
    rig, frames = start(classify=held), sweeps["benign"]
    rig.feed(frames[0])
    held.go.clear()
    for pixels in frames[1:4]:
        rig.source.offer(pixels)
    seen = rig.post("/next")[1]
    assert (seen["frame"], seen["verdict"]["frame"]) == (2, 0)
    assert rig.post("/freeze", seen["id"])[1]["frame"] == 0
    line = saved_line(rig, rig.post("/save", seen["id"])[1])
    assert (line["frame"], line["label"]) == (0, seen["verdict"]["label"])


def test_a_picture_with_no_verdict_yet_is_analysed_when_frozen(start, held, model, scans):
    rig = start(classify=held)
    held.go.clear()
    for label in ("malignant", "normal"):
        rig.source.offer(scans[label])
    seen = rig.post("/next")[1]
    assert seen["state"] == "analysing"
    assert "verdict" not in seen
    held.go.set()
    assert rig.post("/freeze", seen["id"])[1]["verdict"]["label"] == model(scans["malignant"]).label


def test_a_stuck_picture_s_warning_is_frozen_and_saved(start, scans):
    rig, pictures = start(), []
    for age, stuck in ((30, False), (0, True)):
        rig.feed(scans["benign"].copy(), age=age)
        seen = rig.post("/next")[1]
        assert seen["warning"].startswith("The picture has not changed for 3") == stuck
        assert rig.post("/freeze", seen["id"])[1]["warning"] == seen["warning"]
        line = saved_line(rig, answer := rig.post("/save", seen["id"])[1])
        assert line["notes"] == [seen["warning"]] * stuck
        assert ("stuck" in line) == stuck
        pictures.append((rig.output / answer["folder"] / line["picture"]).read_bytes())
    assert pictures[0] != pictures[1]


def test_a_picture_is_sent_no_larger_than_its_page_needs(start, scans):
    rig = start(region=Box(0, 0, 961, 801))
    rig.feed(np.pad(scans["benign"].repeat(2, 0).repeat(2, 1), ((0, 1), (0, 1), (0, 0))))
    for room, shape in (([1900, 1000], (801, 961)), ([640, 440], (400, 480)), ([0, 0], (1, 1))):
        message = rig.post("/next", room=room)[1]
        assert decoded(message).shape[:2] == shape
        assert message["region"] == [0, 0, 961, 801]


def test_a_chosen_area_applies_at_once_and_is_kept_for_its_source_and_size(start, scans):
    pixels, found, _ = screen(np.random.default_rng(0), scans["benign"], size=(1024, 768))
    chosen, rig = found._replace(x1=found.x1 - 90), start()
    rig.feed(pixels)
    assert rig.post("/area", "640x480", box=chosen)[0] == 410
    for useless in ([5, 5, 20, 20], [0, 0, 1025, 768], [300, 300, 100, 100]):
        assert rig.post("/area", "1024x768", box=useless)[0] == 422
    assert rig.post("/area", rig.post("/screen")[1]["id"], box=chosen) == (200, {})
    assert rig.feed(pixels).verdict.result.panes == (chosen,)

    other, restarted = type(rig.source)(), start()
    other.identity = "another probe"
    assert start(other).feed(pixels).scan.panes == (found,)
    assert restarted.feed(pixels).scan.panes == (chosen,)
    assert restarted.feed(pixels[:-8]).scan.panes == (found,)
    assert restarted.feed(pixels).scan.panes == (chosen,)
    assert start(as_published=True).feed(pixels[:-8]).state == "unusable"  # Or it would show the banner.
    restarted.post("/area", "1024x768")
    assert start().feed(pixels).scan.panes == (found,)

    (rig.output / AREAS).write_text('{"a": {"1x1": [1, 2]}}')
    with pytest.raises(UsageError, match=f"{AREAS}: it is damaged"):
        start()


def test_an_area_cannot_be_dragged_beyond_the_region_and_applies_even_if_not_kept(start, scans):
    rig = start(region=Box(20, 60, 500, 460))
    rig.feed(pixels := np.pad(scans["benign"], ((60, 20), (20, 20), (0, 0)), constant_values=230))
    assert decoded(rig.post("/screen")[1]).shape == scans["benign"].shape
    rig.output.write_text("In the way.")
    assert "Check the output folder" in rig.post("/area", "520x480", box=[0, 0, 400, 400])[1]["unkept"]
    assert rig.feed(pixels).scan.panes == (Box(20, 60, 400, 400),)

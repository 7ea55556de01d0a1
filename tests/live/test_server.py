import base64
import errno
import io
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from PIL import Image

import radedge
from radedge.core.geometry import Box
from radedge.errors import UsageError
from radedge.live import server, viewers
from radedge.live.session import WITHHELD
from radedge.web import Access
from support.screens import NAME, write
from support.shared import ROOT

TOKEN = "a-token-for-this-test"


def decoded(message):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(message["jpeg"]))))


def saved_line(rig, answer):
    return json.loads((rig.output / answer["folder"] / "results.jsonl").read_text())


def test_other_names_and_other_sites_are_refused(start, scans):
    rig = start()
    rig.feed(scans["normal"])
    own = f"127.0.0.1:{rig.port}"
    assert rig.post("/next", Origin=f"http://{own}")[1]["state"] == "live"
    assert rig.post("/next", Host="localhost:9", Origin="http://localhost:9")[0] == 200  # A tunnel.
    for host in ("rebound.example", f"127.0.0.1.example:{rig.port}", "", f"{own}@rebound.example"):
        assert rig.request("GET", "/", Host=host)[0].status == 403
        assert rig.post("/next", Host=host, Origin=f"http://{host}")[0] == 403
    for origin in ("http://other.example", "null", "http://127.0.0.1:9"):
        for path in ("/next", "/freeze", "/save", "/screen"):
            assert rig.post(path, Origin=origin) == (403, {"error": "Other sites may not use this server."})
    assert rig.post("/next", Content_Type="text/plain")[0] == 400  # What a form can send.


def test_another_address_needs_a_token():
    for host in ("0.0.0.0", "::", "", "192.0.2.1", "cart.example"):
        with pytest.raises(UsageError, match="needs a token"):
            Access(host)
    with pytest.raises(UsageError, match="16 or more"):
        Access("0.0.0.0", "short")
    access = Access("cart.example", TOKEN)
    assert all(map(access.knows, ["Cart.example:1", "192.0.2.1", "[2001:db8::1]:80", socket.gethostname()]))
    assert not any(map(access.knows, ["cart.example.test", None]))
    assert TOKEN not in repr(access)


def test_a_token_guards_every_request(start):
    rig = start(token=TOKEN)
    for path in ("/next", "/freeze", "/save", "/screen"):
        for given in ("", TOKEN, f"Bearer {TOKEN[:-1]}", "Bearer é"):
            assert rig.post(path, Authorization=given)[0] == 401
    assert rig.post("/next", Authorization=f"Bearer {TOKEN}")[1]["state"] == "opening"


def test_bad_requests_are_answered_quietly(start, capfd):
    rig, kind = start(), {"Content_Type": "application/json"}
    for body in ("", "[]", "{}", '{"tab": 1, "id": ""}', "[" * 1000, b"\xff"):
        assert rig.request("POST", "/next", body, **kind)[0].status == 400
    for length, status in ((str(server.BODY + 1), 413), ("-1", 400), ("9" * 5000, 400)):
        assert rig.request("POST", "/next", Content_Length=length, **kind)[0].status == status
    assert rig.request("GET", "/../live/server.py")[0].status == rig.post("/other")[0] == 404
    assert rig.post("/freeze", "unknown")[0] == rig.post("/save", "unknown")[0] == 410
    page, _ = rig.request("GET", "/")
    assert page.headers["Cache-Control"] == "no-store"
    assert "frame-ancestors 'none'" in page.headers["Content-Security-Policy"]
    assert capfd.readouterr() == ("", "")


def test_browsers_that_hang_are_limited_and_do_not_hold_up_the_model(start, scans, until):
    rig, body = start(), '{"tab": "slow", "id": ""}'
    head = "POST /next HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    head += f"Content-Length: {len(body)}"
    rig.feed(scans["normal"])
    with ExitStack() as stack:
        address = ("127.0.0.1", rig.port)
        slow, *_, extra = [
            stack.enter_context(socket.create_connection(address, 30)) for _ in range(server.CONNECTIONS + 1)
        ]
        assert extra.recv(1) == b""
        slow.sendall(f"{head}\r\n\r\n{body}".encode() * 300)  # More answers than the buffers hold, unread.
        assert [rig.feed(scan).result.frame for scan in scans.values()] == [1, 2, 3]

    def answers():
        with suppress(OSError):
            return rig.post("/next")[1]

    assert until(answers)["frame"] == 3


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
        assert (
            frozen["probabilities"] == list(line["probabilities"].values()) == expected.probabilities.tolist()
        )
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
    assert len(moving["covered"]) == 2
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
        assert not message.keys() & {"jpeg", "probabilities"}
    assert np.abs(decoded(rig.post("/screen")[1]) - menu.astype(int)).mean() < 2
    assert fixed.post("/screen")[0] == 410


def test_any_image_judges_a_screen_with_no_scan_but_does_not_show_it(start):
    write(menu := np.zeros((400, 480, 3), np.uint8), NAME, 10, 200, 14)
    with radedge.load(ROOT / "engines/demo-ultrasound", "cpu", any_image=True) as model:
        rig = start(classify=model)
        assert not rig.feed(menu).pixels.any()
    assert rig.post("/next")[1]["notes"] == [WITHHELD]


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

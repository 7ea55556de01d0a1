import socket
from contextlib import ExitStack, suppress

import pytest

from radedge.errors import UsageError
from radedge.live import server
from radedge.web import Access

TOKEN = "a-token-for-this-test"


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
        for path in ("/next", "/freeze", "/save", "/screen", "/area"):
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
    for path in ("/next", "/freeze", "/save", "/screen", "/area"):
        for given in ("", TOKEN, f"Bearer {TOKEN[:-1]}", "Bearer é"):
            assert rig.post(path, Authorization=given)[0] == 401
    assert rig.post("/next", Authorization=f"Bearer {TOKEN}")[1]["state"] == "opening"


def test_bad_requests_are_answered_quietly(start, capfd):
    rig, kind = start(), {"Content_Type": "application/json"}
    for body in ("", "[]", "{}", '{"tab": 1, "id": ""}', "[" * 1000, b"\xff", '{"tab":"","id":"","box":[1]}'):
        assert rig.request("POST", "/next", body, **kind)[0].status == 400
    for length, status in ((str(server.BODY + 1), 413), ("-1", 400), ("9" * 5000, 400)):
        assert rig.request("POST", "/next", Content_Length=length, **kind)[0].status == status
    assert rig.request("GET", "/../live/server.py")[0].status == rig.post("/other")[0] == 404
    assert rig.post("/freeze", "unknown")[0] == rig.post("/save", "unknown")[0] == 410
    page, _ = rig.request("GET", "/?kiosk=1")
    assert page.status == 200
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
        assert [rig.feed(scan).verdict.result.frame for scan in scans.values()] == [1, 2, 3]

    def answers():
        with suppress(OSError):
            return rig.post("/next")[1]

    assert until(answers)["frame"] == 3

"""Debian's Firefox, with no way out of this machine. It speaks Marionette, which Playwright does not."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest

_OFF = (
    *("app.normandy.enabled", "app.update.enabled", "browser.region.update.enabled"),
    *("browser.safebrowsing.downloads.enabled", "browser.safebrowsing.malware.enabled"),
    *("browser.safebrowsing.phishing.enabled", "browser.newtabpage.enabled", "browser.search.update"),
    *("datareporting.healthreport.uploadEnabled", "datareporting.policy.dataSubmissionEnabled"),
    *("datareporting.usage.uploadEnabled", "dom.push.connection.enabled", "extensions.update.enabled"),
    *(
        "media.gmp-manager.updateEnabled",
        "network.captive-portal-service.enabled",
        "toolkit.telemetry.unified",
    ),
    *("network.connectivity-service.enabled", "dom.ipc.processPrelaunch.enabled", "browser.ml.enable"),
    "browser.download.alwaysOpenPanel",
)
_PREFERENCES = {
    **dict.fromkeys(_OFF, False),
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "marionette.port": 0,
    "browser.download.folderList": 2,
}
KEYS = {"ArrowDown": "\ue015", "ArrowRight": "\ue014", "Enter": "\ue007", "Escape": "\ue00c"}


def until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.05)
    return value


class Firefox:
    def __init__(self, stream):
        self._stream = stream
        self._receive()
        self.call("NewSession", capabilities={})

    def call(self, command, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%b" % (len(message), message))
        self._stream.flush()
        *_, error, result = self._receive()
        assert error is None, error
        return result.get("value")

    def evaluate(self, expression):
        return self.call("ExecuteScript", script=f"return {expression}", args=[])

    def text(self, selector):
        return self.evaluate(f"document.querySelector({selector!r}).innerText")

    def element(self, selector):
        return self.call("FindElement", using="css selector", value=selector)

    def click(self, selector):
        self.call("ElementClick", id=next(iter(self.element(selector).values())))

    def press(self, *keys):
        steps = [{"type": way, "value": KEYS.get(key, key)} for key in keys for way in ("keyDown", "keyUp")]
        self.call("PerformActions", actions=[{"type": "key", "id": "keys", "actions": steps}])

    def wheel(self, selector, pixels):
        step = {
            "type": "scroll",
            "x": 0,
            "y": 0,
            "deltaX": 0,
            "deltaY": pixels,
            "origin": self.element(selector),
        }
        self.call("PerformActions", actions=[{"type": "wheel", "id": "wheel", "actions": [step]}])

    def _receive(self):
        length = b""
        while (digit := self._stream.read(1)).isdigit():
            length += digit
        return json.loads(self._stream.read(int(length)))


@contextmanager
def firefox(folder):
    """Its profile and its downloads go in ``folder``. Skips the test if Firefox is missing."""
    if not (program := shutil.which("firefox-esr")):
        pytest.skip("needs Firefox: apt-get install firefox-esr")
    (profile := folder / "profile").mkdir()
    preferences = _PREFERENCES | {"browser.download.dir": str(folder)}
    lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in preferences.items())
    (profile / "user.js").write_text("".join(lines))
    command = [program, "--headless", "--marionette", "--no-remote", "--profile", profile]
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "MOZ_CRASHREPORTER_DISABLE": "1"}

    def port():
        with suppress(OSError, ValueError):
            return int((profile / "MarionetteActivePort").read_text())

    with subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
    ) as process:
        try:
            with (
                socket.create_connection(("127.0.0.1", until(port)), 120) as link,
                link.makefile("rwb") as stream,
            ):
                yield Firefox(stream)
        finally:
            process.terminate()

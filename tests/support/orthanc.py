"""A real PACS that listens on 127.0.0.1 alone."""

import json
import os
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from support.nodes import free_port, until
from support.programs import program, run

DICOMWEB = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")

# Debian's Orthanc has no option for its address, and network namespaces are not allowed everywhere.
_LOOPBACK_ONLY = """
#include <errno.h>
#include <netinet/in.h>
#include <sys/syscall.h>
#include <unistd.h>
extern "C" int bind(int socket, const sockaddr* address, socklen_t length) noexcept {
    if (address->sa_family == AF_INET6) return errno = EAFNOSUPPORT, -1;
    if (address->sa_family != AF_INET) return syscall(SYS_bind, socket, address, length);
    sockaddr_in local = *reinterpret_cast<const sockaddr_in*>(address);
    local.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return syscall(SYS_bind, socket, &local, sizeof local);
}
"""
_PROOF = (
    "import socket; s = socket.socket(); s.bind(('127.0.0.2', 0)); assert s.getsockname()[0] == '127.0.0.1'"
)
# As many sites have it: whatever arrives is forwarded, radedge's own results included.
_ROUTING = "function OnStoredInstance(id) SendToModality(id, 'radedge') end"


class Orthanc:
    def __init__(self):
        self.port, self.web = free_port(), free_port()

    def ask(self, path, body=None, method=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{self.web}/{path}", data, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as answer:
            content = answer.read()
            return json.loads(content) if "json" in answer.headers.get("Content-Type", "") else content

    def is_up(self):
        with suppress(OSError):
            return self.ask("system")


@contextmanager
def running_orthanc(folder, *, routing=False, **more):
    executable, pacs = program("Orthanc"), Orthanc()
    folder.mkdir()
    (folder / "bind.cpp").write_text(_LOOPBACK_ONLY)
    (folder / "route.lua").write_text(_ROUTING)
    run("c++", "-shared", "-fPIC", "-o", folder / "bind.so", folder / "bind.cpp")
    confined = os.environ | {"LD_PRELOAD": str(folder / "bind.so")}
    subprocess.run([sys.executable, "-c", _PROOF], env=confined, check=True)
    settings = {
        "StorageDirectory": str(folder / "data"),
        "DicomAet": "PACS",
        "DicomPort": pacs.port,
        "HttpPort": pacs.web,
        "LuaScripts": [str(folder / "route.lua")] * routing,
        "JobsHistorySize": 1000,
        **more,
    }
    (folder / "orthanc.json").write_text(json.dumps(settings))
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(
            [executable, folder / "orthanc.json"], env=confined, stdout=log, stderr=log
        )
    try:
        until(lambda: pacs.is_up() or process.poll() is not None)
        assert process.poll() is None, (folder / "log").read_text()
        yield pacs
    finally:
        process.kill()
        process.wait()

"""Running radedge as on a newcomer's base install, and failing if it so much as tries the network.

It gets a new home folder, none of this process's opt-out variables, and an empty network namespace.
There the kernel counts each packet or connection that found no route, whatever library or child made it.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from support.shared import ROOT

_KEPT = (
    *("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "LANG", "TMPDIR", "RADEDGE_CACHE"),
    *("CUDA_VISIBLE_DEVICES", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"),
)
_CACHES = {"matplotlib", "fontconfig", ".nv"}
_UNSHARE = ("unshare", "--map-root-user", "--net")
_COUNTED = """"$@"; status=$?
awk '/^Ip: [A-Z]/ { for (i = 1; i <= NF; i++) if ($i == "OutNoRoutes") column = i }
     /^Ip: [0-9]/ && $column || /^Ip6OutNoRoutes/ && $2 { print "NETWORK: counted" }' /proc/net/snmp* >&2
exit $status"""

# Makes the modules named in argv[1] unimportable. The hook sees look-ups that a daemon would make.
_BARE = """
import sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))
def audit(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        print("NETWORK:", event, file=sys.stderr)
        raise OSError
sys.addaudithook(audit)
"""


@cache
def has_namespaces():
    return shutil.which("unshare") and not subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode


def python(code, without, *arguments):
    command = [sys.executable, "-c", _BARE + code, without, *map(str, arguments)]
    if has_namespaces():
        command = [*_UNSHARE, "sh", "-c", _COUNTED, "sh", *command]
    with tempfile.TemporaryDirectory() as home:
        variables = {name: os.environ[name] for name in _KEPT if name in os.environ} | {"HOME": home}
        done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT / "tests", env=variables)
        left = [path for path in Path(home).rglob("*") if path.is_file() and not _CACHES & {*path.parts}]
    assert not left, left  # Usage reporters keep an ID and a queue there.
    assert "Traceback" not in done.stderr, done.stderr
    assert "NETWORK" not in done.stderr, done.stderr
    return done


def radedge(without, *arguments):
    """The last line of its stdout lists the modules that it loaded."""
    listing = "import atexit; atexit.register(lambda: print(*[k for k, v in sys.modules.items() if v]))"
    return python(f"{listing}\nfrom radedge.cli.app import main; main()", without, *arguments)

"""Running radedge as on a base install with no network."""

import subprocess
import sys

from support.shared import ROOT

# Makes the modules named in argv[1] unimportable, as on a base install, and forbids sockets.
_BARE = """
import sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))
def audit(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        print("NETWORK", file=sys.stderr)
        raise OSError
sys.addaudithook(audit)
"""


def python(code, without, *arguments):
    command = [sys.executable, "-c", _BARE + code, without, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT / "tests")
    assert "Traceback" not in done.stderr
    assert "NETWORK" not in done.stderr
    return done


def radedge(without, *arguments):
    listing = "import atexit; atexit.register(lambda: print(*[k for k, v in sys.modules.items() if v]))"
    return python(f"{listing}\nfrom radedge.cli.app import main; main()", without, *arguments)

"""Times a worklist of 20,000 studies in Chromium: ``cd tests; python -m support.time_worklist``."""

import tempfile
import time
from pathlib import Path

from radedge.outputs.worklist import write_worklist
from support.browser import Tab, chromium
from support.worklists import closed, finding, opened, run_of, volume

STUDIES = 20_000


def main():
    found = [finding(odds, 0.5) for odds in (2, -1, -3)]
    lines = (volume(f"archive/{n}/1-1.dcm", *found, study=f"1.2.840.{n}") for n in range(STUDIES))
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        path, tab = Path(folder, "report.html"), Tab(browser)
        with path.open("wb") as file:
            write_worklist(file, run_of("screen"), lines)
        steps = {
            "load": lambda: tab.visit(path),
            "first search": lambda: tab.page.fill("#search", "840.1"),
            "next search": lambda: tab.page.fill("#search", "840.2"),
            "open a study": lambda: opened(tab.page),
            "mark": lambda: tab.page.keyboard.press("r"),
            "back": lambda: closed(tab.page),
        }
        print(f"{path.stat().st_size / 1e6:.1f} MB")
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            print(f"{name}: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()

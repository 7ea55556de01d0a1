"""The paths that commands were given and have not been through. A folder is complete when there are none."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from radedge.archive.ledger import Ledger
from radedge.archive.survey import walk
from radedge.outputs.folder import RunFolder


class Promises:
    def __init__(self, ledger: Ledger, inputs: Sequence[Path], folder: RunFolder) -> None:
        self._ledger = ledger
        there = [path for path in inputs if os.path.exists(path) and any(walk([path], folder))]  # noqa: PTH110
        self._own, self._all_there = set(map(os.path.realpath, there)), len(there) == len(inputs)
        self._earlier = set(ledger.get("promised") or ())

    def make(self) -> None:
        self._ledger.set("promised", sorted(self._earlier | self._own))

    def keep(self) -> list[str]:
        """Once this command's inputs are done. Gives the paths that are still owed."""
        owed = [
            path
            for path in sorted(self._earlier)
            if self._own.isdisjoint([path, *map(str, Path(path).parents)])
            # One that is gone has moved, unless this command missed an input too, as on a disk not mounted.
            and (os.path.exists(path) or not self._all_there)  # noqa: PTH110
        ]
        if owed != (self._ledger.get("promised") or []):
            self._ledger.set("promised", owed)
        return owed

"""Sets what the survey finds against the ledger: done, moved, changed, a duplicate, or new."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from radedge.archive import duplicates
from radedge.archive.jobs import Job
from radedge.archive.ledger import Row, Stamp
from radedge.archive.records import Records
from radedge.archive.survey import Sighting
from radedge.readers import Found


class Intake:
    def __init__(self, records: Records, *, retry: bool) -> None:
        self._records, self._ledger, self._retry = records, records.ledger, retry
        self.seen: set[int] = set()
        """This command's inputs."""
        self.fresh: set[int] = set()
        """Those of them that no earlier run had done."""

    def recall(self, found: Found) -> Row | None:
        """The finished input that a file is part of, if that still stands."""
        now = Stamp.of(found.path)
        if (owner := self._ledger.owner(now.path)) is None:
            return None
        row, then = owner
        # A disk that is not mounted must not turn results into failures.
        if not (now == then or (now.size < 0 and row.status == "ok")) or not self._stands(row, found.named):
            return None
        self.seen.add(row.id)
        return row

    def admit(self, sighting: Sighting) -> int | None:
        """Gives the input's number if it needs a worker."""
        ledger, stamps = self._ledger, [Stamp.of(path) for path in sighting.files]
        owners = sorted({owner[0] for stamp in stamps if (owner := ledger.owner(stamp.path))})
        for row in owners:
            if ledger.stamps(row.id) == stamps and self._stands(row, sighting.named):
                self.seen.add(row.id)
                return None
        if sighting.fault:
            with self._adding(sighting, stamps, [row.id for row in owners], None) as number:
                self._records.enter(number, [sighting.fault.to_dict()])
            return None
        content = _Content(sighting)
        for row in owners or self._departed(stamps[0]):
            if row.status == "ok" and len(owners) < 2 and content.equals(*ledger.content(row.id)):
                self._keep(row, sighting, stamps, content)
                return None
        gone = [row.id for row in owners]
        twin = self._original(content, gone)
        with self._adding(sighting, stamps, gone, content) as number:
            if twin is None:
                return number
            source, first = str(sighting.files[0]), ledger.facts(twin)["files"][0]
            reason = f"{source}: it is a duplicate of {first}."
            line = {"source": source, "status": "skipped", "reason": reason, "duplicate_of": first}
            self._records.enter(number, [line], original=twin)
        return None

    def job(self, number: int) -> Job | None:
        if (row := self._ledger.row(number)) is None or row.status != "pending":
            return None
        facts = self._ledger.facts(number)
        return Job(number, facts["files"], facts["laterality"], facts["notes"])

    def sweep(self) -> None:
        """After a whole walk, drops what is neither a result nor about a file that is still there."""
        dead = [
            row.id
            for row in self._ledger.rows()
            if row.id not in self.seen
            and (row.status == "pending" or (row.status != "ok" and self._never_was(row)))
        ]
        if dead:
            with self._records.changing(dead):
                pass

    def _never_was(self, row: Row) -> bool:
        """A mistyped path, or a folder that was empty or could not be listed."""
        first = self._ledger.stamps(row.id)[0]
        return first.size < 0 or os.path.isdir(first.path)  # noqa: PTH112

    def _stands(self, row: Row, named: bool) -> bool:
        if row.status == "pending" or self._is_due(row):
            return False
        if row.original is not None:
            return self._is_sound(row.original)
        return row.status == "ok" or row.named == named  # Another kind of file fails only when named.

    def _is_due(self, row: Row) -> bool:
        """Whether an earlier run left it to be done."""
        return row.id not in self.fresh and (
            row.status == "pending" or (row.status == "failed" and self._retry)
        )

    def _is_sound(self, number: int) -> bool:
        """Whether an input has, or will get, an outcome that is about its files as they are."""
        row = self._ledger.row(number)
        if row is None or self._is_due(row):
            return False
        return all(
            (now := Stamp.of(then.path)) == then or now.size < 0 for then in self._ledger.stamps(number)
        )

    def _original(self, content: _Content, gone: Sequence[int]) -> int | None:
        """The input that this one copies. Contents are read only when headers agree."""
        ledger, likeness = self._ledger, content.likeness
        if not (likeness and ledger.has_like(likeness, min(gone, default=None)) and content.digest):
            return None
        for other in ledger.twins(likeness, None):  # No worker has read these yet.
            if other not in gone and self._is_sound(other):
                files = [Path(os.fsdecode(stamp.path)) for stamp in ledger.stamps(other)]
                ledger.set_digest(other, duplicates.digest(files))
        twins = ledger.twins(likeness, content.digest)
        return next((other for other in twins if other not in gone and self._is_sound(other)), None)

    def _departed(self, stamp: Stamp) -> list[Row]:
        """Inputs that had a file like this, which is gone, as after an archive is mounted elsewhere."""
        ledger = self._ledger
        gone = (n for n in ledger.stamped_like(stamp) if Stamp.of(ledger.stamps(n)[0].path).size < 0)
        return [row for row in map(ledger.row, gone) if row]

    def _keep(self, row: Row, sighting: Sighting, stamps: Sequence[Stamp], content: _Content) -> None:
        """The files were touched or moved, but are the same."""
        if [stamp.path for stamp in self._ledger.stamps(row.id)] == [stamp.path for stamp in stamps]:
            with self._ledger.transaction():
                self._ledger.stamp(row.id, stamps)
        else:
            lines = [line | {"source": str(sighting.files[0])} for line in self._ledger.lines(row.id)]
            with self._adding(sighting, stamps, [row.id], content, keep_pictures=True):
                self._records.enter(row.id, lines, announce=False)
            self.fresh.remove(row.id)
        self.seen.add(row.id)

    @contextmanager
    def _adding(
        self,
        sighting: Sighting,
        stamps: Sequence[Stamp],
        gone: Sequence[int],
        content: _Content | None,
        *,
        keep_pictures: bool = False,
    ) -> Iterator[int]:
        """The input takes the place of those that had its files."""
        facts = {name: getattr(sighting, name) for name in ("identity", "laterality", "notes")}
        facts["files"] = list(map(str, sighting.files))
        with self._records.changing(gone, keep_pictures=keep_pictures):
            likeness = content.likeness if content else None
            number = self._ledger.add(
                min(gone, default=None), stamps, facts, named=sighting.named, likeness=likeness
            )
            if content and "digest" in vars(content):
                self._ledger.set_digest(number, content.digest)
            self.seen.add(number)
            self.fresh.add(number)
            yield number


class _Content:
    def __init__(self, sighting: Sighting) -> None:
        self._files = sighting.files
        self.likeness = duplicates.likeness(sighting.files, sighting.identity, sighting.laterality)

    @cached_property
    def digest(self) -> str | None:
        return duplicates.digest(self._files)

    def equals(self, likeness: str | None, digest: str | None) -> bool:
        return digest is not None and likeness == self.likeness and digest == self.digest

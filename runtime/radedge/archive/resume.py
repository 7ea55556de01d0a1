"""Decides what each input is to the ledger: done, moved, changed, a duplicate, or new.

The methods of ``Resumer`` are in the order in which a file meets them.
"""

from __future__ import annotations

import hashlib
import os
from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from radedge.archive.jobs import Done
from radedge.archive.ledger import Row, Stamp
from radedge.archive.records import Records, duplicate_line
from radedge.archive.worker import digest
from radedge.errors import InputError, MachineError
from radedge.pipelines.base import Input, Job
from radedge.readers import InputFile

VANISHED = "it vanished during the run. Check the disk or the mount."


class Resumer:
    """``present`` has the paths that this command named and that had files when it began."""

    def __init__(self, records: Records, present: Collection[Path], *, retry: bool) -> None:
        self._records, self._ledger = records, records.ledger
        self._present, self._retry = present, retry
        self._stamps: dict[Path, Stamp] = {}
        self._departed: _Departed | None = None
        self.seen: set[int] = set()
        """This command's inputs."""
        self.fresh: set[int] = set()
        """Those of them that no earlier run had done."""
        self.unsettled = False
        """Whether something has changed behind the walk, so that another is needed."""
        self.lists_all = False
        """Whether a whole walk tells the study of every input, even of one that has to wait."""

    @property
    def backlog(self) -> int:
        """About how many inputs are known of, and not yet ready for a worker."""
        return 0

    def begin_walk(self) -> None:
        self.unsettled, self._departed = False, None

    def meet(self, found: InputFile) -> InputFile:
        """Stamps a file before anything reads it. If the stamp still holds at the end, all read the same."""
        self._stamps[found.path] = Stamp.of(found.path)
        return found

    def recall(self, found: InputFile) -> Row | None:
        """The finished input that a file is part of, if that still stands. The file is not opened."""
        now = self._stamps[found.path]
        if owner := self._ledger.owner(now.path):
            row, then = owner
            if now.is_missing and row.is_judged:  # A disk that is not mounted must not undo results.
                stands = True
            else:
                disputed = row.status == "failed" and self._ledger.facts(row.id)["disputed"]
                stands = now == then and not disputed and self._stands(row, found.named)
            if stands:
                del self._stamps[found.path]
                self.seen.add(row.id)
                return row
        self._records.begin()
        return None

    def admit(self, item: Input) -> int | None:
        """Enters an input whose headers have been read. Gives its number if it needs a worker."""
        stamps, source = list(map(self._stamp_when_met, item.files)), str(item.files[0])
        for path in item.files:
            self._records.postponed.pop(str(path), None)
        if item.machine_fault or (item.fault and self._has_vanished(item)):
            self._records.postpone(source, item.machine_fault or f"{source}: {VANISHED}")
            return None

        # Done already, although discovery had to read it to know.
        earlier = sorted({owner[0] for stamp in stamps if (owner := self._ledger.owner(stamp.path))})
        if len(earlier) == 1 and self._covers(earlier[0], item, stamps):
            self.seen.add(earlier[0].id)
            return None

        # Touched, moved or copied, but with the same content.
        content = _Content(item, stamps)
        earlier = earlier or self._find_departed(item, stamps[0], content)
        if len(earlier) == 1 and self._keeps_result(earlier[0], item, content):
            self._records.move(earlier[0].id, list(map(str, item.files)), stamps)
            self.seen.add(earlier[0].id)
            return None

        # New or changed. It takes the place of those that had its files.
        replaced = [row.id for row in earlier]
        original = self._original(content, replaced)
        self.unsettled |= any(copy in self.seen for each in replaced for copy in self._ledger.copies(each))
        with self._records.changing(replaced):
            number = self._records.add(min(replaced, default=None), item, stamps, *content.known)
            if item.fault:
                self._records.enter(number, [item.fault.to_dict()])
            elif original is not None:
                line = duplicate_line(source, self._ledger.facts(original)["files"][0])
                self._records.enter(number, [line], original=original)
        self.seen.add(number)
        self.fresh.add(number)
        return number if not item.fault and original is None else None

    def job(self, number: int) -> Job | None:
        """None if the input has been replaced, or its files are no longer those whose headers were read."""
        if (row := self._ledger.row(number)) is None or row.status != "pending":
            return None
        facts = self._ledger.facts(number)
        now = list(map(Stamp.of, facts["files"]))
        if now == self._ledger.stamps(number):
            return self._job(number, facts)
        missing = any(stamp.is_missing for stamp in now)
        cause = VANISHED if missing else "it keeps changing. Wait until it has been written."
        self._records.postpone(facts["files"][0], f"{facts['files'][0]}: {cause}")
        self.unsettled = True
        return None

    def finish(self, done: Done) -> None:
        """A result is kept only if the identity, the pixels and the digest all came from the same bytes."""
        job = self.job(done.id)
        if job and not done.machine_fault:
            self._keep(done)
            return
        self._records.writer.remove(done.lines)
        if job and done.machine_fault:
            self._records.postpone(job.source, done.machine_fault)

    def sweep(self) -> None:
        """After a whole walk, sees to the inputs that it did not meet. Their results stay."""
        dead = []
        for row in [row for row in self._ledger.rows() if row.id not in self.seen]:
            stamps = self._ledger.stamps(row.id)
            # A mistyped path, or a folder that was empty or could not be listed.
            never_was = stamps[0].is_missing or os.path.isdir(stamps[0].path)  # noqa: PTH112
            if row.status == "pending" or (never_was and not row.is_judged):
                dead.append(row.id)
                continue
            now = Stamp.of(Path(self._records.working_folder, self._ledger.facts(row.id)["files"][0]))
            # A link in its name leads elsewhere now.
            if now.path != stamps[0].path and not (now.is_missing and stamps[0].now().is_missing):
                self._records.move(row.id, _paths(stamps), stamps)
        if dead:
            with self._records.changing(dead):
                pass

    def _job(self, number: int, facts: Mapping[str, Any]) -> Job:
        _, _, view = facts["identity"]
        return Job(number, facts["files"], facts["laterality"], facts["notes"], view)

    def _keep(self, done: Done) -> None:
        with self._records.changing():
            self._ledger.set_digest(done.id, done.digest)
            self._records.enter(done.id, done.lines)

    def _stamp_when_met(self, path: Path) -> Stamp:
        """A file that was recalled had the ledger's."""
        if stamp := self._stamps.pop(path, None):
            return stamp
        now = Stamp.of(path)
        return owner[1] if (owner := self._ledger.owner(now.path)) else now

    def _has_vanished(self, item: Input) -> bool:
        """A path that was named, and never there, is only mistyped."""
        try:
            for path in item.files:
                path.lstat()
        except FileNotFoundError:
            return not item.named or path in self._present
        except (OSError, ValueError):
            pass
        return False

    def _stands(self, row: Row, named: bool) -> bool:
        """Whether the outcome of an input that has not changed is still good."""
        if row.status == "pending" or (row.status == "failed" and self._retry and row.id not in self.fresh):
            return False
        if row.original is not None:
            return self._is_sound(row.original)
        if not row.is_judged and row.named != named:  # Another kind of file fails only when it is named.
            return False
        return row.id in self.seen or self._records.writer.has_all(self._ledger.lines(row.id))

    def _is_sound(self, number: int) -> bool:
        """Whether an input can answer for its copies: it has a result, or this command will tell of it."""
        ledger = self._ledger
        row = ledger.row(number)
        if row is None or not (row.is_judged or number in self.seen):
            return False
        then = ledger.stamps(number)
        now = [stamp.now() for stamp in then]
        if now == then or any(stamp.is_missing for stamp in now):
            return now == then or row.is_judged
        known = ledger.content(number)[1]
        if not row.is_judged or known is None or known != _digest_of(_paths(then)):
            return False
        with ledger.transaction():  # It was only touched.
            ledger.stamp(number, now)
        return True

    def _covers(self, row: Row, item: Input, stamps: Sequence[Stamp]) -> bool:
        """Whether a finished input is this one, or the whole series of which these are some slices."""
        then = self._ledger.stamps(row.id)
        if row.is_judged and set(stamps) < set(then):
            return all(stamp.now() == stamp for stamp in then)
        if then != stamps or not self._stands(row, item.named):
            return False
        disputed = row.status == "failed" and self._ledger.facts(row.id)["disputed"]
        return not disputed or self._ledger.lines(row.id) == [item.fault and item.fault.to_dict()]

    def _find_departed(self, item: Input, stamp: Stamp, content: _Content) -> list[Row]:
        """The input that this one was at another path, if any."""
        self._departed = self._departed or _Departed(self._records, self.seen)
        if (row := self._departed.take(item, stamp, content)) is None:
            return []
        if not (old := self._ledger.stamps(row.id)[0]).now().is_missing:
            self._records.unfinished.follow(*map(Path, _paths([old, stamp])))
        return [row]

    def _keeps_result(self, row: Row, item: Input, content: _Content) -> bool:
        """A failure is not kept, as whatever touched the file may have mended the cause."""
        likeness, known = self._ledger.content(row.id)
        return (
            (row.is_judged or row.original is not None)
            and likeness == content.likeness
            # A picture has no likeness, and --paths may give its new path to another patient.
            and tuple(self._ledger.facts(row.id)["identity"]) == item.identity
            and known is not None
            and self._stands(row, item.named)
            and known == content.digest
        )

    def _original(self, content: _Content, replaced: Sequence[int]) -> int | None:
        """The input that this one copies. Contents are read only when headers agree."""
        ledger, likeness = self._ledger, content.likeness
        if not (likeness and ledger.has_like(likeness, min(replaced, default=None)) and content.digest):
            return None
        for other in ledger.twins(likeness, None):  # No worker has read these yet.
            if other not in replaced and self._is_sound(other):
                ledger.set_digest(other, _digest_of(_paths(ledger.stamps(other))))
        twins = ledger.twins(likeness, content.digest)
        return next((other for other in twins if other not in replaced and self._is_sound(other)), None)


class _Content:
    """What tells that two inputs are the same. Archives reuse UIDs, so the likeness alone does not."""

    def __init__(self, item: Input, stamps: Sequence[Stamp]) -> None:
        self._item = item
        marks = [
            (file.uid, file.syntax, stamp.size - file.start)
            for file, stamp in zip(item.sources, stamps, strict=False)
        ]
        text = repr((marks, (item.identity, item.laterality))).encode()  # Ledgers hold its hash.
        has_uids = marks and all(file.uid for file in item.sources)
        self.likeness = hashlib.sha256(text).hexdigest()[:32] if has_uids else None
        """Equal for any two copies, from their headers alone. None for an input that has no UID."""

    @cached_property
    def digest(self) -> str | None:
        """An input with a fault has none: it may be a pipe, or gigabytes of something else."""
        return None if self._item.fault else _digest_of(list(map(str, self._item.files)))

    @property
    def known(self) -> tuple[str | None, str | None]:
        """The likeness, and the digest if it has been needed."""
        return self.likeness, vars(self).get("digest")


class _Departed:
    """Earlier inputs that may turn up at another path: their files are gone, or the run folder was copied.

    Copying changes a file's times, so they are known by their digests. Those that have none, being pending
    or unusable, are known by name, size and identity.
    """

    def __init__(self, records: Records, seen: set[int]) -> None:
        self._ledger, self._seen = records.ledger, seen
        self._marks: set[object] = set()  # A new file is hashed only if its likeness or size is among these.
        self._numbers: defaultdict[object, deque[int]] = defaultdict(deque)
        for row in (row for row in self._ledger.rows() if row.id not in seen):
            first, facts = self._ledger.stamps(row.id)[0], self._ledger.facts(row.id)
            if first.is_missing or not (records.is_inherited(facts) or first.now().is_missing):
                continue
            likeness, known = self._ledger.content(row.id)
            if known:
                # The likeness has the patient in it, and --paths may give the new path to another.
                self._marks |= {likeness or first.size, first.size}
                self._numbers[known, first.name].append(row.id)
                self._numbers[known].append(row.id)
            elif row.status != "ok":
                self._numbers[first.name, first.size, tuple(facts["identity"])].append(row.id)

    def take(self, item: Input, first: Stamp, content: _Content) -> Row | None:
        keys = list[object]()
        if content.likeness in self._marks or first.size in self._marks:
            keys += (content.digest, first.name), content.digest
        for key in (*keys, (first.name, first.size, item.identity)):
            while numbers := self._numbers.get(key):
                if (number := numbers.popleft()) not in self._seen and (row := self._ledger.row(number)):
                    return row
        return None


def _digest_of(files: Sequence[str]) -> str | None:
    with suppress(InputError, MachineError):  # A worker will meet the same fault, and tell of it.
        return digest(files)
    return None


def _paths(stamps: Sequence[Stamp]) -> list[str]:
    return [os.fsdecode(stamp.path) for stamp in stamps]

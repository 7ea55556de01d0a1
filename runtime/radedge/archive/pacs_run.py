"""A run over what a PACS has for a query. The ledger knows each instance by its UIDs."""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydicom.uid import UID

from radedge.archive.fetch import Absent, Fetched, Fetcher, Missed, Scratch, source_of
from radedge.archive.jobs import Done
from radedge.archive.ledger import Ledger, Row, Stamp
from radedge.archive.records import Records, UnfinishedPaths
from radedge.archive.resume import Resumer
from radedge.archive.run import IDLE, Run, Walk
from radedge.core.results import Line, Unanswered
from radedge.core.volumes import Identity
from radedge.errors import UsageError
from radedge.outputs.folder import RunFolder
from radedge.pacs.base import NO_STUDY, Match, Pacs
from radedge.pacs.network import PacsError
from radedge.pacs.query import Query, Series, StudySearch
from radedge.pipelines.base import Input, Job
from radedge.readers import InputFile

log = logging.getLogger(__name__)

_INPUTS_IN_A_STUDY = 4  # A guess, by which the number of workers is chosen.
_MOST_WARNINGS = 10


@dataclass
class PacsInputs:
    pacs: Pacs
    query: Query
    room: int
    """Bytes that may be fetched ahead."""
    scratch: Path | None = None
    """By default, the run folder."""
    studies: Sequence[Match | str] = ()
    are_all: bool = True

    def find_studies(self) -> None:
        try:
            self.pacs.find("STUDY", {"StudyInstanceUID": NO_STUDY}, 0)  # A wrong address is not waited for.
            if self.query.studies:
                self.studies = self.query.studies
                return
            search = StudySearch(self.pacs, self.query)
        except PacsError as error:
            raise UsageError(f"{error}. Nothing was changed. Check {self.pacs.particulars}.") from None
        self.studies, self.are_all = search.studies, search.is_whole
        log.info("Studies that %s lists: %s", self.pacs.address, f"{len(self.studies):,}")


@dataclass(frozen=True)
class PacsRun(Run):
    source: PacsInputs = field(kw_only=True)

    def _check(self, stack: ExitStack) -> None:
        stack.callback(self.source.pacs.close)
        if self.source.scratch and not self.source.scratch.is_dir():
            raise UsageError(f"--scratch: {self.source.scratch} is no folder. Make it, or give another.")
        self.source.find_studies()
        if self.force and not self.source.studies:
            raise UsageError("No study matches the query, so nothing was replaced. Check it.")

    def _count(self, folder: RunFolder, most: int) -> int:
        return min(_INPUTS_IN_A_STUDY * len(self.source.studies), most)

    def _begin(
        self, folder: RunFolder, ledger: Ledger, announce: Callable[[Sequence[Line]], None], stack: ExitStack
    ) -> Walk:
        source, output = self.source, folder.path.resolve()
        unfinished = UnfinishedPaths(ledger, query=source.query.name)
        records = Records(folder, ledger, self.config, unfinished, announce)
        if not source.are_all:
            reason = "the PACS cut its list of studies short. Raise its limit, or name them with --studies."
            records.postpone("pacs", f"pacs: {reason}")
        name = f".radedge-fetched-{hashlib.sha256(os.fsencode(output)).hexdigest()[:12]}"
        path = source.scratch.resolve() / name if source.scratch else output / ".radedge-fetched"
        scratch = stack.enter_context(closing(Scratch(path, source.room)))
        fetcher = Fetcher(source.pacs, source.studies, source.query.modalities, self.config.pipeline, scratch)
        resumer = PacsResumer(records, stack.enter_context(closing(fetcher)), scratch, retry=self.retry)
        resumer.lists_all = source.are_all
        return Walk(records, resumer, resumer.walk)


class PacsResumer(Resumer):
    """An instance never changes under its UID, so what the ledger has is not fetched again."""

    def __init__(self, records: Records, fetcher: Fetcher, scratch: Scratch, *, retry: bool) -> None:
        super().__init__(records, (), retry=retry)
        self._fetcher, self._scratch, self._pipeline = fetcher, scratch, records.pipeline
        self._classes = self._pipeline.sop_classes()

    @property
    def backlog(self) -> int:
        return self._fetcher.unfinished

    def walk(self) -> Iterator[int | None]:
        while self._fetcher.unfinished:
            event = self._fetcher.next_event()
            if isinstance(event, Series):
                self._request(event)
            elif isinstance(event, Fetched):
                yield from self._admit_files(event)
            elif isinstance(event, Missed):
                self._postpone(*event)
            elif isinstance(event, Absent):
                self._refuse(*event)
            yield None if event else IDLE

    def job(self, number: int) -> Job | None:
        if (row := self._ledger.row(number)) is None or row.status != "pending":
            return None
        facts = self._ledger.facts(number)
        return self._job(
            number, facts | {"files": [str(self._scratch.file_of(each)) for each in facts["files"]]}
        )

    def finish(self, done: Done) -> None:
        job, rename = self.job(done.id), self._scratch.renamed
        if job and done.machine_fault:
            self._records.postpone(rename(job.source), rename(done.machine_fault))
        if job and not done.machine_fault:
            self._keep(done._replace(lines=rename(done.lines)))
        else:
            self._records.writer.remove(done.lines)
        self._scratch.release(map(Path, job.files) if job else ())

    def _request(self, series: Series) -> None:
        """Asks for what of a series is not done."""
        prefix = f"{source_of(series.study, series.uid)}/"
        known = {os.fsdecode(path): row for path, row in self._ledger.under(os.fsencode(prefix))}
        stands = {row.id for row in set(known.values()) if self._stands(row, False)}
        done = {source for source, row in known.items() if row.id in stands}
        self.seen |= stands
        if not series.instances:
            if not (series.total and len(done) == len(known) >= series.total):
                self._records.begin()
                self._fetcher.request(series, ())
            return
        sources = {uid: source_of(series.study, series.uid, uid) for uid in series.instances}
        wanted = set()
        for uid, source in sources.items():
            if source not in done and (sop_class := series.instances[uid]) not in ("", *self._classes):
                self._skip(series, source, sop_class)
            elif source not in done:
                wanted.add(uid)
        if wanted:
            slices = {number for number in stands if self._ledger.facts(number).get("together")}
            wanted |= {
                uid for uid, source in sources.items() if source in done and known[source].id in slices
            }
            self._records.begin()
            self._fetcher.request(series, sorted(wanted))

    def _admit_files(self, fetched: Fetched) -> Iterator[int]:
        files, rename = [InputFile(file, False) for file in fetched.files], self._scratch.renamed
        unused = set(fetched.files)
        for item in filter(
            None, self._pipeline.discover([files[0].path.parent], files, lambda _: None, None)
        ):
            sources = [rename(str(file)) for file in item.files]
            if item.machine_fault:
                reason = rename(item.machine_fault).removeprefix(f"{sources[0]}: ")
                self._postpone(sources[0], fetched.series.study, reason)
                continue
            own = replace(
                item,
                files=list(map(Path, sources)),
                fault=item.fault and replace(item.fault, source=sources[0], reason=rename(item.fault.reason)),
                identity=item.identity._replace(study=item.identity.study or fetched.series.study),
                notes=rename(list(item.notes)),
            )
            sizes = [Stamp.of(file).size for file in item.files]
            if (number := self._enter(own, sizes, together=fetched.together)) is not None:
                unused -= set(item.files)
                yield number
        self._scratch.release(unused)

    def _enter(self, item: Input, sizes: Sequence[int], *, together: bool = False) -> int | None:
        """Gives the input's number if it needs a worker."""
        stamps = [Stamp(os.fsencode(file), size, 0, 0) for file, size in zip(item.files, sizes, strict=True)]
        earlier: list[Row] = sorted({each[0] for stamp in stamps if (each := self._ledger.owner(stamp.path))})
        if len(earlier) == 1 and self._ledger.stamps(earlier[0].id) == stamps:
            is_same = not item.fault or self._ledger.lines(earlier[0].id) == [item.fault.to_dict()]
            if is_same and (item.fault or earlier[0].is_judged) and self._stands(earlier[0], item.named):
                self.seen.add(earlier[0].id)
                return None
        replaced = [row.id for row in earlier]
        with self._records.changing(replaced):
            number = self._records.add(
                min(replaced, default=None), item, stamps, None, None, together=together
            )
            if item.fault:
                self._records.enter(number, [item.fault.to_dict()])
        self.seen.add(number)
        self.fresh.add(number)
        return None if item.fault else number

    def _skip(self, series: Series, source: str, sop_class: str) -> None:
        reason = f"{source}: it is {UID(sop_class).name}, not {self._pipeline.images}, so it was not fetched."
        fault = Unanswered(source, None, "skipped", reason)
        self._enter(Input([Path(source)], False, fault, Identity(study=series.study)), [0])

    def _refuse(self, study: str, reason: str) -> None:
        """With no size, it leaves the ledger like a mistyped path, once a command no longer meets it."""
        source = source_of(study)
        fault = Unanswered.failure(source, f"{source}: {reason}")
        self._enter(Input([Path(source)], True, fault, Identity(study=study)), [-1])

    def _postpone(self, source: str, study: str, reason: str) -> None:
        self._records.postpone(source, f"{source}: {reason}", study)
        if len(self._records.postponed) <= _MOST_WARNINGS:  # The run may go on for days.
            log.warning("left for later: %s: %s", source, reason)

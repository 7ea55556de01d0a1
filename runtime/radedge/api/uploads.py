"""What a worker process does with uploaded files. Their headers are read there too, as parsers can crash."""

from __future__ import annotations

import base64
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from radedge.archive.jobs import RunConfig, Worker
from radedge.core.results import Line, status_of
from radedge.errors import MachineError, UsageError
from radedge.pipelines.base import Input, Job, Pipeline
from radedge.readers import InputFile

UPLOAD = "upload"  # The source of a lone file. Those of several are numbered from 1.

_MEDIA = {".png": "image/png", ".npz": "application/zip"}


class Answer(NamedTuple):
    path: Path
    """A JSON list of lines. With arrays it can be large, so it is never held in memory."""
    statuses: Counter[str]
    """Of the inputs."""
    foreign: bool = False
    """Whether every file is of a kind that this pipeline does not take."""


@dataclass(frozen=True)
class Upload:
    """The files of one request, in a folder that is the request's own."""

    files: Sequence[Path]
    pictures: bool = False
    arrays: bool = False
    view: str | None = None
    """Such as ``lcc``, in place of the header's. It is what a file-paths table would tell a run."""

    @property
    def folder(self) -> Path:
        return self.files[0].parent

    def __call__(self, worker: Worker, config: RunConfig, beat: Callable[[int], None]) -> Answer | UsageError:
        """A wrong request is returned, since an error that is raised would end the worker."""
        pipeline = config.pipeline
        inputs = self._discover(pipeline, beat, named=True)
        if fault := next(filter(None, (item.machine_fault for item in inputs)), None):
            raise MachineError(fault)
        if self.view:
            if sum(not item.fault for item in inputs) > 1:
                return UsageError("view is for one volume, and these files hold several. Send each alone.")
            side = self.view[0].upper()
            inputs = [
                replace(i, laterality=side, identity=i.identity._replace(view=self.view)) for i in inputs
            ]
        # Only a file that is met in a folder is skipped for its kind.
        foreign = all(item.fault for item in inputs) and all(
            item.fault and item.fault.status == "skipped"
            for item in self._discover(pipeline, beat, named=False)
        )
        jobs = [
            Job(
                number,
                list(map(str, item.files)),
                item.laterality,
                item.notes,
                item.identity.view,
            )
            for number, item in enumerate(inputs)
            if not item.fault
        ]
        config = replace(
            config, output=str(self.folder), pictures=self.pictures, arrays=self.arrays, review=False
        )
        results = {}
        for done in worker.run(config, jobs, beat):
            if done.machine_fault:
                raise MachineError(done.machine_fault)
            results[done.id] = done.lines
        named = pipeline.name_lines()
        lines = [
            named(item.identity, [item.fault.to_dict()] if item.fault else results[number])
            for number, item in enumerate(inputs)
        ]
        return self.answer(config.command, lines)._replace(foreign=foreign)

    def answer(self, name: str, inputs: Sequence[Sequence[Line]]) -> Answer:
        """Writes each input's lines, without the server's paths."""
        path, prefix = self.folder / f"{name}.json", json.dumps(f"{self.folder}/")[1:-1]
        with path.open("w") as file:
            file.write("[")
            for number, line in enumerate(line for lines in inputs for line in self._embedded(lines)):
                file.write(",\n" * bool(number) + json.dumps(line).replace(prefix, ""))
            file.write("]\n")
        return Answer(path, Counter(map(status_of, inputs)))

    def _discover(self, pipeline: Pipeline[Any], beat: Callable[[int], None], *, named: bool) -> list[Input]:
        inputs = []
        files = (InputFile(path, named) for path in self.files)
        for item in pipeline.discover(self.files, files, lambda found: None, None):
            inputs += [item] if item else []
            beat(0)
        return inputs

    def _embedded(self, lines: Sequence[Line]) -> Iterator[Line]:
        """With data URLs in place of file names. A clip's one picture stays on the line that decides."""
        decided = any("decides" in line for line in lines)
        for line in map(dict, lines):
            if decided and "decides" not in line:
                line.pop("picture", None)
            line |= {key: self._data_url(line[key]) for key in ("picture", "arrays") if key in line}
            if "pictures" in line:
                line["pictures"] = list(map(self._data_url, line["pictures"]))
            yield line

    def _data_url(self, name: str) -> str:
        path = self.folder / name
        content = base64.b64encode(path.read_bytes()).decode()
        path.unlink()
        return f"data:{_MEDIA[path.suffix]};base64,{content}"

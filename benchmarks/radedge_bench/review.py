"""What the worklist's slices and frames add to a run: ``python -m radedge_bench.review BUNDLE FILE...``.

One loaded model does the files with and without them, in turns. Explanations are drawn both times.
"""

from __future__ import annotations

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

from radedge.archive.worker import InlineWorker
from radedge.cli.runs import config_of
from radedge.outputs.writer import REVIEW
from radedge.pipelines.base import Job

_ROUNDS = 3


def main(bundle: str, *files: str) -> None:
    worker, jobs = InlineWorker(), [Job(number, [file]) for number, file in enumerate(files)]
    with tempfile.TemporaryDirectory() as folder:
        config = config_of(bundle, None, Path(folder), {"device": "auto", "engine": "auto"}, "auto")

        def seconds(*, review: bool) -> tuple[float, float]:
            wall, cpu = time.perf_counter(), time.process_time()
            for done in worker.run(replace(config, review=review), jobs, lambda count: None):
                if not any(line["status"] == "ok" for line in done.lines):
                    sys.exit(done.lines[0]["reason"])
            return time.perf_counter() - wall, time.process_time() - cpu

        seconds(review=True)  # Loads the model.
        rounds = [(seconds(review=False), seconds(review=True)) for _ in range(_ROUNDS)]
        sizes = [file.stat().st_size for file in Path(folder, REVIEW).iterdir()]
    worker.close()
    for clock, name in enumerate(("wall", "CPU")):
        base = median(without[clock] for without, _ in rounds)
        added = median(both[1][clock] / both[0][clock] - 1 for both in rounds)
        print(f"{name} time: {base:.2f} s without, and {added:+.1%} with them")
    print(f"{len(sizes)} pictures, {sum(sizes) / 1e6:.1f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])

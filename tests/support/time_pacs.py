"""Times a command on a folder of DICOM files, and on the same files in an Orthanc on 127.0.0.1.

In tests/:  python -m support.time_pacs classify|screen BUNDLE FOLDER [OPTION...]

Each way is a new process with a new run folder. Orthanc shares the machine, but is not in the CPU time.
"""

import csv
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support.nodes import free_port
from support.orthanc import DICOMWEB, running_orthanc


def timed(*arguments, output):
    """Seconds on the clock and of CPU, and the verdicts."""
    start, cpu = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, "-m", "radedge", *map(str, arguments), "-o", output], capture_output=True)
    seconds = time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu
    with (output / "inputs.csv").open(encoding="utf-8-sig") as file:
        return *seconds, sorted(
            (row["status"], row["label"], row["suspicion"]) for row in csv.DictReader(file)
        )


def main(command, bundle, folder, *options):
    with (
        tempfile.TemporaryDirectory() as work,
        running_orthanc(Path(work, "pacs"), Plugins=[str(DICOMWEB)]) as pacs,
    ):
        files = [file for file in Path(folder).rglob("*") if file.is_file()]
        for file in files:
            pacs.ask("instances", file.read_bytes())
        pacs.ask("modalities/radedge", ["RADEDGE", "127.0.0.1", port := free_port()], "PUT")
        peer = f"PACS@127.0.0.1:{pacs.port}"
        ways = {
            "folder": [folder],
            "DICOMweb": [f"http://127.0.0.1:{pacs.web}/dicom-web"],
            "C-GET": [peer],
            "C-MOVE": [peer, "--listen", f"127.0.0.1:{port}"],
        }
        print(f"{len(files)} files, {sum(file.stat().st_size for file in files) / 1e6:.0f} MB")
        timed(command, bundle, files[0], *options, output=Path(work, "warm"))  # The model is compiled once.
        base = None
        for name, inputs in ways.items():
            run = command, bundle, *inputs, *options
            wall, cpu, verdicts = timed(*run, output=Path(work, name))
            again, *_ = timed(*run, output=Path(work, name))
            base = base or (wall, verdicts)
            print(
                f"{name:9}{wall:7.2f} s ({wall / base[0]:.2f}×){cpu:7.2f} s of CPU, again {again:5.2f} s, "
                f"{'the same' if verdicts == base[1] else 'OTHER'} verdicts",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])

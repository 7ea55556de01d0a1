"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

BundlePath = Annotated[
    Path,
    typer.Argument(metavar="BUNDLE", help="A folder made by `radedge build`, demo-ultrasound or demo-dbt."),
]
Inputs = Annotated[
    list[Path],
    # An unreadable input fails alone, later; it must not stop the others here.
    typer.Argument(metavar="INPUT...", help="Images, DICOM files or folders.", readable=False),
]
Output = Annotated[Path, typer.Option("--output", "-o", help="The folder for results and pictures.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the results already in the folder.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Engine = Annotated[str, typer.Option(help="auto, tensorrt, torch or openvino.")]
Precision = Annotated[
    str, typer.Option(help="auto (the fastest that passed its gate, else fp32), fp32, fp16, bf16 or int8.")
]
Batch = Annotated[
    int | None, typer.Option(help="Frames, or a volume's crops, run at once. More gives throughput on a GPU.")
]

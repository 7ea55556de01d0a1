"""Arguments that several commands share."""

import re
from pathlib import Path
from typing import Annotated

import typer

from radedge.errors import UsageError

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
Force = Annotated[bool, typer.Option("--force", help="Replace the folder's results, and do not resume.")]
Dicom = Annotated[
    bool, typer.Option("--dicom", help="Also write each result as DICOM objects, in its source's study.")
]
Send = Annotated[str, typer.Option(help="What --to gets: sr (the report), sc (pictures), pr (boxes).")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Engine = Annotated[str, typer.Option(help="auto, tensorrt, native, torch or openvino.")]
Precision = Annotated[
    str, typer.Option(help="auto (the fastest that passed its gate, else fp32), fp32, fp16, bf16 or int8.")
]
Region = Annotated[
    bool | None,
    typer.Option(
        help="Search only around the breast. Default: yes, if the variant passed its gate that way.",
        show_default=False,
    ),
]
AsPublished = Annotated[
    bool,
    typer.Option(
        "--as-published",
        help="Prepare input as the authors' code does, with no search for the scan area and no cleaning.",
    ),
]
AnyImage = Annotated[bool, typer.Option("--any-image", help="Decline nothing, whatever it shows.")]
ScanArea = Annotated[
    str | None,
    typer.Option(metavar="X0,Y0,X1,Y1", help="The scan area, in place of the one that is found."),
]
Stride = Annotated[int, typer.Option(min=1, help="Search every Nth slice, and those beside any hit.")]
Workers = Annotated[
    int | None,
    typer.Option(
        min=0, help="Worker processes; 0 starts none. Default: one for each GPU, or for every 4 cores."
    ),
]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Work on this Dask cluster.")]
RetryFailed = Annotated[bool, typer.Option("--retry-failed", help="Try again what failed in an earlier run.")]
Timeout = Annotated[
    float,
    typer.Option(min=1, max=1e6, help="Seconds with no progress after which an input is taken to hang."),
]
Rank = Annotated[
    str, typer.Option(help="Rank visual words by contribution, gradient (the paper's) or local_contribution.")
]
Words = Annotated[int, typer.Option(help="Visual words in each result.")]
Images = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Where a table's paths start. Default: its own folder.")
]
Paths = Annotated[Path | None, typer.Option(help="BCS-DBT's file-paths table, for IDs and views.")]
Copy = Annotated[
    Path | None,
    typer.Option(
        "--output", "-o", metavar="DIR", help="Write the changed bundle here, and keep the original."
    ),
]


TIMEOUT = 300.0


def parse_region(text: str) -> tuple[int, int, int, int]:
    if found := re.fullmatch(r"\s*,\s*".join([r"(\d{1,5})"] * 4), text.strip()):
        x0, y0, x1, y1 = map(int, found.groups())
        if x0 < x1 and y0 < y1:
            return x0, y0, x1, y1
    raise UsageError(
        f"--region {text}: it is not a box. Give X0,Y0,X1,Y1: its left, top, right and bottom in pixels, "
        "such as 320,120,1600,1000."
    )

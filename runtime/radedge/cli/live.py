"""``radedge live``."""

from __future__ import annotations

import os
import re
import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from radedge.cli.options import (
    AnyImage,
    BundlePath,
    Device,
    Engine,
    Precision,
    Rank,
    Words,
    parse_region,
)
from radedge.cli.terminal import say, say_running, show
from radedge.errors import UsageError


def live(
    bundle: BundlePath,
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            envvar="RADEDGE_SOURCE",
            help="A V4L2 device, a video file, a DICOM cine, an rtsp:// address or a GStreamer pipeline.",
        ),
    ],
    region: Annotated[
        str | None,
        typer.Option(
            metavar="X0,Y0,X1,Y1",
            help="The scan area, in place of the one that is found. No page is ever sent anything outside "
            "it. You can instead drag the area out on the page.",
        ),
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(
            metavar="WxH",
            help="Analyse only frames of this size. A device is asked for it, or else for 1920x1080.",
        ),
    ] = None,
    loop: Annotated[bool, typer.Option("--loop/--once", help="Play a file again when it ends.")] = True,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="Where Save writes, and a dragged scan area is kept.")
    ] = Path("radedge-saved"),
    host: Annotated[str, typer.Option(help="Any but a loopback address needs RADEDGE_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8750,
    max_age: Annotated[
        float, typer.Option(min=0.1, max=10, help="Seconds from capture after which a verdict is taken down.")
    ] = 1.0,
    device: Device = "auto",
    engine: Engine = "auto",
    precision: Precision = "auto",
    rank: Rank = "contribution",
    words: Words = 10,
    as_published: Annotated[
        bool,
        typer.Option(
            "--as-published",
            help="Seek no scan area. Without --region, the patient's name is then shown and saved.",
        ),
    ] = False,
    any_image: AnyImage = False,
) -> None:
    """Classify and explain ultrasound video as it comes. It serves a page for a browser."""
    from radedge.core.geometry import Box
    from radedge.live.scans import ScanArea
    from radedge.live.server import Server
    from radedge.live.session import Session
    from radedge.live.sources import open_source, parse_size, usual_size
    from radedge.live.viewers import Viewers, check_output
    from radedge.pipelines.domain import require_reference
    from radedge.pipelines.loading import load
    from radedge.web import TOKEN, Access

    if re.search(r"rtsps?:/", str(bundle), re.IGNORECASE):  # The bundle's errors would quote its password.
        raise UsageError("BUNDLE comes first, and then SOURCE. Swap them.")
    box = None if region is None else Box(*parse_region(region))
    frame_size = None if size is None else parse_size(size)
    access = Access(host, os.environ.get(TOKEN) or None)
    check_output(output)
    video = open_source(source, size=frame_size or usual_size(box), loop=loop)
    area = ScanArea(
        video, output, region=box, size=frame_size, as_published=as_published, any_image=any_image
    )
    with (
        Server(access, port) as server,
        load(
            bundle,
            device,
            precision,
            engine=engine,
            rank=rank,
            words=words,
            pipeline="radformer",
            as_published=as_published,
            any_image=any_image,
        ) as model,
    ):
        if not any_image:
            require_reference(model.bundle)
        say_running(model.provenance.to_dict())
        if model.provenance.notice:
            say(model.provenance.notice)
        session = Session(model, video, area, max_age)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Being stopped is its normal end.
        with server.serving(Viewers(session, model.provenance, output)), suppress(KeyboardInterrupt):
            say(
                f"Open this address{f', followed by #token= and {TOKEN}' * bool(access.token)}. Ctrl-C stops."
            )
            show(server.url)
            session.run()
    say(
        f"Stopped. {session.analysed:,} frames were analysed, {session.declined:,} declined "
        f"and {session.dropped:,} dropped."
    )

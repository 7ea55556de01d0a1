"""``radedge serve``."""

from __future__ import annotations

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from radedge.cli.options import TIMEOUT, AnyImage, AsPublished, Device, Engine, Precision, Send, Timeout
from radedge.cli.runs import config_of, require
from radedge.cli.terminal import say, say_running
from radedge.errors import UsageError

_MIB = 1 << 20


class Way(str, Enum):
    BOTH = "both"
    IN = "in"
    OUT = "out"


def serve(
    bundles: Annotated[
        list[Path],
        typer.Argument(metavar="BUNDLE...", help="One for ultrasound, one for tomosynthesis, or both."),
    ],
    to: Annotated[
        str,
        typer.Option(metavar="TITLE@HOST:PORT", help="The PACS that gets the results, as TITLE@HOST:PORT."),
    ],
    spool: Annotated[Path, typer.Option(help="The folder where images wait, on a local disk.")],
    title: Annotated[str, typer.Option(help="This node's AE title.")] = "RADEDGE",
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but a loopback one needs --allow.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 11112,
    allow: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[TITLE@]ADDRESS",
            help="Who may send: an IP address or network, after any TITLE@. Repeat it for more.",
        ),
    ] = None,
    send: Send = "sr,sc,pr",
    tls_cert: Annotated[Path | None, typer.Option(help="This node's certificate. It turns TLS on.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="The certificate's key, if in another file.")] = None,
    tls_ca: Annotated[Path | None, typer.Option(help="The authority that must vouch for every peer.")] = None,
    tls: Annotated[
        Way | None, typer.Option(help="Which connections use TLS: in, out or both. Default: both.")
    ] = None,
    settle: Annotated[
        float, typer.Option(min=0, help="Seconds after its last slice when a series is analysed.")
    ] = 60,
    keep: Annotated[
        float,
        typer.Option(min=0, max=2000, help="Hours for which a series' slices are kept, in case more come."),
    ] = 24,
    max_size: Annotated[int, typer.Option(min=1, help="MiB: a larger instance is refused.")] = 4096,
    min_free: Annotated[int, typer.Option(min=0, help="MiB of the spool's disk to keep for results.")] = 512,
    device: Device = "auto",
    engine: Engine = "auto",
    precision: Precision = "auto",
    as_published: AsPublished = False,
    any_image: AnyImage = False,
    timeout: Timeout = TIMEOUT,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Try again what has failed.")] = False,
) -> None:
    """Be a DICOM node. It takes images from a scanner or a PACS, and stores results to a destination."""
    require("pynetdicom", "`radedge serve`")
    from radedge.bundle import Bundle
    from radedge.node.service import Service
    from radedge.pacs.base import classes_named
    from radedge.pacs.network import Caller, Peer, check_title
    from radedge.pipelines.domain import require_reference
    from radedge.system.tls import Tls

    classes = classes_named(send)
    if not tls_cert and (tls or tls_key or tls_ca):
        raise UsageError("TLS needs this node's certificate. Give it with --tls-cert.")
    files = Tls(tls_cert, tls_key, tls_ca) if tls_cert else None
    how = {"device": device, "engine": engine, "timeout": timeout, "pictures": False, "dicom": True}
    switches = {"as_published": as_published, "any_image": any_image}
    service = Service(
        configs=[config_of(bundle, None, spool, how, precision, **switches) for bundle in bundles],
        spool=spool,
        title=check_title(title, "--title"),
        host=host,
        port=port,
        callers=list(map(Caller.parse, allow or ())),
        destination=Peer.parse(to),
        classes=classes,
        tls_in=None if tls is Way.OUT else files,
        tls_out=None if tls is Way.IN else files,
        settle=settle,
        keep=keep * 3600,
        largest=max_size * _MIB,
        reserve=min_free * _MIB,
        retry_failed=retry_failed,
    )
    if not any_image:
        for bundle in bundles:
            require_reference(Bundle.open(bundle))
    try:
        service.run(say_running)
    except (KeyboardInterrupt, SystemExit):  # Ctrl-C and SIGTERM are how a node is meant to end.
        say("Stopped. Any work that is left waits in the spool.")

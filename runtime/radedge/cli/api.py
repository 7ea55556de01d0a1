"""``radedge api``."""

from __future__ import annotations

import os
import resource
import signal
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from radedge.cli.options import (
    TIMEOUT,
    AnyImage,
    AsPublished,
    Device,
    Engine,
    Precision,
    Rank,
    ScanArea,
    Timeout,
    Words,
    parse_region,
)
from radedge.cli.runs import config_of
from radedge.cli.terminal import say, say_running, show
from radedge.errors import UsageError

if TYPE_CHECKING:
    from radedge.archive.jobs import RunConfig


def api(
    bundles: Annotated[
        list[Path],
        typer.Argument(
            metavar="BUNDLE...", help="Folders from `radedge build`, demo-ultrasound or demo-dbt."
        ),
    ],
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but a loopback one needs RADEDGE_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8760,
    name: Annotated[
        list[str] | None,
        typer.Option(help="A further DNS name by which clients reach this server. Repeat it for more."),
    ] = None,
    tls_cert: Annotated[Path | None, typer.Option(help="The server's certificate. It turns TLS on.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="The certificate's key, if in another file.")] = None,
    tls_ca: Annotated[
        Path | None, typer.Option(help="An authority that must vouch for every client.")
    ] = None,
    max_size: Annotated[
        int, typer.Option(min=1, help="The most MiB in one request, or waiting in one queue.")
    ] = 4096,
    queue: Annotated[
        int,
        typer.Option(
            min=1,
            max=256,
            help="The most requests in a queue. Files have one, and each model's tensors another.",
        ),
    ] = 32,
    workers: Annotated[
        int, typer.Option(min=1, max=64, help="Processes for each bundle's files. Each holds the model.")
    ] = 1,
    batch: Annotated[
        int | None,
        typer.Option(min=1, help="The most concurrent raw frames run at once. Default: 8 on a GPU, else 4."),
    ] = None,
    scratch: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Where an upload lies until it is answered. Default: /dev/shm, which is memory, if it has "
            "2 GiB free, else the temporary folder.",
        ),
    ] = None,
    device: Device = "auto",
    engine: Engine = "auto",
    precision: Precision = "auto",
    region: ScanArea = None,
    rank: Rank = "contribution",
    words: Words = 10,
    as_published: AsPublished = False,
    any_image: AnyImage = False,
    timeout: Timeout = TIMEOUT,
) -> None:
    """Answer other programs over HTTP: files at /v1/analyse, and the Open Inference Protocol at /v2.

    It prints its address when it is ready. /openapi.json describes every request.
    """
    from radedge.api.models import Loading
    from radedge.api.scratch import place_for_uploads, scratch_in
    from radedge.api.server import Limits, Server
    from radedge.bundle import Bundle
    from radedge.pipelines.base import pipeline_of
    from radedge.system.tls import Tls
    from radedge.web import TOKEN, Access, is_loopback

    def configure(bundle: Path) -> RunConfig:
        pipeline = pipeline_of(Bundle.open(bundle))
        given = {"rank": rank, "words": words, "as_published": as_published, "any_image": any_image}
        own: dict[str, Any] = {key: given[key] for key in given.keys() & pipeline.options.keys()}
        if region and pipeline.plain_pictures:  # Only a picture of a screen needs its scan area.
            own["region"] = parse_region(region)
        how = {"device": device, "engine": engine, "timeout": timeout}
        return config_of(bundle, None, uploads, how, precision, **own)

    if not tls_cert and (tls_key or tls_ca):
        raise UsageError("TLS needs the server's certificate. Give it with --tls-cert.")
    access = Access(host, os.environ.get(TOKEN) or None, tuple(name or ()))
    tls = Tls(tls_cert, tls_key, tls_ca).context(server=True) if tls_cert else None
    if not (tls or is_loopback(host)):
        say("Scans and the token will cross the network unencrypted. Use --tls-cert, or a proxy with TLS.")
    # A worker that crashes would leave a patient's scan in its core dump.
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Being stopped is its normal end.
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        server = stack.enter_context(Server(access, port, tls))
        uploads = stack.enter_context(scratch_in(scratch or place_for_uploads()))
        copies = stack.enter_context(scratch_in(Path(tempfile.gettempdir())))
        loading, limits = Loading(configure, copies, workers, batch), Limits(max_size << 20, queue)
        for model in stack.enter_context(server.serving(bundles, loading, limits, uploads)):
            say_running(model.current.description)
            if notice := model.current.description.get("notice"):
                say(notice)
        show(server.url.rstrip("/"))
        while True:
            time.sleep(1)  # A signal may wake another thread, and is then handled only here.
    say("Stopped.")

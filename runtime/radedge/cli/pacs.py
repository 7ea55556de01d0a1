"""The options that let ``classify`` and ``screen`` fetch from a PACS, and store to one."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from radedge.cli.options import Send
from radedge.errors import UsageError

if TYPE_CHECKING:
    from radedge.archive.jobs import RunConfig
    from radedge.archive.run import Run
    from radedge.pacs.base import Pacs

Sources = Annotated[
    list[str],
    typer.Argument(
        metavar="INPUT...",
        help="Images, DICOM files or folders. Or one PACS: a DICOMweb URL, or TITLE@HOST:PORT. A URL's "
        "credentials come from RADEDGE_PACS_TOKEN, or RADEDGE_PACS_USER and RADEDGE_PACS_PASSWORD.",
    ),
]

_URL = r"(?s)\s*[A-Za-z][A-Za-z0-9+.-]*://.*"
_PEER, _WITH_PASSWORD = r".+@[^/\\]+:\d+", r"[^/]+:.*@.+"


@dataclass(frozen=True)
class PacsOptions:
    date: Annotated[
        str | None,
        typer.Option(
            metavar="FROM:TO",
            help="From a PACS, the studies of a day, month, year or range, such as 2024-03 or "
            "2023-07-01:2024-06-30. Default: all.",
        ),
    ] = None
    studies: Annotated[
        Path | None,
        typer.Option(
            help="From a PACS, these studies: a UID on each line, or a table with StudyInstanceUID."
        ),
    ] = None
    modality: Annotated[
        str | None,
        typer.Option(
            help="From a PACS, the series of these modalities. Default: US to classify, MG to screen."
        ),
    ] = None
    to: Annotated[
        str | None,
        typer.Option(
            metavar="PACS",
            help="Store DICOM results in this PACS: a DICOMweb URL, or TITLE@HOST:PORT. It implies --dicom. "
            "Credentials come from RADEDGE_TO_*, or else RADEDGE_PACS_* if those are not another server's.",
        ),
    ] = None
    send: Send = "sr,sc,pr"
    title: Annotated[str, typer.Option(help="Our AE title, by which a PACS knows us.")] = "RADEDGE"
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="IP:PORT", help="Fetch by C-MOVE, not C-GET. The PACS must have this address for --title."
        ),
    ] = None
    allow: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[TITLE@]ADDRESS", help="Who may send to --listen. Default: the PACS's address."
        ),
    ] = None
    tls_ca: Annotated[
        Path | None,
        typer.Option(help="The authority that vouches for the PACS. For TITLE@HOST:PORT it turns TLS on."),
    ] = None
    tls_cert: Annotated[Path | None, typer.Option(help="Our certificate, if the PACS wants one.")] = None
    tls_key: Annotated[Path | None, typer.Option(help="The certificate's key, if in another file.")] = None
    scratch: Annotated[
        Path | None, typer.Option(help="The folder where fetched images wait. Default: the output folder.")
    ] = None
    fetch_ahead: Annotated[
        int, typer.Option(min=1, help="MiB of images that may wait. Fetching pauses at that.")
    ] = 2048
    patience: Annotated[
        float, typer.Option(min=0, max=1e6, help="Seconds to wait for a PACS that goes down during the run.")
    ] = 900

    def run(self, config: RunConfig, inputs: Sequence[str], **how: Any) -> Run:
        """``how`` has the run's further fields."""
        from radedge.archive.run import Run

        addresses = list(filter(_is_address, inputs))
        if addresses and (len(inputs) > 1 or how.get("table")):
            raise UsageError("A PACS must be the only input, with no --paths. Run this again for the others.")
        if not addresses and (self.date or self.studies or self.modality or self.listen):
            raise UsageError(
                "--date, --studies, --modality and --listen are for a PACS. Give one as the input: a "
                "DICOMweb URL, or TITLE@HOST:PORT."
            )
        pacs = self._connect(addresses[0], "INPUT") if addresses else None
        if self.to:
            from radedge.archive.delivery import Destination
            from radedge.pacs.base import classes_named

            config = replace(config, dicom=True)
            how["destination"] = Destination(self._connect(self.to, "--to", pacs), classes_named(self.send))
        if pacs is None:
            return Run(config, list(map(Path, inputs)), **how)
        from radedge.archive.pacs_run import PacsInputs, PacsRun
        from radedge.pacs.query import Query

        query = Query.parse(self.modality or config.pipeline.modality, self.date, self.studies)
        return PacsRun(
            config, (), **how, source=PacsInputs(pacs, query, self.fetch_ahead << 20, self.scratch)
        )

    def _connect(self, address: str, option: str, source: Pacs | None = None) -> Pacs:
        """No connection is opened yet."""
        from radedge.pacs.network import Caller, Peer, check_title
        from radedge.system.tls import Tls

        if self.tls_key and not self.tls_cert:
            raise UsageError("--tls-key goes with a certificate. Give it with --tls-cert.")
        tls, secure = Tls(self.tls_cert, self.tls_key, self.tls_ca), bool(self.tls_cert or self.tls_ca)
        listens = self.listen and option == "INPUT"
        if re.fullmatch(_URL, address):
            from radedge.pacs.dicomweb import DicomWeb, authorization, check_url, origin_of

            origin = origin_of(url := check_url(address.strip()))
            if listens or (secure and origin[0] == "http"):
                raise UsageError(f"{url} takes no {'--listen' if listens else 'TLS, as it is not https'}.")
            is_other = isinstance(source, DicomWeb) and origin_of(source.address) != origin
            has_own = option == "--to" and authorization("RADEDGE_TO")
            variables = "RADEDGE_TO" if is_other or has_own else "RADEDGE_PACS"
            return DicomWeb(url, self.patience, tls.context(server=False), variables)
        from radedge.pacs.dimse import Dimse, Listener

        if ":" in address.rpartition("@")[0]:  # It is not quoted, as it may hold a password.
            raise UsageError(
                f"{option}: an address has no password in it. Give a DICOMweb URL, or TITLE@HOST:PORT."
            )
        listener = None
        if listens:
            if secure and not self.tls_cert:
                raise UsageError("--listen with TLS needs our certificate. Give it with --tls-cert.")
            callers = list(map(Caller.parse, self.allow or ()))
            listener = Listener(
                *_listening(str(self.listen)), callers, tls.context(server=True) if secure else None
            )
        outward = tls.context(server=False) if secure else None
        title = check_title(self.title, "--title")
        return Dimse(Peer.parse(address, option), self.patience, title, outward, listener)


def with_pacs_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer each field of ``PacsOptions`` in place of the command's argument ``pacs``."""

    @wraps(command)
    def unpacked(**given: Any) -> None:
        options = PacsOptions(**{each.name: given.pop(each.name) for each in fields(PacsOptions)})
        command(**given, pacs=options)

    own = inspect.signature(command, eval_str=True).parameters.values()
    kinds = inspect.get_annotations(PacsOptions, eval_str=True)
    added = (
        inspect.Parameter(
            each.name, inspect.Parameter.KEYWORD_ONLY, default=each.default, annotation=kinds[each.name]
        )
        for each in fields(PacsOptions)
    )
    parameters = [*(each for each in own if each.name != "pacs"), *added]
    vars(unpacked)["__signature__"] = inspect.Signature(parameters)
    del vars(unpacked)["__wrapped__"]
    unpacked.__annotations__ = {each.name: each.annotation for each in parameters}
    return unpacked


def _is_address(text: str) -> bool:
    return bool(re.fullmatch(f"{_URL}|{_PEER}|{_WITH_PASSWORD}", text)) and not os.path.lexists(text)


def _listening(text: str) -> tuple[str, int]:
    if (
        not (found := re.fullmatch(r"\[?([0-9A-Fa-f.:]+?)\]?:(\d{1,5})", text))
        or not 0 < int(found[2]) < 65536
    ):
        raise UsageError(
            f"--listen: {text!r} is no address. Give one of this machine's, such as 10.0.0.9:11112."
        )
    return found[1], int(found[2])

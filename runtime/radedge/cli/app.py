"""The ``radedge`` program."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import EntryPoint, entry_points
from typing import Annotated

import typer

from radedge._version import __version__
from radedge.cli.api import api
from radedge.cli.compare import compare
from radedge.cli.compile import compile_bundle
from radedge.cli.demo import demo
from radedge.cli.doctor import doctor
from radedge.cli.evaluate import evaluate
from radedge.cli.lexicon import lexicon
from radedge.cli.live import live
from radedge.cli.runs import classify, screen
from radedge.cli.serve import serve
from radedge.cli.terminal import say, show_logs
from radedge.errors import RadedgeError

# Listing the other packages' commands must not import them.
_SUMMARIES = {
    "build": "Turn checkpoints into a bundle.",
    "calibrate": "Add an INT8, FP16 or BF16 variant, and check it against FP32.",
    "reference": "Teach a bundle what its images are like, so that it declines others.",
    "train": "Train the checkpoints that `build` takes.",
    "bench": "Time a bundle beside PyTorch and other runtimes.",
}


def new_app() -> typer.Typer:
    return typer.Typer(
        add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
    )


def program() -> typer.Typer:
    app = new_app()
    app.callback()(_root)
    for command in (demo, classify, screen, live, serve, api, evaluate, compare, lexicon):
        app.command()(command)
    app.command("compile")(compile_bundle)
    app.command()(doctor)
    for entry in entry_points(group="radedge.commands"):
        passing = {"allow_extra_args": True, "ignore_unknown_options": True}
        app.command(
            entry.name, help=_SUMMARIES.get(entry.name), add_help_option=False, context_settings=passing
        )(_delegate(entry))
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits 0 if all went well, 1 if some input failed, and 2 if the command could not run."""
    show_logs()
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) != signal.SIG_IGN:  # As under nohup.
            signal.signal(stop, lambda number, frame: sys.exit(128 + number))  # So that clean-up runs.
    try:
        program()(args=arguments, prog_name="radedge")
    except RadedgeError as error:
        say(f"error: {error}")
        sys.exit(2)
    except MemoryError:
        say("error: memory ran out. Free some, and run this again.")
        sys.exit(2)
    except OSError as error:
        say(f"error: {error.filename or 'The output'}: {error.strerror}. Check the disk and the permissions.")
        sys.exit(2)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"radedge {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Explainable cancer imaging, on a GPU or a CPU. For research use only."""


def _delegate(entry: EntryPoint) -> Callable[[typer.Context], None]:
    def run(context: typer.Context) -> None:
        try:
            entry.load()(args=context.args, prog_name=f"radedge {entry.name}")
        except ModuleNotFoundError as error:
            raise RadedgeError(
                f"`radedge {entry.name}` needs {error.name}. Run: pip install 'radedge[{entry.name}]'"
            ) from None

    return run

"""The `stridewise` command. Commands import what they need when they run, so that help is quick."""

import os
import sys
import warnings
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from stridewise import __version__
from stridewise.cli import (
    cache,
    cases,
    compile,
    devices,
    diff,
    export,
    opt,
    probe,
    report,
    run,
    tui,
    tune,
)
from stridewise.cli.common import FAILURE, TAKES_DRIVER_FLAGS, USAGE, complain
from stridewise.errors import StridewiseError
from stridewise.text import printable


class _Commands(TyperGroup):
    """Turns the errors that any command may raise into a message and an exit status."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            # Otherwise Python fails again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except (StridewiseError, OSError) as error:
            complain(str(error))
            raise typer.Exit(USAGE if isinstance(error, ValueError) else FAILURE) from None


app = typer.Typer(
    cls=_Commands,
    help="Compile, run and profile layout-aware convolutions on IREE.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(context_settings=TAKES_DRIVER_FLAGS)(run.run)
app.command(context_settings=TAKES_DRIVER_FLAGS)(compile.compile)
app.command(context_settings=TAKES_DRIVER_FLAGS)(export.export)
app.command()(opt.opt)
app.command(context_settings=TAKES_DRIVER_FLAGS)(cases.cases)
app.command(context_settings=TAKES_DRIVER_FLAGS)(tune.tune)
app.command()(probe.probe)
app.add_typer(cache.cache, name="cache")
app.command()(report.report)
app.command()(diff.diff)
app.command()(tui.tui)
app.command()(devices.devices)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"stridewise {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {printable(str(message))}\n"
    app(prog_name="stridewise")

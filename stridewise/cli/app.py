"""The `stridewise` command. Commands import what they need when they run, so that help is quick."""

import os
import sys

import typer

from stridewise.cli import cases, compile, devices, diff, export, opt, report, run, tui
from stridewise.cli.common import TAKES_DRIVER_FLAGS, USAGE, complain
from stridewise.errors import StridewiseError

app = typer.Typer(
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
app.command()(report.report)
app.command()(diff.diff)
app.command()(tui.tui)
app.command()(devices.devices)


def main() -> None:
    try:
        app(prog_name="stridewise")
    except StridewiseError as error:
        complain(str(error))
        sys.exit(USAGE if isinstance(error, ValueError) else 1)
    except BrokenPipeError:
        # Otherwise Python fails again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        complain(str(error))
        sys.exit(1)

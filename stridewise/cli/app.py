"""The `stridewise` command. Commands import what they need when they run, so that help is quick."""

from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from stridewise import __version__
from stridewise.cli import (
    cache,
    cases,
    check,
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
from stridewise.cli.common import FAILURE, USAGE, complain, discard_output
from stridewise.cli.selecting import selecting
from stridewise.errors import StridewiseError
from stridewise.machine import collect_seldom
from stridewise.text import shorten_warnings


class _Commands(TyperGroup):
    """Turns the errors that any command may raise into a message and an exit status."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            discard_output()
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            complain("this command needs torch; without it, stridewise.load runs a bundle")
            raise typer.Exit(FAILURE) from None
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


def _on_a_workload(command: Callable[..., None]) -> None:
    """Register a command that takes a workload, and add the options that select its cases."""
    # A MIOpenDriver command may follow unquoted, and its flags are not ours.
    app.command(context_settings={"ignore_unknown_options": True})(selecting(command))


app.command()(check.check)
_on_a_workload(run.run)
_on_a_workload(compile.compile)
_on_a_workload(export.export)
app.command()(opt.opt)
_on_a_workload(cases.cases)
_on_a_workload(tune.tune)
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
    """Run the `stridewise` command, as the console script does."""
    collect_seldom()
    shorten_warnings()
    app(prog_name="stridewise")

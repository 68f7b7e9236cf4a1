"""`stridewise tui`: opens the dashboard."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from stridewise.errors import InvalidValueError


def tui(
    path: Annotated[
        Path | None,
        typer.Argument(
            metavar="[P.swp]",
            help="A profile or a bundle. Without one, choose from this folder's and a sample.",
            show_default=False,
        ),
    ] = None,
    baseline: Annotated[
        Path | None,
        typer.Argument(
            metavar="[BASELINE.swp]", help="An earlier run to compare with.", show_default=False
        ),
    ] = None,
) -> None:
    """Open the dashboard."""
    from stridewise.tui.open_profile import OpenProfile

    profiles = [OpenProfile(file) for file in (path, baseline) if file]
    _require_terminal()

    from stridewise.tui.app import Dashboard

    dashboard = Dashboard(*profiles)
    dashboard.run()
    raise typer.Exit(dashboard.return_code or 0)


def _require_terminal() -> None:
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        raise InvalidValueError(
            "the dashboard needs a terminal: `stridewise report` prints a table"
        )

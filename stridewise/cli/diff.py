"""`stridewise diff`: compares two profiles, and can fail on a regression."""

import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stridewise.cli.common import FAILURE, complain, discard_output
from stridewise.errors import InvalidValueError
from stridewise.text import printable

if TYPE_CHECKING:
    from stridewise.runtime_bench.profiles.comparison import Comparison


def diff(
    before: Annotated[Path, typer.Argument(metavar="A.swp", help="The baseline's profile.")],
    after: Annotated[Path, typer.Argument(metavar="B.swp", help="The new run's profile.")],
    fail_above: Annotated[
        float | None,
        typer.Option(
            metavar="PERCENT",
            help="Exit with 1 if a case broke, or is slower by more than this beyond its margin.",
            show_default=False,
        ),
    ] = None,
    steady: Annotated[
        bool,
        typer.Option("--steady", help="The machine keeps its speed: make no allowance for drift."),
    ] = False,
    kernels: Annotated[
        bool | None,
        typer.Option(
            help="List each case's kernels, as a small comparison does unasked.", show_default=False
        ),
    ] = None,
) -> None:
    """Compare two runs."""
    from stridewise.runtime_bench.profiles.comparison import compare
    from stridewise.runtime_bench.profiles.comparison_table import print_comparison
    from stridewise.runtime_bench.profiles.profile import Profile

    if fail_above is not None and not 0 <= fail_above < math.inf:
        raise InvalidValueError(f"--fail-above takes a percentage of 0 or more, not {fail_above:g}")
    old, new = (Profile.load(path, code=False) for path in (before, after))
    comparison = compare(old, new, steady=steady)
    for warning in comparison.warnings:
        complain(f"warning: {printable(warning)}")
    try:
        print_comparison(comparison, kernels=kernels)
        sys.stdout.flush()
    except BrokenPipeError:
        # A reader that stops early, such as `head`, must not decide the gate.
        discard_output()
    if not comparison.pairs:
        raise InvalidValueError(f"{before} and {after} have no case in common")
    if fail_above is not None:
        _gate(comparison, fail_above)


def _gate(comparison: "Comparison", percent: float) -> None:
    """Report the cases that broke or slowed by more than `percent`, and fail if there are any."""
    # Two simulated runs are judged only by what broke.
    simulated = any(pair.before.simulated and pair.after.simulated for pair in comparison.pairs)
    if not simulated and all(pair.verdict == "untimed" for pair in comparison.pairs):
        raise InvalidValueError("no case was timed in both runs, so there is nothing to judge")
    for pair in comparison.pairs:
        name = printable(pair.after.name)
        if pair.change and pair.fails_above(percent):
            excess = f"{pair.change.ratio - 1:.0%} slower, above the limit of {percent:g}%"
            doubt = f" (but {pair.change.caveat})" if pair.change.caveat else ""
            complain(f"{name}: {excess}{doubt}")
        elif pair.fails_above(percent):
            complain(f"{name}: was ok, now {pair.after.status}")
        elif pair.may_be_above(percent):
            complain(f"warning: {name}: may be over {percent:g}% slower, but is within its margin")
    if comparison.failures(percent):
        raise typer.Exit(FAILURE)

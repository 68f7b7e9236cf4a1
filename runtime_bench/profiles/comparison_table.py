"""Formats a comparison of two runs as a table for the terminal."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import get_args

from rich.text import Text

from stridewise.runtime_bench.profiles import grid, units
from stridewise.runtime_bench.profiles.comparison import CasePair, Comparison, Verdict
from stridewise.runtime_bench.profiles.grid import Row
from stridewise.runtime_bench.profiles.results import CaseResult
from stridewise.runtime_bench.profiles.table import FEW_CASES

_HEADER = Row(
    "case", ("before", "after", "measured", "drift", "change", "margin"), "verdict", style="bold"
)
_MOST_KERNELS = 12
_STYLE_OF_VERDICT = {
    "broken": "red",
    "slower": "red",
    "unclear": "yellow",
    "faster": "green",
    "fixed": "green",
}


def print_comparison(comparison: Comparison, *, kernels: bool | None = None) -> None:
    """Print a comparison to standard output.

    `kernels=None` lists the kernels of every case in a small comparison, and otherwise those of the
    slower cases.
    """
    grid.print_lines(comparison_lines(comparison, kernels=kernels, width=grid.output_width()))


def comparison_lines(
    comparison: Comparison, *, kernels: bool | None = None, width: int | None = None
) -> Iterator[Text]:
    """Yield the lines of a comparison: matched cases, unmatched cases and a summary."""
    pairs = comparison.pairs
    rows = []
    for pair in pairs:
        rows.append(_case_row(pair))
        unasked = len(pairs) <= FEW_CASES or pair.verdict == "slower"
        counted = pair.before.simulated and pair.after.simulated
        if (pair.change or counted) and (unasked if kernels is None else kernels):
            rows.extend(_kernel_rows(pair, None if kernels else _MOST_KERNELS))
    if rows:
        yield from grid.grid_lines(_HEADER, rows, width)
        yield Text()
    yield from _unmatched("only before", comparison.only_before, width)
    yield from _unmatched("only after", comparison.only_after, width)
    for sentence in summary_sentences(pairs):
        yield from grid.paragraph(sentence, width)


def _case_row(pair: CasePair) -> Row:
    times = [
        units.duration(case.median_us)
        if case.status == "ok" and not case.simulated
        else case.status
        for case in (pair.before, pair.after)
    ]
    figures = [units.UNMEASURED] * 4
    if change := pair.change:
        figures = [units.change(ratio) for ratio in (change.measured, change.drift, change.ratio)]
        figures.append(units.percent(change.margin))
    notes = [pair.after.reason] if pair.after.reason else []
    style = _STYLE_OF_VERDICT.get(pair.verdict, "")
    return Row(pair.after.name, (*times, *figures), pair.verdict, notes, style)


def _kernel_rows(pair: CasePair, most: int | None) -> Iterator[Row]:
    if has_modules := any(kernel.dispatch.module for kernel in pair.kernels):
        yield Row("  kernel", _HEADER.cells[:3], "module", style="bold dim")
    shown = sorted(pair.kernels, key=lambda kernel: -abs(kernel.added_us))[:most]
    for kernel in sorted(shown, key=lambda kernel: -kernel.added_us):
        times = (units.duration(kernel.before_us), units.duration(kernel.after_us))
        cells = (*times, units.change(kernel.measured))
        module = (kernel.dispatch.module or units.UNMEASURED) * has_modules
        tail = "  ".join(filter(None, (module, kernel.remark)))
        yield Row(f"  {kernel.name}", cells, tail, kernel.counter_changes, "dim")
    if hidden := len(pair.kernels) - len(shown):
        yield Row(f"  and {hidden:,} that changed less (--kernels)", style="dim")


def _unmatched(title: str, cases: Sequence[CaseResult], width: int | None) -> Iterator[Text]:
    if cases:
        rows = [Row(case.name, [units.duration(case.median_us)], case.status) for case in cases]
        yield from grid.grid_lines(Row(title, ["median"], "status", style="bold"), rows, width)
        yield Text()


def summary_sentences(pairs: Sequence[CasePair]) -> Iterator[str]:
    """Yield sentences that give the count of each verdict, the mean change and any caveats."""
    if not pairs:
        return
    verdicts = Counter(pair.verdict for pair in pairs)
    counts = ", ".join(f"{verdicts[v]:,} {v}" for v in get_args(Verdict) if verdicts[v])
    yield f"{units.counted(len(pairs), 'case')} in both runs: {counts}."
    changes = [pair.change for pair in pairs if pair.change]
    if len(changes) > 1:
        mean = units.change(statistics.geometric_mean(change.ratio for change in changes))
        yield f"Change in time: {mean} (geometric mean of {len(changes):,} cases)."
    if any(change.drift for change in changes):
        yield "Drift is how torch's time moved on unchanged work. The change leaves it out."
    for caveat, number in Counter(change.caveat for change in changes if change.caveat).items():
        cases = units.counted(number, "case")
        yield f"Drift cannot be told from a real change in {cases}: {caveat}."

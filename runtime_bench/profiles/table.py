"""Formats a profile as a table for the terminal."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Protocol

from rich.text import Text

from stridewise.runtime_bench.profiles import results, units
from stridewise.runtime_bench.profiles.digest import advice_lines, group_lines
from stridewise.runtime_bench.profiles.findings import finding_for
from stridewise.runtime_bench.profiles.grid import (
    Row,
    grid_lines,
    output_width,
    paragraph,
    print_lines,
)
from stridewise.runtime_bench.profiles.groups import FEW_LAUNCHES, By
from stridewise.runtime_bench.profiles.results import CaseResult, Environment
from stridewise.runtime_bench.profiles.totals import Totals
from stridewise.text import printable

# Up to this many cases, kernels are shown unasked. Beyond it, the costliest cases are.
FEW_CASES = 12
# The tables of a case with many launches, and their rows.
_DIGEST: list[tuple[By, int | None]] = [("kernel", 8), ("class", 5)]

_STYLE_OF_STATUS = {"ok": "", "wrong": "red", "failed": "red", "skipped": "yellow"}


class Shown(Protocol):
    """What the table reads from a profile. `Profile` itself imports this module to print."""

    @property
    def environment(self) -> Environment:
        """The device and the settings of the run."""

    @property
    def cases(self) -> Sequence[CaseResult]:
        """The cases to list."""


def print_profile(
    profile: Shown,
    *,
    kernels: bool | None = None,
    totals: Totals | None = None,
    by: By | None = None,
    top: int | None = None,
) -> None:
    """Print a profile to standard output.

    With `kernels=None`, a small profile lists the kernels of each op, and sums up those of each
    model. `by` and `top` ask for one table of groups for each case instead. `totals` are those of
    the whole run, where `profile` holds only the cases to list.
    """
    width = output_width()
    print_lines(profile_lines(profile, kernels=kernels, totals=totals, by=by, top=top, width=width))


def profile_lines(
    profile: Shown,
    *,
    kernels: bool | None = None,
    totals: Totals | None = None,
    by: By | None = None,
    top: int | None = None,
    width: int | None = None,
) -> Iterator[Text]:
    """Yield the lines that `print_profile` prints: a title, the cases and a summary."""
    environment, cases = profile.environment, profile.cases
    yield from paragraph(", ".join(environment.title), width, "bold")
    yield Text()
    totals = totals or Totals(cases)
    if not (count := totals.statuses.total()):
        yield Text("No cases.")
        return
    is_brief = kernels is None and count <= FEW_CASES and not (by or top)

    def lists(case: CaseResult) -> bool:
        return bool(kernels) or (is_brief and len(case.kernels) <= FEW_LAUNCHES)

    ways = totals.ways
    if environment.simulated:
        titles = ["error"]
        rows = [row for case in cases for row in _simulated_rows(case, lists(case))]
    else:
        titles = ["median", "spread", "GFLOP/s", "error", *(f"vs {_title(way)}" for way in ways)]
        if traced := bool(totals.recorded):
            titles += ["count", "recorded", "would save"]
            cases = sorted(cases, key=lambda c: math.inf if c.saved_us is None else -c.saved_us)
        rows = [row for case in cases for row in _case_rows(case, ways, lists(case), traced)]
    if rows:
        yield from grid_lines(Row("case", titles, "status", style="bold"), rows, width)
        yield Text()
    for case in (each for each in cases if each.kernels and each.status == "ok"):
        tables = [(by or "kernel", top)] if by or top else _DIGEST * (is_brief and not lists(case))
        yield from paragraph(case.name * bool(tables and count > 1), width, "bold")
        for grouping, most in tables:
            yield from group_lines(case, grouping, most, width)
            yield Text()
    yield from advice_lines(cases, width)
    if len(cases) < count:
        yield from paragraph("`stridewise report` lists the cases that are not shown here.", width)
    for sentence in _summary(totals):
        yield from paragraph(sentence, width)
    if count > FEW_CASES and totals.costliest:
        yield from _costliest(totals, width)


def _title(way: str) -> str:
    return "torch" if way == results.EAGER else printable(way)


def _case_rows(case: CaseResult, ways: Sequence[str], kernels: bool, traced: bool) -> Iterator[Row]:
    cells = (
        units.duration(case.median_us),
        units.percent(case.spread),
        units.figure(case.gflops),
        units.relative_error(case.error),
        *(units.speed(case.speed_against(way)) for way in ways),
        *(_recorded_cells(case) if traced else ()),
    )
    yield _case_row(case, cells)
    for kernel in case.kernels if kernels and case.status == "ok" else ():
        dispatch = kernel.dispatch
        words = [f"{units.percent(case.share_of(kernel)):>4}"]
        if kernel.runs_in != "host":
            words += [kernel.phase or "", "copy" * (dispatch.kind == "copy"), dispatch.tuning or ""]
        if kernel.roof and kernel.roofline is not None:
            words.append(f"{units.percent(kernel.roofline)} of the {kernel.roof.name} roof")
        # The share of the roof has said these already.
        if (finding := finding_for(kernel)) and not finding.verdict.startswith(("below", "bound")):
            words.append(finding.verdict)
        words += ["noisy" * case.is_disturbed(kernel), dispatch.module or ""]
        facts = ", ".join(filter(None, words))
        yield Row(f"  {dispatch.name}", [units.duration(kernel.median_us)], facts, style="dim")
    if case.transfer_us is not None:
        transfers = units.duration(case.transfer_us)
        yield Row("  transfers", [transfers], "not in the median", style="dim")


def _recorded_cells(case: CaseResult) -> tuple[str, ...]:
    time = units.UNMEASURED
    if recorded := case.recorded:
        time = "~" * recorded.shared + units.duration(recorded.each_us)
    return f"{case.count:,}", time, units.added_time(case.saved_us).removeprefix("+")


def _simulated_rows(case: CaseResult, kernels: bool) -> Iterator[Row]:
    yield _case_row(case, [units.relative_error(case.error)])
    for kernel in case.kernels if kernels else ():
        dispatch = kernel.dispatch
        facts = ", ".join(filter(None, (dispatch.kind, dispatch.tuning, dispatch.module)))
        notes = [f"  {note}" for note in (dispatch.schedule, kernel.counters) if note]
        yield Row(f"  {dispatch.name}", [""], facts, notes, "dim")


def _case_row(case: CaseResult, cells: Sequence[str]) -> Row:
    notes = [note for note in (case.reason, case.device and f"on {case.device}") if note]
    notes += [f"at {case.ranges}"] * bool(case.sizes)
    status = case.standing + ", noisy" * case.is_noisy + ", TF32" * case.tf32
    notes += _memory_plan(case) + _parts_of_step(case)
    return Row(case.name, cells, status, notes, _STYLE_OF_STATUS[case.status])


def _memory_plan(case: CaseResult) -> list[str]:
    if case.op != results.MODEL or case.arena_bytes is None or case.intermediate_bytes is None:
        return []
    arena, total = units.size(case.arena_bytes), units.size(case.intermediate_bytes)
    plan = f"arena {arena} for {total} of intermediates"
    copies = f"{units.percent(case.copy_share)} of kernel time in copies"
    if case.copy_share is None:
        copies = "the copies were not all timed"
    return [plan if case.simulated else f"{plan}; {copies}"]


def _parts_of_step(case: CaseResult) -> list[str]:
    if case.op != results.STEP or not (case.median_us and case.kernels_us):
        return []
    spent = defaultdict[str, float](float)
    for row in case.kernels:
        places = {"kernel": f"{row.phase} kernels", "torch": "ops in torch", "host": "the host"}
        spent[places[row.runs_in]] += row.median_us or 0
    parts = ", ".join(f"{place} {units.duration(spent[place])}" for place in sorted(spent))
    return [f"{parts}; together {units.percent(case.kernels_us / case.median_us)} of the median"]


def _summary(totals: Totals) -> Iterator[str]:
    statuses = totals.statuses
    counts = ", ".join(f"{statuses[s]:,} {s}" for s in results.STANDINGS if statuses[s])
    yield f"{units.counted(statuses.total(), 'case')}: {counts}."
    if totals.noisy:
        yield (
            f"Warning: the times of {units.counted(totals.noisy, 'case')} spread by up to "
            f"{units.percent(totals.widest_spread)}, ours or torch's. The machine seems busy: do "
            "not trust them, or the ratios."
        )
    if totals.tuned:
        yield f"Tuned schedules: {totals.tuned:,} of {totals.scheduled:,}."
    if totals.above_roof:
        yield (
            f"{units.counted(totals.above_roof, 'kernel')} beat the roof, so the ceilings are too "
            "low: run `stridewise probe` on a quiet machine."
        )
    for way, (mean, count) in totals.speeds().items():
        if count > 1:
            speed = units.speed(mean)
            yield f"Speed against {_title(way)}: {speed} (geometric mean of {count:,} cases)."
    for device, (theirs, ours) in totals.recorded.items():
        yield (
            f"The trace's times were recorded elsewhere, on {device}, and under the profiler: "
            f"these calls took {units.duration(theirs)} there, and ours take "
            f"{units.duration(ours)} here. A time with ~ is half of a call that gave two gradients."
        )
    for layout, (cost, count) in totals.layout_costs().items():
        basis = f" (geometric mean of {count:,} problems)" if count > 1 else ""
        yield f"{layout} takes {cost:.2f}x the best layout's time{basis}."


def _costliest(totals: Totals, width: int | None) -> Iterator[Text]:
    rows = [
        Row(name, (f"{calls:,}", units.duration(cost), units.percent(cost / totals.microseconds)))
        for cost, name, calls in totals.costliest
    ]
    yield Text()
    header = Row("costliest", ("count", "count x median", "share"), style="bold")
    yield from grid_lines(header, rows, width)

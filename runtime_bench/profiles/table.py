"""A profile as a table for the terminal."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import get_args

from rich.text import Text

from stridewise.runtime_bench.profiles import units
from stridewise.runtime_bench.profiles.grid import (
    Row,
    grid_lines,
    output_width,
    paragraph,
    print_lines,
)
from stridewise.runtime_bench.profiles.layout_costs import layout_costs
from stridewise.runtime_bench.profiles.profile import Profile
from stridewise.runtime_bench.profiles.results import DIRECT, EAGER, CaseResult, Status
from stridewise.text import printable

# Up to this many cases, kernels are shown unasked. Beyond it, the costliest cases are.
FEW_CASES = 12
COSTLIEST_SHOWN = 5

_STYLE_OF_STATUS = {"ok": "", "wrong": "red", "failed": "red", "skipped": "yellow"}


def print_profile(profile: Profile, *, kernels: bool | None = None) -> None:
    """Print to standard output. `kernels=None` shows them if the profile is small."""
    print_lines(profile_lines(profile, kernels=kernels, width=output_width()))


def profile_lines(
    profile: Profile, *, kernels: bool | None = None, width: int | None = None
) -> Iterator[Text]:
    environment, cases = profile.environment, profile.cases
    threads = units.counted(environment.threads, "thread")
    yield from paragraph(f"{environment.device}, {environment.target}, {threads}", width, "bold")
    yield Text()
    if not cases:
        yield Text("No cases.")
        return
    if kernels is None:
        kernels = len(cases) <= FEW_CASES
    timed = dict.fromkeys([EAGER, *(way for case in cases for way in case.timings)])
    ways = [way for way in timed if way != DIRECT]
    titles = ("median", "spread", "GFLOP/s", "error", *(f"vs {_title(way)}" for way in ways))
    rows = [row for case in cases for row in _case_rows(case, ways, kernels)]
    yield from grid_lines(Row("case", titles, "status", style="bold"), rows, width)
    yield Text()
    for sentence in _summary(cases, ways):
        yield from paragraph(sentence, width)
    if len(cases) > FEW_CASES:
        yield from _costliest(cases, width)


def _title(way: str) -> str:
    return "torch" if way == EAGER else printable(way)


def _case_rows(case: CaseResult, ways: Sequence[str], kernels: bool) -> Iterator[Row]:
    cells = (
        units.duration(case.median_us),
        units.percent(case.spread),
        units.figure(case.gflops),
        units.relative_error(case.error),
        *(units.speed(case.speed_against(way)) for way in ways),
    )
    notes = [note for note in (case.reason, case.device and f"on {case.device}") if note]
    unverified = case.op == "model" and case.status == "ok" and case.error is None
    status = "unverified" if unverified else case.status
    yield Row(case.name, cells, status, notes + _memory_plan(case), _STYLE_OF_STATUS[case.status])
    for kernel in case.kernels if kernels and case.status == "ok" else ():
        dispatch = kernel.dispatch
        facts = f"{units.percent(case.share_of(kernel)):>4} of kernel time, {dispatch.kind}"
        if dispatch.tuned or dispatch.schedule:
            facts += ", tuned" if dispatch.tuned else ", untuned"
        if dispatch.module:
            facts += f", {dispatch.module}"
        yield Row(f"  {dispatch.name}", [units.duration(kernel.median_us)], facts, style="dim")
    if case.transfer_us is not None:
        transfers = units.duration(case.transfer_us)
        yield Row("  transfers", [transfers], "not in the median", style="dim")


def _memory_plan(case: CaseResult) -> list[str]:
    if case.op != "model" or case.arena_bytes is None or case.intermediate_bytes is None:
        return []
    arena, total = units.size(case.arena_bytes), units.size(case.intermediate_bytes)
    copies = f"{units.percent(case.copy_share)} of kernel time in copies"
    return [f"arena {arena} for {total} of intermediates; {copies}"]


def _summary(cases: Sequence[CaseResult], ways: Sequence[str]) -> Iterator[str]:
    statuses = Counter(case.status for case in cases)
    counts = ", ".join(f"{statuses[s]:,} {s}" for s in get_args(Status) if statuses[s])
    yield f"{units.counted(len(cases), 'case')}: {counts}."
    for way in ways:
        speeds = [speed for case in cases if (speed := case.speed_against(way))]
        if len(speeds) > 1:
            mean = units.speed(statistics.geometric_mean(speeds))
            yield f"Speed against {_title(way)}: {mean} (geometric mean of {len(speeds):,} cases)."
    for layout, (cost, count) in layout_costs(cases).items():
        problems = units.counted(count, "problem")
        yield f"{layout} takes {cost:.2f}x the best layout's time (geometric mean of {problems})."


def _costliest(cases: Sequence[CaseResult], width: int | None) -> Iterator[Text]:
    costs = [(case.count * case.median_us, case) for case in cases if case.median_us]
    total = sum(cost for cost, _ in costs)
    if not total:
        return
    costs.sort(key=lambda entry: entry[0], reverse=True)
    rows = [
        Row(case.name, (f"{case.count:,}", units.duration(cost), units.percent(cost / total)))
        for cost, case in costs[:COSTLIEST_SHOWN]
    ]
    yield Text()
    header = Row("costliest", ("count", "count x median", "share"), style="bold")
    yield from grid_lines(header, rows, width)

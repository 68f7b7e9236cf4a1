"""The short account of a case: where its time goes, and what to try."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from stridewise.runtime_bench.profiles import units
from stridewise.runtime_bench.profiles.advice import advice_for
from stridewise.runtime_bench.profiles.grid import Row, grid_lines, paragraph
from stridewise.runtime_bench.profiles.groups import By, Subtotal, groups_of
from stridewise.runtime_bench.profiles.results import CaseResult

_MOST_ADVICE = 3


def group_lines(case: CaseResult, by: By, top: int | None, width: int | None) -> Iterator[Text]:
    """Yield a table of a case's `top` costliest groups, and one row for all the others."""
    groups = groups_of(case, by)
    shown, rest = groups[:top], groups[top:] if top else []
    rows = [_row(case, group, by) for group in shown]
    if rest:
        others = Subtotal(f"{len(rest):,} more", [row for group in rest for row in group.launches])
        rows.append(_row(case, others, None, "dim"))
    header = Row(by, ("launches", "time", "share", "roofline"), style="bold")
    yield from grid_lines(header, rows, width)


def _row(case: CaseResult, group: Subtotal, by: By | None, style: str = "") -> Row:
    time = group.microseconds if case.median_us and group.microseconds else None
    share = time and case.kernels_us and time / case.kernels_us
    roofline = group.roofline if time else None
    cells = f"{len(group.launches):,}", units.duration(time), *map(units.percent, (share, roofline))
    is_noisy = by == "kernel" and any(map(case.is_disturbed, group.launches))
    return Row(group.name, cells, "noisy" * is_noisy, style=style)


def advice_lines(cases: Sequence[CaseResult], width: int | None) -> Iterator[Text]:
    """Yield the advice that would save most over all the calls of these cases."""
    found = [(each, case) for case in cases for each in advice_for(case)]
    found.sort(key=lambda pair: -pair[0].saves_us * pair[1].count)
    if found:
        yield Text("What to try", "bold")
    for each, case in found[:_MOST_ADVICE]:
        subject = f" of {case.name}" * (len(cases) > 1)
        yield from paragraph(
            f"  Save about {units.duration(each.saves_us)} a call{subject}:", width
        )
        yield from paragraph(each.text, width or 100, indent="    ")
    if found:
        yield Text()

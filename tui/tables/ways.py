"""The table of the ways in which a case was called."""

from dataclasses import dataclass

from textual.content import Content

from stridewise.runtime_bench.profiles import units
from stridewise.runtime_bench.profiles.results import DIRECT, EAGER, CaseResult, Timing
from stridewise.tui import cells
from stridewise.tui.tables.model import Column, TableSpec, number_column, text_column

_TITLES = {DIRECT: "stridewise", EAGER: "torch", "stock": "stock IREE", "compile": "torch.compile"}
# Only these ways run the kernels that were timed, so only they have a known overhead.
_RUN_OUR_KERNELS = (DIRECT, "compile")


@dataclass(frozen=True)
class WayRow:
    """The timing of one way of calling a case, and how it compares with our direct call."""

    title: str
    timing: Timing
    slowest_us: float
    over_direct_us: float | None
    # The median less the kernels' medians, which were timed in other calls.
    overhead_us: float | None


def way_rows(case: CaseResult) -> list[WayRow]:
    """Return a row for each way of calling that was timed, or none unless the case is "ok"."""
    timings = {way: t for way, t in case.timings.items() if t and case.status == "ok"}
    slowest = max((timing.median_us for timing in timings.values()), default=0)
    direct, kernels = case.median_us, case.kernels_us
    return [
        WayRow(
            _TITLES.get(way, way),
            timing,
            slowest,
            timing.median_us - direct if direct and way != DIRECT else None,
            timing.median_us - kernels if kernels and way in _RUN_OUR_KERNELS else None,
        )
        for way, timing in timings.items()
    ]


def _bar(row: WayRow) -> Content:
    return cells.bar(row.timing.median_us / (row.slowest_us or 1))


WAY_TABLE: TableSpec[WayRow] = TableSpec(
    [
        text_column("way", lambda w: w.title),
        Column("time", lambda w: w.timing.median_us, _bar, cells.BAR_WIDTH),
        number_column("median", lambda w: w.timing.median_us, units.duration),
        number_column(f"{cells.ESTIMATE}overhead", lambda w: w.overhead_us, units.added_time, 9),
        number_column("vs stridewise", lambda w: w.over_direct_us, units.added_time, 9),
        number_column("p90", lambda w: w.timing.percentile_us(90), units.duration),
        number_column("spread", lambda w: w.timing.spread, units.percent),
    ],
    key=lambda w: w.title,
)

"""The table of a run's cases."""

from collections.abc import Sequence

from textual.content import Content

from stridewise.core.layout import lettered
from stridewise.runtime_bench.profiles import units
from stridewise.runtime_bench.profiles.summary import CaseSummary
from stridewise.tui import cells
from stridewise.tui.cells import ESTIMATE, SHARE_WIDTH, plain
from stridewise.tui.open_profile import OpenProfile, cost_us
from stridewise.tui.tables.model import Column, TableSpec, number_column, speed_column, text_column
from stridewise.tui.themes import BAD, COPY, MUTED


def is_faulty(case: CaseSummary) -> bool:
    """Return whether a case gave a wrong result or failed to run."""
    return case.status in ("wrong", "failed")


def case_table(profile: OpenProfile) -> TableSpec[CaseSummary]:
    """Return the table of a timed run's cases, with shares of the profile's current totals."""

    def share(case: CaseSummary) -> Content:
        whole, longest = profile.totals.time_us, profile.totals.costliest_us
        return cells.share(cost_us(case), whole, longest, case.copy_share or 0)

    def subtotal(cases: Sequence[CaseSummary]) -> tuple[float, Content]:
        cost, whole = sum(cost_us(case) or 0 for case in cases), profile.totals.time_us
        copying = sum((cost_us(case) or 0) * (case.copy_share or 0) for case in cases)
        return cost, cells.share(cost or None, whole, whole, copying / (cost or 1))

    columns: list[Column[CaseSummary]] = [
        Column("case", lambda c: c.name, _name),
        Column("share of time", cost_us, share, SHARE_WIDTH, numeric=True),
        number_column("median", lambda c: c.median_us, units.duration),
        speed_column(lambda c: c.speed_against_torch),
        number_column("roofline", lambda c: c.roofline, units.percent, 8),
        Column("copies", lambda c: c.copy_share, _copies, 6, numeric=True),
        number_column("calls", lambda c: c.calls, "{:,}".format, 6),
        number_column("p90", lambda c: c.p90_us, units.duration),
        number_column(f"{ESTIMATE}GFLOP/s", lambda c: c.gflops, units.figure),
        number_column(f"{ESTIMATE}GB/s", lambda c: c.gbps, units.figure, 5),
        Column(
            "status", lambda c: (c.standing == "ok", c.standing), lambda c: cells.status(c.standing)
        ),
        text_column("layouts", lambda c: lettered(c.layouts), MUTED),
        text_column("shapes", lambda c: c.shapes, MUTED),
    ]
    return TableSpec(
        columns,
        key=lambda c: c.key,
        sort=1,
        words=_words,
        note=lambda c: None if c.status == "ok" else cells.status(c.status, c.reason),
        groupings={
            "op": lambda c: c.op,
            "layouts": lambda c: lettered(c.layouts),
            "status": lambda c: c.standing,
        },
        subtotal=subtotal,
    )


def _name(case: CaseSummary) -> Content:
    return plain(cells.case_name(case.name, case.op), BAD if is_faulty(case) else "")


def _copies(case: CaseSummary) -> Content:
    return plain(units.percent(case.copy_share), COPY if case.copy_share else MUTED)


def _words(c: CaseSummary) -> str:
    return f"{c.name} {c.op} {c.standing} {c.shapes} {c.layouts} {c.reason or ''} {c.device or ''}"

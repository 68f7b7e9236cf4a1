"""The table that sets a case's new result beside the recorded one."""

from stridewise.runtime_bench.profiles import units
from stridewise.runtime_bench.profiles.results import CaseResult
from stridewise.tui import cells
from stridewise.tui.tables.model import Column, TableSpec, number_column, speed_column, text_column


def side_table(recorded: CaseResult | None) -> TableSpec[CaseResult]:
    """Return a table that labels `recorded` as such, and any other result as "now"."""
    return TableSpec(
        [
            text_column("run", lambda c: "recorded" if c is recorded else "now"),
            number_column("median", lambda c: c.median_us, units.duration),
            speed_column(CaseResult.speed_against),
            number_column("error", lambda c: c.error, units.relative_error),
            Column("status", lambda c: c.standing, lambda c: cells.status(c.standing)),
            number_column("roofline", lambda c: c.roofline, units.percent, 8),
            number_column("copies", lambda c: c.copy_share, units.percent, 6),
            text_column("case", lambda c: cells.case_name(c.name, c.op)),
        ],
        key=id,
    )

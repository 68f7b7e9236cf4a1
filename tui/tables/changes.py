"""The tables of a comparison: cases, and the kernels of one."""

from dataclasses import dataclass

from textual.content import Content

from stridewise.runtime_bench.profiles import units
from stridewise.runtime_bench.profiles.comparison import CasePair, Comparison, KernelPair
from stridewise.runtime_bench.profiles.results import CaseResult
from stridewise.tui import cells
from stridewise.tui.cells import ESTIMATE, plain
from stridewise.tui.tables.model import Column, TableSpec, number_column, text_column
from stridewise.tui.themes import BAD, COPY, DOUBTFUL, GOOD, MUTED

STYLE_OF_VERDICT = {
    "broken": f"bold {BAD}",
    "slower": BAD,
    "unclear": DOUBTFUL,
    "faster": GOOD,
    "fixed": GOOD,
}


@dataclass(frozen=True)
class ChangeRow:
    """One case of a comparison, which may be in both runs or in only one.

    `case` is from the new run, if that has it. `pair` is None unless both do.
    """

    case: CaseResult
    verdict: str
    before_us: float | None = None
    after_us: float | None = None
    pair: CasePair | None = None

    def figure(self, name: str) -> float | None:
        """Return the named attribute of the case's `Change`, or None if it has no change."""
        change = self.pair and self.pair.change
        return getattr(change, name) if change else None


def change_rows(comparison: Comparison) -> list[ChangeRow]:
    """Return a row for each case, in the order of `stridewise diff`."""
    return [
        *(
            ChangeRow(pair.after, pair.verdict, pair.before.median_us, pair.after.median_us, pair)
            for pair in comparison.pairs
        ),
        *(ChangeRow(c, "only before", before_us=c.median_us) for c in comparison.only_before),
        *(ChangeRow(c, "only after", after_us=c.median_us) for c in comparison.only_after),
    ]


def _styled(row: ChangeRow, text: str) -> Content:
    return plain(text, STYLE_OF_VERDICT.get(row.verdict, MUTED))


def _change(row: ChangeRow) -> Content:
    return _styled(row, units.change(row.figure("ratio")))


def _note(row: ChangeRow) -> Content | None:
    if row.verdict != "broken":
        return None
    status = cells.status(row.case.status, row.case.reason)
    return Content.assemble(_styled(row, row.verdict), "  ", status)


CHANGE_TABLE: TableSpec[ChangeRow] = TableSpec(
    [
        text_column("case", lambda r: r.case.name),
        Column("verdict", lambda r: r.verdict, lambda r: _styled(r, r.verdict)),
        Column(f"{ESTIMATE}change", lambda r: r.figure("ratio"), _change, 8, numeric=True),
        number_column("before", lambda r: r.before_us, units.duration),
        number_column("after", lambda r: r.after_us, units.duration),
        number_column("margin", lambda r: r.figure("margin"), units.percent, 6),
        number_column("measured", lambda r: r.figure("measured"), units.change),
        number_column(f"{ESTIMATE}drift", lambda r: r.figure("drift"), units.change),
    ],
    key=lambda r: r.case.key,
    words=lambda r: f"{r.case.name} {r.case.op} {r.verdict}",
    note=_note,
    groupings={"verdict": lambda r: r.verdict, "op": lambda r: r.case.op},
)


def _kernel_name(pair: KernelPair) -> Content:
    return plain(pair.name, COPY if pair.dispatch.kind == "copy" else "")


def _added_us(pair: KernelPair) -> float | None:
    """Return the time that a kernel added, or None if a run has it but did not time it.

    A kernel that a run lacks took no time there.
    """
    untimed = any(k and k.median_us is None for k in (pair.before, pair.after))
    return None if untimed else pair.added_us


KERNEL_CHANGE_TABLE: TableSpec[KernelPair] = TableSpec(
    [
        Column("kernel", lambda p: p.name, _kernel_name),
        number_column("added", _added_us, units.added_time, 8),
        text_column("module", lambda p: p.dispatch.module),
        number_column("measured", lambda p: p.measured, units.change),
        number_column("before", lambda p: p.before_us, units.duration),
        number_column("after", lambda p: p.after_us, units.duration),
        text_column("remark", lambda p: p.remark),
        text_column("kind", lambda p: p.kind, MUTED),
    ],
    key=id,
    sort=1,
    words=lambda p: f"{p.name} {p.kind} {p.dispatch.module or ''} {p.remark}",
    groupings={"kind": lambda p: p.kind, "module": lambda p: p.dispatch.module},
)

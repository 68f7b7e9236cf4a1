"""The table of a case's kernels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from textual.content import Content

from stridewise.passes.artifact import Dispatch
from stridewise.runtime_bench.profiles import units
from stridewise.runtime_bench.profiles.ceilings import Roof
from stridewise.runtime_bench.profiles.counters import Counters
from stridewise.runtime_bench.profiles.results import CaseResult, Timing
from stridewise.tui import cells
from stridewise.tui.cells import ESTIMATE, SHARE_WIDTH, plain
from stridewise.tui.tables.model import Column, TableSpec, number_column, text_column
from stridewise.tui.tables.operands import layout_of
from stridewise.tui.themes import COPY, MUTED

# A name is the op, then sizes or a digest. IREE's own start with the function and a number.
_OP_IN_NAME = re.compile(r"(?:.*dispatch_\d+_)?(.*?)(?:_\d.*|_[0-9a-f]{8})?", re.DOTALL)


@dataclass(frozen=True)
class KernelRow:
    """One launch. A case that is not verified has no times, as in every other report."""

    launch: int
    dispatch: Dispatch
    timing: Timing | None
    calls: int
    share: float | None
    largest_share: float
    roof: Roof | None
    roofline: float | None
    counters: Counters | None = None

    @property
    def is_copy(self) -> bool:
        return self.dispatch.kind == "copy"

    @property
    def op(self) -> str:
        match = _OP_IN_NAME.fullmatch(self.dispatch.name)
        return match[1] if match else self.dispatch.name

    @property
    def median_us(self) -> float | None:
        return self.timing.median_us if self.timing else None

    @property
    def p90_us(self) -> float | None:
        return self.timing.percentile_us(90) if self.timing else None

    @property
    def gflops(self) -> float | None:
        return self._billions_a_second(self.dispatch.flops)

    @property
    def gbps(self) -> float | None:
        return self._billions_a_second(self.dispatch.bytes)

    @property
    def shapes(self) -> str:
        return " ".join(cells.dimensions(operand.shape) for operand in self.dispatch.operands)

    @property
    def layouts(self) -> str:
        return " ".join(map(layout_of, self.dispatch.operands))

    @property
    def bound(self) -> str | None:
        return self.roof.bound if self.roof else None

    def _billions_a_second(self, amount: int | None) -> float | None:
        return amount / self.median_us / 1e3 if amount and self.median_us else None


def kernel_rows(case: CaseResult) -> list[KernelRow]:
    timed = case.status == "ok"
    shares = [case.share_of(kernel) if timed else None for kernel in case.kernels]
    largest = max((share or 0 for share in shares), default=0)
    return [
        KernelRow(
            launch,
            k.dispatch,
            k.timing if timed else None,
            case.count,
            share,
            largest,
            k.roof,
            k.roofline if timed else None,
            k.counters,
        )
        for launch, (k, share) in enumerate(zip(case.kernels, shares), start=1)
    ]


def _name(row: KernelRow) -> Content:
    return plain(row.dispatch.name, COPY if row.is_copy else "")


def _kind(row: KernelRow) -> Content:
    return plain(row.dispatch.kind, f"bold {COPY}" if row.is_copy else MUTED)


def _share(row: KernelRow) -> Content:
    return cells.share(row.share, 1, row.largest_share, row.is_copy)


def _subtotal(rows: Sequence[KernelRow]) -> tuple[float, Content]:
    share = sum(row.share or 0 for row in rows)
    copying = sum(row.share or 0 for row in rows if row.is_copy)
    return share, cells.share(share or None, 1, 1, copying / (share or 1))


def _words(row: KernelRow) -> str:
    d = row.dispatch
    words = (d.name, d.kind, d.module, d.source, row.shapes, row.layouts, row.counters)
    return " ".join(str(word) for word in words if word)


KERNEL_TABLE: TableSpec[KernelRow] = TableSpec(
    [
        Column("kernel", lambda k: k.dispatch.name, _name),
        Column("share of case", lambda k: k.share, _share, SHARE_WIDTH, numeric=True),
        number_column("median", lambda k: k.median_us, units.duration),
        number_column("roofline", lambda k: k.roofline, units.percent, 8),
        Column("kind", lambda k: k.dispatch.kind, _kind, 8),
        number_column("launch", lambda k: k.launch, str, 6),
        number_column("calls", lambda k: k.calls, "{:,}".format, 6),
        number_column("p90", lambda k: k.p90_us, units.duration),
        number_column(f"{ESTIMATE}GFLOP/s", lambda k: k.gflops, units.figure),
        number_column(f"{ESTIMATE}GB/s", lambda k: k.gbps, units.figure, 5),
        text_column("bound", lambda k: k.bound, MUTED),
        text_column("module", lambda k: k.dispatch.module),
        text_column("schedule", lambda k: k.dispatch.tuning, MUTED),
        text_column("layouts", lambda k: k.layouts, MUTED),
        text_column("shapes", lambda k: k.shapes, MUTED),
    ],
    key=lambda k: (k.launch, k.dispatch.name),
    sort=1,
    words=_words,
    groupings={
        "kind": lambda k: k.dispatch.kind,
        "op": lambda k: k.op,
        "module": lambda k: k.dispatch.module,
    },
    subtotal=_subtotal,
)

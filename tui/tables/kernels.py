"""The table of a case's kernels."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from textual.content import Content

from stridewise.core.artifact import Dispatch, Glossary
from stridewise.runtime_bench.profiles import units
from stridewise.runtime_bench.profiles.ceilings import Roof
from stridewise.runtime_bench.profiles.findings import finding_for
from stridewise.runtime_bench.profiles.results import ON_THE_HOST, CaseResult, KernelResult
from stridewise.tui import cells
from stridewise.tui.cells import ESTIMATE, SHARE_WIDTH, plain
from stridewise.tui.tables.model import Column, GroupPath, TableSpec, number_column, text_column
from stridewise.tui.tables.operands import layout_of
from stridewise.tui.themes import COPY, DOUBTFUL, MUTED


@dataclass(frozen=True)
class KernelRow:
    """One launch of a case, with the figures that the dashboard shows for it.

    A case that is not verified has no times, as in every other report.
    """

    launch: int
    result: KernelResult
    calls: int
    share: float | None
    largest_share: float
    glossary: Glossary
    is_disturbed: bool = False

    @property
    def dispatch(self) -> Dispatch:
        """The compiler's description of the launch."""
        return self.result.dispatch

    @property
    def roof(self) -> Roof | None:
        """The ceilings that apply to the kernel, if the device was probed."""
        return self.result.roof

    @property
    def verdict(self) -> str | None:
        """A few words on what holds the kernel back, if that is known."""
        if self.is_disturbed:
            return "noisy"
        return finding.verdict if (finding := finding_for(self.result)) else None

    @property
    def module_class(self) -> str | None:
        """The class name of the torch module that the launch comes from."""
        return self.glossary.classes.get(self.dispatch.module or "")

    @property
    def branch(self) -> GroupPath:
        """The path to the launch in the module tree: each enclosing module, with its class."""
        if self.result.runs_in == "host":
            return (ON_THE_HOST,)
        names = self.dispatch.module.split(".") if self.dispatch.module else []
        paths = itertools.accumulate(names, "{}.{}".format)
        kinds = map(self.glossary.classes.get, paths)
        return tuple(f"{name}: {kind}" if kind else name for name, kind in zip(names, kinds))

    @property
    def kind(self) -> str:
        """The dispatch's kind, or "torch" or "host" for a row that is not a kernel."""
        return self.result.kind

    @property
    def is_copy(self) -> bool:
        """Whether the kernel only moves, pads, fills or packs data."""
        return self.dispatch.kind == "copy"

    @property
    def op(self) -> str:
        """The name of the op, which is the kernel's name without its sizes or digest."""
        return self.result.op

    @property
    def median_us(self) -> float | None:
        """The median time, or None if the launch was not timed."""
        return self.result.median_us

    @property
    def p90_us(self) -> float | None:
        """The 90th percentile of the time, or None if the launch was not timed."""
        return self.result.timing.percentile_us(90) if self.result.timing else None

    @property
    def gflops(self) -> float | None:
        """The kernel's operations over its median time, in GFLOP/s."""
        return self._billions_a_second(self.dispatch.flops)

    @property
    def gbps(self) -> float | None:
        """The kernel's bytes over its median time, in GB/s."""
        return self._billions_a_second(self.dispatch.bytes)

    @property
    def shapes(self) -> str:
        """The shapes of the operands, as one text."""
        return " ".join(cells.dimensions(operand.shape) for operand in self.dispatch.operands)

    @property
    def layouts(self) -> str:
        """The layouts of the operands, as one text."""
        return " ".join(map(layout_of, self.dispatch.operands))

    def _billions_a_second(self, amount: int | None) -> float | None:
        return amount / self.median_us / 1e3 if amount and self.median_us else None


def kernel_rows(case: CaseResult) -> list[KernelRow]:
    """Return a row for each launch of a case, numbered from 1 in launch order."""
    timed = case.status == "ok"
    shares = [case.share_of(kernel) if timed else None for kernel in case.kernels]
    largest = max((share or 0 for share in shares), default=0)
    kernels = case.kernels if timed else [replace(kernel, timing=None) for kernel in case.kernels]
    return [
        KernelRow(
            launch, kernel, case.count, share, largest, case.glossary, case.is_disturbed(kernel)
        )
        for launch, (kernel, share) in enumerate(zip(kernels, shares), start=1)
    ]


def _name(row: KernelRow) -> Content:
    styles = {"kernel": COPY if row.is_copy else "", "torch": DOUBTFUL, "host": MUTED}
    return plain(row.dispatch.name, styles[row.result.runs_in])


def _kind(row: KernelRow) -> Content:
    return plain(row.kind, f"bold {COPY}" if row.is_copy else MUTED)


def _share(row: KernelRow) -> Content:
    return cells.share(row.share, 1, row.largest_share, row.is_copy)


def _subtotal(rows: Sequence[KernelRow]) -> tuple[float, Content]:
    share = sum(row.share or 0 for row in rows)
    copying = sum(row.share or 0 for row in rows if row.is_copy)
    total = units.duration(sum(row.median_us or 0 for row in rows) or None)
    bar = cells.share(share or None, 1, 1, copying / (share or 1)).truncate(SHARE_WIDTH, pad=True)
    return share, bar + f"{total:>9}"


def _phases(rows: Sequence[KernelRow]) -> Content:
    by_phase = defaultdict[str | None, float](float)
    for row in rows:
        by_phase[row.result.phase] += row.median_us or 0
    phases = (
        f"{phase} {units.duration(us)}"
        for phase, us in sorted(by_phase.items(), key=str, reverse=True)
        if phase and us
    )
    return Content.styled(", ".join(phases), f"not bold {MUTED}").pad_left(2)


def _words(row: KernelRow) -> str:
    d = row.dispatch
    words = (d.name, row.kind, d.module, row.module_class, d.source, row.shapes, row.layouts)
    return " ".join(
        str(w) for w in (*words, row.result.phase, row.verdict, row.result.counters) if w
    )


KERNEL_TABLE: TableSpec[KernelRow] = TableSpec(
    [
        Column("kernel", lambda k: k.dispatch.name, _name),
        Column("share of case", lambda k: k.share, _share, SHARE_WIDTH, numeric=True),
        number_column("median", lambda k: k.median_us, units.duration),
        number_column("roofline", lambda k: k.result.roofline, units.percent, 8),
        text_column("module", lambda k: k.dispatch.module),
        text_column("verdict", lambda k: k.verdict),
        text_column("schedule", lambda k: k.dispatch.tuning, MUTED),
        Column("kind", lambda k: k.kind, _kind, 8),
        number_column("launch", lambda k: k.launch, str, 6),
        number_column("calls", lambda k: k.calls, "{:,}".format, 6),
        number_column("p90", lambda k: k.p90_us, units.duration),
        number_column(f"{ESTIMATE}GFLOP/s", lambda k: k.gflops, units.figure),
        number_column(f"{ESTIMATE}GB/s", lambda k: k.gbps, units.figure, 5),
        text_column("class", lambda k: k.module_class, MUTED),
        text_column("layouts", lambda k: k.layouts, MUTED),
        text_column("shapes", lambda k: k.shapes, MUTED),
    ],
    key=lambda k: (k.launch, k.dispatch.name),
    sort=1,
    words=_words,
    groupings={
        "kind": lambda k: k.kind,
        "op": lambda k: k.op,
        "module": lambda k: k.branch,
        "class": lambda k: k.module_class or k.op,
    },
    subtotal=_subtotal,
    detail=_phases,
)

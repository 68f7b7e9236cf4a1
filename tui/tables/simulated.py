"""The tables of a simulated run, which has counters in place of times."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from textual.content import Content

from stridewise.runtime_bench.profiles import units
from stridewise.runtime_bench.profiles.counters import Counters
from stridewise.runtime_bench.profiles.summary import CaseSummary
from stridewise.tui.cells import plain
from stridewise.tui.open_profile import OpenProfile
from stridewise.tui.tables.cases import case_table
from stridewise.tui.tables.kernels import KERNEL_TABLE, KernelRow
from stridewise.tui.tables.model import Column, TableSpec, number_column
from stridewise.tui.themes import DOUBTFUL

Row = TypeVar("Row")

# Beyond these a kernel is worth a look.
_LEAST_SECTOR_USE, _MOST_WAYS = 0.9, 1.05


def simulated_case_table(profile: OpenProfile) -> TableSpec[CaseSummary]:
    error: Column[CaseSummary] = number_column("error", lambda c: c.error, units.relative_error)
    return _untimed(case_table(profile), [error], ("status", "calls", "layouts", "shapes"))


def _untimed(
    timed: TableSpec[Row], columns: list[Column[Row]], kept: tuple[str, ...]
) -> TableSpec[Row]:
    by_title = {column.title: column for column in timed.columns}
    every = [timed.columns[0], *columns, *(by_title[title] for title in kept)]
    return replace(timed, columns=every, sort=None, subtotal=lambda rows: (len(rows), Content()))


def _finding(
    title: str,
    figure: Callable[[Counters], float | None],
    words: Callable[[Counters], str | None],
    is_poor: Callable[[float], bool],
) -> Column[KernelRow]:
    def value(row: KernelRow) -> float | None:
        return figure(row.counters) if row.counters else None

    def cell(row: KernelRow) -> Content:
        poor = (known := value(row)) is not None and is_poor(known)
        return plain(words(row.counters) if row.counters else None, DOUBTFUL if poor else "")

    return Column(title, value, cell)


def _count(title: str, figure: Callable[[Counters], int]) -> Column[KernelRow]:
    def spell(number: int | None) -> str:
        return units.UNMEASURED if number is None else f"{number:,}"

    return number_column(title, lambda k: figure(k.counters) if k.counters else None, spell, 12)


SIMULATED_KERNEL_TABLE = _untimed(
    KERNEL_TABLE,
    [
        _finding(
            "global memory",
            lambda c: c.sector_use,
            lambda c: c.on_sectors,
            lambda use: use < _LEAST_SECTOR_USE,
        ),
        _finding(
            "shared memory",
            lambda c: c.conflict_ways,
            lambda c: c.on_banks,
            lambda ways: ways > _MOST_WAYS,
        ),
        _count("instructions", lambda c: c.instructions),
        _count("matrix", lambda c: c.matrix_instructions),
    ],
    ("kind", "launch", "module", "schedule", "layouts", "shapes"),
)

"""The tables of a simulated run and of a bundle, which have other facts in place of times."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from textual.content import Content

from stridewise.core import artifact
from stridewise.runtime_bench.profiles import units
from stridewise.runtime_bench.profiles.counters import Counters
from stridewise.runtime_bench.profiles.results import Environment
from stridewise.runtime_bench.profiles.static_table import grid_of
from stridewise.runtime_bench.profiles.summary import CaseSummary
from stridewise.tui.cells import plain
from stridewise.tui.open_profile import OpenProfile
from stridewise.tui.tables.cases import case_table
from stridewise.tui.tables.kernels import KERNEL_TABLE, KernelRow
from stridewise.tui.tables.model import Column, TableSpec, number_column, text_column
from stridewise.tui.themes import DOUBTFUL

Row = TypeVar("Row")

# Beyond these a kernel is worth a look.
_LEAST_SECTOR_USE, _MOST_WAYS = 0.9, 1.05


def cases_table_for(profile: OpenProfile) -> TableSpec[CaseSummary]:
    """Return the table of cases that suits a timed run, a simulated run or a bundle."""
    if not profile.environment.ran:
        table = _untimed(case_table(profile), [], ("calls", "layouts", "shapes"))
        return replace(table, note=lambda case: None)
    if not profile.environment.simulated:
        return case_table(profile)
    error: Column[CaseSummary] = number_column("error", lambda c: c.error, units.relative_error)
    return _untimed(case_table(profile), [error], ("status", "calls", "layouts", "shapes"))


def kernels_table_for(environment: Environment) -> TableSpec[KernelRow]:
    """Return the table of kernels that suits a timed run, a simulated run or a bundle."""
    if not environment.ran:
        return _BUNDLED_KERNELS
    return _SIMULATED_KERNELS if environment.simulated else KERNEL_TABLE


def _untimed(
    timed: TableSpec[Row], columns: list[Column[Row]], kept: tuple[str, ...]
) -> TableSpec[Row]:
    """Return a table with `timed`'s first column, then `columns`, then those titled in `kept`."""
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
        return figure(row.result.counters) if row.result.counters else None

    def cell(row: KernelRow) -> Content:
        poor = (known := value(row)) is not None and is_poor(known)
        text = words(row.result.counters) if row.result.counters else None
        return plain(text, DOUBTFUL if poor else "")

    return Column(title, value, cell)


def _whole(number: int | None) -> str:
    return units.UNMEASURED if number is None else f"{number:,}"


def _count(title: str, figure: Callable[[Counters], int]) -> Column[KernelRow]:
    return number_column(
        title, lambda k: k.result.counters and figure(k.result.counters), _whole, 12
    )


_SIMULATED_KERNELS = _untimed(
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


def _resource(title: str, key: str) -> Column[KernelRow]:
    return number_column(title, lambda k: k.dispatch.resources.get(key), _whole, len(title))


_BUNDLED_KERNELS = _untimed(
    KERNEL_TABLE,
    [
        number_column(
            "occupancy", lambda k: getattr(k.result.occupancy, "fraction", None), units.percent, 9
        ),
        text_column("limited by", lambda k: getattr(k.result.occupancy, "limit", None)),
        Column(
            "grid",
            lambda k: math.prod(k.dispatch.grid),
            lambda k: plain(grid_of(k.dispatch)),
            numeric=True,
        ),
        text_column("module", lambda k: k.dispatch.module),
        _resource("registers", artifact.REGISTERS),
        _resource("spills", artifact.SPILL_BYTES),
        _resource("shared bytes", artifact.SHARED_MEMORY_BYTES),
        _resource("matrix", artifact.MATRIX_INSTRUCTIONS),
    ],
    ("verdict", "kind", "launch", "schedule", "layouts", "shapes"),
)

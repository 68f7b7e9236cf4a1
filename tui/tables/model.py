"""Sorting, filtering and grouping, apart from how a table is drawn."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from textual.content import Content

from stridewise.tui.cells import plain

Row = TypeVar("Row")


@dataclass(frozen=True)
class Column(Generic[Row]):
    """`value` is what the column sorts by, or None. Without a `width` it fits its cells."""

    title: str
    value: Callable[[Row], Any]
    cell: Callable[[Row], Content]
    width: int | None = None
    numeric: bool = False


def number_column(
    title: str, value: Callable[[Row], Any], spell: Callable[[Any], str], width: int = 7
) -> Column[Row]:
    return Column(title, value, lambda row: plain(spell(value(row))), width, numeric=True)


def text_column(title: str, value: Callable[[Row], str | None], style: str = "") -> Column[Row]:
    return Column(title, lambda row: value(row) or None, lambda row: plain(value(row), style))


@dataclass(frozen=True)
class TableSpec(Generic[Row]):
    """The first column names the row, and stays in view."""

    columns: Sequence[Column[Row]]
    key: Callable[[Row], Hashable]
    # The column to sort by at first. None keeps the rows as they come.
    sort: int | None = None
    # The text that a filter searches.
    words: Callable[[Row], str] = str
    # Stands in place of the figures of a row that has none, such as a failed case.
    note: Callable[[Row], Content | None] = lambda row: None
    groupings: Mapping[str, Callable[[Row], str | None]] = field(default_factory=dict)
    # A group's weight, by which groups are ordered, and what its heading shows.
    subtotal: Callable[[Sequence[Row]], tuple[float, Content]] = lambda rows: (len(rows), Content())


@dataclass(frozen=True)
class Group:
    name: str
    size: int
    subtotal: Content
    folded: bool


class TableModel(Generic[Row]):
    """Set `sort`, `descending`, `filter`, `grouping` or `folded`, then call `arrange`."""

    def __init__(self, spec: TableSpec[Row]) -> None:
        self.spec = spec
        self.sort = spec.sort
        self.descending = True
        self.filter = ""
        self.grouping: str | None = None
        self.folded: set[str] = set()
        self.rows: Sequence[Row] = ()
        self.matches = 0
        self.lines: Sequence[Row | Group] = ()
        self._words: list[str] | None = None

    def set_rows(self, rows: Sequence[Row]) -> None:
        self.rows, self._words = rows, None

    def arrange(self) -> None:
        rows = self._sorted(self._filtered())
        self.matches = len(rows)
        self.lines = self._grouped(rows, self.grouping) if self.grouping else rows

    def identity(self, line: Row | Group) -> Hashable:
        return (Group, line.name) if isinstance(line, Group) else self.spec.key(line)

    def find(self, identity: Hashable) -> int | None:
        found = (i for i, line in enumerate(self.lines) if self.identity(line) == identity)
        return next(found, None)

    def _filtered(self) -> Sequence[Row]:
        terms = self.filter.lower().split()
        if not terms:
            return self.rows
        if self._words is None:
            self._words = [self.spec.words(row).lower() for row in self.rows]
        words = self._words
        kept: Sequence[int] = range(len(words))
        for term in terms:
            kept = [index for index in kept if term in words[index]]
        return [self.rows[index] for index in kept]

    def _sorted(self, rows: Sequence[Row]) -> Sequence[Row]:
        """What was not measured comes last in either direction."""
        if self.sort is None:
            return rows if self.descending else rows[::-1]
        values = list(map(self.spec.columns[self.sort].value, rows))
        known = [index for index, value in enumerate(values) if value is not None]
        known.sort(key=values.__getitem__, reverse=self.descending)
        unknown = [row for row, value in zip(rows, values) if value is None]
        return [rows[index] for index in known] + unknown

    def _grouped(self, rows: Sequence[Row], grouping: str) -> list[Row | Group]:
        name_of = self.spec.groupings[grouping]
        members: defaultdict[str, list[Row]] = defaultdict(list)
        for row in rows:
            members[name_of(row) or f"no {grouping}"].append(row)
        subtotals = {name: self.spec.subtotal(group) for name, group in members.items()}
        lines: list[Row | Group] = []
        for name in sorted(members, key=lambda name: subtotals[name][0], reverse=True):
            folded = name in self.folded
            lines.append(Group(name, len(members[name]), subtotals[name][1], folded))
            lines.extend(() if folded else members[name])
        return lines

"""Sorting, filtering and grouping, apart from how a table is drawn."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from textual.content import Content

from stridewise.tui.cells import plain, speed

Row = TypeVar("Row")
GroupPath = tuple[str, ...]
INDENT = 2


@dataclass(frozen=True)
class Column(Generic[Row]):
    """A table's column: how it sorts a row, and how it draws the row's cell.

    `value` gives the sort key, or None to sort last. Without a `width` the column fits its cells.
    """

    title: str
    value: Callable[[Row], Any]
    cell: Callable[[Row], Content]
    width: int | None = None
    numeric: bool = False


def number_column(
    title: str, value: Callable[[Row], Any], spell: Callable[[Any], str], width: int = 7
) -> Column[Row]:
    """Return a right-aligned column that sorts by `value`, and formats it with `spell`."""
    return Column(title, value, lambda row: plain(spell(value(row))), width, numeric=True)


def speed_column(value: Callable[[Row], float | None]) -> Column[Row]:
    """Return the "vs torch" column, which colours the speed ratio that `value` gives."""
    return Column("vs torch", value, lambda row: speed(value(row)), 8, numeric=True)


def text_column(title: str, value: Callable[[Row], str | None], style: str = "") -> Column[Row]:
    """Return a left-aligned column of text, in which empty cells sort last."""
    return Column(title, lambda row: value(row) or None, lambda row: plain(value(row), style))


@dataclass(frozen=True)
class TableSpec(Generic[Row]):
    """The columns of a table, and how its rows are identified, filtered and grouped.

    The first column names the row, and stays in view.
    """

    columns: Sequence[Column[Row]]
    key: Callable[[Row], Hashable]
    # The column to sort by at first. None keeps the rows as they come.
    sort: int | None = None
    # The text that a filter searches.
    words: Callable[[Row], str] = str
    # A text that stands in place of the figures of a row that has none, such as a failed case.
    note: Callable[[Row], Content | None] = lambda row: None
    # Each gives a row's group, or its path through groups within groups.
    groupings: Mapping[str, Callable[[Row], str | GroupPath | None]] = field(default_factory=dict)
    # A group's weight, by which groups are ordered, and what its heading shows.
    subtotal: Callable[[Sequence[Row]], tuple[float, Content]] = lambda rows: (len(rows), Content())
    # A text that follows the subtotal where all of it fits.
    detail: Callable[[Sequence[Row]], Content] = lambda rows: Content()


@dataclass(frozen=True)
class Group:
    """The heading line of a group of rows. A folded group hides its rows."""

    path: GroupPath
    rows: Sequence[Any]
    subtotal: Content
    detail: Content
    folded: bool

    @property
    def heading(self) -> str:
        """The group's name and number of rows, after an arrow that shows whether it is folded."""
        return f"{'▸' if self.folded else '▾'} {self.path[-1]} ({len(self.rows):,})"


class TableModel(Generic[Row]):
    """A table's rows, and the lines to display after filtering, sorting and grouping them.

    Set `sort`, `descending`, `filter`, `grouping` or `folded`, then call `arrange`.
    """

    def __init__(self, spec: TableSpec[Row]) -> None:
        self.spec = spec
        self.sort = spec.sort
        self.descending = True
        self.filter = ""
        self.grouping: str | None = None
        self.folded: set[GroupPath] = set()
        self.rows: Sequence[Row] = ()
        self.matches = 0
        self.lines: Sequence[Row | Group] = ()
        # While the table is grouped, how many groups each line is in.
        self.depths: Sequence[int] = ()
        self.widest_heading = self.deepest = 0
        self._words: list[str] | None = None

    def set_rows(self, rows: Sequence[Row]) -> None:
        """Replace the rows. The lines stay as they are until `arrange` is called."""
        self.rows, self._words = rows, None

    def arrange(self) -> None:
        """Recompute `lines` from the rows and the current settings."""
        rows = self._sorted(self._filtered())
        self.matches = len(rows)
        self.lines, self.depths, self.widest_heading = rows, (), 0
        if self.grouping and rows:
            self.lines, self.depths = zip(*self._nested([(r, self.path_of(r)) for r in rows], ()))
        self.deepest = max(self.depths, default=0)

    def path_of(self, row: Row) -> GroupPath:
        """Return the groups that hold a row under the current grouping, the outermost first."""
        found = self.spec.groupings[self.grouping or ""](row) or f"no {self.grouping}"
        return (found,) if isinstance(found, str) else found

    def identity(self, line: Row | Group) -> Hashable:
        """Return a key that identifies a row or a group, however the table is arranged."""
        return (Group, line.path) if isinstance(line, Group) else self.spec.key(line)

    def find(self, identity: Hashable) -> int | None:
        """Return the index of the line with this identity, or None if it is not displayed."""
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
        """Return the rows in order. What was not measured comes last in either direction."""
        if self.sort is None:
            return rows if self.descending else rows[::-1]
        values = list(map(self.spec.columns[self.sort].value, rows))
        known = [index for index, value in enumerate(values) if value is not None]
        known.sort(key=values.__getitem__, reverse=self.descending)
        unknown = [row for row, value in zip(rows, values) if value is None]
        return [rows[index] for index in known] + unknown

    def _nested(
        self, placed: Sequence[tuple[Row, GroupPath]], outer: GroupPath
    ) -> Iterator[tuple[Row | Group, int]]:
        """Yield lines with their depths: the groups in `outer`, heaviest first, then its rows."""
        depth, members = len(outer), defaultdict[GroupPath, list[tuple[Row, GroupPath]]](list)
        for row, path in placed:
            members[path[: depth + 1]].append((row, path))
        own = members.pop(outer, [])
        rows = {path: [row for row, _ in inside] for path, inside in members.items()}
        subtotals = {path: self.spec.subtotal(inside) for path, inside in rows.items()}
        for path in sorted(members, key=lambda path: subtotals[path][0], reverse=True):
            detail = self.spec.detail(rows[path])
            group = Group(path, rows[path], subtotals[path][1], detail, path in self.folded)
            self.widest_heading = max(self.widest_heading, INDENT * depth + len(group.heading))
            yield group, depth
            yield from () if path in self.folded else self._nested(members[path], path)
        yield from ((row, depth) for row, _ in own)

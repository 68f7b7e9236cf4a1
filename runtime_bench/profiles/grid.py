"""Lays out tables as lines of aligned text.

Rich's own tables cut long names, and take minutes on a long sweep.
"""

import os
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from stridewise.text import printable

_GAP = "  "
# One very long name should not push every other row's numbers out of sight.
_WIDEST_LABEL, _NARROWEST_LABEL = 72, 44


@dataclass(frozen=True)
class Row:
    """A label, right-aligned cells, free text after the last cell, and notes underneath."""

    label: str
    cells: Sequence[str] = ()
    tail: str = ""
    notes: Sequence[str] = ()
    style: str = ""


def grid_lines(header: Row, rows: Sequence[Row], width: int | None) -> Iterator[Text]:
    """Yield the lines of a table, fitted to `width` if that is given.

    A label that does not fit beside its cells gets a line to itself, and is never cut.
    """
    rows = [header, *rows]
    columns = [
        max(map(len, cells)) for cells in zip_longest(*(r.cells for r in rows), fillvalue="")
    ]
    labels = [printable(row.label) for row in rows]
    rows = [_uncrowded(row, columns, width) for row in rows]
    figures = [_figures(row, columns) for row in rows]
    widest_figures = max(map(len, figures))
    room = _WIDEST_LABEL if width is None else max(width - widest_figures, len(header.label))
    label_width = min(max(map(cell_len, labels)), room)
    for row, label, numbers in zip(rows, labels, figures):
        spare = label_width - cell_len(label)
        if spare < 0 and width is not None and numbers:
            yield Text(label, row.style)
            label, spare = "", label_width
        yield Text(f"{label}{' ' * spare}{numbers}".rstrip(), row.style)
        if row is header:
            yield Text("-" * min(label_width + widest_figures, width or sys.maxsize), "dim")
        for note in row.notes:
            yield from paragraph(note, width, row.style, indent="  ")


def _uncrowded(row: Row, columns: Sequence[int], width: int | None) -> Row:
    """Move the tail of a minor row underneath it, if it would leave the labels too little room."""
    is_minor = len(row.cells) < len(columns)
    if width and is_minor and len(_figures(row, columns)) > width - _NARROWEST_LABEL:
        return replace(row, tail="", notes=[f"    {row.tail.strip()}", *row.notes])
    return row


def _figures(row: Row, columns: Sequence[int]) -> str:
    cells = [cell.rjust(column) for cell, column in zip(row.cells, columns)]
    return "".join(_GAP + text for text in (*cells, printable(row.tail))).rstrip()


def paragraph(text: str, width: int | None, style: str = "", indent: str = "") -> Iterator[Text]:
    """Yield text wrapped to `width`.

    Lines break between words only, so that a path or a flag can still be copied.
    """
    for line in text.splitlines():
        for part in textwrap.wrap(
            printable(line),
            width or sys.maxsize,
            initial_indent=indent,
            subsequent_indent=indent,
            break_long_words=False,
            break_on_hyphens=False,
        ):
            yield Text(part, style)


def output_width() -> int | None:
    """Return the width to wrap standard output to.

    It is None for a pipe, where each row stays on one line, unless COLUMNS says otherwise.
    """
    return Console().width if sys.stdout.isatty() or os.environ.get("COLUMNS") else None


def print_lines(lines: Iterable[Text]) -> None:
    """Print lines to standard output, with their styles only if that is a terminal."""
    console = Console()
    for line in lines:
        if console.is_terminal:
            console.print(line, soft_wrap=True)
        else:
            print(line.plain)

"""Reads shape tables: CSV, TSV and the like, with columns found by their headers."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from stridewise.errors import InvalidValueError
from stridewise.passes.signatures.signature import Signature
from stridewise.runtime_bench.workloads import limits, table_conv, table_reorder
from stridewise.runtime_bench.workloads.collector import Collector
from stridewise.runtime_bench.workloads.lines import Line
from stridewise.runtime_bench.workloads.outcome import (
    LINE_TOO_LONG,
    Broken,
    Found,
    Outcome,
    SkipOp,
    Unimplemented,
    parser,
    quoted,
)
from stridewise.runtime_bench.workloads.table_row import InputRow, normalized

# The key is the normalized `op` cell. Rows of any other op are skipped.
PARSERS: dict[str, Callable[[str, InputRow], tuple[Signature, ...]]] = {
    **dict.fromkeys(table_conv.OPS, table_conv.parse_conv),
    **dict.fromkeys(table_reorder.OPS, table_reorder.parse_reorder),
}

_COLUMNS = {
    "op": (),
    "count": (),
    "name": ("layer name", "layer"),
    **table_conv.COLUMNS,
    **table_reorder.COLUMNS,
}
_COLUMN_OF = {normalized(name): key for key, others in _COLUMNS.items() for name in (key, *others)}
_DELIMITERS = ",;\t| "
_PLACEHOLDERS = ("-", "na", "n/a", "#n/a", "nan", "null", "none")
_MAX_LINES_IN_CELL = 20
# This matches the label of a total or average. An underscore or a dot makes it a layer's name.
_SUMMARY = re.compile(
    r"""
    (grand|overall|weighted|geo(metric)?)? [\s_-]*
    ((sub[\s_-]?)?totals? | sums? | averages? | avg | means? | median | overall)
    (\s*\(.* | \s*:\s.* | \s+(of|for|over|all|per)\s.*)?
    # As spreadsheets label a group's: "Stage 1 Total".
    | (.*\s)? (sub-?)?totals? (\s.*)?
    """,
    re.IGNORECASE | re.VERBOSE,
)


@dataclass(frozen=True, eq=False)
class _Header:
    delimiter: str
    titles: Sequence[str]
    # The column that each title names, or None for a title that we do not know.
    columns: Sequence[str | None]


def is_header(line: str) -> bool:
    """Return whether a line names enough known columns to be a table's header."""
    return _header(line) is not None


def read_table(lines: Iterator[Line], collector: Collector) -> None:
    """Read a table whose first line is its header into `collector`.

    A later header, as in concatenated files, starts a new table.
    """
    header = None
    ahead: deque[Line] = deque()
    while line := (ahead.popleft() if ahead else next(lines, None)):
        number, text = line
        if len(text) > limits.MAX_LINE_LENGTH:
            collector.add(number, [LINE_TOO_LONG])
            continue
        cells = _split(text, header.delimiter) if header else None
        if not (cells and any(map(str.isdigit, cells))) and (later := _header(text)):
            header = later
            _check_header(header, number, collector)
            collector.add(number, ())
            continue
        if header is None or text.lstrip().startswith("#"):
            collector.add(number, ())
            continue
        if cells is None:
            ahead.extend(itertools.islice(lines, _MAX_LINES_IN_CELL - len(ahead)))
            cells = _split_over_lines(text, ahead, header.delimiter)
        if cells is None:
            collector.add(number, [Broken("a quote is not closed")])
        elif label := _summary_label(header, cells):
            message = (
                f"the row {quoted(label)} is passed over as a total or an average; "
                "if it is a layer, rename it"
            )
            collector.warn(number, message, once=False)
            collector.add(number, ())
        else:
            collector.add(number, _row_outcomes(header, cells))


def _header(line: str) -> _Header | None:
    if len(line) > limits.MAX_LINE_LENGTH:
        return None
    for delimiter in filter(line.__contains__, _DELIMITERS):
        titles = _split(line, delimiter) or ()
        columns = [_COLUMN_OF.get(normalized(title)) for title in titles]
        known = set(columns) - {None}
        # Prose has spaces too, so a header that they separate must be nearly all known titles.
        if delimiter == " " and len(known) < max(len(titles) - 2, 4):
            continue
        if len(known) >= (2 if "op" in known else 3):
            return _Header(delimiter, titles, columns)
    return None


def _check_header(header: _Header, number: int, collector: Collector) -> None:
    place = f"{collector.source}:{number}"
    seen: dict[str, str] = {}
    for title, column in zip(header.titles, header.columns):
        if column in seen:
            raise InvalidValueError(
                f"{place}: the columns {quoted(seen[column])} and {quoted(title)} both mean "
                f"{column}; rename or remove one"
            )
        if column:
            seen[column] = title
    titled = zip(header.titles, header.columns)
    unknown = ", ".join(quoted(title) for title, column in titled if title and not column)
    missing = [names[0] for names in table_conv.REQUIRED if not seen.keys() & names]
    if missing and not seen.keys() & {"op", "tables"}:
        hint = f"; columns not recognised: {unknown}" if unknown else ""
        raise InvalidValueError(f"{place}: the table has no column for {', '.join(missing)}{hint}")
    if unknown:
        collector.warn(number, f"unknown columns are ignored: {unknown}")


def _split(line: str, delimiter: str) -> tuple[str, ...] | None:
    """Split a line into stripped cells, or return None if a quoted cell is left open."""
    if delimiter == " ":
        line = line.strip().replace("\t", " ")
    if '"' not in line:
        cells = line.split() if delimiter == " " else line.split(delimiter)
    else:
        # The reader takes the second line only to finish an open cell.
        reader = csv.reader([line, ""], delimiter=delimiter, skipinitialspace=True)
        try:
            cells = next(reader)
        except csv.Error:
            return None
        if reader.line_num > 1:
            return None
    return tuple(map(str.strip, cells))


def _split_over_lines(start: str, ahead: deque[Line], delimiter: str) -> tuple[str, ...] | None:
    """Split a row that has a line break in a cell, taking the lines that it needs from `ahead`."""
    for taken, (_, text) in enumerate(ahead, 1):
        start += " " + text
        if '"' in text:
            # With an even number, the line has quoted cells of its own and does not close ours.
            if text.count('"') % 2 == 0 or not (cells := _split(start, delimiter)):
                return None
            for _ in range(taken):
                ahead.popleft()
            return cells
    return None


def _summary_label(header: _Header, cells: tuple[str, ...]) -> str | None:
    """Return the row's name or first filled cell if that marks it as a total or an average."""
    by_column = dict(zip(header.columns, cells))
    first = next((cell for cell in cells if cell.strip("-")), "")
    for label in (by_column.get("name", ""), first):
        if _SUMMARY.fullmatch(label.strip("*:.=' ")):
            # Sum and mean are ops too, and the rows of other ops are counted as skipped.
            op = normalized(by_column.get("op", ""))
            if not op or op in PARSERS or "total" in label.lower():
                return label
    return None


def _row_outcomes(header: _Header, cells: tuple[str, ...]) -> Sequence[Outcome]:
    """Return a row's outcome, or none for a blank row, a rule, or a lone note or subtitle."""
    filled = [cell for cell in cells if cell.strip("-:=")]
    # One cell with many separators is more likely a row that uses the wrong one.
    if not filled or (len(filled) == 1 and sum(map(filled[0].count, ",;\t|")) < 3):
        return ()
    return [_parse_row(header, cells)]


@parser
def _parse_row(header: _Header, cells: tuple[str, ...]) -> Outcome:
    width = len(header.columns)
    if any(cells[width:]):
        raise InvalidValueError(
            f"the row has {len(cells)} cells but the header has {width}; "
            f"put quotes around a cell that contains {header.delimiter!r}"
        )
    if len(cells) == 1:
        raise InvalidValueError(
            f"the row is not separated by {header.delimiter!r} as the header is"
        )
    filled = {
        column: cell.strip("'")
        for column, cell in zip(header.columns, cells)
        if column and cell and cell.lower() not in _PLACEHOLDERS
    }
    row = InputRow(filled, header.delimiter)
    usual = "reorder" if "tables" in header.columns and "height" not in filled else "conv"
    op, repeats = normalized(filled.get("op", usual)), row.integer("count", 1)
    if op not in PARSERS:
        return Unimplemented(filled["op"].lower(), repeats=repeats)
    try:
        signatures = PARSERS[op](op, row)
    except SkipOp as skip:
        return skip.outcome._replace(repeats=repeats)
    warnings = [
        f"{column} is {quoted(cell)}, so it takes its default"
        for column, cell in zip(header.columns, cells)
        if cell and column not in (None, "name", *filled)
    ]
    if any(header.columns[len(cells) :]):
        warnings.append("a row has fewer cells than the header; the rest take their defaults")
    return Found(signatures, repeats, filled.get("name"), tuple(warnings))

"""Parses the cells of one row of a shape table into values."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import TypeVar

from stridewise.errors import InvalidValueError
from stridewise.runtime_bench.workloads.limits import MAX_DIGITS, bounded_integer
from stridewise.runtime_bench.workloads.outcome import quoted

T = TypeVar("T")

_NOT_ALPHANUMERIC = re.compile(r"[\W_]+")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}([,.' _])[0-9]{3}(?:\1[0-9]{3})*(?:(?!\1)[.,]0+)?")
_DECIMAL = re.compile(r"[+-]?[0-9]+(?:[.,][0-9]*)?(?:[eE][+-]?[0-9]{1,2})?")
_DECIMAL_COMMA = re.compile(r"[0-9]+,0+")
_LIST_SEPARATOR = re.compile(r"\s*[,x\u00d7]\s*|\s+", re.IGNORECASE)
_BOOLEANS = {
    **dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True),
    **dict.fromkeys(("0", "false", "f", "no", "n", "off"), False),
}


def normalized(text: str) -> str:
    """Return a header or a keyword in lower case, without its spaces and punctuation."""
    return _NOT_ALPHANUMERIC.sub("", text).lower()


class InputRow:
    """One row of a table. `cells` holds the cells that are not empty, by column."""

    def __init__(self, cells: Mapping[str, str], delimiter: str) -> None:
        self.cells = cells
        # Spreadsheets that write decimal commas separate cells by something else.
        self._comma_may_be_decimal = delimiter != ","

    def integer(self, column: str, default: int | None = None, least: int = 1) -> int:
        """Return a cell as an integer of at least `least`. With no default, it is required."""
        if column in self.cells:
            return self._number(column, self.cells[column], least)
        if default is None:
            raise InvalidValueError(f"{column} is missing")
        return default

    def per_axis(self, column: str, rank: int, least: int) -> list[int] | None:
        """Return an integer for each axis, from one value or a list such as `3x1` or `(3, 1)`.

        Return None if the cell is empty.
        """
        if column not in self.cells:
            return None
        text = self.cells[column]
        parts = _LIST_SEPARATOR.split(text.strip("()[], "))
        if self._comma_may_be_decimal and _DECIMAL_COMMA.fullmatch(text):
            parts = [text]
            others = (cell for name, cell in self.cells.items() if name != column)
            if least == 0 and text[0] != "0" and not any(map(_DECIMAL_COMMA.fullmatch, others)):
                raise InvalidValueError(
                    f"{column} {quoted(text)} could be one number or one for each axis; "
                    f"write {text.partition(',')[0]} or ({text})"
                )
        if len(parts) not in (1, rank):
            raise InvalidValueError(f"{column} {quoted(text)} must have 1 or {rank} values")
        return [self._number(column, part, least) for part in parts] * (rank // len(parts))

    def choice(self, column: str, options: Mapping[str, T], default: T) -> T:
        """Return the option that a cell's normalized text names, or `default` if it is empty."""
        if column not in self.cells:
            return default
        if (key := normalized(self.cells[column])) in options:
            return options[key]
        raise InvalidValueError(
            f"{column} must be one of {', '.join(options)}; got {quoted(self.cells[column])}"
        )

    def boolean(self, column: str) -> bool:
        """Return a cell as a truth value, from a number or a word such as yes. Empty is False."""
        if self.cells.get(column, "")[:1].isdigit():
            return self.integer(column, least=0) != 0
        return self.choice(column, _BOOLEANS, False)

    def _number(self, column: str, text: str, least: int) -> int:
        plain = text.isascii() and text.isdigit()
        number = bounded_integer(column, text) if plain else self._formatted_number(column, text)
        if number < least:
            raise InvalidValueError(f"{column} must be at least {least}, got {number}")
        return number

    def _formatted_number(self, column: str, text: str) -> int:
        if grouped := _THOUSANDS.fullmatch(text):
            mark = grouped[1]
            digits = re.split("[.,]", text.replace(mark, ""))[0]
            only_mark = len(digits) == len(text) - 1
            # 1,024 is no whole number as a decimal, but 1,000 is, and 1.024 is a likely slip.
            ambiguous_comma = mark == "," and self._comma_may_be_decimal and text.endswith("000")
            if only_mark and (mark == "." or ambiguous_comma):
                raise InvalidValueError(
                    f"{column} {quoted(text)} could be {digits} or a decimal; "
                    "write it without a separator"
                )
            return bounded_integer(column, digits)
        if _DECIMAL.fullmatch(text):
            value = Decimal(text.replace(",", "."))
            if value.adjusted() >= MAX_DIGITS:
                raise InvalidValueError(f"{column} has more than the limit of {MAX_DIGITS} digits")
            if value == int(value):
                return int(value)
        raise InvalidValueError(f"{column} must be a whole number, got {quoted(text)}")

"""Turns a listing, or the diff of two, into lines that are safe to show."""

import difflib
import functools
import re
from typing import Literal, NamedTuple

from stridewise.tui.cells import paragraphs

_CONTEXT_LINES = 3
_INSIDE = r'(?:"[^"\n]*+"|[^()"\n]++{})*+'
_NESTED = functools.reduce(
    lambda inner, _: _INSIDE.format(rf"|\({inner}\)"), range(4), _INSIDE.format("")
)
_LOCATION = re.compile(rf"^#loc\d* = .*\n?| loc\({_NESTED}\)", re.MULTILINE)


class CodeLine(NamedTuple):
    """One line of a listing or a diff.

    A removed line, and the gap between two hunks, have no number.
    """

    number: int | None
    text: str
    change: Literal[" ", "+", "-"] = " "


def without_locations(ir: str) -> str:
    """Return MLIR text without its `loc(...)` annotations and `#loc` aliases."""
    return _LOCATION.sub("", ir)


def listing_lines(text: str) -> list[CodeLine]:
    """Split a text into numbered lines."""
    return [CodeLine(number, line) for number, line in enumerate(_split(text), start=1)]


def diff_lines(before: str, after: str) -> list[CodeLine]:
    """Return a unified diff of two texts, with the line numbers of `after`."""
    old, new = _split(before), _split(after)
    lines: list[CodeLine] = []
    for hunk in difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT_LINES):
        if lines:
            lines.append(CodeLine(None, "⋯"))
        for tag, old_start, old_end, start, end in hunk:
            same = tag == "equal"
            if not same:
                lines += [CodeLine(None, line, "-") for line in old[old_start:old_end]]
            lines += [CodeLine(i + 1, new[i], " " if same else "+") for i in range(start, end)]
    return lines


def _split(text: str) -> list[str]:
    return paragraphs(text).splitlines()

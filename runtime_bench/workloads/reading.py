"""From the WORKLOAD words of the command line to a workload."""

import itertools
import os
import sys
from collections.abc import Iterable, Sequence
from typing import BinaryIO

from stridewise.errors import InvalidValueError
from stridewise.runtime_bench.workloads import limits, miopen, onednn_verbose, table
from stridewise.runtime_bench.workloads.benchdnn import BenchdnnReader
from stridewise.runtime_bench.workloads.collector import Collector
from stridewise.runtime_bench.workloads.lines import (
    Line,
    check_file_size,
    join_continuations,
    numbered_lines,
)
from stridewise.runtime_bench.workloads.outcome import LINE_TOO_LONG, Broken, Found, Outcome, quoted
from stridewise.runtime_bench.workloads.workload import Workload


def read_workload(words: Sequence[str]) -> Workload:
    """Reads a command (one word or many), a file, or `-` for standard input.

    A bad command or an unreadable file raises InvalidValueError. A bad line in a file only adds to
    the result's `errors`. The result may have no cases.
    """
    if not "".join(words).strip():
        raise InvalidValueError("no workload: give a MIOpenDriver command, a file, or -")
    first, *rest = words
    if not _names_input(first, alone=not rest):
        return _read_command(words)
    if rest and rest[0].startswith("-") and rest[0] != "-":
        raise InvalidValueError(f"unknown flag {quoted(rest[0])} after the workload {first}")
    if rest:
        raise InvalidValueError(
            f"expected one workload, but {quoted(rest[0])} follows {first}; "
            "to read several files, pipe them through cat and give -"
        )
    try:
        if first == "-":
            if sys.stdin is None:
                raise InvalidValueError("standard input is closed")
            return read_stream(sys.stdin.buffer, "<stdin>")
        with open(first, "rb") as stream:
            check_file_size(os.fstat(stream.fileno()).st_size, first)
            return read_stream(stream, first)
    except OSError as error:
        raise InvalidValueError(f"cannot read {first}: {error.strerror or error}") from None


def read_stream(stream: BinaryIO, source: str) -> Workload:
    """Reads the bytes of a workload file. `source` names it in origins and messages."""
    collector = Collector(source)
    lines = numbered_lines(stream, source)
    opening = list(itertools.islice(lines, limits.MAX_LINES_ABOVE_HEADER))
    header = _find_header(opening)
    if header is None:
        _read_commands(itertools.chain(opening, lines), collector)
    else:
        for number, _ in opening[:header]:
            collector.add(number, ())
        table.read_table(itertools.chain(opening[header:], lines), collector)
    return collector.workload


def _names_input(word: str, alone: bool) -> bool:
    """Whether the first word is a file, present or not, rather than the start of a command."""
    if word == "-" or (alone and os.path.isfile(word)):
        return True
    head, *tail = word.split() or [""]
    if "\0" in word or head.startswith("-") or miopen.is_base_argument(head):
        return False
    if any(part.lower().removesuffix(".exe").endswith("miopendriver") for part in (head, *tail)):
        return False
    if alone:
        return not any(part.startswith("-") and part != "-" for part in tail)
    return os.path.exists(word) or (not tail and ("." in word or os.sep in word))


def _read_command(words: Sequence[str]) -> Workload:
    if sum(map(len, words)) > limits.MAX_LINE_LENGTH:
        raise InvalidValueError(
            f"the command is longer than the limit of {limits.MAX_LINE_LENGTH:,} characters"
        )
    # A quoted command can come before or after other words, such as a mistyped option.
    split = [
        part
        for position, word in enumerate(words)
        for part in (
            miopen.split_words(word.replace("\\\n", " "))
            if position == 0 or " -" in word
            else [word]
        )
    ]
    outcome = miopen.read_words(split)
    if isinstance(outcome, Broken):
        raise InvalidValueError(outcome.cause)
    collector = Collector("command line")
    collector.add(None, [outcome])
    return collector.workload


def _read_commands(lines: Iterable[Line], collector: Collector) -> None:
    benchdnn = BenchdnnReader()
    for number, text in join_continuations(lines):
        collector.add(number, _line_outcomes(text, benchdnn))


def _line_outcomes(text: str, benchdnn: BenchdnnReader) -> Sequence[Outcome]:
    if len(text) > limits.MAX_LINE_LENGTH:
        return [LINE_TOO_LONG]
    line = text.strip()
    if not line or line.startswith(("#", "//")):
        return ()
    if (logged := onednn_verbose.read_line(line)) is not None:
        return logged
    return benchdnn.read_line(line) or miopen.read_line(line)


def _find_header(opening: Sequence[Line]) -> int | None:
    """The position of a table's header among a file's first lines, if it is a table."""

    def holds_command(text: str) -> bool:
        # "Conv" alone is a whole command, but above a header it is a title.
        if text.strip().isalpha():
            return False
        return any(isinstance(o, Found) for o in _line_outcomes(text, BenchdnnReader()))

    for position, (_, text) in enumerate(opening):
        if table.is_header(text):
            # A comment in a list of commands can look like a header.
            commented = text.lstrip().startswith("#")
            if not commented or not any(holds_command(later) for _, later in opening[position:]):
                return position
        elif holds_command(text):
            break
    return None

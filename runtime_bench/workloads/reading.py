"""Reads the WORKLOAD argument of the command line, and picks the reader for its format."""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from stridewise.errors import InvalidValueError
from stridewise.runtime_bench.workloads import cudnn, limits, miopen, onednn_verbose, table, trace
from stridewise.runtime_bench.workloads.benchdnn import BenchdnnDriver, BenchdnnReader, is_benchdnn
from stridewise.runtime_bench.workloads.collector import Collector
from stridewise.runtime_bench.workloads.described import is_described, read_described
from stridewise.runtime_bench.workloads.lines import (
    Line,
    decoded,
    join_continuations,
    numbered_lines,
)
from stridewise.runtime_bench.workloads.outcome import LINE_TOO_LONG, Broken, Found, Outcome, quoted
from stridewise.runtime_bench.workloads.workload import Workload


def read_workload(words: Sequence[str], deconv: bool | None = None) -> Workload:
    """Read a workload from a command (one word or many), a file, or `-` for standard input.

    A bad command or an unreadable file raises InvalidValueError. A bad line in a file only adds to
    the result's `errors`. The result may have no cases. `deconv` says whether benchdnn's
    descriptors are deconvolutions, where no option in their file does.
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
            return read_stream(sys.stdin.buffer, "<stdin>", deconv)
        with open(first, "rb") as stream:
            return read_stream(stream, first, deconv, os.fstat(stream.fileno()).st_size)
    except OSError as error:
        raise InvalidValueError(f"cannot read {first}: {error.strerror or error}") from None


def read_stream(
    stream: BinaryIO, source: str, deconv: bool | None = None, size: int = 0
) -> Workload:
    """Read a workload from the bytes of a file. `source` names it in origins and messages."""
    collector = Collector(source)
    with decoded(stream, source) as text:
        if trace.is_trace(text.start):
            limits.check_trace_size(size, source)
            trace.read_trace(text, collector)
        else:
            limits.check_file_size(size, source)
            _read_lines(numbered_lines(text), collector, deconv)
    return collector.workload


def _read_lines(lines: Iterator[Line], collector: Collector, deconv: bool | None) -> None:
    opening = list(itertools.islice(lines, limits.MAX_LINES_ABOVE_HEADER))
    header = _find_header(opening)
    if header is None:
        _CommandReader(collector, deconv).read(itertools.chain(opening, lines))
    else:
        for number, _ in opening[:header]:
            collector.add(number, ())
        table.read_table(itertools.chain(opening[header:], lines), collector)


def _names_input(word: str, alone: bool) -> bool:
    """Return whether the first word names a file, present or not, rather than starts a command."""
    if word == "-" or (alone and os.path.isfile(word)):
        return True
    head, *tail = word.split() or [""]
    if "\0" in word or is_described(word) or head.startswith("-") or miopen.is_base_argument(head):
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
    split: list[str] = []
    for position, word in enumerate(words):
        is_command = position == 0 or " -" in word
        split += miopen.split_words(word.replace("\\\n", " ")) if is_command else [word]
    is_json = is_described(words[0])
    outcome = read_described(" ".join(words)) if is_json else miopen.read_words(split)
    if isinstance(outcome, Broken):
        raise InvalidValueError(outcome.cause)
    collector = Collector("command line")
    collector.add(None, [outcome])
    return collector.workload


class _CommandReader:
    """A reader of every line-based format but tables, which follows benchdnn's `--batch` files."""

    def __init__(self, collector: Collector, deconv: bool | None) -> None:
        self._collector, self._inclusions = collector, 0
        self._benchdnn = BenchdnnReader(BenchdnnDriver.chosen(deconv, collector.source))
        # The files being read, outermost first. Keyed by real path, so that links hide no loop.
        self._open = {os.path.realpath(collector.source): Path(collector.source)}

    def read(self, lines: Iterable[Line]) -> None:
        for number, item in cudnn.with_calls(join_continuations(lines)):
            found = _line_outcomes(item, self._benchdnn) if isinstance(item, str) else [item]
            self._collector.add(number, self._following(found))

    def _following(self, found: Iterable[Outcome | Path]) -> Iterator[Outcome]:
        for item in found:
            if not isinstance(item, Path):
                yield item
            elif problem := self._include(item):
                yield Broken(problem)

    def _include(self, name: Path) -> str | None:
        chain = list(self._open.values())
        places = [each.parent / name for each in reversed(chain)] + [name]
        if not (path := next(filter(os.path.isfile, places), None)):
            return f"--batch names {quoted(str(name))}, and there is no such file beside this one"
        if (real := os.path.realpath(path)) in self._open:
            return f"--batch goes in a loop: {' includes '.join(map(str, (*chain, path)))}"
        self._inclusions += 1
        if len(self._open) > limits.MAX_NESTING or self._inclusions > limits.MAX_INCLUSIONS:
            raise InvalidValueError(
                f"{chain[-1]}: --batch may nest {limits.MAX_NESTING} files deep, and include "
                f"{limits.MAX_INCLUSIONS:,} in all"
            )
        collector, source = self._collector, os.path.normpath(path)
        outer, collector.source = collector.source, source
        self._open[real] = path
        try:
            with path.open("rb") as stream, decoded(stream, source) as text:
                self.read(numbered_lines(text))
        except OSError as error:
            return f"cannot read {source}: {error.strerror}"
        finally:
            collector.source = outer
            del self._open[real]
        return None


def _line_outcomes(text: str, benchdnn: BenchdnnReader) -> Iterable[Outcome | Path]:
    if len(text) > limits.MAX_LINE_LENGTH:
        return [LINE_TOO_LONG]
    line = text.strip()
    if not line or line.startswith(("#", "//")):
        return ()
    if is_described(line):
        return [read_described(line)]
    if (logged := onednn_verbose.read_line(line)) is not None:
        return logged
    return benchdnn.read_line(line) if is_benchdnn(line) else miopen.read_line(line)


def _find_header(opening: Sequence[Line]) -> int | None:
    """Return the position of a table's header among a file's first lines, or None if no table."""

    def holds_command(text: str) -> bool:
        # "Conv" alone is a whole command, but above a header it is a title.
        if text.strip().isalpha():
            return False
        found = _line_outcomes(text, BenchdnnReader(BenchdnnDriver("conv")))
        return cudnn.starts_call(text) or any(isinstance(o, Found | Path) for o in found)

    for position, (_, text) in enumerate(opening):
        if table.is_header(text) and not is_described(text.strip()):
            # A comment in a list of commands can look like a header.
            commented = text.lstrip().startswith("#")
            if not commented or not any(holds_command(later) for _, later in opening[position:]):
                return position
        elif holds_command(text):
            break
    return None

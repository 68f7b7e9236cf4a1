"""Bytes to numbered lines, whichever encoding and line ending they were saved with."""

import codecs
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from stridewise.errors import InvalidValueError
from stridewise.runtime_bench.workloads import limits

Line = tuple[int, str]

_CHUNK_BYTES = 2**20
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet; save the sheet as CSV",
    b"\x1f\x8b": "compressed; pipe it through zcat and give - as the workload",
}
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_LINE_END = re.compile(r"\r{0,2}\n|\r")
# What word processors and web pages put in, and the marks inside files that were joined.
_TYPOGRAPHY = str.maketrans(
    "\u00a0\u202f\u2018\u2019\u201c\u201d\u2212", "  ''\"\"-", "\ufeff\u200b"
)


def _as_windows_text(error: UnicodeError) -> tuple[str, int]:
    """Bytes that are not UTF-8 most likely come from a spreadsheet on Windows."""
    if not isinstance(error, UnicodeDecodeError):
        raise error
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("stridewise-cp1252", _as_windows_text)


def numbered_lines(stream: BinaryIO, source: str) -> Iterator[Line]:
    """Lines without their ends. One over the limit is cut, but stays over the limit."""
    number, pending = 0, ""
    for text in _decoded(stream, source):
        text = pending + text
        # The other half of a CRLF may be in the next chunk.
        held = "\r" if text.endswith("\r") else ""
        text = text.removesuffix(held)
        *complete, pending = _LINE_END.split(text) if "\r" in text else text.split("\n")
        pending = pending[: 2 * limits.MAX_LINE_LENGTH] + held
        for line in complete:
            number += 1
            yield number, _plain(line)
    if pending:
        yield number + 1, _plain(pending.removesuffix("\r"))


def join_continuations(lines: Iterable[Line]) -> Iterator[Line]:
    """Joins lines that end in a backslash, under the number of the first."""
    first, start = 0, ""
    for number, line in lines:
        stripped = line.rstrip()
        if stripped.endswith("\\") and (start or not stripped.lstrip().startswith("#")):
            first = first or number
            if len(start) <= limits.MAX_LINE_LENGTH:
                start += stripped[:-1] + " "
        else:
            yield first or number, start + line
            first, start = 0, ""
    if first:
        yield first, start


def _plain(line: str) -> str:
    if "\x1b" in line:
        line = _COLOUR.sub("", line)
    return line if line.isascii() else line.translate(_TYPOGRAPHY)


def _decoded(stream: BinaryIO, source: str) -> Iterator[str]:
    chunk = stream.read(_CHUNK_BYTES)
    encoding = _encoding(chunk, source)
    errors = "stridewise-cp1252" if encoding == "utf-8" else "replace"
    decoder = codecs.getincrementaldecoder(encoding)(errors)
    size = 0
    while chunk:
        size += len(chunk)
        check_file_size(size, source)
        yield decoder.decode(chunk)
        chunk = stream.read(_CHUNK_BYTES)
    yield decoder.decode(b"", final=True)


def check_file_size(size: int, source: str) -> None:
    if size > limits.MAX_FILE_BYTES:
        raise InvalidValueError(
            f"{source} is larger than the limit of {limits.MAX_FILE_BYTES / 2**30:g} GiB; "
            "keep only its commands, for example with grep"
        )


def _encoding(start: bytes, source: str) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    for magic, description in _NOT_TEXT.items():
        if start.startswith(magic):
            raise InvalidValueError(f"{source} is {description}")
    sample = start[:4096]
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) // 4 and min(even, odd) <= len(sample) // 100:
        return "utf-16-le" if odd > even else "utf-16-be"
    if even + odd > len(sample) // 100:
        raise InvalidValueError(f"{source} is not a text file")
    return "utf-8"

"""Bytes to numbered lines, whichever encoding and line ending they were saved with."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, BinaryIO, cast

from stridewise.errors import InvalidValueError
from stridewise.runtime_bench.workloads import limits

Line = tuple[int, str]

_SAMPLE_BYTES = 2**12
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet; save the sheet as CSV",
    b"\x1f\x8b": "compressed; pipe it through zcat and give - as the workload",
}
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
# What word processors and web pages put in, and the marks inside files that were joined.
_TYPOGRAPHY = str.maketrans(
    "\u00a0\u202f\u2018\u2019\u201c\u201d\u2212", "  ''\"\"-", "\ufeff\u200b"
)
# Bytes that are not UTF-8 most likely come from a spreadsheet on Windows.
_WINDOWS = {0xDC00 + n: bytes([n]).decode("cp1252", "replace") for n in range(128, 256)}
# What stands before the first ASCII word of unmarked UTF-16, such as a title in another script.
_TITLE = re.compile(rb"^(?![\0\xfe\xff])(?s:..)*?(?=([ -~]\0){3}|(\0[ -~]){3})")


def numbered_lines(stream: BinaryIO, source: str) -> Iterator[Line]:
    """Lines without their ends. One over the limit is cut, but stays over the limit."""
    buffered = io.BufferedReader(cast(Any, stream), _SAMPLE_BYTES)
    encoding = json.detect_encoding(_TITLE.sub(b"", start := buffered.peek()))
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    _require_text(start, start.decode(encoding, errors), source)
    text, number, size, last = io.TextIOWrapper(buffered, encoding, errors, newline=""), 0, 0, "\n"
    for piece in iter(partial(text.readline, 2 * limits.MAX_LINE_LENGTH), ""):
        check_file_size(size := size + len(piece), source)
        # A CRLF that was converted a second time is still one ending.
        if last[-1] in "\r\n" and not (last[-1] == "\r" and piece in ("\n", "\r\n")):
            line = _COLOUR.sub("", piece) if "\x1b" in piece else piece
            line = line if line.isascii() else line.translate(_WINDOWS).translate(_TYPOGRAPHY)
            yield (number := number + 1), line.rstrip("\r\n")
        last = piece
    text.detach().detach()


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


def check_file_size(size: int, source: str) -> None:
    if size > limits.MAX_FILE_BYTES:
        raise InvalidValueError(
            f"{source} is larger than the limit of {limits.MAX_FILE_BYTES / 2**30:g} GiB; "
            "keep only its commands, for example with grep"
        )


def _require_text(start: bytes, decoded: str, source: str) -> None:
    for magic, description in _NOT_TEXT.items():
        if start.startswith(magic):
            raise InvalidValueError(f"{source} is {description}")
    if decoded.count("\0") + decoded.count("\ufffd") > 2 + len(decoded) // 100 and b"\0" in start:
        raise InvalidValueError(f"{source} is not a text file")

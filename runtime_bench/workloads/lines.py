"""Decodes bytes into numbered lines, whichever encoding and line ending they were saved with."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO, NamedTuple, TextIO, cast

from stridewise.errors import InvalidValueError
from stridewise.runtime_bench.workloads import limits

Line = tuple[int, str]

_SAMPLE_BYTES = 2**12
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet; save the sheet as CSV",
}
_GZIP = b"\x1f\x8b"
# benchdnn continues a list of values, or a descriptor, whatever the next line's indentation.
_UNFINISHED = re.compile(r"\S[,+:=]\s*$|--[\w-]+=\S*$|[io]c\d\w*$")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
# This undoes the typography of word processors and web pages, and drops the BOMs of joined files.
_TYPOGRAPHY = str.maketrans(
    "\u00a0\u202f\u2018\u2019\u201c\u201d\u2212", "  ''\"\"-", "\ufeff\u200b"
)
# Bytes that are not UTF-8 most likely come from a spreadsheet on Windows.
_WINDOWS = {0xDC00 + n: bytes([n]).decode("cp1252", "replace") for n in range(128, 256)}
# This matches what precedes the first ASCII word of UTF-16 with no BOM, such as a non-Latin title.
_TITLE = re.compile(rb"^(?![\0\xfe\xff])(?s:..)*?(?=([ -~]\0){3}|(\0[ -~]){3})")


class Text(NamedTuple):
    """A decoded input, named `source`. `start` previews `stream` without consuming any of it."""

    source: str
    start: str
    stream: TextIO


@contextmanager
def decoded(stream: BinaryIO, source: str) -> Iterator[Text]:
    """Yield a binary stream as text, unzipping gzip and detecting the encoding. It stays open."""
    buffered = outer = io.BufferedReader(cast(Any, stream), _SAMPLE_BYTES)
    try:
        if outer.peek().startswith(_GZIP):
            buffered = io.BufferedReader(cast(Any, gzip.GzipFile(fileobj=outer)), _SAMPLE_BYTES)
        encoding = json.detect_encoding(_TITLE.sub(b"", start := buffered.peek()))
        errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
        _require_text(start, sample := start.decode(encoding, errors), source)
        yield Text(source, sample, text := io.TextIOWrapper(buffered, encoding, errors, newline=""))
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InvalidValueError(f"{source} is a damaged gzip file: {error}") from None
    text.detach()
    outer.detach()


def numbered_lines(text: Text) -> Iterator[Line]:
    """Yield each line with its number, without its ending, colour codes or typographic marks.

    A line over the length limit is cut, but stays over the limit.
    """
    number, size, last = 0, 0, "\n"
    for piece in iter(partial(text.stream.readline, 2 * limits.MAX_LINE_LENGTH), ""):
        limits.check_file_size(size := size + len(piece), text.source)
        # A CRLF that was converted a second time is still one ending.
        if last[-1] in "\r\n" and not (last[-1] == "\r" and piece in ("\n", "\r\n")):
            line = _COLOUR.sub("", piece) if "\x1b" in piece else piece
            line = line if line.isascii() else line.translate(_WINDOWS).translate(_TYPOGRAPHY)
            yield (number := number + 1), line.rstrip("\r\n")
        last = piece


def join_continuations(lines: Iterable[Line]) -> Iterator[Line]:
    """Join each line that ends in a backslash to the next, under the number of the first."""
    first, start = 0, ""
    for number, line in lines:
        stripped = line.strip()
        if start and _UNFINISHED.search(start[-200:]) and not stripped.startswith("--"):
            if stripped.startswith("#"):
                continue
            start, line = start.rstrip(), stripped
        elif start:
            start = start.rstrip() + " "
        if stripped.endswith("\\") and (start or not stripped.startswith("#")):
            first = first or number
            if len(start) <= limits.MAX_LINE_LENGTH:
                start += line.rstrip()[:-1]
        else:
            yield first or number, start + line
            first, start = 0, ""
    if first:
        yield first, start


def _require_text(start: bytes, sample: str, source: str) -> None:
    for magic, description in _NOT_TEXT.items():
        if start.startswith(magic):
            raise InvalidValueError(f"{source} is {description}")
    if sample.count("\0") + sample.count("\ufffd") > 2 + len(sample) // 100 and b"\0" in start:
        raise InvalidValueError(f"{source} is not a text file")

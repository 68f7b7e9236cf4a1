"""Holds a trace to our limits before the JSON parser sees it.

The parser's memory grows with the square of the nesting depth, and its time with the square of a
string's length.
"""

import numpy as np

from stridewise.errors import InvalidValueError
from stridewise.runtime_bench.workloads import limits
from stridewise.runtime_bench.workloads.lines import Text

_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGE = np.zeros(256, np.int32)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1


class BoundedTrace:
    """A file-like view of a trace that re-encodes it as UTF-8 and enforces the limits.

    The parser takes bytes, and would refuse a whole file for one name that is not UTF-8.
    """

    def __init__(self, text: Text) -> None:
        self._text, self._size, self._depth, self._value_bytes = text, 0, 0, 0
        self._in_string, self._escape = False, b""

    def read(self, size: int) -> bytes:
        """Return the next `size` characters as bytes, or raise if the trace exceeds a limit."""
        piece = self._text.stream.read(size).encode(errors="replace")
        self._size += len(piece)
        limits.check_trace_size(self._size, self._text.source)
        plain = self._escape + piece
        if b"\\" in plain:
            plain = plain.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" * plain.endswith(b"\\")
        marks = np.frombuffer(plain.translate(None, _NOT_MARKS), np.uint8)
        is_quote = marks == ord('"')
        has_ended = is_quote.any() or (not self._in_string and b"," in plain)
        self._value_bytes = 0 if has_ended else self._value_bytes + len(piece)
        if self._value_bytes > limits.MAX_TRACE_VALUE_BYTES:
            most = f"{limits.MAX_TRACE_VALUE_BYTES >> 20} MiB"
            raise self._refusal(f"has a string or a number longer than the limit of {most}")
        if len(marks):
            inside = np.logical_xor.accumulate(is_quote) ^ self._in_string
            depths = self._depth + np.cumsum(_DEPTH_CHANGE[marks[~(inside | is_quote)]])
            self._in_string = bool(inside[-1])
            self._depth = int(depths[-1]) if len(depths) else self._depth
            if depths.max(initial=0) > limits.MAX_TRACE_NESTING:
                raise self._refusal(f"nests deeper than the limit of {limits.MAX_TRACE_NESTING}")
        return piece

    def _refusal(self, cause: str) -> InvalidValueError:
        return InvalidValueError(f"{self._text.source} {cause} for a trace")

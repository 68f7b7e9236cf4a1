"""Reads a case from the line of JSON that `stridewise cases --json` prints."""

import json
import re

from stridewise.errors import FileFormatError, InvalidValueError
from stridewise.passes.signatures.registry import OPS, signature_from_json
from stridewise.runtime_bench.workloads.limits import MAX_DIGITS
from stridewise.runtime_bench.workloads.outcome import Found, Outcome, parser, quoted

_SHAPE = re.compile(r'"(\w+_shape|tables)"\s*:')
_OP = re.compile(rf'"op"\s*:\s*"({"|".join(OPS)})"')


def is_described(line: str) -> bool:
    """Return whether a line is a case in JSON.

    Either an op or a shape is enough, so that a case that lacks the other is reported.
    """
    return line.startswith("{") and bool(_OP.search(line) or _SHAPE.search(line))


@parser
def read_described(line: str) -> Outcome:
    """Parse a line of JSON into a signature and its count."""
    try:
        fields = json.loads(line)
        if "op" not in fields:
            raise InvalidValueError(f'the JSON has no "op": give one of {", ".join(OPS)}')
        count, signature = fields.pop("count", 1), signature_from_json(fields)
    except (json.JSONDecodeError, FileFormatError, RecursionError) as error:
        raise InvalidValueError(f"the JSON does not describe a case: {error}") from None
    if unknown := fields.keys() - signature.to_json().keys():
        raise InvalidValueError(f"a {fields['op']} has no field {quoted(min(unknown))}")
    if type(count) is not int or not 0 < count < 10**MAX_DIGITS:
        raise InvalidValueError(f"count must be a positive integer, got {quoted(str(count))}")
    return Found((signature,), count)

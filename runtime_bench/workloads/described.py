"""A case as `stridewise cases --json` prints it."""

import json
import re

from stridewise.errors import FileFormatError, InvalidValueError
from stridewise.passes.signatures.registry import signature_from_json
from stridewise.runtime_bench.workloads.limits import MAX_DIGITS
from stridewise.runtime_bench.workloads.outcome import Found, Outcome, parser, quoted

_OP, _SHAPE = re.compile(r'"op"\s*:'), re.compile(r'"(\w+_shape|tables)"\s*:')


def is_described(line: str) -> bool:
    return line.startswith("{") and bool(_OP.search(line) and _SHAPE.search(line))


@parser
def read_described(line: str) -> Outcome:
    try:
        fields = json.loads(line)
        count, signature = fields.pop("count", 1), signature_from_json(fields)
    except (json.JSONDecodeError, FileFormatError, RecursionError) as error:
        raise InvalidValueError(f"the JSON does not describe a case: {error}") from None
    if unknown := fields.keys() - signature.to_json().keys():
        raise InvalidValueError(f"a {fields['op']} has no field {quoted(min(unknown))}")
    if type(count) is not int or not 0 < count < 10**MAX_DIGITS:
        raise InvalidValueError(f"count must be a positive integer, got {quoted(str(count))}")
    return Found((signature,), count)

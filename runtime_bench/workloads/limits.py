"""Bounds on what is read, far above real use, so that the wrong file is refused quickly."""

import math

from stridewise.errors import InvalidValueError
from stridewise.passes.signatures.signature import Signature

MAX_FILE_BYTES = 4 * 2**30
MAX_LINE_LENGTH = 2**16
MAX_LINES_ABOVE_HEADER = 200
MAX_CASES = 1_000_000
MAX_ERRORS = 1_000_000
MAX_TENSOR_ELEMENTS = 2**40
MAX_DIGITS = 12


def bounded_integer(field: str, digits: str) -> int:
    if len(digits.lstrip("+-")) > MAX_DIGITS:
        raise InvalidValueError(f"{field} has more than the limit of {MAX_DIGITS} digits")
    return int(digits)


def check_tensor_sizes(signature: Signature) -> None:
    for spec in (*signature.arguments, *signature.results):
        if math.prod(spec.shape) > MAX_TENSOR_ELEMENTS:
            raise InvalidValueError(
                f"tensor {spec.name} of shape {spec.shape} is too large: "
                f"the limit is {MAX_TENSOR_ELEMENTS:,} elements"
            )

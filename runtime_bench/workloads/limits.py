"""Bounds on what is read, far above real use, so that the wrong file is refused quickly."""

import math

from stridewise.errors import InvalidValueError
from stridewise.passes.signatures.conv import ConvSignature
from stridewise.passes.signatures.signature import Signature

MAX_FILE_BYTES = 4 * 2**30
MAX_TRACE_BYTES = 64 * 2**30
# These bound how deeply benchdnn's batch files nest, and how many inclusions there are in all.
MAX_NESTING = 32
MAX_INCLUSIONS = 10_000
MAX_TRACE_NESTING = 32
MAX_TRACE_VALUE_BYTES = 2**20
MAX_LINE_LENGTH = 2**16
MAX_LINES_ABOVE_HEADER = 200
MAX_CASES = 1_000_000
MAX_ERRORS = 1_000_000
MAX_TENSOR_ELEMENTS = 2**40
MAX_DIGITS = 12


def check_file_size(size: int, source: str) -> None:
    """Raise if a workload file of `size` bytes is over the limit."""
    if size > MAX_FILE_BYTES:
        raise InvalidValueError(
            f"{source} is larger than the limit of {MAX_FILE_BYTES / 2**30:g} GiB; "
            "keep only its commands, for example with grep"
        )


def check_trace_size(size: int, source: str) -> None:
    """Raise if a profiler trace of `size` bytes is over the limit."""
    if size > MAX_TRACE_BYTES:
        raise InvalidValueError(
            f"{source} is larger than the limit of {MAX_TRACE_BYTES / 2**30:g} GiB for a trace; "
            "record fewer steps"
        )


def check_case_count(count: int, origin: str) -> None:
    """Raise if adding one case to `count` distinct ones would exceed the limit."""
    if count >= MAX_CASES:
        raise InvalidValueError(
            f"{origin}: more than the limit of {MAX_CASES:,} distinct cases; split the file"
        )


def bounded_integer(field: str, digits: str) -> int:
    """Parse an integer, or raise an error that names `field` if it has too many digits."""
    if len(digits.lstrip("+-")) > MAX_DIGITS:
        raise InvalidValueError(f"{field} has more than the limit of {MAX_DIGITS} digits")
    return int(digits)


def check_tensor_sizes(signature: Signature) -> None:
    """Raise if any tensor of a signature has more elements than the limit."""
    if isinstance(signature, ConvSignature):
        # Building the specs would take a quarter of the time of reading a large table.
        shapes = [signature.input_shape, signature.weight_shape, signature.output_shape]
    else:
        shapes = [spec.shape for spec in (*signature.arguments, *signature.results)]
    for shape in shapes:
        if math.prod(shape) > MAX_TENSOR_ELEMENTS:
            raise InvalidValueError(
                f"a tensor of shape {shape} is too large: "
                f"the limit is {MAX_TENSOR_ELEMENTS:,} elements"
            )

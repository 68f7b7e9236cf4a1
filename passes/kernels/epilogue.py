"""What happens to a result between its last multiply and its store, on every target."""

from collections.abc import Iterator, Sequence

from stridewise.passes.kernels.builder import Builder, Value


def apply_epilogue(
    b: Builder, steps: Sequence[str], value: Value, extras: Iterator[Value]
) -> Value:
    """`extras` gives the matching elements of each tensor that a step reads, in order."""
    for step in steps:
        assert step == "bias", step
        value = b.add(value, next(extras))
    return value

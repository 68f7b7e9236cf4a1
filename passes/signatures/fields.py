"""Validates the arguments of a signature's constructor, and normalizes them into its fields."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from stridewise.core.dtypes import KERNEL_FLOATS, DType
from stridewise.errors import InvalidValueError
from stridewise.passes.signatures.tensors import torch_dtype

Padding = tuple[int | tuple[int, int], ...]


def integer(field: str, value: Any, least: int) -> int:
    """Return `value` as an int, or raise unless it is an integer of at least `least`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidValueError(f"{field} must be an integer, got {value!r}") from None
    if number < least:
        raise InvalidValueError(f"{field} must be at least {least}, got {number}")
    return number


def fraction(field: str, value: Any) -> float:
    """Return `value` as a float, or raise unless it is a number from 0 to 1."""
    if not isinstance(value, int | float) or not 0 <= value <= 1:
        raise InvalidValueError(f"{field} must be a number from 0 to 1, got {value!r}")
    return float(value)


def shape(field: str, value: Any, may_be_empty: bool = False) -> tuple[int, ...]:
    """Return `value` as a tuple of positive sizes. With `may_be_empty`, the first may be 0."""
    if not isinstance(value, Sequence):
        raise InvalidValueError(f"{field} must be a sequence of sizes, got {value!r}")
    return tuple(
        integer(f"{field}[{axis}]", size, 0 if may_be_empty and axis == 0 else 1)
        for axis, size in enumerate(value)
    )


def per_axis(field: str, value: Any, rank: int, least: int) -> tuple[int, ...]:
    """Return an integer for each of `rank` spatial axes, given one for all or one for each."""
    return tuple(integer(field, item, least) for item in _one_per_axis(field, value, rank))


def padding(value: Any, rank: int) -> Padding:
    """Return the padding of each axis: an int where both sides agree, or else (before, after)."""
    entries: list[int | tuple[int, int]] = []
    for entry in _one_per_axis("padding", value, rank):
        if isinstance(entry, Sequence) and len(entry) == 2:
            before, after = (integer("padding", side, 0) for side in entry)
            entries.append(before if before == after else (before, after))
        else:
            entries.append(integer("padding", entry, 0))
    return tuple(entries)


def float_dtype(value: torch.dtype | str, allowed: Sequence[DType] = KERNEL_FLOATS) -> torch.dtype:
    """Return the torch dtype for one that is given as itself, by name, or as `f32` and the like."""
    for dtype in allowed:
        if value in (torch_dtype(dtype), dtype, dtype.short):
            return torch_dtype(dtype)
    raise InvalidValueError(
        f"dtype must be {', '.join(allowed[:-1])} or {allowed[-1]}, got {value}"
    )


def sum_dtype(dtype: DType) -> DType:
    """Return the dtype of the result and the bias of a GEMM whose operands have this dtype."""
    return dtype.accumulator if dtype.bits == 8 else dtype


def flag(field: str, value: Any) -> bool:
    """Return `value` as a bool, or raise unless it is True, False, 1 or 0."""
    if not isinstance(value, int) or value not in (0, 1):
        raise InvalidValueError(f"{field} must be True or False, got {value!r}")
    return bool(value)


def choice(field: str, value: str, options: Sequence[str]) -> str:
    """Return `value`, or raise unless it is one of `options`."""
    if value not in options:
        raise InvalidValueError(f"{field} must be one of {', '.join(options)}; got {value!r}")
    return value


def _one_per_axis(field: str, value: Any, rank: int) -> Sequence[Any]:
    if isinstance(value, str) or not isinstance(value, Sequence):
        return [value] * rank
    if len(value) != rank:
        raise InvalidValueError(
            f"{field} needs one value for each of the {rank} spatial axes, got {tuple(value)}"
        )
    return value

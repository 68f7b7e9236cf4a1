"""Rewrites `as_strided` and `as_strided_scatter` as permutes and views.

That works where they touch each element of a dense tensor once. Global average pooling produces
them in channels-last, and a compiled program has no storage to stride over.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from stridewise.core.permutation import Permutation
from stridewise.errors import UnsupportedError
from stridewise.passes.frontend.symbolic import is_surely


def as_strided(
    base: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None = None
) -> torch.Tensor | None:
    """Return `base.as_strided(...)` as permutes and views, or None if that is not possible."""
    if not _covers(base, shape, strides, offset):
        return None
    result = _unflatten(base.permute(_order(base.shape, base.stride()).axes), shape, strides)
    return result if all(is_surely(a == b) for a, b in zip(result.stride(), strides)) else None


def as_strided_scatter(
    base: torch.Tensor,
    values: torch.Tensor,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int | None = None,
) -> torch.Tensor | None:
    """Return the scatter as a copy of `values`, or None unless it overwrites all of `base`."""
    if not _covers(base, shape, strides, offset) or base.storage_offset():
        return None
    in_memory_order = values.to(base.dtype).permute(_order(shape, strides).axes)
    stored = in_memory_order.clone(memory_format=torch.contiguous_format)
    return _unflatten(stored, base.shape, base.stride())


def _covers(
    base: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None
) -> bool:
    """Return whether a strided view touches each element of a dense `base` exactly once."""
    return (
        is_surely(base.numel() == math.prod(shape))
        and not is_surely(base.numel() == 0)
        and offset in (None, base.storage_offset())
        and _is_dense(base.shape, base.stride())
        and _is_dense(shape, strides)
    )


def _hint(size: Any) -> int:
    return int(size.node.hint if isinstance(size, torch.SymInt) else size)


def _order(shape: Sequence[int], strides: Sequence[int]) -> Permutation:
    """Return the axes in memory order, outermost first.

    Axes of size 1 go where a dense tensor would give them these strides.
    """
    axes = sorted(range(len(shape)), key=lambda a: (-_hint(strides[a]), is_surely(shape[a] == 1)))
    return Permutation(axes)


def _is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    order = _order(shape, strides)
    dense = order.inverse()([math.prod(order(shape)[at + 1 :]) for at in range(len(shape))])
    return all(
        is_surely(size == 1) or is_surely(a == b) for size, a, b in zip(shape, strides, dense)
    )


def _unflatten(stored: torch.Tensor, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    order = _order(shape, strides)
    return stored.view(-1).view(order(shape)).permute(order.inverse().axes)


ON_STORAGE: dict[Any, Callable[..., torch.Tensor | None]] = {
    torch.ops.aten.as_strided.default: as_strided,
    torch.ops.aten.as_strided_scatter.default: as_strided_scatter,
}


def storage_decompositions() -> dict[Any, Callable[..., Any]]:
    """Return the decompositions of `as_strided` and `as_strided_scatter`.

    IREE assumes that a tensor's storage is in logical order. So where the rewrite does not apply,
    they raise for any other tensor.
    """

    def rewrite(op: Any, base: torch.Tensor, *args: Any) -> Any:
        if (plain := ON_STORAGE[op](base, *args)) is not None:
            return plain
        if base.is_contiguous() and not base.storage_offset():
            return NotImplemented
        raise UnsupportedError(f"{op} of part of a tensor needs that tensor to be contiguous")

    return {op: partial(rewrite, op) for op in ON_STORAGE}

"""The ops that torch rewrites before IREE sees a graph."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions

from stridewise.passes.kernels.pooling import MOST_TAPS

aten = torch.ops.aten

# Our passes fuse these whole.
_KEPT = (
    aten.hardswish.default,
    aten.silu.default,
    aten._native_batch_norm_legit_no_training.default,
)
# IREE cannot lower these.
_ALSO_DECOMPOSED = (
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten.native_batch_norm,
    aten.native_batch_norm_backward,
    aten.native_group_norm_backward,
    aten.native_layer_norm_backward,
)

_library = torch.library.Library("stridewise", "DEF")
_library.define(
    "max_pool_backward(Tensor dy, Tensor x, int[] size, int[] stride, int[] padding, "
    "int[] dilation) -> Tensor"
)
_library.impl("max_pool_backward", lambda dy, x, *_: torch.empty_like(x), "Meta")


def decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(_table())


@functools.cache
def _table() -> dict[Any, Callable[..., Any]]:
    table = torch.export.default_decompositions().materialize()
    table |= get_decompositions(_ALSO_DECOMPOSED)
    # It does not legalize, and unbatched convolutions decompose into it.
    table[aten.squeeze.dims] = _squeeze_as_view
    table[aten.max_pool2d_with_indices_backward.default] = _pool_backward_without_indices
    return {op: rewrite for op, rewrite in table.items() if op not in _KEPT}


def _squeeze_as_view(tensor: Tensor, dims: Sequence[int]) -> Tensor:
    dropped = {dim % max(tensor.dim(), 1) for dim in dims}
    return tensor.view([n for axis, n in enumerate(tensor.shape) if n != 1 or axis not in dropped])


def _pool_backward_without_indices(
    dy: Tensor,
    x: Tensor,
    size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    *_: object,
) -> Any:
    """Finding each maximum again is cheaper than writing and keeping 64-bit indices."""
    size, stride, padding, dilation = (
        [*values, *values][:2] for values in (size, stride or size, padding, dilation)
    )
    reach = math.prod((taps - 1) * spacing + 1 for taps, spacing in zip(size, dilation))
    if x.dim() != 4 or x.dtype == torch.float64 or reach > MOST_TAPS:
        return NotImplemented
    return torch.ops.stridewise.max_pool_backward(dy, x, size, stride, padding, dilation)

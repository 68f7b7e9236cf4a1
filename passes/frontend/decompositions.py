"""The table of decompositions that torch applies before IREE sees a graph."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions

from stridewise.core.artifact import Options
from stridewise.core.targets import Target
from stridewise.passes.frontend.attention import attention_rewrites
from stridewise.passes.frontend.foreach import foreach_rewrites
from stridewise.passes.frontend.gpu_ops import GPU_REWRITES
from stridewise.passes.frontend.quantizing import quantized_rewrites
from stridewise.passes.frontend.rewrites import REWRITES, unpooled
from stridewise.passes.frontend.symbolic import is_surely
from stridewise.passes.kernels.attention import AttentionGradients
from stridewise.passes.kernels.pooling import MOST_TAPS
from stridewise.passes.signatures.attention_math import BACKWARD, plain_backward
from stridewise.passes.signatures.tensors import dtype_name
from stridewise.passes.targets.registry import backend_for
from stridewise.passes.transforms.known_ops import has_own_lowering

aten = torch.ops.aten

# These are outside torch's default table, but its decompositions of them give ops that we know.
_ALSO_DECOMPOSED = [
    getattr(aten, name)
    for name in """
    _euclidean_dist _native_batch_norm_legit addmv amin angle bucketize diag_embed dist
    grid_sampler_2d isneginf isposinf linalg_cross linalg_vector_norm logaddexp logaddexp2 logit
    max_pool2d_with_indices_backward native_batch_norm norm reflection_pad1d reflection_pad2d
    reflection_pad3d replication_pad1d replication_pad2d replication_pad3d sinc narrow_copy
    permute_copy view_copy upsample_bicubic2d upsample_linear1d upsample_trilinear3d xlogy
    """.split()  # noqa: SIM905
]
_BILINEAR = aten.upsample_bilinear2d
_NEAREST = (aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec)

_library = torch.library.Library("stridewise", "FRAGMENT")
_library.define(
    "max_pool_backward(Tensor dy, Tensor x, int[] size, int[] stride, int[] padding, "
    "int[] dilation) -> Tensor"
)
_library.impl("max_pool_backward", lambda dy, x, *_: torch.empty_like(x), "Meta")


@torch.library.impl(_library, "max_pool_backward", "CompositeExplicitAutograd")
def _pool_backward_in_torch(dy: Tensor, x: Tensor, *window: list[int]) -> Any:
    """Compute `stridewise.max_pool_backward` eagerly, for a graph that falls back to torch."""
    _, indices = aten.max_pool2d_with_indices(x, *window)
    return aten.max_pool2d_with_indices_backward(dy, x, *window, False, indices)


def decompositions(target: Callable[[], Target] | None = None) -> dict[Any, Callable[..., Any]]:
    """Return the table of decompositions for the target that `target` returns, if any.

    Attention's backward pass stays one op if that target has kernels for it.
    """

    def backward(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
        if target and _fuses_gradients(target(), query, value):
            return NotImplemented
        return plain_backward(gradient, query, key, value, *rest)

    return for_any_target() | quantized_rewrites() | {BACKWARD: backward}


def _fuses_gradients(target: Target, query: Tensor, value: Tensor) -> bool:
    head_dims = query.shape[3], value.shape[3]
    if is_surely(query.numel() * value.numel() == 0) or not all(type(n) is int for n in head_dims):
        return False
    gradients = AttentionGradients.of_heads(*head_dims, dtype_name(query.dtype))
    return any(backend_for(target, Options()).serving(gradients))


@functools.cache
def for_any_target() -> dict[Any, Callable[..., Any]]:
    """Return the decompositions that do not depend on the target. The table is shared."""
    table = torch.export.default_decompositions().materialize()
    more: dict[Any, Any] = get_decompositions([*_ALSO_DECOMPOSED, _BILINEAR.default])
    table |= {op: each for op, each in more.items() if not (op in table and op._can_decompose())}
    table = {op: rewrite for op, rewrite in table.items() if not _is_ours(op)}
    table |= REWRITES | GPU_REWRITES | foreach_rewrites()
    # torch decomposes these into `as_strided`, which is a view of storage.
    for op in aten.unfold.default, aten.diagonal.default:
        table.pop(op, None)
    # IREE cannot legalize `squeeze.dims`, and unbatched convolutions decompose into it.
    table[aten.squeeze.dims] = _squeeze_as_view
    # torch's decomposition of `roll` takes a remainder, which IREE cannot lower.
    table[aten.roll.default] = _roll_as_slices
    table[aten.split_with_sizes.default] = _split_as_slices
    table |= attention_rewrites()
    table[aten.max_pool2d_with_indices_backward.default] = _pool_backward_without_indices
    for nearest, gather in get_decompositions(_NEAREST).items():
        table[nearest] = functools.partial(_nearest_as_gather, gather)
    return table


def _is_ours(op: Any) -> bool:
    """Return whether one of our passes lowers `op`, so that it must not be decomposed.

    A composite op never counts: it never reaches a backend, and export must not keep it.
    """
    return has_own_lowering(str(op).removesuffix(".default")) and not op._can_decompose()


def _nearest_as_gather(
    gather: Callable[..., Tensor], x: Tensor, size: list[int] | None, factors: list[float] | None
) -> Any:
    """Decompose nearest upsampling into a gather, since IREE rounds to other pixels than torch.

    Images that grow by integer factors are left alone, because we lower those ourselves.
    """
    rests = [n % 1 for n in factors] if factors else map(operator.mod, size or (), x.shape[2:])
    whole = x.dim() == 4 and all(is_surely(rest == 0) for rest in rests)
    return NotImplemented if whole else gather(x, size, factors)


def _squeeze_as_view(tensor: Tensor, dims: Sequence[int]) -> Tensor:
    dropped = {dim % max(tensor.dim(), 1) for dim in dims}
    return tensor.view([n for axis, n in enumerate(tensor.shape) if axis not in dropped or n != 1])


def _split_as_slices(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    edges = [0, *itertools.accumulate(sizes)]
    torch._check(edges[-1] == x.shape[dim], lambda: f"{sizes} do not add up to {x.shape[dim]}")
    return [aten.slice(x, dim, start, end) for start, end in itertools.pairwise(edges)]


def _roll_as_slices(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return _roll_as_slices(x.flatten(), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        if x.shape[dim] and (kept := -shift % x.shape[dim]):
            x = torch.cat(x.split([kept, x.shape[dim] - kept], dim)[::-1], dim)
    # The result must be a copy, with the layout that torch's own concatenation gives it.
    return torch.cat([x])


def _pool_backward_without_indices(
    dy: Tensor,
    x: Tensor,
    size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
    indices: Tensor,
) -> Any:
    """Rewrite max pooling's gradient so that it does not read the indices, where that is possible.

    Finding each maximum again is cheaper than writing and keeping 64-bit indices.
    """
    size, stride, padding, dilation = (
        [*values, *values][:2] for values in (size, stride or size, padding, dilation)
    )
    reach = math.prod((taps - 1) * spacing + 1 for taps, spacing in zip(size, dilation))
    if x.dim() != 4 or x.dtype == torch.float64 or reach > MOST_TAPS:
        return unpooled(2, dy, x, indices)
    return torch.ops.stridewise.max_pool_backward(dy, x, size, stride, padding, dilation)

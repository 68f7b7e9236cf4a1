"""Small test functions, one for each family of kernels that has no signature.

Each takes NCHW images and indices of their channels. Its name becomes the name of its case.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stridewise.passes.frontend.examples import Example, function_example


def elementwise(x: Tensor, _: Tensor) -> Tensor:
    """Apply a few fusible elementwise ops."""
    return torch.where(x > 0, x * x + 1, -x) if x.is_floating_point() else x * x + (x >> 1)


def softmax(x: Tensor, _: Tensor) -> Tensor:
    """Take a softmax over the pixels of each channel."""
    return x.flatten(2).softmax(-1)


def reductions(x: Tensor, _: Tensor) -> tuple[Tensor, ...]:
    """Reduce over all axes but the channels, and over the channels alone."""
    # A sum of this many would leave the range of f16.
    total = torch.mean if x.is_floating_point() else torch.sum
    return total(x.abs(), (0, 2, 3)), x.amax(1)


def scan(x: Tensor, _: Tensor) -> Tensor:
    """Take a cumulative sum along each row."""
    return x.abs().cumsum(-1)


def transpose(x: Tensor, _: Tensor) -> Tensor:
    """Copy from NCHW to NHWC."""
    return x.permute(0, 2, 3, 1).contiguous()


def moves(x: Tensor, _: Tensor) -> Tensor:
    """Slice, flip, pad and concatenate."""
    return torch.cat([functional.pad(x[:, ::2], (1, 2)), functional.pad(x.flip(2), (3, 0))], 1)


def pooling(x: Tensor, _: Tensor) -> tuple[Tensor, ...]:
    """Apply max pooling and average pooling."""
    return functional.max_pool2d(x, 3, 2, 1), functional.avg_pool2d(x, 2)


def resizing(x: Tensor, _: Tensor) -> Any:
    """Upsample bilinearly by a factor of 2."""
    return functional.interpolate(x, scale_factor=2, mode="bilinear")


def gather(x: Tensor, indices: Tensor) -> Tensor:
    """Select channels by index."""
    return x.index_select(1, indices)


def scatter(x: Tensor, indices: Tensor) -> Tensor:
    """Add channels at indices, which may repeat."""
    return x.index_add(1, indices, x[:, : len(indices)])


def sorting(x: Tensor, _: Tensor) -> tuple[Tensor, ...]:
    """Sort each row, and take the top 3 over the channels."""
    return x.sort(-1).values, x.topk(3, 1).values


ON_ANY_TYPE = (elementwise, reductions, scatter, transpose, sorting, gather, moves, scan)
ON_FLOATS = (softmax, pooling, resizing)


def example_of(function: Callable[..., Any], shape: tuple[int, ...], dtype: torch.dtype) -> Example:
    """Return a function's example: images, and indices of their channels, some of them repeated."""
    images = torch.randn(shape) if dtype.is_floating_point else torch.randint(-50, 50, shape)
    return function_example(function, (images.to(dtype), torch.randint(shape[1], (shape[1] // 2,))))

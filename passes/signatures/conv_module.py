"""Expresses a convolution signature in torch ops, both to export it and to compare against."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stridewise.passes.signatures.tensors import empty

# torch's float64 convolution unfolds its whole batch at once, so the reference goes in slices.
_UNFOLDED_ELEMENTS = 2**25


class ConvModule(torch.nn.Module):
    """A module that computes a convolution signature, in any direction.

    torch pads both sides alike, so asymmetric padding becomes an explicit pad or crop. That applies
    to the "wide" tensor: the input, or the output of a transposed convolution.
    """

    def __init__(self, signature: Any) -> None:
        super().__init__()
        self.signature = signature
        shared = [min(sides) for sides in signature.sides]
        self.extra = [(lo - pad, hi - pad) for (lo, hi), pad in zip(signature.sides, shared)]
        self.settings = (
            list(signature.stride),
            shared,
            list(signature.dilation),
            signature.transposed,
            list(signature.output_padding),
            signature.groups,
        )

    def forward(self, *args: Tensor) -> Tensor:
        """Compute the signature's result from its arguments."""
        if args[1].dtype == torch.int8 and args[1].is_meta | torch.compiler.is_exporting():
            args = tuple(each.int() for each in args)
        elif args[1].dtype == torch.int8:
            # torch has no convolution of integers for every device, and float64 is exact here.
            return self.forward(*(each.double() for each in args)).int()
        return self._compute(args, args[0].new_empty)

    def bind(self, *args: Tensor) -> Callable[[], Tensor]:
        """Return a function that computes the result for `args`.

        Like autograd, it shows torch the layout of the tensor whose gradient is computed.
        """
        if self.signature.dtype == torch.int8:
            # torch has no int8 convolution, so the time to beat is that of f32.
            args = tuple(each.float() for each in args)
        if self.signature.direction == "forward" or any(map(any, self.extra)):
            return lambda: self.forward(*args)
        primal = empty(self.signature.results[0], args[0].device)
        return lambda: self._compute(args, lambda shape: primal)

    def in_float64(self, *args: Tensor) -> Tensor:
        """Return the result in float64, computed on slices of the batch to bound the memory."""
        signature = self.signature
        positions = max(math.prod(s[2:]) for s in (signature.input_shape, signature.output_shape))
        unfolded = positions * math.prod(signature.weight_shape[1:]) * signature.groups
        step = max(1, _UNFOLDED_ELEMENTS // unfolded)
        sums_batch = signature.direction == "weight_grad"
        batched = 2 if sums_batch else 1
        whole = [arg.double().contiguous() for arg in args[batched:]]
        parts = (
            self.forward(*(part.double().contiguous() for part in slices), *whole)
            for slices in zip(*(arg.split(step) for arg in args[:batched]))
        )
        return sum(parts, next(parts)) if sums_batch else torch.cat(list(parts))

    def _compute(self, args: tuple[Tensor, ...], like: Callable[[list[int]], Tensor]) -> Tensor:
        """Run the op. `like` makes the tensor whose gradient is wanted, given its shape."""
        signature = self.signature
        wide, narrow = (self._pad, self._crop), (_unchanged, _unchanged)
        pad_input, crop_input = narrow if signature.transposed else wide
        pad_output, crop_output = wide if signature.transposed else narrow
        if signature.direction == "forward":
            x, w, *bias = args
            y = torch.ops.aten.convolution(pad_input(x), w, next(iter(bias), None), *self.settings)
            return crop_output(y)
        dy = pad_output(args[0])
        if signature.direction == "weight_grad":
            return self._gradient(1, dy, pad_input(args[1]), like(list(signature.weight_shape)))
        shape = [dy.shape[0], *signature.input_shape[1:]]
        if not signature.transposed:
            shape[2:] = [size + sum(extra) for size, extra in zip(shape[2:], self.extra)]
        return crop_input(self._gradient(0, dy, like(shape), args[1]))

    def _gradient(self, which: int, dy: Tensor, x: Tensor, w: Tensor) -> Tensor:
        wanted = [which == index for index in range(3)]
        gradients = torch.ops.aten.convolution_backward(dy, x, w, None, *self.settings, wanted)
        gradient: Tensor = gradients[which]
        return gradient

    def _pad(self, tensor: Tensor) -> Tensor:
        amounts = [side for sides in reversed(self.extra) for side in sides]
        return torch.constant_pad_nd(tensor, amounts) if any(amounts) else tensor

    def _crop(self, tensor: Tensor) -> Tensor:
        for axis, (before, after) in enumerate(self.extra, start=2):
            if before or after:
                tensor = torch.ops.aten.slice(tensor, axis, before, tensor.shape[axis] - after)
        return tensor


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor

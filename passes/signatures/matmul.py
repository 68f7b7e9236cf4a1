"""The signature of a matmul."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from stridewise.core.dtypes import FP8_TYPES, I8, KERNEL_FLOATS
from stridewise.core.layout import AnyLayout, parse_order
from stridewise.core.spec import TensorSpec
from stridewise.errors import InvalidValueError
from stridewise.passes.signatures import fields
from stridewise.passes.signatures.signature import Signature
from stridewise.passes.signatures.tensors import dtype_name, torch_dtype


@dataclasses.dataclass(frozen=True, init=False)
class MatmulSignature(Signature):
    """A matmul of `([B,] M, K)` by `([B,] K, N)`, with an optional bias of N elements.

    It is called as `(input, other[, bias]) -> y`.
    """

    input_shape: tuple[int, ...]
    other_shape: tuple[int, ...]
    bias: bool
    dtype: torch.dtype
    input_layout: str
    other_layout: str
    output_layout: str

    def __init__(
        self,
        input_shape: Sequence[int],
        other_shape: Sequence[int],
        *,
        bias: bool = False,
        dtype: torch.dtype | str = torch.float32,
        layout: AnyLayout = None,
        input_layout: AnyLayout = None,
        other_layout: AnyLayout = None,
        output_layout: AnyLayout = None,
    ) -> None:
        left = fields.shape("input_shape", input_shape)
        right = fields.shape("other_shape", other_shape)
        if len(left) not in (2, 3) or right[:-1] != (*left[:-2], left[-1]):
            raise InvalidValueError(
                f"input_shape {left} and other_shape {right} must be (M, K) and (K, N), "
                "or (B, M, K) and (B, K, N)"
            )

        def order(field: str, given: AnyLayout) -> str:
            return "".join(map(str, parse_order(given or layout, len(left), field)))

        vars(self).update(
            input_shape=left,
            other_shape=right,
            bias=fields.flag("bias", bias),
            dtype=fields.float_dtype(dtype, (*KERNEL_FLOATS, I8, *FP8_TYPES)),
            input_layout=order("input_layout", input_layout),
            other_layout=order("other_layout", other_layout),
            output_layout=order("output_layout", output_layout),
        )

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of `y`, which is `([B,] M, N)`."""
        return (*self.input_shape[:-1], self.other_shape[-1])

    def _spec(self, name: str, shape: tuple[int, ...], layout: str) -> TensorSpec:
        dtype = dtype_name(self.dtype)
        dtype = fields.sum_dtype(dtype) if name in ("bias", "y") else dtype
        return TensorSpec(name, shape, dtype, tuple(map(int, layout)))

    @property
    def arguments(self) -> tuple[TensorSpec, ...]:
        return (
            self._spec("input", self.input_shape, self.input_layout),
            self._spec("other", self.other_shape, self.other_layout),
            *[self._spec("bias", self.other_shape[-1:], "0")] * self.bias,
        )

    @property
    def results(self) -> tuple[TensorSpec, ...]:
        return (self._spec("y", self.output_shape, self.output_layout),)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.input_shape) * self.other_shape[-1]

    @property
    def name(self) -> str:
        left, right = ("x".join(map(str, s)) for s in (self.input_shape, self.other_shape))
        dtype = dtype_name(self.dtype).short
        layouts = f"{self.input_layout}/{self.other_layout}/{self.output_layout}"
        return f"matmul {left} by {right}{' bias' * self.bias} {dtype} {layouts}"

    def module(self) -> torch.nn.Module:
        return _Matmul()

    def baseline(self, *args: torch.Tensor) -> Callable[[], object]:
        """Return torch's own matmul. Where it has none for bytes, that of f32 stands in."""
        if self.dtype == torch.int8 and len(self.input_shape) == 2 and args[0].is_cpu:
            return lambda: sum(args[2:], torch._int_mm(*args[:2]))
        return super().baseline(
            *(each.float() if self.dtype.itemsize == 1 else each for each in args)
        )

    def to_json(self) -> dict[str, Any]:
        derived = {"dtype": dtype_name(self.dtype), "output_shape": list(self.output_shape)}
        return self._fields_as_json("matmul") | derived


class _Matmul(torch.nn.Module):
    def forward(self, left: torch.Tensor, right: torch.Tensor, *bias: torch.Tensor) -> torch.Tensor:
        if left.itemsize == 1:
            wide = torch_dtype(dtype_name(left.dtype).accumulator)
            left, right = left.to(wide), right.to(wide)
        if left.dim() == 2:
            return torch.addmm(bias[0], left, right) if bias else torch.mm(left, right)
        return torch.bmm(left, right) + bias[0] if bias else torch.bmm(left, right)

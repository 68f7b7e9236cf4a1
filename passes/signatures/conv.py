"""The signature of a convolution or of one of its gradients."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from stridewise.core.dtypes import I8, KERNEL_FLOATS, U8
from stridewise.core.layout import LOGICAL_ORDER, layout_name, parse_layout, parse_weight_layout
from stridewise.core.permutation import Permutation
from stridewise.core.spec import TensorSpec
from stridewise.errors import InvalidValueError
from stridewise.passes.signatures import fields
from stridewise.passes.signatures.conv_module import ConvModule
from stridewise.passes.signatures.signature import Signature
from stridewise.passes.signatures.tensors import dtype_name

DIRECTIONS = ("forward", "input_grad", "weight_grad")

Layout = str | Permutation | None


@dataclasses.dataclass(frozen=True, init=False)
class ConvSignature(Signature):
    """A 1-D to 3-D convolution with a memory order for each operand.

    Shapes are in torch's logical order and always describe the forward problem. The arguments are
    `(x, w[, b])` for "forward", `(dy, w)` for "input_grad" and `(dy, x)` for "weight_grad".
    """

    input_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    stride: tuple[int, ...]
    padding: fields.Padding
    dilation: tuple[int, ...]
    groups: int
    transposed: bool
    output_padding: tuple[int, ...]
    bias: bool
    dtype: torch.dtype
    input_layout: str
    weight_layout: str
    output_layout: str
    direction: str
    # With int8, whether `x` is uint8.
    unsigned_input: bool

    def __init__(
        self,
        input_shape: Sequence[int],
        weight_shape: Sequence[int],
        *,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int | Sequence[int]] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = False,
        transposed: bool = False,
        output_padding: int | Sequence[int] = 0,
        dtype: torch.dtype | str = torch.float32,
        layout: Layout = None,
        input_layout: Layout = None,
        weight_layout: Layout = None,
        output_layout: Layout = None,
        direction: str = "forward",
        unsigned_input: bool = False,
    ) -> None:
        inputs = fields.shape("input_shape", input_shape, may_be_empty=True)
        weights = fields.shape("weight_shape", weight_shape)
        rank = len(inputs)
        if rank not in LOGICAL_ORDER or len(weights) != rank:
            raise InvalidValueError(
                f"input_shape {inputs} and weight_shape {weights} must both have 3, 4 or 5 axes: "
                "two for batch and channels, then one to three spatial ones"
            )
        transposed = fields.flag("transposed", transposed)

        def given(specific: Layout) -> str | Permutation:
            return next(x for x in (specific, layout, LOGICAL_ORDER[rank]) if x is not None)

        vars(self).update(
            input_shape=inputs,
            weight_shape=weights,
            stride=fields.per_axis("stride", stride, rank - 2, least=1),
            padding=fields.padding(padding, rank - 2),
            dilation=fields.per_axis("dilation", dilation, rank - 2, least=1),
            groups=fields.integer("groups", groups, least=1),
            transposed=transposed,
            output_padding=fields.per_axis("output_padding", output_padding, rank - 2, least=0),
            bias=fields.flag("bias", bias),
            dtype=fields.float_dtype(dtype, (*KERNEL_FLOATS, I8)),
            unsigned_input=fields.flag("unsigned_input", unsigned_input),
            input_layout=layout_name(parse_layout(given(input_layout), rank, "input_layout")),
            weight_layout=layout_name(parse_weight_layout(given(weight_layout), rank, transposed)),
            output_layout=layout_name(parse_layout(given(output_layout), rank, "output_layout")),
            direction=fields.choice("direction", direction, DIRECTIONS),
        )
        self._check_channels()
        self._check_output()
        if self.dtype != torch.int8:
            vars(self).update(unsigned_input=False)
        elif self.direction != "forward":
            raise InvalidValueError("an int8 convolution has no gradients")

    def _check_channels(self) -> None:
        channels = self.input_shape[1]
        check_groups(self.groups, channels, self.out_channels)
        axis, expected = (0, channels) if self.transposed else (1, channels // self.groups)
        if self.weight_shape[axis] != expected:
            form = "(C, K/groups, ...)" if self.transposed else "(K, C/groups, ...)"
            raise InvalidValueError(
                f"weight_shape {self.weight_shape} must be {form}: with {channels} input channels "
                f"and groups={self.groups}, its axis {axis} must be {expected}"
            )

    def _check_output(self) -> None:
        if any(self.output_padding) and not self.transposed:
            raise InvalidValueError("output_padding needs transposed=True")
        if any(o >= max(s, d) for o, s, d in zip(self.output_padding, self.stride, self.dilation)):
            raise InvalidValueError(
                f"output_padding {self.output_padding} must be smaller than the stride "
                f"{self.stride} or the dilation {self.dilation} on each axis"
            )
        if min(self.output_shape[2:]) < 1:
            raise InvalidValueError(
                f"the output would be empty: input size {self.input_shape[2:]}, filter size "
                f"{self.weight_shape[2:]}, padding {self.padding} and dilation {self.dilation} "
                f"give size {tuple(max(size, 0) for size in self.output_shape[2:])}"
            )

    @property
    def sides(self) -> tuple[tuple[int, int], ...]:
        """The padding as (before, after) for every axis."""
        return tuple((pad, pad) if isinstance(pad, int) else pad for pad in self.padding)

    @property
    def out_channels(self) -> int:
        """The number of channels of `y`."""
        return self.weight_shape[1] * self.groups if self.transposed else self.weight_shape[0]

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of `y`, in torch's logical order."""
        sizes = []
        for axis, size in enumerate(self.input_shape[2:]):
            span = self.dilation[axis] * (self.weight_shape[2 + axis] - 1) + 1
            stride, padding = self.stride[axis], sum(self.sides[axis])
            if self.transposed:
                sizes.append((size - 1) * stride + span - padding + self.output_padding[axis])
            else:
                sizes.append((size + padding - span) // stride + 1)
        return (self.input_shape[0], self.out_channels, *sizes)

    def spec(self, name: str) -> TensorSpec:
        """Return the spec of the tensor called x, w, b or y, or of a gradient such as dx."""
        shape, layout = {
            "x": (self.input_shape, self.input_layout),
            "w": (self.weight_shape, self.weight_layout),
            "y": (self.output_shape, self.output_layout),
            "b": ((self.out_channels,), None),
        }[name[-1]]
        order = parse_layout(layout, len(shape), name).axes if layout else (0,)
        dtype = U8 if name == "x" and self.unsigned_input else dtype_name(self.dtype)
        return TensorSpec(name, shape, fields.sum_dtype(dtype) if name in "by" else dtype, order)

    @property
    def arguments(self) -> tuple[TensorSpec, ...]:
        forward = ("x", "w", "b") if self.bias else ("x", "w")
        names = {"forward": forward, "input_grad": ("dy", "w"), "weight_grad": ("dy", "x")}
        return tuple(self.spec(name) for name in names[self.direction])

    @property
    def results(self) -> tuple[TensorSpec, ...]:
        name = {"forward": "y", "input_grad": "dx", "weight_grad": "dw"}[self.direction]
        return (self.spec(name),)

    @property
    def flops(self) -> int:
        batch, _, *positions = self.input_shape if self.transposed else self.output_shape
        return 2 * batch * math.prod(positions) * math.prod(self.weight_shape)

    @property
    def name(self) -> str:
        def sizes(values: Sequence[Any]) -> str:
            words = [str(v) if isinstance(v, int) else f"{v[0]}+{v[1]}" for v in values]
            return words[0] if len(set(words)) == 1 else ",".join(words)

        layouts = (self.input_layout, self.weight_layout, self.output_layout)
        words = [
            "convT" if self.transposed else "conv",
            "x".join(map(str, self.input_shape)),
            f"k{self.out_channels}",
            "x".join(map(str, self.weight_shape[2:])),
            f"s{sizes(self.stride)}" if max(self.stride) > 1 else "",
            f"p{sizes(self.padding)}" if any(self.padding) else "",
            f"d{sizes(self.dilation)}" if max(self.dilation) > 1 else "",
            f"o{sizes(self.output_padding)}" if any(self.output_padding) else "",
            f"g{self.groups}" if self.groups > 1 else "",
            "bias" if self.bias else "",
            "u8" * self.unsigned_input + dtype_name(self.dtype).short,
            layouts[0] if len(set(layouts)) == 1 else "/".join(layouts),
            {"forward": "fwd", "input_grad": "dx", "weight_grad": "dw"}[self.direction],
        ]
        return " ".join(word for word in words if word)

    def module(self) -> ConvModule:
        return ConvModule(self)

    def baseline(self, *args: torch.Tensor) -> Callable[[], object]:
        return self.module().bind(*args)

    def reference(self, *args: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (self.module().in_float64(*args),)

    def to_json(self) -> dict[str, Any]:
        derived = {"dtype": dtype_name(self.dtype), "output_shape": list(self.output_shape)}
        stored = self._fields_as_json("conv") | derived
        # Stored profiles are matched by these fields, and those of floats never had this one.
        return {key: v for key, v in stored.items() if key != "unsigned_input" or v}


def check_groups(groups: int, in_channels: int, out_channels: int) -> None:
    """Raise unless `groups` divides both channel counts."""
    for field, channels in (("in_channels", in_channels), ("out_channels", out_channels)):
        if channels % groups:
            raise InvalidValueError(f"groups ({groups}) must divide {field} ({channels})")

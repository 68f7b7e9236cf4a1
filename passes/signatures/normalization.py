"""The base class of the batch norm, group norm and layer norm signatures."""

import dataclasses
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch

from stridewise.core.dtypes import F32
from stridewise.core.layout import AnyLayout, layout_name, parse_order
from stridewise.core.spec import TensorSpec, dense
from stridewise.passes.signatures import fields
from stridewise.passes.signatures.signature import Signature
from stridewise.passes.signatures.tensors import dtype_name, torch_dtype

DIRECTIONS = ("forward", "backward")


@dataclasses.dataclass(frozen=True, init=False)
class Normalization(Signature):
    """The signature of a norm or of its gradients.

    Statistics are float32 whatever the dtype, and f16 and bf16 are computed in float32.
    """

    needs_decomposing = True
    op: ClassVar[str]

    input_shape: tuple[int, ...]
    eps: float
    dtype: torch.dtype
    input_layout: str
    output_layout: str
    direction: str

    def __init__(
        self,
        shape: tuple[int, ...],
        eps: float,
        dtype: torch.dtype | str,
        input_layout: AnyLayout,
        output_layout: AnyLayout,
        direction: str,
    ) -> None:
        vars(self).update(
            input_shape=shape,
            eps=fields.fraction("eps", eps),
            dtype=fields.float_dtype(dtype),
            input_layout=layout_name(parse_order(input_layout, len(shape), "input_layout")),
            output_layout=layout_name(parse_order(output_layout, len(shape), "output_layout")),
            direction=fields.choice("direction", direction, DIRECTIONS),
        )

    @abstractmethod
    def compute(self, given: Mapping[str, torch.Tensor]) -> Sequence[torch.Tensor | None]:
        """Run torch's op on the arguments, given by name.

        The signature's results are those of the op that are not None.
        """

    @property
    @abstractmethod
    def reduced_axes(self) -> tuple[int, ...]:
        """The axes of `grouped(x)` over which the statistics are taken."""

    @property
    def flops(self) -> int:
        return math.prod(self.input_shape) * (8 if self.direction == "forward" else 12)

    @property
    def storage(self) -> str:
        """The dtype and the layouts, as they appear in the signature's name."""
        layouts = "/".join(dict.fromkeys((self.input_layout, self.output_layout)))
        return f"{dtype_name(self.dtype).short} {layouts}"

    def activation(self, name: str) -> TensorSpec:
        """Return the spec of x, y, dx or dy."""
        layout = self.input_layout if name.endswith("x") else self.output_layout
        order = parse_order(layout, len(self.input_shape), name).axes
        return TensorSpec(name, self.input_shape, dtype_name(self.dtype), order)

    def grouped(self, x: torch.Tensor) -> torch.Tensor:
        """Return `x` in the shape to which `reduced_axes` refers."""
        return x

    def named(self, args: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return the positional arguments keyed by their names."""
        return {spec.name: arg for spec, arg in zip(self.arguments, args, strict=True)}

    def module(self) -> torch.nn.Module:
        return _Module(self)

    def baseline(self, *args: torch.Tensor) -> Callable[[], object]:
        given = self.named(args)
        if given["x"].is_cpu:
            # With float32 statistics, torch's CPU kernels want float32 parameters too.
            given |= {name: given[name].float() for name in ("w", "b") if name in given}
        return lambda: self.compute(given)

    def sample_args(self, seed: int = 0) -> tuple[torch.Tensor, ...]:
        """Return random arguments, with the statistics of `x` and a positive running variance."""
        given = self.named(super().sample_args(seed))
        if "running_var" in given:
            given["running_var"].abs_().add_(0.5)
        if "mean" in given:
            x = self.grouped(given["x"]).float()
            variance, mean = torch.var_mean(x, self.reduced_axes, correction=0)
            for name, value in ("mean", mean), ("rstd", (variance + self.eps).rsqrt()):
                given[name].copy_(value.reshape(given[name].shape))
        return tuple(given.values())

    def to_json(self) -> dict[str, Any]:
        return self._fields_as_json(self.op) | {"dtype": dtype_name(self.dtype)}


class _Module(torch.nn.Module):
    def __init__(self, signature: Normalization) -> None:
        super().__init__()
        self.signature = signature

    def forward(self, *args: torch.Tensor) -> tuple[torch.Tensor, ...]:
        exact = args[0].dtype == torch.float64
        given = self.signature.named(args if exact else [arg.float() for arg in args])
        results = [result for result in self.signature.compute(given) if result is not None]
        if exact:
            return tuple(results)
        return tuple(r.to(torch_dtype(s.dtype)) for r, s in zip(results, self.signature.results))


def statistic(name: str, shape: tuple[int, ...]) -> TensorSpec:
    """Return the spec of a contiguous float32 tensor, such as a mean."""
    return dense(name, shape, F32)

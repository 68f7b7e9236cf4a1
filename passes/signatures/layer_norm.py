"""The signature of a layer norm or of its gradients."""

import dataclasses
from collections.abc import Mapping, Sequence

import torch

from stridewise.core.layout import AnyLayout, layout_name, parse_order
from stridewise.core.spec import TensorSpec
from stridewise.errors import InvalidValueError
from stridewise.passes.signatures import fields
from stridewise.passes.signatures.normalization import Normalization, statistic
from stridewise.passes.signatures.tensors import dtype_name


@dataclasses.dataclass(frozen=True, init=False)
class LayerNormSignature(Normalization):
    """A layer norm over the last axes, whose sizes `normalized_shape` gives.

    "forward" is `(x[, w[, b]]) -> (y, mean, rstd)`, and "backward" is
    `(dy, x, mean, rstd[, w]) -> (dx[, dw[, db]])`.
    """

    op = "layer_norm"

    normalized_shape: tuple[int, ...]
    elementwise_affine: bool
    bias: bool
    weight_layout: str

    def __init__(
        self,
        input_shape: Sequence[int],
        normalized_shape: int | Sequence[int],
        *,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        dtype: torch.dtype | str = torch.float32,
        layout: AnyLayout = None,
        input_layout: AnyLayout = None,
        weight_layout: AnyLayout = None,
        output_layout: AnyLayout = None,
        direction: str = "forward",
    ) -> None:
        shape = fields.shape("input_shape", input_shape)
        last = [normalized_shape] if isinstance(normalized_shape, int) else normalized_shape
        last = fields.shape("normalized_shape", last)
        if not last or shape[-len(last) :] != last:
            raise InvalidValueError(f"normalized_shape {last} must end input_shape {shape}")
        affine = fields.flag("elementwise_affine", elementwise_affine)
        layouts = input_layout or layout, output_layout or layout
        super().__init__(shape, eps, dtype, *layouts, direction)
        vars(self).update(
            normalized_shape=last,
            elementwise_affine=affine,
            bias=fields.flag("bias", bias) and affine,
            weight_layout=layout_name(parse_order(weight_layout, len(last), "weight_layout")),
        )

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        return tuple(range(len(self.input_shape))[-len(self.normalized_shape) :])

    def _spec(self, name: str) -> TensorSpec:
        if name in ("mean", "rstd"):
            kept = self.input_shape[: self.reduced_axes[0]]
            return statistic(name, kept + (1,) * len(self.normalized_shape))
        if name[-1] in "xy":
            return self.activation(name)
        order = parse_order(self.weight_layout, len(self.normalized_shape), name).axes
        return TensorSpec(name, self.normalized_shape, dtype_name(self.dtype), order)

    @property
    def _parameters(self) -> list[str]:
        return ["w"] * self.elementwise_affine + ["b"] * self.bias

    @property
    def arguments(self) -> tuple[TensorSpec, ...]:
        if self.direction == "forward":
            return tuple(map(self._spec, ["x", *self._parameters]))
        return tuple(map(self._spec, ["dy", "x", "mean", "rstd", *self._parameters[:1]]))

    @property
    def results(self) -> tuple[TensorSpec, ...]:
        if self.direction == "forward":
            return tuple(map(self._spec, ["y", "mean", "rstd"]))
        return tuple(self._spec(f"d{name}") for name in ["x", *self._parameters])

    @property
    def name(self) -> str:
        shape, last = ("x".join(map(str, s)) for s in (self.input_shape, self.normalized_shape))
        direction = "fwd" if self.direction == "forward" else "bwd"
        affine = " affine" if self.elementwise_affine else ""
        return f"layernorm {shape} over {last}{affine} {self.storage} {direction}"

    def compute(self, given: Mapping[str, torch.Tensor]) -> Sequence[torch.Tensor | None]:
        x, w, last = given["x"], given.get("w"), self.normalized_shape
        if self.direction == "forward":
            return torch.native_layer_norm(x, last, w, given.get("b"), self.eps)
        wanted = [True, self.elementwise_affine, self.bias]
        # Only the bias's shape is read, so the weight stands in for it.
        gradients = torch.ops.aten.native_layer_norm_backward(
            given["dy"], x, last, given["mean"], given["rstd"], w, w if self.bias else None, wanted
        )
        return [gradient for gradient, needed in zip(gradients, wanted) if needed]

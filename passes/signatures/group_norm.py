"""The signature of a group norm or of its gradients."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import torch

from stridewise.core.layout import AnyLayout
from stridewise.core.spec import TensorSpec, dense
from stridewise.errors import InvalidValueError
from stridewise.passes.signatures import fields
from stridewise.passes.signatures.normalization import Normalization, statistic
from stridewise.passes.signatures.tensors import dtype_name


@dataclasses.dataclass(frozen=True, init=False)
class GroupNormSignature(Normalization):
    """A group norm over each sample's `groups` of channels, which are axis 1.

    "forward" is `(x, w, b) -> (y, mean, rstd)`, and "backward" is
    `(dy, x, mean, rstd, w) -> (dx, dw, db)`.
    """

    op = "group_norm"

    groups: int

    def __init__(
        self,
        input_shape: Sequence[int],
        groups: int,
        *,
        eps: float = 1e-5,
        dtype: torch.dtype | str = torch.float32,
        layout: AnyLayout = None,
        input_layout: AnyLayout = None,
        output_layout: AnyLayout = None,
        direction: str = "forward",
    ) -> None:
        shape = fields.shape("input_shape", input_shape)
        rank, groups = len(shape), fields.integer("groups", groups, 1)
        if rank < 2 or shape[1] % groups:
            raise InvalidValueError(
                f"input_shape {shape} must be (N, C, ...), where groups ({groups}) divides C"
            )
        layouts = input_layout or layout, output_layout or layout
        super().__init__(shape, eps, dtype, *layouts, direction)
        vars(self).update(groups=groups)

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        return (2,)

    def grouped(self, x: torch.Tensor) -> torch.Tensor:
        return x.reshape(len(x), self.groups, -1)

    def _spec(self, name: str) -> TensorSpec:
        if name in ("mean", "rstd"):
            return statistic(name, (self.input_shape[0], self.groups))
        if name[-1] in "wb":
            return dense(name, self.input_shape[1:2], dtype_name(self.dtype))
        return self.activation(name)

    @property
    def arguments(self) -> tuple[TensorSpec, ...]:
        forward = self.direction == "forward"
        return tuple(map(self._spec, "xwb" if forward else ("dy", "x", "mean", "rstd", "w")))

    @property
    def results(self) -> tuple[TensorSpec, ...]:
        forward = self.direction == "forward"
        return tuple(map(self._spec, ("y", "mean", "rstd") if forward else ("dx", "dw", "db")))

    @property
    def name(self) -> str:
        shape = "x".join(map(str, self.input_shape))
        direction = "fwd" if self.direction == "forward" else "bwd"
        return f"groupnorm {shape} g{self.groups} {self.storage} {direction}"

    def compute(self, given: Mapping[str, torch.Tensor]) -> Sequence[torch.Tensor | None]:
        batch, channels, *spatial = self.input_shape
        x, w, sizes = given["x"], given["w"], (batch, channels, math.prod(spatial), self.groups)
        # torch's kernels take contiguous or channels-last tensors, with x and dy alike.
        usual = {"NHWC": torch.channels_last, "NDHWC": torch.channels_last_3d}
        order = usual.get(self.input_layout, torch.contiguous_format)
        x = x.contiguous(memory_format=order)
        if self.direction == "forward":
            return torch.native_group_norm(x, w, given["b"], *sizes, self.eps)
        dy, saved = given["dy"].contiguous(memory_format=order), (given["mean"], given["rstd"])
        return list(torch.ops.aten.native_group_norm_backward(dy, x, *saved, w, *sizes, [True] * 3))

"""The signature of a batch norm or of its gradients."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import torch

from stridewise.core.layout import AnyLayout
from stridewise.core.spec import TensorSpec
from stridewise.errors import InvalidValueError
from stridewise.passes.signatures import fields
from stridewise.passes.signatures.normalization import DIRECTIONS, Normalization, statistic

_RUNNING = ("running_mean", "running_var")


@dataclasses.dataclass(frozen=True, init=False)
class BatchNormSignature(Normalization):
    """A batch norm over each channel, which is axis 1. Its parameters are float32.

    Training is `(x, w, b) -> (y, mean, rstd)`; `track_running_stats` appends the running mean and
    variance to both. Inference is `(x, w, b, running_mean, running_var) -> y`, and "backward" is
    `(dy, x, mean, rstd, w) -> (dx, dw, db)`.
    """

    op = "batch_norm"

    training: bool
    track_running_stats: bool
    momentum: float

    def __init__(
        self,
        input_shape: Sequence[int],
        *,
        training: bool = True,
        track_running_stats: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
        dtype: torch.dtype | str = torch.float32,
        layout: AnyLayout = None,
        input_layout: AnyLayout = None,
        output_layout: AnyLayout = None,
        direction: str = "forward",
    ) -> None:
        shape = fields.shape("input_shape", input_shape)
        rank, training = len(shape), fields.flag("training", training)
        if not 2 <= rank <= 5:
            raise InvalidValueError(f"input_shape {shape} must be (N, C, ...), with 2 to 5 axes")
        if training and math.prod(shape) == shape[1]:
            raise InvalidValueError(f"training needs more than one value a channel, got {shape}")
        forward = fields.choice("direction", direction, DIRECTIONS) == "forward"
        if not (training or forward):
            raise InvalidValueError('direction="backward" needs training=True')
        tracks = fields.flag("track_running_stats", track_running_stats)
        layouts = input_layout or layout, output_layout or layout
        super().__init__(shape, eps, dtype, *layouts, direction)
        vars(self).update(
            training=training,
            track_running_stats=forward and (tracks or not training),
            momentum=fields.fraction("momentum", momentum),
        )

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        return (0, *range(2, len(self.input_shape)))

    def _spec(self, name: str) -> TensorSpec:
        if name not in ("x", "dx", "y", "dy"):
            return statistic(name, self.input_shape[1:2])
        return self.activation(name)

    @property
    def arguments(self) -> tuple[TensorSpec, ...]:
        if self.direction == "backward":
            return tuple(map(self._spec, ("dy", "x", "mean", "rstd", "w")))
        return tuple(map(self._spec, ("x", "w", "b", *_RUNNING * self.track_running_stats)))

    @property
    def results(self) -> tuple[TensorSpec, ...]:
        if self.direction == "backward":
            return tuple(map(self._spec, ("dx", "dw", "db")))
        saved = ("mean", "rstd", *_RUNNING * self.track_running_stats) if self.training else ()
        return tuple(map(self._spec, ("y", *saved)))

    @property
    def flops(self) -> int:
        return super().flops if self.training else 2 * math.prod(self.input_shape)

    @property
    def name(self) -> str:
        mode = "bwd" if self.direction == "backward" else "train" if self.training else "infer"
        running = " running" if self.training and self.track_running_stats else ""
        return f"bnorm {'x'.join(map(str, self.input_shape))}{running} {self.storage} {mode}"

    def compute(self, given: Mapping[str, torch.Tensor]) -> Sequence[torch.Tensor | None]:
        aten, x, w = torch.ops.aten, given["x"], given["w"]
        running = [given.get(name) for name in _RUNNING]
        if self.direction == "backward":
            saved = given["mean"], given["rstd"]
            results = aten.native_batch_norm_backward(
                given["dy"], x, w, *running, *saved, True, self.eps, [True] * 3
            )
        elif not self.training:
            results = [aten.batch_norm(x, w, given["b"], *running, False, 0.0, self.eps, True)]
        elif self.track_running_stats:
            results = aten._native_batch_norm_legit_functional(
                x, w, given["b"], *running, True, self.momentum, self.eps
            )
        else:
            results = aten._native_batch_norm_legit(x, w, given["b"], True, self.momentum, self.eps)
        return list(results)

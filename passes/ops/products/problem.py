"""Convolutions and matrix products in the form that generators see."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from stridewise.passes.signatures.spec import TensorSpec
from stridewise.sizes import dimensions, ends

Role = Literal["image", "filter", "features"]
ROLES: tuple[Role, ...] = ("image", "filter", "features")


def operand_roles(computes: Role) -> tuple[Role, ...]:
    return tuple(role for role in ROLES if role != computes)


@dataclass(frozen=True)
class Window:
    """One spatial axis, and the sizes along it."""

    image: int
    taps: int
    features: int
    stride: int
    dilation: int
    pad: int

    def position(self, feature: Any, tap: Any) -> Any:
        """Where in the image a feature meets a tap, for integers and for indices."""
        return feature * self.stride + tap * self.dilation - self.pad

    @property
    def reach(self) -> int:
        """One past the last position that is read, which may lie in the padding."""
        return self.position(self.features - 1, self.taps - 1) + 1  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Phase:
    """The image positions `j * stride + first`, seen as a dense convolution of the features.

    Its tap `i` multiplies filter tap `tap + i * tap_step` by feature `j + feature + i * spacing`.
    """

    first: int
    taps: int
    tap: int
    tap_step: int
    feature: int
    spacing: int


def phases_of(window: Window) -> list[Phase]:
    """Splits a strided input gradient so that no product involves an inserted zero."""
    stride, dilation = window.stride, window.dilation
    common = math.gcd(stride, dilation)
    phases = []
    for first in range(min(stride, ends(window.image)[1])):
        reach = first + window.pad
        taps = [tap for tap in range(window.taps) if (reach - tap * dilation) % stride == 0]
        # From the last tap backwards, so that the features are read forwards.
        last = max(taps, default=0)
        feature = (reach - last * dilation) // stride if taps else 0
        phases.append(Phase(first, len(taps), last, -stride // common, feature, dilation // common))
    return phases


@dataclass(frozen=True)
class ConvProblem:
    """Three tensors, of which any two give the third.

    image is (N, G*C, ...), filter (G*K, C, ...) and features (N, G*K, ...). Computing features is
    a forward convolution, image an input gradient, and filter a weight gradient. A transposed
    convolution has its input as features, which swaps the first two.
    """

    computes: Role
    image: TensorSpec
    filter: TensorSpec
    features: TensorSpec
    windows: tuple[Window, ...]
    groups: int
    epilogue: tuple[str, ...] = ()
    extras: tuple[TensorSpec, ...] = ()
    # A constant filter is packed once, when the program loads.
    frozen_filter: bool = False

    def tensor(self, role: Role) -> TensorSpec:
        return {"image": self.image, "filter": self.filter, "features": self.features}[role]

    @property
    def operands(self) -> tuple[TensorSpec, ...]:
        return (*map(self.tensor, operand_roles(self.computes)), *self.extras)

    @property
    def result(self) -> TensorSpec:
        return self.tensor(self.computes)

    @property
    def dtype(self) -> str:
        return self.image.dtype

    @property
    def batch(self) -> int:
        return self.image.shape[0]

    @property
    def image_channels(self) -> int:
        """In one group."""
        return self.filter.shape[1]

    @property
    def feature_channels(self) -> int:
        """In one group."""
        return self.filter.shape[0] // self.groups

    @property
    def flops(self) -> int:
        return 2 * self.batch * math.prod(self.features.shape[2:]) * self.filter.elements

    @property
    def label(self) -> str:
        """The stem of a kernel's name."""
        direction = {"features": "conv", "image": "conv_dx", "filter": "conv_dw"}[self.computes]
        shapes = (dimensions(spec.shape) for spec in (self.image, self.filter))
        return "_".join((direction, *shapes))


@dataclass(frozen=True)
class MatmulProblem:
    """Two matrices, or batches of them, and the epilogue's tensors. The second acts as a filter."""

    operands: tuple[TensorSpec, ...]
    result: TensorSpec
    epilogue: tuple[str, ...] = ()
    frozen_filter: bool = False

    @property
    def extras(self) -> tuple[TensorSpec, ...]:
        return self.operands[2:]

    @property
    def dtype(self) -> str:
        return self.result.dtype

    @property
    def flops(self) -> int:
        return 2 * self.result.elements * self.operands[0].shape[-1]

    @property
    def label(self) -> str:
        return "_".join(["matmul", *(dimensions(s.shape) for s in self.operands[:2])])


Problem = ConvProblem | MatmulProblem

"""Convolutions and matrix products in the form that generators see."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from stridewise.core.dtypes import DType
from stridewise.core.sizes import dimensions, ends
from stridewise.core.spec import TensorSpec
from stridewise.formats.tunings import NOT_IN_KEY
from stridewise.passes.ir.terms import Term, operand
from stridewise.passes.kernels.elementwise.formulas import FORMULAS

Role = Literal["image", "filter", "features"]
ROLES: tuple[Role, ...] = ("image", "filter", "features")


# Among the names of an epilogue's ops, these read the next of the extra tensors.
TAKING_A_TENSOR = ("add", "mul")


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


class _Gemm:
    """What convolutions and matmuls share. Each operand, and the result, has a dtype of its own."""

    if TYPE_CHECKING:

        @property
        def operands(self) -> tuple[TensorSpec, ...]: ...
        @property
        def result(self) -> TensorSpec: ...

    # The names of the fused ops. They identify the epilogue in a tuning's key.
    epilogue: tuple[str, ...]
    formula: Term | None

    @property
    def dtype(self) -> DType:
        """The type in which it multiplies: that of both operands, or else the accumulator's."""
        first, second = (spec.dtype for spec in self.operands[:2])
        return first if first == second else self.accumulator

    @property
    def accumulator(self) -> DType:
        """The type in which it sums."""
        return max((spec.dtype.accumulator for spec in self.operands[:2]), key=lambda d: d.bits)

    @property
    def term(self) -> Term | None:
        """The epilogue. With no `formula`, each named op applies to the result of the last."""
        if self.formula is not None or not self.epilogue:
            return self.formula
        x, extras = operand(0, self.accumulator), enumerate(self.operands[2:], 1)
        for name in self.epilogue:
            stem, *settings = name.split("_")
            if name in TAKING_A_TENSOR:
                number, extra = next(extras)
                x = FORMULAS[name](x, operand(number, extra.dtype).to(x.dtype))
            else:
                x = FORMULAS[stem](x, *settings)
        return x.to(self.result.dtype)

    def with_shorter_epilogues(self) -> Iterator[Self]:
        """Yield the problem with fewer and fewer fused ops. Their tunings serve it too."""
        for count in reversed(range(len(self.epilogue))):
            names = self.epilogue[:count]
            extras = self.operands[2 : 2 + sum(name in TAKING_A_TENSOR for name in names)]
            yield self._with_epilogue(names, extras)

    def _with_epilogue(self, names: tuple[str, ...], extras: tuple[TensorSpec, ...]) -> Self:
        raise NotImplementedError


@dataclass(frozen=True)
class ConvProblem(_Gemm):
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
    formula: Term | None = field(default=None, metadata=NOT_IN_KEY)
    # Whether sums of integers have to stay exact, which rules out Winograd's algorithm.
    exact: bool = field(default=False, metadata=NOT_IN_KEY)

    def _with_epilogue(self, names: tuple[str, ...], extras: tuple[TensorSpec, ...]) -> Self:
        return replace(self, epilogue=names, extras=extras, formula=None)

    def tensor(self, role: Role) -> TensorSpec:
        return {"image": self.image, "filter": self.filter, "features": self.features}[role]

    @property
    def operands(self) -> tuple[TensorSpec, ...]:
        return (*map(self.tensor, operand_roles(self.computes)), *self.extras)

    @property
    def result(self) -> TensorSpec:
        return self.tensor(self.computes)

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
class MatmulProblem(_Gemm):
    """Two matrices, or batches of them, and the epilogue's tensors. The second acts as a filter."""

    operands: tuple[TensorSpec, ...]
    result: TensorSpec
    epilogue: tuple[str, ...] = ()
    frozen_filter: bool = False
    formula: Term | None = field(default=None, metadata=NOT_IN_KEY)

    def _with_epilogue(self, names: tuple[str, ...], extras: tuple[TensorSpec, ...]) -> Self:
        return replace(self, epilogue=names, operands=(*self.operands[:2], *extras), formula=None)

    @property
    def extras(self) -> tuple[TensorSpec, ...]:
        return self.operands[2:]

    @property
    def flops(self) -> int:
        return 2 * self.result.elements * self.operands[0].shape[-1]

    @property
    def label(self) -> str:
        return "_".join(["matmul", *(dimensions(s.shape) for s in self.operands[:2])])


GemmProblem = ConvProblem | MatmulProblem

"""Convolutions and matmuls in the form that generators see.

A convolution's tensors have the same *roles* in every direction: the *image* is the forward input,
the *filter* the weight, and the *features* the forward output. A *tap* is one position in the
filter's window.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from stridewise.core.dtypes import BYTE_TYPES, I8, DType
from stridewise.core.sizes import dimensions, ends
from stridewise.core.spec import TensorSpec
from stridewise.formats.tunings import NOT_IN_KEY
from stridewise.passes.ir.terms import Term, operand
from stridewise.passes.kernels.elementwise.formulas import FORMULAS

Role = Literal["image", "filter", "features"]
ROLES: tuple[Role, ...] = ("image", "filter", "features")


# In an epilogue's list of op names, each of these reads the next extra tensor.
TAKING_A_TENSOR = ("add", "mul")
# Two products of such a weight and an unsigned byte add up within 16 bits. Quantizers keep to it
# when they are asked to "reduce the range".
NARROW = 64


def operand_roles(computes: Role) -> tuple[Role, ...]:
    """Return the roles of the two tensors from which this one is computed, in operand order."""
    return tuple(role for role in ROLES if role != computes)


@dataclass(frozen=True)
class Window:
    """The sizes, stride, dilation and leading padding of a convolution along one spatial axis."""

    image: int
    taps: int
    features: int
    stride: int
    dilation: int
    pad: int

    def position(self, feature: Any, tap: Any) -> Any:
        """Return the image position that an output reads at a tap, for ints or symbolic indices."""
        return feature * self.stride + tap * self.dilation - self.pad

    @property
    def reach(self) -> int:
        """One past the last position that is read, which may lie in the padding."""
        return self.position(self.features - 1, self.taps - 1) + 1  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Phase:
    """One residue class of a strided input gradient, as a dense convolution of the features.

    It computes the image positions `j * stride + first`. Its tap `i` multiplies filter tap `tap + i
    * tap_step` by feature `j + feature + i * spacing`.
    """

    first: int
    taps: int
    tap: int
    tap_step: int
    feature: int
    spacing: int


def phases_of(window: Window) -> list[Phase]:
    """Split a strided input gradient into phases, so that nothing multiplies an inserted zero."""
    stride, dilation = window.stride, window.dilation
    common = math.gcd(stride, dilation)
    phases = []
    for first in range(min(stride, ends(window.image)[1])):
        reach = first + window.pad
        taps = [tap for tap in range(window.taps) if (reach - tap * dilation) % stride == 0]
        # The taps run backwards from the last, so that the features are read forwards.
        last = max(taps, default=0)
        feature = (reach - last * dilation) // stride if taps else 0
        phases.append(Phase(first, len(taps), last, -stride // common, feature, dilation // common))
    return phases


class GemmBase:
    """The base of convolution and matmul problems. Each tensor has a dtype of its own."""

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
        """The dtype in which it multiplies: the operands' if they agree, else the accumulator's.

        It is int8 for bytes of either sign.
        """
        first, second = (I8 if s.dtype in BYTE_TYPES else s.dtype for s in self.operands[:2])
        return first if first == second else self.accumulator

    @property
    def accumulator(self) -> DType:
        """The dtype of its accumulators."""
        return max((spec.dtype.accumulator for spec in self.operands[:2]), key=lambda d: d.bits)

    @property
    def term(self) -> Term | None:
        """The epilogue as a term, if any. With no `formula`, the named ops apply in a chain."""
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


@dataclass(frozen=True)
class ConvProblem(GemmBase):
    """A convolution or one of its gradients: it computes one of three tensors from the other two.

    image is (N, G*C, ...), filter (G*K, C, ...) and features (N, G*K, ...). Computing features is a
    forward convolution, image an input gradient, and filter a weight gradient. A transposed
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
    # Whether the filter's bytes are within `NARROW` of 0.
    narrow_filter: bool = field(default=False, metadata=NOT_IN_KEY)

    def tensor(self, role: Role) -> TensorSpec:
        """Return the tensor that has this role."""
        return {"image": self.image, "filter": self.filter, "features": self.features}[role]

    @property
    def operands(self) -> tuple[TensorSpec, ...]:
        """The two tensors that are multiplied, then the epilogue's extras."""
        return (*map(self.tensor, operand_roles(self.computes)), *self.extras)

    @property
    def result(self) -> TensorSpec:
        """The tensor that is computed."""
        return self.tensor(self.computes)

    @property
    def batch(self) -> int:
        """The batch size, N."""
        return self.image.shape[0]

    @property
    def image_channels(self) -> int:
        """The image's channels per group, C."""
        return self.filter.shape[1]

    @property
    def feature_channels(self) -> int:
        """The features' channels per group, K."""
        return self.filter.shape[0] // self.groups

    @property
    def flops(self) -> int:
        """The nominal flops: two for each multiply-add, including those with padding."""
        return 2 * self.batch * math.prod(self.features.shape[2:]) * self.filter.elements

    @property
    def label(self) -> str:
        """The start of the kernel's name, from the direction and the shapes."""
        direction = {"features": "conv", "image": "conv_dx", "filter": "conv_dw"}[self.computes]
        shapes = (dimensions(spec.shape) for spec in (self.image, self.filter))
        return "_".join((direction, *shapes))


@dataclass(frozen=True)
class MatmulProblem(GemmBase):
    """A matmul of two matrices, or of two batches of them. The second acts as a filter.

    Any further operands are the epilogue's extras.
    """

    operands: tuple[TensorSpec, ...]
    result: TensorSpec
    epilogue: tuple[str, ...] = ()
    frozen_filter: bool = False
    formula: Term | None = field(default=None, metadata=NOT_IN_KEY)
    narrow_filter: bool = field(default=False, metadata=NOT_IN_KEY)

    @property
    def extras(self) -> tuple[TensorSpec, ...]:
        """The tensors that the epilogue reads."""
        return self.operands[2:]

    @property
    def flops(self) -> int:
        """The flops, 2 * M * N * K for each matrix of the batch."""
        return 2 * self.result.elements * self.operands[0].shape[-1]

    @property
    def label(self) -> str:
        """The start of the kernel's name, from the operands' shapes."""
        return "_".join(["matmul", *(dimensions(s.shape) for s in self.operands[:2])])


GemmProblem = ConvProblem | MatmulProblem


def with_shorter_epilogues(problem: GemmProblem) -> Iterator[GemmProblem]:
    """Yield the problem with fewer and fewer fused ops. Their tunings serve it too."""
    for names in (problem.epilogue[:count] for count in reversed(range(len(problem.epilogue)))):
        kept = problem.operands[: 2 + sum(name in TAKING_A_TENSOR for name in names)]
        tensors: Any = (
            {"extras": kept[2:]} if isinstance(problem, ConvProblem) else {"operands": kept}
        )
        yield replace(problem, epilogue=names, formula=None, **tensors)

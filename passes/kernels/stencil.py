"""Stencils: kernels that compute each result element by itself, from a few input elements.

A stencil is a *formula*, a function that emits one element. It reads other spatial positions of the
same batch and channel. Pooling and resizing are stencils.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from iree.compiler import ir

from stridewise.core.artifact import Dispatch
from stridewise.core.dtypes import BYTE_TYPES, F32, KERNEL_FLOATS
from stridewise.core.spec import TensorSpec
from stridewise.passes.ir.builder import Buffer, Builder, Value
from stridewise.passes.ir.index import Condition, Index
from stridewise.passes.ir.launch import KernelLibrary, Launch, Loops
from stridewise.passes.kernels.generator import Generator, T
from stridewise.passes.kernels.op import KernelOp
from stridewise.passes.kernels.verifying import expect, expect_equal


@dataclass(frozen=True)
class Element:
    """The result element that a formula computes, or a vector of `count` channels from it on."""

    b: Builder
    position: Sequence[Index]
    specs: Sequence[TensorSpec]
    buffers: Sequence[Buffer]
    lanes: int = 1
    count: Index | None = None

    def constant(self, number: float) -> Value:
        """Emit a constant with this element's number of lanes."""
        return self.b.constant(number, self.lanes)

    def read(self, operand: int, spatial: Sequence[Index]) -> tuple[Value, Condition]:
        """Load an operand at this batch and channel, and return the value and an in-bounds flag.

        The value is arbitrary where `spatial` is out of bounds.
        """
        b, spec = self.b, self.specs[operand]
        pairs = list(zip(spatial, spec.shape[2:]))
        position = (*self.position[:2], *(b.clamp(at, 0, size - 1) for at, size in pairs))
        value = b.load(self.buffers[operand], offset_in(spec, position), self.lanes, self.count)
        return b.convert(value, spec.dtype, F32), b.all(*(b.within(at, size) for at, size in pairs))

    def write(self, value: Value) -> None:
        """Store `value` as this element of the result."""
        value = self.b.convert(value, F32, self.specs[-1].dtype.widened)
        self.b.store(value, self.buffers[-1], offset_in(self.specs[-1], self.position), self.count)


Formula = Callable[[Element], Value]


@dataclass(frozen=True)
class Sliding:
    """A formula whose reads advance by `step` for each result element along the last axis."""

    formula: Formula
    step: int

    def __call__(self, element: Element) -> Value:
        return self.formula(element)


# Emits one launch from a dispatch, a formula and inputs. Its tensors agree in batch and channels.
Launcher = Callable[[Dispatch, Formula, Sequence[ir.Value]], ir.Value]


@dataclass(frozen=True, kw_only=True)
class StencilOp(KernelOp):
    """The base of ops that lower to stencils. All their tensors agree in batch and channels."""

    spatial, layout_vote = True, 0.9

    def verify(self) -> None:
        super().verify()
        *operands, result = self.specs("result")
        takes = result.dtype in (*KERNEL_FLOATS, *BYTE_TYPES)
        expect(takes, "its tensors must be f32, f16, bf16 or bytes")
        for spec in operands:
            expect(len(spec.shape) == len(result.shape), "its tensors must have one rank")
            expect_equal(spec.shape[:2], result.shape[:2], "each tensor's batch and channels")


class StencilProblem(ABC):
    """The base of problems that lower to stencils.

    Such a family needs no generators of its own, since every backend has one for all stencils.
    """

    @abstractmethod
    def lower(self, launch: Launcher, operands: Sequence[ir.Value]) -> ir.Value:
        """Call `launch` with the formula of each kernel in turn, and return the result."""


class StencilGenerator(Generator[StencilProblem, T]):
    """The base of each backend's stencil generator, which supplies only the kernel's loops."""

    family = StencilProblem

    @abstractmethod
    def loops(self, specs: Sequence[TensorSpec], formula: Formula) -> Loops:
        """Return a kernel body that evaluates `formula` at each element of the last of `specs`."""

    def lower(
        self, library: KernelLibrary, problem: StencilProblem, _: None, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        def launch(dispatch: Dispatch, formula: Formula, inputs: Sequence[ir.Value]) -> ir.Value:
            body = self.loops(dispatch.operands, formula)
            return library.launch(Launch((problem, dispatch.name), dispatch, body), inputs)[0]

        return [problem.lower(launch, operands)]


def offset_in(spec: TensorSpec, position: Sequence[Index]) -> Index:
    """Return the offset, in elements, of a logical position in a tensor."""
    return sum(at * stride for at, stride in zip(position, spec.strides))

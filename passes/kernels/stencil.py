"""Kernels in which each element of the result is computed by itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from iree.compiler import ir

from stridewise.core.artifact import Dispatch
from stridewise.core.dtypes import KERNEL_FLOATS
from stridewise.core.spec import TensorSpec
from stridewise.passes.ir.builder import Buffer, Builder, Value
from stridewise.passes.ir.index import Condition, Index
from stridewise.passes.ir.launch import KernelLibrary, Launch, Loops
from stridewise.passes.kernels.generator import Generator, T
from stridewise.passes.kernels.op import KernelOp
from stridewise.passes.kernels.verifying import expect, expect_equal


@dataclass(frozen=True)
class Element:
    """One element of the result, or a vector of `count` channels from it on."""

    b: Builder
    position: Sequence[Index]
    specs: Sequence[TensorSpec]
    buffers: Sequence[Buffer]
    lanes: int = 1
    count: Index | None = None

    def constant(self, number: float) -> Value:
        return self.b.constant(number, self.lanes)

    def read(self, operand: int, spatial: Sequence[Index]) -> tuple[Value, Condition]:
        """At this batch and channel. The value is arbitrary unless the position exists."""
        b, spec = self.b, self.specs[operand]
        pairs = list(zip(spatial, spec.shape[2:]))
        position = (*self.position[:2], *(b.clamp(at, 0, size - 1) for at, size in pairs))
        value = b.load(self.buffers[operand], offset_in(spec, position), self.lanes, self.count)
        return value, b.all(*(b.within(at, size) for at, size in pairs))

    def write(self, value: Value) -> None:
        self.b.store(value, self.buffers[-1], offset_in(self.specs[-1], self.position), self.count)


Formula = Callable[[Element], Value]


@dataclass(frozen=True)
class Sliding:
    """A formula whose reads move on by `step` for each element along the last axis."""

    formula: Formula
    step: int

    def __call__(self, element: Element) -> Value:
        return self.formula(element)


# Takes a dispatch, whose tensors all have one batch and channels, its formula and its inputs.
Launcher = Callable[[Dispatch, Formula, Sequence[ir.Value]], ir.Value]


@dataclass(frozen=True, kw_only=True)
class StencilOp(KernelOp):
    spatial, layout_vote = True, 0.9

    def verify(self) -> None:
        super().verify()
        *operands, result = self.specs("result")
        expect(result.dtype in KERNEL_FLOATS, "its tensors must be f32, f16 or bf16")
        for spec in operands:
            expect(len(spec.shape) == len(result.shape), "its tensors must have one rank")
            expect_equal(spec.shape[:2], result.shape[:2], "each tensor's batch and channels")


class StencilProblem(ABC):
    """A family of these needs no generators: every backend has one for them all."""

    @abstractmethod
    def lower(self, launch: Launcher, operands: Sequence[ir.Value]) -> ir.Value: ...


class StencilGenerator(Generator[StencilProblem, T]):
    family = StencilProblem

    @abstractmethod
    def loops(self, specs: Sequence[TensorSpec], formula: Formula) -> Loops:
        """`specs` ends with the result."""

    def lower(
        self,
        library: KernelLibrary,
        problem: StencilProblem,
        _: None,
        operands: Sequence[ir.Value],
    ) -> list[ir.Value]:
        def launch(dispatch: Dispatch, formula: Formula, inputs: Sequence[ir.Value]) -> ir.Value:
            body = self.loops(dispatch.operands, formula)
            return library.launch(Launch((problem, dispatch.name), dispatch, body), inputs)[0]

        return [problem.lower(launch, operands)]


def offset_in(spec: TensorSpec, position: Sequence[Index]) -> Index:
    return sum(at * stride for at, stride in zip(position, spec.strides))

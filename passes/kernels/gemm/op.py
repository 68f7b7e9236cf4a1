"""The ops that stand for convolutions and matmuls in the IR."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from stridewise.core.dtypes import BYTE_TYPES, FP8_TYPES, I32, KERNEL_FLOATS, DType
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.terms import Term
from stridewise.passes.kernels.gemm.problem import (
    ROLES,
    ConvProblem,
    MatmulProblem,
    Role,
    Window,
    operand_roles,
)
from stridewise.passes.kernels.op import KernelOp
from stridewise.passes.kernels.verifying import (
    expect,
    expect_broadcast,
    expect_equal,
    expect_operands,
)


@dataclass(frozen=True, kw_only=True)
class GemmOp(KernelOp):
    """The base of ops that multiply two operands, and then apply a fused epilogue.

    Any further operands are the *extras* that the epilogue reads. They have the result's rank, and
    are broadcast along their axes of size 1.
    """

    # The names of the fused ops, and their term as text. A plain chain of ops needs no `formula`.
    epilogue: tuple[str, ...] = ()
    formula: str | None = None
    # This is 1 if the filter's bytes are within `NARROW` of 0.
    narrow: int | None = None

    @property
    def term(self) -> Term | None:
        """The parsed `formula`, or None if there is none."""
        return None if self.formula is None else Term.parse(self.formula)

    @property
    def dtype(self) -> DType:
        if (term := self.term) is not None:
            return term.dtype
        return super().dtype.accumulator if super().dtype.bits == 8 else super().dtype

    @property
    def result_dtypes(self) -> tuple[DType, ...]:
        """The dtypes that it can store. A GEMM of integers may requantize."""
        is_exact = torch_ir.dtype_of(self.operands[0]) in BYTE_TYPES
        return (*KERNEL_FLOATS, I32, *BYTE_TYPES) if is_exact else KERNEL_FLOATS

    def verify_operands(self, first: DType, second: DType) -> None:
        """Raise `InvalidOpError` unless it can multiply operands of these dtypes."""
        kinds = KERNEL_FLOATS, BYTE_TYPES, FP8_TYPES
        alike = any(first in kind and second in kind for kind in kinds)
        expect(alike, "its operands must be f32, f16 or bf16, or both bytes, or both fp8")

    @abstractmethod
    def problem(self) -> Any: ...

    def verify(self) -> None:
        super().verify()
        problem = self.problem()
        self.verify_operands(*(spec.dtype for spec in problem.operands[:2]))
        expect(self.dtype in self.result_dtypes, f"its result must be one of {self.result_dtypes}")
        for extra in problem.extras:
            expect_broadcast(extra.shape, problem.result.shape)
        if (term := problem.term) is not None:
            expect_operands([term], [problem.accumulator, *(s.dtype for s in problem.extras)])


@dataclass(frozen=True, kw_only=True)
class ConvOp(GemmOp):
    """A convolution or one of its gradients in the IR.

    It computes one of image, filter and features from the other two, which come in that order.
    `padding` is the leading one, and the shapes imply the trailing one.
    """

    name, spatial = "stridewise.conv", True

    computes: Role
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]
    groups: int
    # This is 1 if sums of integers have to stay exact, which rules out Winograd's algorithm.
    exact: int | None = None

    def problem(self) -> ConvProblem:
        roles = operand_roles(self.computes)
        first, second, *extras, result = self.specs(*roles, self.computes)
        named = {spec.name: spec for spec in (first, second, result)}
        image, filter, features = (named[role] for role in ROLES)
        sizes = (image.shape[2:], filter.shape[2:], features.shape[2:])
        windows = tuple(map(Window, *sizes, self.stride, self.dilation, self.padding))
        frozen = "filter" in roles and torch_ir.is_frozen(self.operands[roles.index("filter")])
        return ConvProblem(
            self.computes,
            image,
            filter,
            features,
            windows,
            self.groups,
            self.epilogue,
            tuple(extras),
            frozen,
            self.term,
            bool(self.exact),
            bool(self.narrow),
        )

    def verify(self) -> None:
        super().verify()
        problem, settings = self.problem(), (self.stride, self.dilation, self.padding)
        image, filter, features = (problem.tensor(role).shape for role in ROLES)
        ranks = {len(image), len(filter), len(features), *(len(each) + 2 for each in settings)}
        expect(len(ranks) == 1, "it needs a stride, a dilation and a padding for each spatial axis")
        lowest = min(self.groups, *self.stride, *self.dilation)
        expect(lowest > 0, "a stride, a dilation or `groups` is below 1")
        is_of_floats = problem.dtype in KERNEL_FLOATS
        expect(is_of_floats or self.computes != "filter", "a weight gradient takes only floats")
        expect(filter[0] % self.groups == 0, "`groups` must divide the filter's first axis")
        expect_equal(image[:2], (features[0], filter[1] * self.groups), "the batch and channels")
        expect_equal(features[1:2], filter[:1], "the channels of the features")


@dataclass(frozen=True, kw_only=True)
class MatmulOp(GemmOp):
    """A matmul of two matrices, or of two batches of them, in the IR."""

    name = "stridewise.matmul"

    def problem(self) -> MatmulProblem:
        *operands, result = self.specs("input", "other", "product")
        frozen = torch_ir.is_frozen(self.operands[1])
        return MatmulProblem(
            tuple(operands), result, self.epilogue, frozen, self.term, bool(self.narrow)
        )

    def verify(self) -> None:
        super().verify()
        (*batch, rows, k), right = (spec.shape for spec in self.problem().operands[:2])
        expect(len(batch) <= 1, "it takes matrices, or one batch of them")
        expect_equal(right, (*batch, k, self.shape[-1]), "the second operand's shape")
        expect_equal(self.shape[:-1], (*batch, rows), "the result's batch and rows")

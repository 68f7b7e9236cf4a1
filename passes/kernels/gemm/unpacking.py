"""A matmul of floats by quantized weights, which stay packed in memory.

The weights are int32 *words*, in the shape (panel, block, row, column). A *panel* is `PANEL`
columns of the result, and a *block* is the steps of K that share a scale. A block's first row holds
the bits of its f32 scales, and the next those of its zero points, unless all have the same. Each
further row holds several steps of K in each word, the first in the lowest bits. So a panel is one
stream.
"""

from dataclasses import dataclass

from stridewise.core.artifact import Dispatch
from stridewise.core.dtypes import F32, FP8_TYPES, I32, DType
from stridewise.core.sizes import dimensions
from stridewise.core.spec import TensorSpec
from stridewise.passes.ir import fp8
from stridewise.passes.ir.builder import Buffer, Builder, Value
from stridewise.passes.ir.index import Index, ceil_div
from stridewise.passes.ir.terms import Term, operand
from stridewise.passes.kernels.gemm.op import GemmOp
from stridewise.passes.kernels.gemm.problem import GemmBase
from stridewise.passes.kernels.verifying import expect, expect_equal

PANEL = 32


@dataclass(frozen=True)
class WordFormat:
    """How words hold weights: as "uint4", "uint8" or an fp8 type, in blocks of `block` steps."""

    element: str
    block: int
    # The zero point of every block, or None if each has its own.
    zero: int | None

    @property
    def bits(self) -> int:
        """The bits of one weight."""
        return 4 if self.element == "uint4" else 8

    @property
    def in_a_word(self) -> int:
        """The number of weights in a word."""
        return 32 // self.bits

    @property
    def header(self) -> int:
        """The rows of a block that come before its weights."""
        return 1 + (self.zero is None)

    @property
    def rows(self) -> int:
        """All the rows of a block."""
        return self.header + self.block // self.in_a_word

    def code(self, word: Term, number: int) -> Term:
        """Return one of a word's weights as an f32, before its zero point and its scale."""
        field = word.apply("shr_unsigned", self.bits * number) & 2**self.bits - 1
        is_fp8 = self.element in FP8_TYPES
        return fp8.decoded(field, DType(self.element)) if is_fp8 else field.to(F32)


@dataclass(frozen=True)
class UnpackingProblem(GemmBase):
    """The matmul of f32 rows by words. Any further operands are the epilogue's extras."""

    operands: tuple[TensorSpec, ...]
    result: TensorSpec
    format: WordFormat
    epilogue: tuple[str, ...]
    formula: Term | None

    @property
    def extras(self) -> tuple[TensorSpec, ...]:
        """The tensors that the epilogue reads."""
        return self.operands[2:]

    @property
    def dispatch(self) -> Dispatch:
        """The description of its launch."""
        (x, *_), specs = self.operands, (*self.operands, self.result)
        weights = dimensions((x.shape[1], self.result.shape[1]))
        name = f"matmul_{dimensions(x.shape)}_{weights}_{self.format.element}"
        return Dispatch.over(name, "compute", specs, flops=2 * self.result.elements * x.shape[1])

    @property
    def extra_strides(self) -> list[dict[str, int]]:
        """The strides of each extra tensor, along the result's rows "w" and columns "k"."""
        return [
            {axis: step * (n != 1) for axis, n, step in zip("wk", spec.shape, spec.strides)}
            for spec in self.extras
        ]


@dataclass(frozen=True)
class WordBlock:
    """Emits the reads of `lanes` neighbouring columns of one block, which begin at `start`."""

    b: Builder
    format: WordFormat
    words: Buffer
    start: Index
    lanes: int = 1

    def word(self, row: Index) -> Value:
        """Load a row of weights."""
        return self._row(self.format.header + row)

    def scale_and_zero(self) -> tuple[Value, Value]:
        """Load the scales and the zero points."""
        b, zero, bits = self.b, self.format.zero, operand(0, I32)
        scale, *own = (
            b.evaluate([bits.bits_as(F32)], {bits: self._row(row)})[0]
            for row in range(self.format.header)
        )
        return scale, own[0] if zero is None else b.constant(zero, self.lanes)

    def weights(self, row: Index, scale: Value, zero: Value) -> list[Value]:
        """Return the weights of a row as f32, one value for each step of K."""
        b, word = self.b, operand(0, I32)
        codes = [self.format.code(word, n) for n in range(self.format.in_a_word)]
        return [b.mul(b.sub(v, zero), scale) for v in b.evaluate(codes, {word: self.word(row)})]

    def _row(self, row: Index) -> Value:
        return self.b.load(self.words, self.start + row * PANEL, self.lanes)


@dataclass(frozen=True, kw_only=True)
class UnpackingOp(GemmOp):
    """A matmul by packed weights in the IR. Its attributes are those of a `WordFormat`."""

    name, has_one_order = "stridewise.unpacking_matmul", True

    element: str
    block: int
    zero: int | None = None

    def problem(self) -> UnpackingProblem:
        *operands, result = self.specs("input", "words", "product")
        own = WordFormat(self.element, self.block, self.zero)
        return UnpackingProblem(tuple(operands), result, own, self.epilogue, self.term)

    def verify_operands(self, first: DType, second: DType) -> None:
        expect((first, second) == (F32, I32), "its operands must be f32 and int32")

    def verify(self) -> None:
        super().verify()
        problem = self.problem()
        (rows, k), words = (spec.shape for spec in problem.operands[:2])
        expect(self.element in ("uint4", "uint8", *FP8_TYPES), "its element is not known")
        expect(self.block > 0 and k % self.block == self.block % 8 == 0, "K must be whole blocks")
        expect(
            all(each.axes == tuple(range(len(each))) for each in self.layouts), "it has one order"
        )
        expect_equal(self.shape[:-1], (rows,), "the result's rows")
        panels = ceil_div(self.shape[1], PANEL)
        expect_equal(words, (panels, k // self.block, problem.format.rows, PANEL), "the words")

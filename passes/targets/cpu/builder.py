"""The IR builder for CPU kernels: vector helpers, prefetches and per-thread scratch."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith, memref, vector

from stridewise.core.dtypes import F32, I32
from stridewise.core.targets import CpuTarget
from stridewise.passes.ir.builder import Buffer, Builder, Numbers, Value
from stridewise.passes.ir.index import Index
from stridewise.passes.ir.launch import Loops
from stridewise.passes.targets.cpu.pairs import Pairs, load_pairs, retyped

_TRANSLATION = "pipeline = #iree_codegen.no_pipeline"
# Arguments at these limits round to the exponents of zero and of infinity.
_EXP_RANGE = (-88, 89)
# Adding this leaves the nearest integer, plus f32's exponent bias, in the lowest bits.
_ROUNDS_TO_AN_EXPONENT = 1.5 * 2**23 + 127
# A minimax polynomial for exp within ln(2) / 2 of zero, to a relative error of 1e-7.
_EXP_TERMS = (0.0082902294, 0.0418983901, 0.166676401, 0.499991461, 0.999999705, 1.0)


@dataclass(frozen=True)
class IntegerScratch(Buffer):
    """Scratch of f32 that holds the bits of i32 sums."""


class CpuBuilder(Builder):
    """A builder for the body of one CPU workgroup, whose vectors have `lanes` f32 elements."""

    # Generators unroll as far as the registers allow, and LLVM going further spills them.
    loop_attributes = {"loop_annotation": "#llvm.loop_annotation<unroll = <disable = true>>"}  # noqa: RUF012

    def __init__(self, target: CpuTarget, workgroups: int, numbers: Numbers) -> None:
        super().__init__(numbers)
        self.target = target
        self.lanes, self.workgroup = target.lanes, self.workgroup_id(workgroups)
        # The registers that a tile's sums may take, which leaves the rest for its operands.
        self.accumulators = target.registers * 3 // 4

    def exp(self, value: Value) -> Value:
        """Emit a polynomial exp, in half the instructions of IREE's.

        It gives 0 below -87.7, and infinity from 88.4.
        """
        low, high = (self.like(value, limit) for limit in _EXP_RANGE)
        value = self.select(self.below(value, low), low, value)
        value = self.select(self.below(high, value), high, value)
        rounder = self.like(value, _ROUNDS_TO_AN_EXPONENT)
        rounded = self.fma(value, self.like(value, 1 / math.log(2)), rounder)
        rest = self.fma(self.sub(rounded, rounder), self.like(value, -math.log(2)), value)
        series = self.like(value, _EXP_TERMS[0])
        for term in _EXP_TERMS[1:]:
            series = self.fma(series, rest, self.like(value, term))
        words = self._shaped(ir.IntegerType.get_signless(32), value.lanes)
        power = arith.shli(arith.bitcast(words, rounded), self.splat(words, 23))
        return self.mul(series, Value(arith.bitcast(value.type, power)))

    def load(self, buffer: Buffer, at: Index, lanes: int = 1, count: Index | None = None) -> Value:
        if isinstance(buffer, Pairs):
            return load_pairs(self, buffer, at, lanes, count)
        value = super().load(buffer, at, lanes, count)
        return retyped(value, I32) if isinstance(buffer, IntegerScratch) else value

    def store(self, value: Value, buffer: Buffer, at: Index, count: Index | None = None) -> None:
        value = retyped(value, F32) if isinstance(buffer, IntegerScratch) else value
        super().store(value, buffer, at, count)

    def larger(self, a: Value, b: Value) -> Value:
        """Emit a one-instruction maximum, which gives `b` if either operand is a NaN."""
        return self.select(self.below(b, a), a, b)

    def largest_lane(self, magnitudes: Value) -> Value:
        """Return the largest lane. Non-negative floats order as their bits do, so it uses those."""
        words = self._shaped(ir.IntegerType.get_signless(32), magnitudes.lanes)
        most = vector.reduction(words.element_type, "maxsi", arith.bitcast(words, magnitudes))
        return Value(arith.bitcast(self.f32, most))

    def across_lanes(self, combine: Callable[[Value, Value], Value], value: Value) -> Value:
        """Reduce a vector to a scalar, by combining its halves until one lane is left."""
        while (lanes := value.lanes) > 1:
            halves = range(lanes // 2), range(lanes // 2, lanes)
            low, high = (
                self.shuffle(value, value, h) if lanes > 2 else self.lane(value, h[0])
                for h in halves
            )
            value = combine(low, high)
        return value

    def any_lane(self, flags: Value) -> Value:
        """Return whether any lane of `flags` is true."""
        if flags.lanes == 1:
            return flags
        return Value(vector.reduction(flags.type.element_type, "or", flags))

    def prefetch(self, buffer: Buffer, at: Index) -> None:
        """Prefetch a cache line into L2. It never faults, wherever `at` points."""
        at = buffer.members * at if isinstance(buffer, Pairs) and not buffer.halves else at
        memref.prefetch(buffer.memref, [self.address(at)], False, 2, True)

    def stream(self, value: Value, memory: ir.Value, at: Index) -> None:
        """Emit a non-temporal store of a whole register. `at` must be aligned to a register."""
        vector.store(value, memory, [self.address(at)], nontemporal=True, alignment=4 * self.lanes)

    def scratch(self, elements: int) -> Buffer:
        """Allocate memory that is private to this thread. It is not cleared between workgroups."""
        return self.allocate(elements, "#iree_codegen.workgroup_local")


def cpu_loops(target: CpuTarget, workgroups: int, emit: Callable[..., None]) -> Loops:
    """Return a kernel body that runs `workgroups` times. `emit` takes a builder, then buffers."""

    def body(buffers: list[Buffer], numbers: Numbers) -> None:
        emit(CpuBuilder(target, workgroups, numbers), *buffers)

    return Loops((workgroups,), _TRANSLATION, body)

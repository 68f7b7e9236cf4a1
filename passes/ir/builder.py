"""A small typed layer over MLIR's bindings, so that a generator reads as the loops it emits.

`for i in b.loop(n)` runs its body once, to emit it. Narrow floats are f32 in registers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from iree.compiler import ir
from iree.compiler.dialects import arith, math, memref, scf, vector

from stridewise.core.dtypes import BF16, F16, F32, FP8_TYPES, I32, KERNEL_FLOATS, U8, DType
from stridewise.core.sizes import Symbol
from stridewise.passes.ir import fp8
from stridewise.passes.ir.evaluation import applied, evaluate, lanes_of
from stridewise.passes.ir.index import UNBOUNDED, Condition, Index, IndexMath, bounds
from stridewise.passes.ir.terms import Term, operand
from stridewise.passes.ir.torch_ir import element_type

K = TypeVar("K")


def storage_type(dtype: DType) -> str:
    """Return the MLIR type of an element in memory. bf16 is bits, as not every target has it."""
    return dtype.short if dtype.kind == "f" else f"i{dtype.bits}"


class Value(ir.Value):  # type: ignore[misc]
    """A scalar or a vector in a register. One of the wrong type raises where it is used."""

    @property
    def lanes(self) -> int:
        """The length of the vector, or 1 for a scalar."""
        return lanes_of(self)

    @property
    def element(self) -> ir.Type:
        """The type of one lane."""
        return self.type.element_type if isinstance(self.type, ir.VectorType) else self.type


def _is_word(value: Value) -> bool:
    return bool(value.element == ir.IntegerType.get_signless(32))


def _require_same_type(first: Value, *others: Value) -> None:
    """Raise a `TypeError` unless all the values have the same MLIR type."""
    if wrong := [other.type for other in others if other.type != first.type]:
        raise TypeError(f"expected {first.type}, got {wrong[0]}")


@dataclass(frozen=True)
class Buffer:
    """Flat memory, indexed by element. A GPU kernel may see it as vectors of `width` elements."""

    memref: ir.Value
    dtype: DType
    width: int = 1


class Numbers(NamedTuple):
    """The scalar arguments and the symbols' values that a kernel takes beside its buffers."""

    scalars: Sequence[ir.Value] = ()
    symbols: Mapping[Symbol, ir.Value] | None = None


NO_NUMBERS = Numbers()


class Builder(IndexMath):
    """Emits loops, memory accesses and f32 arithmetic at the current insertion point.

    One lane means a scalar.
    """

    # Attributes for every loop; a backend may add its own.
    loop_attributes: Mapping[str, str] = {}

    # The number of the running workgroup, and of the thread within it.
    workgroup: Index
    thread: Index = 0

    def __init__(self, numbers: Numbers = NO_NUMBERS, index_type: ir.Type | None = None) -> None:
        super().__init__(numbers.symbols)
        self.f32, self.index_type = ir.F32Type.get(), index_type or self.index_type
        # The launch's scalar arguments, none of which is negative.
        self.scalars = [self.from_index(each, UNBOUNDED) for each in numbers.scalars]

    def workgroup_id(self, count: int, dimension: int = 0) -> Index:
        """Return the running workgroup's index along a grid axis that has `count` of them."""
        index = ir.IndexType.get()
        attributes = {"dimension": ir.IntegerAttr.get(index, dimension)}
        op = ir.Operation.create("stream.dispatch.workgroup.id", [index], [], attributes)
        return self.from_index(op.result, count)

    def allocate(self, elements: int, space: str, dtype: DType = F32) -> Buffer:
        """Emit an allocation of a buffer, aligned to 64 bytes, in the memory space `space`."""
        kind = ir.Type.parse(f"memref<{elements}x{storage_type(dtype)}, {space}>")
        return Buffer(memref.AllocOp(kind, [], [], alignment=64).result, dtype)

    # Control flow

    def loop(
        self,
        start: Index,
        stop: Index | None = None,
        carried: dict[Any, Value] | None = None,
        step: Index = 1,
    ) -> Iterator[Index]:
        """Emit a loop with the bounds of `range`, and yield its induction variable once.

        The body updates the loop-carried values in `carried` in place. A loop that can never run
        yields nothing.
        """
        start, stop = (0, start) if stop is None else (start, stop)
        if bounds(stop - start)[1] > 0:
            with self.carrying(start, stop, carried or {}, step) as index:
                yield index

    def loops(self, extents: Mapping[K, Index]) -> Iterator[dict[K, Index]]:
        """Emit a loop nest, the first axis outermost, and yield the position along each axis."""
        if all(bounds(extent)[1] > 0 for extent in extents.values()):
            with self.reduce(extents, {}) as position:
                yield position

    def pieces(
        self, length: Index, step: int, tail: int | None = None
    ) -> Iterator[tuple[Index, Index]]:
        """Strip-mine `length`: yield (start, size) in a loop of whole steps, then for the rest.

        `tail` says how much remains when anything does, where the caller knows.
        """
        whole = length // step
        for piece in self.loop(whole):
            yield piece * step, step
        remainder = length % step
        if tail != 0 and bounds(remainder)[1] > 0:
            with self.when(self.less(0, remainder)):
                yield whole * step, remainder if tail is None else tail

    @contextmanager
    def reduce(
        self, extents: Mapping[K, Index], accumulators: dict[Any, Value]
    ) -> Iterator[dict[K, Index]]:
        """Emit a loop nest that carries `accumulators`, which the body updates in place."""
        with ExitStack() as nest:
            yield {
                axis: nest.enter_context(self.carrying(0, extent, accumulators))
                for axis, extent in extents.items()
            }

    @contextmanager
    def carrying(
        self, start: Index, stop: Index, values: dict[Any, Value], step: Index = 1
    ) -> Iterator[Index]:
        """Emit an `scf.for` around the block, with `values` as its iteration arguments.

        The body updates `values` in place, and afterwards they hold the loop's results. If `stop`
        is always `start + 1`, the body is emitted with no loop.
        """
        if bounds(stop - start) == (1, 1):
            yield start
            return
        loop = scf.ForOp(self.value(start), self.value(stop), self.value(step), [*values.values()])
        for name, attribute in self.loop_attributes.items():
            loop.attributes[name] = ir.Attribute.parse(attribute)
        with self.inside(loop.body):
            values.update(zip(values, map(Value, loop.inner_iter_args)))
            low = bounds(start)[0]
            yield self.variable(loop.induction_variable, low, max(low, bounds(stop)[1] - 1))
            _yield(values, loop.results)
        values.update(zip(values, map(Value, loop.results)))

    @contextmanager
    def when(self, condition: Condition, values: dict[Any, Value] | None = None) -> Iterator[None]:
        """Emit an `scf.if` around the block. Its updates to `values` count only if it runs."""
        if condition is True:
            yield
            return
        values = {} if values is None else values
        unchanged = [*values.values()]
        kinds = [value.type for value in unchanged]
        branch = ir.Operation.create("scf.if", kinds, [self._flag(condition)], regions=2)
        with self.inside(branch.regions[0].blocks.append()):
            yield
            _yield(values, branch.results)
        if values:
            with self.inside(branch.regions[1].blocks.append()):
                scf.YieldOp(unchanged)
        values.update(zip(values, map(Value, branch.results)))

    @contextmanager
    def repeating(
        self, goes_on: Callable[[], Condition], values: dict[Any, Value]
    ) -> Iterator[None]:
        """Emit an `scf.while` around the block. `goes_on` emits its condition, from `values`."""
        kinds = [value.type for value in values.values()]
        loop = scf.WhileOp(kinds, [*values.values()])
        before, after = (region.blocks.append(*kinds) for region in loop.regions)
        with self.inside(before):
            values.update(zip(values, map(Value, before.arguments)))
            scf.ConditionOp(self._flag(goes_on()), [*values.values()])
        with self.inside(after):
            values.update(zip(values, map(Value, after.arguments)))
            yield
            _yield(values, loop.results)
        values.update(zip(values, map(Value, loop.results)))

    def _flag(self, condition: Condition) -> ir.Value:
        if isinstance(condition, bool):
            return arith.constant(ir.IntegerType.get_signless(1), int(condition))
        return condition

    # Memory

    def load(self, buffer: Buffer, at: Index, lanes: int = 1, count: Index | None = None) -> Value:
        """Load `lanes` consecutive elements, and widen f16 and bf16 to f32.

        With `count`, only that many are read, and the rest are zero.
        """
        stored = self._shaped(ir.Type.parse(storage_type(buffer.dtype)), lanes)
        where = (buffer.memref, [self.address(at)])
        if lanes == 1:
            raw = memref.load(*where)
        elif count is None or count == lanes:
            raw = vector.load(stored, *where)
        else:
            return self.load_where(buffer, at, self.mask(count, lanes))
        return self.widen(Value(raw), buffer.dtype)

    def load_where(self, buffer: Buffer, at: Index, mask: ir.Value) -> Value:
        """Load the lanes that `mask` selects. The others are zero, and may be out of bounds."""
        stored = self._shaped(ir.Type.parse(storage_type(buffer.dtype)), mask.type.shape[0])
        zeros = self.zeros(stored, buffer.dtype)
        raw = vector.maskedload(stored, buffer.memref, [self.address(at)], mask, zeros)
        return self.widen(Value(raw), buffer.dtype)

    def zeros(self, kind: ir.Type, dtype: DType) -> Value:
        """Return a zero of `kind`, which is the storage type of `dtype` or a vector of that."""
        return self.splat(kind, 0.0 if dtype.kind == "f" else 0)

    def takes_vectors(self, buffer: Buffer) -> bool:
        """Return whether `load` can read several consecutive elements of this buffer at once."""
        return True

    def load_index(self, buffer: Buffer, at: Index) -> Index:
        """Load an index from a buffer of int32. The element must not be negative."""
        number = memref.load(buffer.memref, [self.address(at)])
        if number.type != self.index_type:
            number = arith.index_castui(self.index_type, number)
        return self.variable(number, 0, 2**31)

    def store(self, value: Value, buffer: Buffer, at: Index, count: Index | None = None) -> None:
        """Store a value in the buffer's dtype. With `count`, only that many lanes are written."""
        lanes, raw = value.lanes, self.narrow(value, buffer.dtype)
        where = (buffer.memref, [self.address(at)])
        if lanes == 1:
            memref.store(raw, *where)
        elif count is None or count == lanes:
            vector.store(raw, *where)
        else:
            vector.maskedstore(*where, self.mask(count, lanes), raw)

    def mask(self, count: Index, lanes: int) -> ir.Value:
        """Return a vector mask in which the first `count` lanes are set."""
        kind = self._shaped(ir.IntegerType.get_signless(1), lanes)
        key = "mask", count, lanes
        return self.once(key, lambda: vector.create_mask(kind, [self.value(count)]))

    def widen(self, raw: Value, dtype: DType) -> Value:
        """Convert a stored narrow float to f32. A value of any other dtype is returned as it is."""
        floats = self._shaped(self.f32, raw.lanes)
        if dtype == F16:
            return Value(arith.extf(floats, raw))
        if dtype in FP8_TYPES:
            code = operand(0, U8)
            return Value(applied(fp8.decoded(code.to(I32), dtype), code, raw))
        if dtype == BF16:
            words = self._shaped(ir.IntegerType.get_signless(32), raw.lanes)
            high = arith.shli(arith.extui(words, raw), self.splat(words, 16))
            return Value(arith.bitcast(floats, high))
        return raw

    def narrow(self, value: Value, dtype: DType) -> Value:
        """Convert a value to the storage type of `dtype`, rounding f32 to f16 or bf16."""
        stored = self._shaped(ir.Type.parse(storage_type(dtype)), value.lanes)
        if dtype not in KERNEL_FLOATS and value.type == stored:
            return value
        if dtype in FP8_TYPES:
            wide = operand(0, F32)
            return Value(applied(fp8.encoded(wide, dtype).to(U8), wide, value))
        if dtype == BF16:
            return Value(arith.trunci(stored, self._floats(self._round_to_bf16, value)))
        return self._floats(lambda x: arith.truncf(stored, x) if dtype == F16 else x, value)

    def _round_to_bf16(self, value: Value) -> ir.Value:
        """Return the bits of the nearest bf16, ties to even, in the low half of an i32.

        A NaN stays a NaN, where rounding would carry into the sign.
        """
        words = self._shaped(ir.IntegerType.get_signless(32), value.lanes)
        bits, sixteen = arith.bitcast(words, value), self.splat(words, 16)
        odd = arith.andi(arith.shrui(bits, sixteen), self.splat(words, 1))
        rounded = arith.shrui(arith.addi(arith.addi(bits, self.splat(words, 0x7FFF)), odd), sixteen)
        is_nan = arith.cmpf(arith.CmpFPredicate.UNO, value, value)
        return arith.select(is_nan, self.splat(words, 0x7FC0), rounded)

    # Arithmetic

    def constant(self, number: float, lanes: int = 1) -> Value:
        """Return an f32 constant with so many lanes."""
        return self.splat(self._shaped(self.f32, lanes), float(number))

    def zero(self, dtype: DType, lanes: int = 1) -> Value:
        """Return the start of a sum in f32 or i32."""
        return self.zeros(self._shaped(element_type(dtype), lanes), dtype)

    def convert(self, value: Value, source: DType, dtype: DType) -> Value:
        """Convert a value that was loaded as `source`, and so is widened, to another dtype."""
        given = operand(0, source.widened)
        return Value(applied(given.to(dtype), given, value))

    def like(self, value: Value, number: float) -> Value:
        """Return an f32 constant with as many lanes as `value`."""
        return self.constant(number, value.lanes)

    def add(self, a: Value, b: Value) -> Value:
        """Emit `a + b` in f32, or in i32."""
        if _is_word(a):
            return Value(arith.addi(a, b))
        return self._floats(arith.addf, a, b)

    def sub(self, a: Value, b: Value) -> Value:
        """Emit `a - b` in f32."""
        return self._floats(arith.subf, a, b)

    def mul(self, a: Value, b: Value) -> Value:
        """Emit `a * b` in f32."""
        return self._floats(arith.mulf, a, b)

    def fma(self, a: Value, b: Value, addend: Value) -> Value:
        """Emit `a * b + addend` as a fused multiply-add in f32, or in i32."""
        if _is_word(addend):
            return Value(arith.addi(arith.muli(a, b), addend))
        return self._floats(math.fma if a.lanes == 1 else vector.fma, a, b, addend)

    def div(self, a: Value, b: Value) -> Value:
        """Emit `a / b` in f32."""
        return self._floats(arith.divf, a, b)

    def abs(self, value: Value) -> Value:
        """Emit the absolute value of each f32 lane."""
        return self._floats(math.absf, value)

    def exp(self, value: Value) -> Value:
        """Emit the exponential of each f32 lane."""
        return self._floats(math.exp, value)

    def to_float(self, index: Index) -> Value:
        """Convert an index that fits in 32 bits to an f32 scalar."""
        integer = self.to_integer(index, ir.IntegerType.get_signless(32))
        return Value(arith.sitofp(self.f32, integer))

    def to_integer(self, index: Index, kind: ir.Type) -> Value:
        """Convert an index to a value of the integer type `kind`."""
        value = self.value(index)
        if value.type == kind:
            return Value(value)
        cast = arith.index_cast if isinstance(value.type, ir.IndexType) else arith.extsi
        return Value(cast(kind, value))

    def from_integer(self, value: ir.Value, count: int) -> Index:
        """Convert an integer to an index. The caller knows that 0 <= value < count."""
        if value.type != self.index_type:
            wide = isinstance(self.index_type, ir.IndexType)
            value = (arith.index_cast if wide else arith.trunci)(self.index_type, value)
        return self.variable(value, 0, count - 1)

    def below(self, a: Value, b: Value) -> Value:
        """Emit `a < b` for each f32 lane. It is false where either is NaN."""
        return self._floats(partial(arith.cmpf, arith.CmpFPredicate.OLT), a, b)

    def equal(self, a: Value, b: Value) -> Value:
        """Emit `a == b` for each f32 lane. It is false where either is NaN."""
        return self._floats(partial(arith.cmpf, arith.CmpFPredicate.OEQ), a, b)

    def overtakes(self, value: Value, best: Value) -> Value:
        """Emit whether `value` replaces the running maximum `best`. A NaN does, and then stays."""
        is_nan = arith.cmpf(arith.CmpFPredicate.UNO, value, value)
        return Value(arith.ori(self.below(best, value), is_nan))

    def select(self, condition: Condition, a: Value, b: Value) -> Value:
        """Return `a` where the condition holds and `b` elsewhere."""
        _require_same_type(a, b)
        if isinstance(condition, bool):
            return a if condition else b
        return Value(arith.select(condition, a, b))

    def broadcast(self, scalar: Value, lanes: int) -> Value:
        """Return a vector with `scalar` in each of its lanes."""
        kind = self._shaped(scalar.type, lanes)
        return scalar if lanes == 1 else Value(vector.broadcast(kind, scalar))

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        """Return a vector of the lanes that `picks` numbers, counting through `a` and then `b`."""
        return Value(vector.shuffle(a, b, list(picks)))

    def lane(self, value: Value, number: int) -> Value:
        """Extract one lane of a vector. A scalar is returned as it is."""
        return value if value.lanes == 1 else Value(vector.extract(value, [], [number]))

    def pack(self, scalars: Sequence[Value]) -> Value:
        """Return a vector of these scalars, or the scalar itself if there is only one."""
        if len(scalars) == 1:
            return scalars[0]
        return Value(vector.from_elements(self._shaped(scalars[0].type, len(scalars)), scalars))

    def evaluate(
        self,
        terms: Sequence[Term],
        known: dict[Term, ir.Value],
        leaf: Callable[..., Any] | None = None,
    ) -> list[Value]:
        """Emit terms, and add what is emitted to `known`.

        `leaf` gets each term that is not known yet, with its arguments' values. It emits those that
        read memory or a position, and returns None for the others.
        """

        def special(term: Term, *args: ir.Value) -> ir.Value | None:
            if term.op == "size":
                return self.to_integer(term.number, element_type(term.dtype))
            if (term.op, term.dtype) == ("rough_exp", F32):
                return self.exp(Value(args[0]))
            return leaf(term, *args) if leaf else None

        return list(map(Value, evaluate(terms, known, special)))

    def _floats(self, op: Callable[..., ir.Value], *operands: Value) -> Value:
        _require_same_type(*operands)
        if operands[0].element != self.f32:
            raise TypeError(f"arithmetic is in f32, got {operands[0].type}")
        return Value(op(*operands))

    def _shaped(self, element: ir.Type, lanes: int) -> ir.Type:
        return element if lanes == 1 else ir.VectorType.get([lanes], element)

    def splat(self, kind: ir.Type, number: float) -> Value:
        """Return a constant of a scalar or vector type, with `number` in every lane."""

        def emit() -> ir.Value:
            if not isinstance(kind, ir.VectorType):
                return arith.constant(kind, number)
            scalar = ir.FloatAttr if isinstance(number, float) else ir.IntegerAttr
            element = scalar.get(kind.element_type, number)
            return arith.constant(kind, ir.DenseElementsAttr.get_splat(kind, element))

        return Value(self.once((kind, number), emit))


def _yield(values: Mapping[Any, Value], results: Sequence[ir.Value]) -> None:
    for result, value in zip(results, values.values()):
        _require_same_type(result, value)
    scf.YieldOp([*values.values()])

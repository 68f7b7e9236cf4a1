"""A small typed layer over MLIR's bindings, so that a generator reads as the loops it emits.

`for i in b.loop(n)` runs its body once, to emit it. All arithmetic is in f32, whatever the storage.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from iree.compiler import ir
from iree.compiler.dialects import arith, math, memref, scf, vector

from stridewise.passes.kernels.index import Condition, Index, IndexMath, bounds

K = TypeVar("K")
Value = Any  # ir.Value, which ships no types.

# bfloat16 is stored as bits, because not every backend has the type.
STORAGE_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "i16", "int32": "i32"}


@dataclass(frozen=True)
class Buffer:
    """Flat memory, indexed by element. A GPU kernel may see it as vectors of `width` elements."""

    memref: Value
    dtype: str
    width: int = 1


class Builder(IndexMath):
    """Emits into the current insertion point. One lane means a scalar."""

    # Attributes for every loop; a backend may add its own.
    loop_attributes: Mapping[str, str] = {}

    def __init__(self) -> None:
        super().__init__()
        self.f32 = ir.F32Type.get()

    def workgroup_id(self, count: int, dimension: int = 0) -> Index:
        index = ir.IndexType.get()
        attributes = {"dimension": ir.IntegerAttr.get(index, dimension)}
        op = ir.Operation.create("stream.dispatch.workgroup.id", [index], [], attributes)
        return self.from_index(op.result, count)

    def allocate(self, elements: int, space: str, dtype: str = "float32") -> Buffer:
        kind = ir.Type.parse(f"memref<{elements}x{STORAGE_TYPES[dtype]}, {space}>")
        return Buffer(memref.AllocOp(kind, [], [], alignment=64).result, dtype)

    # Control flow

    def loop(
        self,
        start: Index,
        stop: Index | None = None,
        carried: dict[Any, Value] | None = None,
        step: Index = 1,
    ) -> Iterator[Index]:
        start, stop = (0, start) if stop is None else (start, stop)
        if bounds(stop - start)[1] > 0:
            with self.carrying(start, stop, carried or {}, step) as index:
                yield index

    def loops(self, extents: Mapping[K, Index]) -> Iterator[dict[K, Index]]:
        """A nest of loops, the first outermost."""
        if all(bounds(extent)[1] > 0 for extent in extents.values()):
            with self.reduce(extents, {}) as position:
                yield position

    def pieces(
        self, length: Index, step: int, tail: int | None = None
    ) -> Iterator[tuple[Index, Index]]:
        """(start, size) for a loop over whole steps, then for what remains.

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
        self, extents: Mapping[K, Index], sums: dict[Any, Value]
    ) -> Iterator[dict[K, Index]]:
        """A nest of loops that carries `sums`. The body updates them in place."""
        with ExitStack() as nest:
            yield {
                axis: nest.enter_context(self.carrying(0, extent, sums))
                for axis, extent in extents.items()
            }

    @contextmanager
    def carrying(
        self, start: Index, stop: Index, values: dict[Any, Value], step: Index = 1
    ) -> Iterator[Index]:
        if bounds(stop - start) == (1, 1):
            yield start
            return
        loop = scf.ForOp(self.value(start), self.value(stop), self.value(step), [*values.values()])
        for name, attribute in self.loop_attributes.items():
            loop.attributes[name] = ir.Attribute.parse(attribute)
        with self.inside(loop.body):
            values.update(zip(values, loop.inner_iter_args))
            low = bounds(start)[0]
            yield self.variable(loop.induction_variable, low, max(low, bounds(stop)[1] - 1))
            scf.YieldOp([*values.values()])
        values.update(zip(values, loop.results))

    @contextmanager
    def when(self, condition: Condition, values: dict[Any, Value] | None = None) -> Iterator[None]:
        """The body runs only if `condition` holds, and only then are its `values` kept."""
        if condition is True:
            yield
            return
        values = {} if values is None else values
        unchanged = [*values.values()]
        kinds = [value.type for value in unchanged]
        branch = ir.Operation.create("scf.if", kinds, [self._flag(condition)], regions=2)
        with self.inside(branch.regions[0].blocks.append()):
            yield
            scf.YieldOp([*values.values()])
        if values:
            with self.inside(branch.regions[1].blocks.append()):
                scf.YieldOp(unchanged)
        values.update(zip(values, branch.results))

    def _flag(self, condition: Condition) -> Value:
        if isinstance(condition, bool):
            return arith.constant(ir.IntegerType.get_signless(1), int(condition))
        return condition

    # Memory

    def load(self, buffer: Buffer, at: Index, lanes: int = 1, count: Index | None = None) -> Value:
        """`lanes` neighbours. With `count`, only that many are read, and the rest are zero."""
        stored = self._shaped(ir.Type.parse(STORAGE_TYPES[buffer.dtype]), lanes)
        where = (buffer.memref, [self.address(at)])
        if lanes == 1:
            raw = memref.load(*where)
        elif count is None or count == lanes:
            raw = vector.load(stored, *where)
        else:
            zero = 0 if buffer.dtype == "bfloat16" else 0.0
            raw = vector.maskedload(
                stored, *where, self._mask(count, lanes), self.splat(stored, zero)
            )
        return self.widen(raw, buffer.dtype)

    def load_index(self, buffer: Buffer, at: Index) -> Index:
        """From int32 that is not negative."""
        number = memref.load(buffer.memref, [self.address(at)])
        if number.type != self.index_type:
            number = arith.index_castui(self.index_type, number)
        return self.variable(number, 0, 2**31)

    def store(self, value: Value, buffer: Buffer, at: Index, count: Index | None = None) -> None:
        """With `count`, only that many lanes are written."""
        lanes, raw = lanes_of(value), self._narrow(value, buffer.dtype)
        where = (buffer.memref, [self.address(at)])
        if lanes == 1:
            memref.store(raw, *where)
        elif count is None or count == lanes:
            vector.store(raw, *where)
        else:
            vector.maskedstore(*where, self._mask(count, lanes), raw)

    def _mask(self, count: Index, lanes: int) -> Value:
        kind = self._shaped(ir.IntegerType.get_signless(1), lanes)
        return self.once(
            ("mask", count, lanes), lambda: vector.create_mask(kind, [self.value(count)])
        )

    def widen(self, raw: Value, dtype: str) -> Value:
        floats = self._shaped(self.f32, lanes_of(raw))
        if dtype == "float16":
            return arith.extf(floats, raw)
        if dtype == "bfloat16":
            words = self._shaped(ir.IntegerType.get_signless(32), lanes_of(raw))
            return arith.bitcast(floats, arith.shli(arith.extui(words, raw), self.splat(words, 16)))
        return raw

    def _narrow(self, value: Value, dtype: str) -> Value:
        stored = self._shaped(ir.Type.parse(STORAGE_TYPES[dtype]), lanes_of(value))
        if dtype == "float16":
            return arith.truncf(stored, value)
        if dtype == "bfloat16":
            return arith.trunci(stored, self._round_to_high_half(value))
        return value

    def _round_to_high_half(self, value: Value) -> Value:
        """To nearest, ties to even. A NaN stays one, where rounding would carry into the sign."""
        words = self._shaped(ir.IntegerType.get_signless(32), lanes_of(value))
        bits, sixteen = arith.bitcast(words, value), self.splat(words, 16)
        odd = arith.andi(arith.shrui(bits, sixteen), self.splat(words, 1))
        rounded = arith.shrui(arith.addi(arith.addi(bits, self.splat(words, 0x7FFF)), odd), sixteen)
        is_nan = arith.cmpf(arith.CmpFPredicate.UNO, value, value)
        return arith.select(is_nan, self.splat(words, 0x7FC0), rounded)

    # Arithmetic

    def constant(self, number: float, lanes: int = 1) -> Value:
        return self.splat(self._shaped(self.f32, lanes), float(number))

    def like(self, value: Value, number: float) -> Value:
        return self.constant(number, lanes_of(value))

    def add(self, a: Value, b: Value) -> Value:
        return arith.addf(a, b)

    def sub(self, a: Value, b: Value) -> Value:
        return arith.subf(a, b)

    def mul(self, a: Value, b: Value) -> Value:
        return arith.mulf(a, b)

    def fma(self, a: Value, b: Value, addend: Value) -> Value:
        return (math.fma if lanes_of(a) == 1 else vector.fma)(a, b, addend)

    def div(self, a: Value, b: Value) -> Value:
        return arith.divf(a, b)

    def abs(self, value: Value) -> Value:
        return math.absf(value)

    def exp(self, value: Value) -> Value:
        return math.exp(value)

    def to_float(self, index: Index) -> Value:
        word, value = ir.IntegerType.get_signless(32), self.value(index)
        return arith.sitofp(
            self.f32, value if value.type == word else arith.index_cast(word, value)
        )

    def below(self, a: Value, b: Value) -> Value:
        return arith.cmpf(arith.CmpFPredicate.OLT, a, b)

    def equal(self, a: Value, b: Value) -> Value:
        return arith.cmpf(arith.CmpFPredicate.OEQ, a, b)

    def overtakes(self, value: Value, best: Value) -> Value:
        """Whether `value` replaces a running maximum. A NaN does, and then stays."""
        return arith.ori(self.below(best, value), arith.cmpf(arith.CmpFPredicate.UNO, value, value))

    def select(self, condition: Condition, a: Value, b: Value) -> Value:
        if isinstance(condition, bool):
            return a if condition else b
        return arith.select(condition, a, b)

    def broadcast(self, scalar: Value, lanes: int) -> Value:
        return scalar if lanes == 1 else vector.broadcast(self._shaped(self.f32, lanes), scalar)

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        """Lanes of `a` followed by `b`, by number."""
        return vector.shuffle(a, b, list(picks))

    def lane(self, value: Value, number: int) -> Value:
        return value if lanes_of(value) == 1 else vector.extract(value, [], [number])

    def pack(self, scalars: Sequence[Value]) -> Value:
        if len(scalars) == 1:
            return scalars[0]
        return vector.from_elements(self._shaped(self.f32, len(scalars)), list(scalars))

    def _shaped(self, element: ir.Type, lanes: int) -> ir.Type:
        return element if lanes == 1 else ir.VectorType.get([lanes], element)

    def splat(self, kind: ir.Type, number: float) -> Value:
        def emit() -> Value:
            if not isinstance(kind, ir.VectorType):
                return arith.constant(kind, number)
            scalar = ir.FloatAttr if isinstance(number, float) else ir.IntegerAttr
            element = scalar.get(kind.element_type, number)
            return arith.constant(kind, ir.DenseElementsAttr.get_splat(kind, element))

        return self.once((kind, number), emit)


def lanes_of(value: Value) -> int:
    kind = value.type
    return int(kind.shape[0]) if isinstance(kind, ir.VectorType) else 1

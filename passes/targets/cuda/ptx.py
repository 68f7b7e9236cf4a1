"""Inline PTX for the instructions that MLIR's own ops do not reach under IREE."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, memref

from stridewise.core.dtypes import BF16, E4M3, E5M2, F16, F32, I8, U8, DType
from stridewise.core.sizes import at_most
from stridewise.passes.ir.builder import Buffer, Numbers, Value, storage_type
from stridewise.passes.ir.index import Affine, Condition, Index, bounds, static_offset
from stridewise.passes.ir.terms import Term
from stridewise.passes.targets.gpu.builder import GpuBuilder

# This kernel attribute makes ptxas limit registers so that this many workgroups fit on one SM.
RESIDENT_WORKGROUPS = "nvvm.minctasm"
# A term's op that starts with this is a PTX instruction from one f32 to another.
INSTRUCTION = "ptx:"

_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "f32": "f"}
_TYPES = {F16: "f16", BF16: "bf16", F32: "tf32", U8: "u8", I8: "s8", E4M3: "e4m3", E5M2: "e5m2"}
_LARGEST_DISPLACEMENT = 2**23 - 1
_SHARED_WINDOW = 2**18
# These descriptor bits select the 128-byte swizzle, and 1024 bytes between groups of eight lines.
_DESCRIPTOR = 1 << 62 | 1024 // 16 << 32


@dataclass(frozen=True)
class Address:
    """An address in global memory. Those that differ only in `displacement` share a register."""

    pointer: Value
    displacement: int = 0


@dataclass(frozen=True)
class SharedMatrix:
    """A wgmma operand in shared memory, from which its matrix descriptor is made.

    `squares` is the number of bytes between the squares of a transposed tile.
    """

    start: Index
    transposed: bool
    squares: int


class PtxBuilder(GpuBuilder):
    """A builder that emits inline PTX.

    It addresses shared memory by the byte. A *word* is 32 bits of any type.
    """

    loop_attributes: Mapping[str, str] = {
        "loop_annotation": "#llvm.loop_annotation<unroll = <disable = true>>"
    }

    def __init__(
        self, threads: int, workgroups: int, largest_buffer: int, numbers: Numbers
    ) -> None:
        super().__init__(threads, workgroups, largest_buffer, numbers)
        self.i32, self.i64 = (ir.IntegerType.get_signless(bits) for bits in (32, 64))
        # A coordinate that no step brings back into a tensor.
        self.far_outside = -(2**30 if self.index_type == self.i32 else 2**62)

    def asm(
        self,
        text: str,
        inputs: Sequence[ir.Value] = (),
        results: Sequence[ir.Type] = (),
        updated: Sequence[Value] = (),
        pure: bool = False,
    ) -> list[Value]:
        """Emit inline assembly, and return its results.

        `text` numbers its operands in this order: the results, as many again if they are `updated`
        in place, then the inputs.
        """
        kinds = [value.type for value in updated] or list(results)
        rules = [f"={_CONSTRAINTS[str(kind)]}" for kind in kinds]
        rules += [*map(str, range(len(updated))), *(_CONSTRAINTS[str(v.type)] for v in inputs)]
        several = len(kinds) > 1
        whole = llvm.StructType.get_literal(kinds) if several else next(iter(kinds), None)
        op = llvm.InlineAsmOp(
            whole, [*updated, *inputs], text, ",".join(rules), has_side_effects=not pure
        )
        if not several:
            return list(map(Value, op.results))
        return [Value(llvm.extractvalue(kind, op.result, [at])) for at, kind in enumerate(kinds)]

    def evaluate(
        self,
        terms: Sequence[Term],
        known: dict[Term, ir.Value],
        leaf: Callable[..., Any] | None = None,
    ) -> list[Value]:
        def special(term: Term, *args: ir.Value) -> Any:
            if not term.op.startswith(INSTRUCTION):
                return leaf(term, *args) if leaf else None
            text, given = f"{term.op.removeprefix(INSTRUCTION)} $0, $1;", Value(args[0])
            lanes = (self.lane(given, number) for number in range(given.lanes))
            return self.pack([self.asm(text, [each], [self.f32], pure=True)[0] for each in lanes])

        return super().evaluate(terms, known, special)

    # Addresses

    def settled(self, index: Index) -> Index:
        """Return `index` with its variable part computed once, however many sums it goes into."""
        if not isinstance(index, Affine):
            return index
        rest = index - index.constant
        variable: Index = self.once(
            ("settled", index.terms), lambda: self.variable(self.value(rest), *bounds(rest))
        )
        return variable + index.constant

    def assume_below(self, index: Index, count: int) -> Index:
        """Return `index` with tighter bounds, for code that runs only if 0 <= index < `count`."""
        if at_most(bounds(index)[1] + 1, count) or isinstance(index, int):
            return index
        variable: Index = self.once(
            ("below", self.value(index), count),
            lambda: self.variable(self.value(index), 0, count - 1),
        )
        return variable

    def warp(self) -> Index:
        """Return the warp's number, through a shuffle so that ptxas knows it to be uniform."""
        number = self.thread // 32
        text = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
        (shared,) = self.asm(text, [self.word(number)], [self.i32])
        return self.variable(self._as_type(shared, self.index_type), *bounds(number))

    def shared_bytes(self, count: int, alignment: int) -> Index:
        """Allocate `count` bytes of shared memory, and return the first aligned address in them."""
        start = memref.extract_aligned_pointer_as_index(self.shared(count // 4).memref)
        return (self.from_index(start, _SHARED_WINDOW) + alignment - 1) // alignment * alignment

    def locate(self, buffer: Buffer, *parts: Index) -> Address:
        """Return the address of the element whose offset is the sum of `parts`.

        Put last the part that differs most often, since addresses share the sums of leading parts.
        """
        size = buffer.dtype.itemsize
        constant = sum(map(static_offset, parts))
        near = abs(constant * size) <= _LARGEST_DISPLACEMENT
        key: tuple[object, ...] = ("pointer", buffer.memref)
        pointer = self.once(
            key,
            lambda: self._as_type(memref.extract_aligned_pointer_as_index(buffer.memref), self.i64),
        )
        offsets = [part - static_offset(part) for part in parts if not isinstance(part, int)]
        for offset in offsets if near else [*offsets, constant]:
            key += (value := self.value(offset),)
            pointer = self.once(key, partial(self._advance, pointer, value, size))
        return Address(pointer, constant * size if near else 0)

    def _advance(self, pointer: Value, elements: Value, size: int) -> Value:
        """Add `elements * size` bytes to a pointer, in one instruction.

        LLVM would widen the offset ahead of a loop, into two registers.
        """
        wide = elements.type != self.i32
        text = f"mad.{'lo.s64' if wide else 'wide.s32'} $0, $1, {size}, $2;"
        offset = self._as_type(elements, self.i64) if wide else elements
        return self.asm(text, [offset, pointer], [self.i64], pure=True)[0]

    def word(self, index: Index) -> Value:
        """Return an index as an i32 value."""
        return self._as_type(self.value(index), self.i32)

    def _as_type(self, value: ir.Value, kind: ir.Type) -> Value:
        if value.type == kind:
            return Value(value)
        among_integers = ir.IndexType.get() not in (value.type, kind)
        return Value((arith.extui if among_integers else arith.index_castui)(kind, value))

    def _shared(self, at: Index, number: int) -> tuple[str, Value]:
        """Return the text for a shared-memory address as operand `number`, and that operand."""
        constant = 0 if isinstance(at, int) else at.constant
        return f"[${number}+{constant}]", self.word(at - constant)

    # Copies

    def copy_async(self, to: Index, source: Address, valid: Condition, wanted: Condition) -> None:
        """Start a 16-byte cp.async if it is `wanted`. Unless `valid`, it writes zeros."""
        place, start = self._shared(to, 0)
        text = f"cp.async.cg.shared.global {place}, [$1+{source.displacement}], 16"
        inputs = [start, source.pointer]
        if valid is not True:
            text += ", $2"
            inputs.append(arith.xori(self._flag(valid), self._flag(True)))
        self._asm_if(wanted, f"{text};", inputs)

    def copy_part_async(self, to: Index, source: Address, nbytes: Index, wanted: Condition) -> None:
        """Start a 16-byte cp.async that reads only `nbytes`, and fills the rest with zeros."""
        place, start = self._shared(to, 0)
        text = f"cp.async.cg.shared.global {place}, [$1+{source.displacement}], 16, $2;"
        self._asm_if(wanted, text, [start, source.pointer, self.word(nbytes)])

    def _asm_if(self, condition: Condition, text: str, inputs: Sequence[Value]) -> None:
        if condition is True:
            self.asm(text, inputs)
        elif condition is not False:
            self.asm(f"@${len(inputs)} {text}", [*inputs, condition])

    def commit_copies(self) -> None:
        """Close the group of cp.async copies that this thread has started since the last."""
        self.asm("cp.async.commit_group;")

    def await_copies(self, pending: int) -> None:
        """Wait until at most `pending` of this thread's groups of copies are in flight."""
        self.asm(f"cp.async.wait_group {pending};")

    def fence_async_proxy(self) -> None:
        """Emit the fence that makes writes to shared memory visible to wgmma.

        wgmma reads through the async proxy, which does not see ordinary writes by itself.
        """
        self.asm("fence.proxy.async.shared::cta;")

    def load_shared(self, at: Index, count: int, kind: ir.Type) -> list[Value]:
        """Load `count` values of type `kind` from shared memory, in one access."""
        place, start = self._shared(at, count)
        text = f"ld.shared{_access(count, kind)} {_list(0, count)}, {place};"
        if kind.width == 8:  # No register is that narrow.
            return [Value(arith.trunci(kind, self.asm(text, [start], [self.i32])[0]))]
        return self.asm(text, [start], [kind] * count)

    def store_shared(self, at: Index, values: Sequence[Value]) -> None:
        """Store values to shared memory, in one access."""
        place, start = self._shared(at, 0)
        access = _access(len(values), values[0].type)
        self.asm(f"st.shared{access} {place}, {_list(1, len(values))};", [start, *values])

    def store_global(self, at: Address, values: Sequence[Value], valid: Condition) -> None:
        """Store values to global memory, in one access that is predicated on `valid`."""
        access = _access(len(values), values[0].type)
        if values[0].type.width == 8:
            values = [Value(arith.extui(self.i32, each)) for each in values]
        text = f"st.global{access} [$0+{at.displacement}], {_list(1, len(values))};"
        self._asm_if(valid, text, [at.pointer, *values])

    def load_matrices(self, at: Index, count: int, transposed: bool) -> list[Value]:
        """Emit ldmatrix for `count` 8x8 matrices of 16-bit elements.

        Eight lanes give the addresses of the rows of each matrix.
        """
        place, start = self._shared(at, count)
        shape = f"m8n8.x{count}{'.trans' * transposed}"
        text = f"ldmatrix.sync.aligned.{shape}.shared.b16 {_vector(0, count)}, {place};"
        return self.asm(text, [start], [self.i32] * count)

    def store_matrices(self, at: Index, words: Sequence[Value], transposed: bool) -> None:
        """Emit stmatrix, which stores one 8x8 matrix of 16-bit elements for each word."""
        place, start = self._shared(at, 0)
        shape = f"m8n8.x{len(words)}{'.trans' * transposed}"
        text = f"stmatrix.sync.aligned.{shape}.shared.b16 {place}, {_vector(1, len(words))};"
        self.asm(text, [start, *words])

    def exchange(self, value: Value, lanes_apart: int) -> Value:
        """Return the 32-bit `value` from the lane whose number is this lane's XOR `lanes_apart`."""
        # Unlike inline assembly, the intrinsic is convergent: LLVM won't copy it into branches.
        members, apart, last = (arith.constant(self.i32, n) for n in (-1, lanes_apart, 31))
        name, operands = f"llvm.nvvm.shfl.sync.bfly.{value.type}", [members, value, apart, last]
        return Value(llvm.call_intrinsic(value.type, name, operands, [], []))

    # Conversions

    def narrowed(self, values: Sequence[Value], dtype: DType) -> list[Value]:
        """Return values as `dtype` stores them: f16 and bf16 go two to a word, and bytes four."""
        if dtype.bits == 32:
            return list(values)
        if dtype.bits == 8:
            return [self._joined(values[at : at + 4]) for at in range(0, len(values), 4)]
        if len(values) == 1:
            text, half = f"cvt.rn.{_TYPES[dtype]}.f32 $0, $1;", ir.IntegerType.get_signless(16)
            return self.asm(text, values, [half], pure=True)
        text = f"cvt.rn.{_TYPES[dtype]}x2.f32 $0, $2, $1;"
        pairs = zip(values[::2], values[1::2])
        return [self.asm(text, pair, [self.i32], pure=True)[0] for pair in pairs]

    def widened(self, words: Sequence[Value], dtype: DType) -> list[Value]:
        """Return the floats that `narrowed` has put into words."""
        if dtype == F32:
            return list(words)
        half, stored = ir.IntegerType.get_signless(16), ir.Type.parse(storage_type(dtype))
        halves = words
        if words[0].type != half:
            split = (self.asm("mov.b32 {$0, $1}, $2;", [w], [half] * 2, pure=True) for w in words)
            halves = [each for pair in split for each in pair]
        return [self.widen(Value(arith.bitcast(stored, each)), dtype) for each in halves]

    def _joined(self, values: Sequence[Value]) -> Value:
        if len(values) == 1:
            return values[0]
        kind = ir.IntegerType.get_signless(8 * len(values))
        parts = (
            arith.shli(arith.extui(kind, v), self.splat(kind, 8 * n)) for n, v in enumerate(values)
        )
        return Value(reduce(arith.ori, parts))

    def paired(self, low: Value, high: Value) -> Value:
        """Pack two stored 16-bit elements into one word."""
        bits = [arith.bitcast(ir.IntegerType.get_signless(16), half) for half in (low, high)]
        return self.asm("mov.b32 $0, {$1, $2};", bits, [self.i32], pure=True)[0]

    def to_tf32(self, value: Value) -> Value:
        """Round an f32 to the nearest TF32.

        Tensor cores would truncate it, and so shrink every layer's result a little.
        """
        return self.asm("cvt.rna.tf32.f32 $0, $1;", [value], [self.i32], pure=True)[0]

    # MMAs

    def mma(
        self,
        acc: Sequence[Value],
        dtypes: Sequence[DType],
        first: Sequence[Value],
        second: Sequence[Value],
    ) -> list[Value]:
        """Emit mma.sync for 16x8 accumulators and 32 bytes of K, and return their new values."""
        k, (total, *kinds) = 32 // dtypes[0].itemsize, _mma_types(dtypes)
        operands = ", ".join(_vector(*each) for each in ((0, 4), (4, 4), (8, 2), (10, 4)))
        text = f"mma.sync.aligned.m16n8k{k}.row.col.{'.'.join([total, *kinds, total])} {operands};"
        return self.asm(text, [*first, *second, *acc], [acc[0].type] * 4)

    def undefined(self, count: int) -> list[Value]:
        """Return f32 registers that hold nothing yet."""
        return [Value(llvm.mlir_undef(self.f32))] * count

    def begin_wgmma(self, acc: Sequence[Value]) -> list[Value]:
        """Emit wgmma.fence, and return the accumulators to use after it."""
        return self.asm("wgmma.fence.sync.aligned;", updated=acc)

    def wgmma(
        self,
        acc: Sequence[Value],
        dtypes: Sequence[DType],
        first: SharedMatrix | Sequence[Value],
        second: SharedMatrix,
        adds: bool = True,
    ) -> list[Value]:
        """Start a wgmma for 64 rows and 32 bytes of K. `first` may be in registers.

        Unless it `adds`, the accumulators' old values are ignored.
        """
        k, count = 32 // dtypes[0].itemsize, len(acc)
        if isinstance(first, SharedMatrix):
            inputs = [self._descriptor(first)]
            rest = f"${2 * count}, ${2 * count + 1}, {adds:d}"
            if dtypes[0].is_float:
                rest += f", 1, 1, {first.transposed:d}, {second.transposed:d}"
        else:
            inputs, rest = list(first), f"{_vector(2 * count, 4)}, ${2 * count + 4}, {adds:d}, 1, 1"
            rest += f", {second.transposed:d}" * (dtypes[0].itemsize == 2)
        shape = f"m64n{2 * count}k{k}.{'.'.join(_mma_types(dtypes))}"
        text = f"wgmma.mma_async.sync.aligned.{shape} {_vector(0, count)}, {rest};"
        return self.asm(text, [*inputs, self._descriptor(second)], updated=acc)

    def _descriptor(self, matrix: SharedMatrix) -> Value:
        start = matrix.start // 16
        # The part that moves is widened with zeros, so it must not be negative.
        constant = static_offset(start) + min(bounds(start - static_offset(start))[0], 0)
        fields = _DESCRIPTOR | (matrix.squares // 16 if matrix.transposed else 1) << 16
        moving = self._as_type(self.value(start - constant), self.i64)
        return Value(arith.addi(moving, arith.constant(self.i64, fields + constant)))

    def commit_wgmma(self) -> None:
        """Close the group of wgmmas that were started since the last."""
        self.asm("wgmma.commit_group.sync.aligned;")

    def await_wgmma(self, pending: int, acc: Sequence[Value]) -> list[Value]:
        """Wait until at most `pending` groups of wgmmas are in flight, and then return `acc`."""
        return self.asm(f"wgmma.wait_group.sync.aligned {pending};", updated=acc)


def _mma_types(dtypes: Sequence[DType]) -> list[str]:
    """Return the names of the types of an MMA's sums, its A and its B."""
    return ["f32" if dtypes[0].is_float else "s32", *map(_TYPES.__getitem__, dtypes)]


def _vector(first: int, count: int) -> str:
    return "{" + ", ".join(f"${number}" for number in range(first, first + count)) + "}"


def _list(first: int, count: int) -> str:
    return _vector(first, count) if count > 1 else f"${first}"


def _access(count: int, kind: ir.Type) -> str:
    return f"{f'.v{count}' * (count > 1)}.b{kind.width}"

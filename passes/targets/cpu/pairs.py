"""Loads and multiplies *pairs*: two bf16 or 16-bit integers, or four bytes, moved as one f32.

On x86 without VNNI, four bytes go through `vpmaddubsw`, which saturates at 16 bits. So they do only
where the weights rule that out, and are otherwise widened. Arm's `sdot` and its kin never saturate.
Every processor gives the same exact sums.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, vector

from stridewise.core.dtypes import BF16, F32, I8, I16, I32, U8, DType, signed
from stridewise.core.targets import CpuTarget
from stridewise.passes.ir.builder import Buffer, Builder, Value
from stridewise.passes.ir.index import Index
from stridewise.passes.ir.terms import Term, operand
from stridewise.passes.ir.torch_ir import element_type

# Four bytes of -128, as one i32.
_TOP_BITS = 0x80808080 - 2**32


@dataclass(frozen=True)
class Pairs(Buffer):
    """A buffer of `element`s that is read in pairs. See `Tensor.pairing`."""

    element: DType = BF16
    members: int = 2
    # The offset of each member, or None where it is zero. With no offsets, addresses count pairs.
    halves: tuple[int | None, ...] = ()

    @classmethod
    def of(cls, buffer: Buffer, members: int, halves: Sequence[int | None]) -> "Pairs":
        """Return a buffer's elements as pairs."""
        return cls(buffer.memref, F32, 1, buffer.dtype, members, tuple(halves))


def retyped(value: ir.Value, dtype: DType) -> Value:
    """Return the bits of 32-bit lanes as f32 or i32."""
    lanes, element = Value(value).lanes, element_type(dtype)
    kind = element if lanes == 1 else ir.VectorType.get([lanes], element)
    return Value(value if value.type == kind else arith.bitcast(kind, value))


def load_pairs(b: Builder, pairs: Pairs, at: Index, lanes: int, count: Index | None) -> Value:
    """Load `lanes` consecutive pairs, or only the first `count`."""
    source = Buffer(pairs.memref, I16 if pairs.element == BF16 else pairs.element)
    members, slot = pairs.members, signed(8 if pairs.members == 4 else 16)

    def load(start: Index, each: int) -> Value:
        loaded = b.load(source, start, each * lanes, None if count is None else each * count)
        return b.convert(loaded, source.dtype, slot)

    is_whole = not pairs.halves or (pairs.halves == tuple(range(members)) and lanes == 1)
    if is_whole and members > 1:
        both = load(at if pairs.halves else members * at, members)
        words = Value(vector.bitcast(ir.VectorType.get([lanes], b.f32), both))
        return Value(vector.extract(words, [], [0])) if lanes == 1 else words
    kind = b.zero(I32, lanes).type
    parts = (
        arith.shli(arith.extui(kind, load(at + offset, 1)), b.splat(kind, number * slot.bits))
        for number, offset in enumerate(pairs.halves or [0])
        if offset is not None
    )
    return retyped(functools.reduce(arith.ori, parts), F32)


def dot(
    b: Builder,
    target: CpuTarget,
    dtypes: Sequence[DType],
    members: int,
    first: Value,
    second: Value,
    total: Value,
) -> Value:
    """Add the products of two vectors of pairs to `total`. bf16 takes denormals as zero."""
    if dtypes[0] == BF16:
        if target.architecture == "aarch64":
            return _neon("bfdot", BF16, first, second, total)
        return _instruction("vdpbf16ps", first, second, total)
    unsigned, other = (first, second) if dtypes[0] == U8 else (second, first)
    if target.has_sdot and members == 4:
        if dtypes[0] == dtypes[1]:
            return _neon("udot" if dtypes[0] == U8 else "sdot", I8, first, second, total)
        if target.has_usdot:
            return _neon("usdot", I8, unsigned, other, total)
        # With its top bit flipped, u reads as u - 128, and u * s = (u - 128) * s - (-128) * s.
        # LLVM shares each flip and each last term among the accumulators of a tile.
        tops = b.splat(total.type, _TOP_BITS)
        flipped = Value(arith.xori(retyped(unsigned, I32), tops))
        excess = _neon("sdot", I8, tops, other, b.zero(I32, total.lanes))
        return _neon("sdot", I8, flipped, other, Value(arith.subi(total, excess)))
    if target.has_vnni and (members < 4 or dtypes[0] != dtypes[1]):
        name = "{vex} " * (target.lanes < 16) + ("vpdpbusd" if members == 4 else "vpdpwssd")
        return _instruction(name, unsigned, other, total)
    if target.has_integer_dot and (members < 4 or dtypes[0] != dtypes[1]):
        # Their side effects keep them in order, or LLVM would start many products and spill them.
        def emit(text: str, rules: str, *given: Value) -> Value:
            return Value(
                llvm.InlineAsmOp(total.type, given, text, rules, has_side_effects=True).result
            )

        if members == 4:
            first = emit("vpmaddubsw $2, $1, $0", "=v,v,v", unsigned, other)
            second = b.splat(total.type, 0x10001)
        product = emit("vpmaddwd $2, $1, $0", "=v,v,m" if members == 4 else "=v,v,v", first, second)
        return emit("vpaddd $2, $0, $0", "=v,0,v", total, product)
    given = [operand(n, I32) for n in range(3)]
    products = (
        _member(given[0], n, members, dtypes[0]) * _member(given[1], n, members, dtypes[1])
        for n in range(members)
    )
    known = dict(zip(given, (retyped(each, I32) for each in (first, second, total))))
    return b.evaluate([sum(products, given[2])], known)[0]


def _instruction(name: str, first: Value, second: Value, total: Value) -> Value:
    op = llvm.InlineAsmOp(total.type, [total, first, second], f"{name} $3, $2, $0", "=v,0,v,v")
    return Value(op.result)


def _neon(name: str, member: DType, first: Value, second: Value, total: Value) -> Value:
    """Emit one of NEON's dot products, as an intrinsic so that LLVM can schedule and share it."""
    kind = ir.VectorType.get([128 // member.bits], element_type(member))
    given = [total, *(llvm.bitcast(kind, each) for each in (first, second))]
    return Value(llvm.call_intrinsic(total.type, f"llvm.aarch64.neon.{name}", given, [], []))


def _member(word: Term, number: int, members: int, dtype: DType) -> Term:
    bits = 8 if members == 4 else 16
    if (bits, dtype) == (8, U8):
        return word >> 8 * number & 0xFF
    return word << 32 - bits * (number + 1) >> 32 - bits

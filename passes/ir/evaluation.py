"""Emits terms as MLIR ops, on scalars and on vectors alike."""

from collections.abc import Callable, Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, math, vector

from stridewise.core.dtypes import BOOL, F16, F32, FP8_TYPES, I32, I64, U8, DType
from stridewise.passes.ir import fp8
from stridewise.passes.ir.terms import Term, operand, rewritten, unrounded, walk, where
from stridewise.passes.ir.torch_ir import element_type

# This table and the next have three columns: floats, signed integers, and unsigned ones and bools.
_ARITHMETIC = {
    "add": (arith.addf, arith.addi, arith.addi),
    "sub": (arith.subf, arith.subi, arith.subi),
    "mul": (arith.mulf, arith.muli, arith.muli),
    "div": (arith.divf, arith.divsi, arith.divui),
    "rem": (arith.remf, arith.remsi, arith.remui),
    "shr": (None, arith.shrsi, arith.shrui),
}
_COMPARISONS = {"lt": "OLT slt ult", "le": "OLE sle ule", "eq": "OEQ eq eq", "ne": "UNE ne ne"}
_OTHERS: dict[str, Callable[..., ir.Value]] = {
    "and": arith.andi,
    "or": arith.ori,
    "xor": arith.xori,
    "shl": arith.shli,
    "shr_unsigned": arith.shrui,
    "select": arith.select,
    "neg": arith.negf,
    "abs": math.absf,
    "rough_exp": math.exp,
}


def evaluate(
    terms: Sequence[Term], known: dict[Term, ir.Value], special: Callable[..., ir.Value | None]
) -> list[ir.Value]:
    """Emit the ops that compute `terms`, and return their values.

    `special` gets each term and its arguments' values first. It emits those that need context, such
    as loads, and returns None for the others.

    What is emitted joins `known`. A scalar beside a vector is broadcast.
    """
    for term in walk(terms, known.__contains__):
        if term not in known:
            args = [known[arg] for arg in term.args]
            lanes = max(map(lanes_of, args), default=1)
            args = [with_lanes(arg, lanes) for arg in args]
            value = special(term, *args)
            known[term] = _emit(term, args, lanes) if value is None else value
    return [known[term] for term in terms]


def lanes_of(value: ir.Value) -> int:
    """Return the length of a vector value, or 1 for a scalar."""
    return int(value.type.shape[0]) if isinstance(value.type, ir.VectorType) else 1


def with_lanes(value: ir.Value, lanes: int) -> ir.Value:
    """Broadcast a scalar to so many lanes. A value that has them is returned as it is."""
    if lanes_of(value) == lanes:
        return value
    return vector.broadcast(ir.VectorType.get([lanes], value.type), value)


def as_stored(terms: Sequence[Term]) -> list[Term]:
    """Rewrite result terms for a kernel on flat memory.

    Bools are loaded and stored as bytes, and a final rounding is left to the store.
    """

    def from_byte(t: Term) -> Term:
        is_flag = t.op in ("operand", "fetch", "previous") and t.dtype == BOOL
        return Term(t.op, U8, t.args, t.number).to(BOOL) if is_flag else t

    return [t.to(U8) if t.dtype == BOOL else unrounded(t) for t in rewritten(terms, from_byte)]


def _emit(term: Term, args: list[ir.Value], lanes: int) -> ir.Value:
    op, kind = term.op, _register(term.dtype.widened, lanes)
    if op == "constant":
        return arith.constant(kind, term.number - 256 * (term.dtype == U8 and term.number > 127))
    source = term.args[0].dtype
    column = 0 if source.is_float else 1 if source.kind == "i" else 2
    if op == "cast":
        return _cast(args[0], source.widened, term.dtype, lanes)
    if source == U8 and op in ("div", "rem", "shr"):
        # IREE's SPIR-V has no unsigned ops on bytes.
        wide = [_cast(arg, source, I32, lanes) for arg in args]
        return _cast(_emit(Term(op, I32, (operand(0, I32),)), wide, lanes), I32, source, lanes)
    if column == 1 and op in ("div", "rem"):
        # IREE makes the op unsigned where it knows the sign, and then cannot lower it to SPIR-V.
        # Adding a zero that IREE cannot see through hides the sign. Later compilers remove it.
        one = with_lanes(arith.constant(element_type(source), 1), lanes)
        args[0] = arith.addi(args[0], arith.shrsi(math.absi(arith.andi(args[0], one)), one))
    if op == "rough_reciprocal":
        return applied(1 / (given := operand(0, source)), given, args[0])
    if op == "bitcast":
        return arith.bitcast(kind, args[0])
    if op in _COMPARISONS:
        predicate = _COMPARISONS[op].split()[column]
        if source.is_float:
            return arith.cmpf(arith.CmpFPredicate[predicate], *args)
        return arith.cmpi(arith.CmpIPredicate[predicate], *args)
    emit: Any = (
        _ARITHMETIC[op][column] if op in _ARITHMETIC else _OTHERS.get(op) or getattr(math, op)
    )
    return emit(*args)


def _register(dtype: DType, lanes: int) -> ir.Type:
    return element_type(dtype) if lanes == 1 else ir.VectorType.get([lanes], element_type(dtype))


def _cast(value: ir.Value, source: DType, dtype: DType, lanes: int) -> ir.Value:
    """Emit a conversion to `dtype`. An f16 or bf16 result is rounded, but stays in f32."""
    if source == dtype:
        return value
    kind, given = _register(dtype.widened, lanes), Term("operand", source)
    if dtype == BOOL:
        return applied(given.ne(0), given, value)
    if dtype.widened != dtype:
        value, given = _cast(value, source, F32, lanes), Term("operand", F32)
        if dtype == F16:
            return arith.extf(kind, arith.truncf(_register(dtype, lanes), value))
        if dtype in FP8_TYPES:
            return applied(fp8.decoded(fp8.encoded(given, dtype), dtype), given, value)
        bits = given.bits_as(I32)
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) & -(2**16)
        return applied(where(given.is_nan(), given, nearest.bits_as(F32)), given, value)
    widens = element_type(dtype).width > element_type(source).width
    signed = source.kind == "i"
    if source.is_float and dtype.is_float:
        return (arith.extf if widens else arith.truncf)(kind, value)
    if source.is_float:
        whole = I64 if dtype == I64 else I32
        return _cast(arith.fptosi(_register(whole, lanes), value), whole, dtype, lanes)
    if dtype.is_float:
        return (arith.sitofp if signed else arith.uitofp)(kind, value)
    if widens:
        return (arith.extsi if signed else arith.extui)(kind, value)
    return value if value.type == kind else arith.trunci(kind, value)


def applied(formula: Term, given: Term, value: ir.Value) -> ir.Value:
    """Emit `formula`, with `value` in place of its subterm `given`."""
    return evaluate([formula], {given: value}, lambda *_: None)[0]

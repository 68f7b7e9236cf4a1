"""Translates an elementwise op of the torch dialect into a term."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from iree.compiler import ir

from stridewise.core.dtypes import BOOL, I32, DType
from stridewise.core.sizes import Size, example
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.terms import LOSSLESS, Term, constant
from stridewise.passes.kernels.elementwise.formulas import FORMULAS, PREDICATES
from stridewise.passes.signatures.tensors import dtype_name, torch_dtype

CASTS = ("aten._to_copy", "aten.to.dtype", "prims.convert_element_type")
# This op rounds an f32 below 2 ** 22 to an integer, ties to even, and adds its second operand. The
# sum has to fit its result's dtype.
NEAREST = "stridewise.nearest"
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
# For ops that take a condition, this is the operand that stays a bool.
_CONDITIONS = {"where": 0, "masked_fill": 1}

Reader = Callable[[ir.Value], Term]


def stem_of(name: str) -> str:
    """Return `add` for `aten.add.Tensor`, and an empty string for an op that is not ATen's."""
    return name.split(".")[1] if name.startswith("aten.") else ""


def is_elementwise(op: ir.Operation) -> bool:
    """Return whether `term_of` can translate this op: a cast, or an op that has a formula."""
    name = torch_ir.name_of(op)
    if (name not in (*CASTS, NEAREST) and stem_of(name) not in FORMULAS) or len(op.results) != 1:
        return False
    with suppress(torch_ir.NotConstantError):
        arguments_of(op)
        return torch_ir.is_tensor(op.result)
    return False


def arguments_of(op: ir.Operation) -> list[Any]:
    """Return an elementwise op's arguments: tensors as MLIR values, and constants as Python's."""
    operands = list(op.operands)[: 1 if torch_ir.name_of(op) in CASTS else None]
    return list(map(torch_ir.tensor_or_constant, operands))


def term_of(op: ir.Operation, read: Reader) -> Term:
    """Return the term for one element of an op's result. `read` gives that of each operand."""
    stem, dtype = stem_of(name := torch_ir.name_of(op)), torch_ir.dtype_of(op.result)
    given = arguments_of(op)
    if name in CASTS:
        source = read(given[0]) if isinstance(given[0], ir.Value) else constant(given[0], dtype)
        return source.to(dtype)
    if name == NEAREST:
        whole = (read(given[0]) + _ROUNDER).bits_as(I32) + (given[1] - _ROUNDER_BITS)
        return whole if dtype == I32 else Term("cast", dtype, [whole], LOSSLESS)
    common = _promoted(given) if stem in PREDICATES else dtype.widened

    def converted(place: int, value: Any) -> Any:
        wanted = BOOL if _CONDITIONS.get(stem) == place else common
        if isinstance(value, ir.Value):
            known = scalar_in(value)
            return (read(value) if known is None else known).to(wanted).widened()
        is_number = isinstance(value, int | float | Size | Term)
        return constant(value, wanted).widened() if is_number else value

    return FORMULAS[stem](*itertools.starmap(converted, enumerate(given))).to(dtype)


def scalar_in(value: ir.Value) -> Term | None:
    """Return the constant that a tensor holds, if torch made it from a number, as for `where`."""
    if op := torch_ir.producer(torch_ir.without_views(value), "aten.scalar_tensor"):
        with suppress(torch_ir.NotConstantError):
            return constant(torch_ir.constant_of(op.operands[0]), torch_ir.dtype_of(value))
    return None


def _promoted(given: Sequence[Any]) -> DType:
    def fake(value: Any) -> Any:
        if not isinstance(value, ir.Value):
            return 1.0 if isinstance(value, Term) else example(value)
        shape, dtype = torch_ir.type_of(value)
        return torch.empty([1] * len(shape), dtype=torch_dtype(dtype), device="meta")

    return dtype_name(torch.result_type(fake(given[0]), fake(given[-1])))

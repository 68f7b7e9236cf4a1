"""Checks for the verifiers of our ops. Each op has a `verify` method, as in MLIR."""

from collections.abc import Sequence

from stridewise.core.dtypes import DType
from stridewise.core.sizes import is_static
from stridewise.errors import InvalidValueError
from stridewise.passes.ir.terms import Term, walk


class InvalidOpError(InvalidValueError):
    """One of our ops has operands, results or attributes that do not fit together."""


def expect(condition: object, complaint: str) -> None:
    """Fail the verification of an op unless `condition` holds."""
    if not condition:
        raise InvalidOpError(complaint)


def expect_equal(found: Sequence[int], wanted: Sequence[int], subject: str) -> None:
    """Check that two shapes are equal. Dynamic sizes pass, since equal ones may differ in form."""
    agree = all(a == b or not is_static(a, b) for a, b in zip(found, wanted))
    expect(agree and len(found) == len(wanted), f"{subject} must be {wanted}, not {found}")


def expect_broadcast(shape: Sequence[int], whole: Sequence[int]) -> None:
    """Check that a shape has the rank of `whole`, and either its size or 1 along each axis."""
    expect(len(shape) == len(whole), f"a tensor of shape {shape} must have rank {len(whole)}")
    wanted = tuple(1 if size == 1 else full for size, full in zip(shape, whole))
    expect_equal(shape, wanted, "the shape of a tensor that is broadcast")


def expect_operands(terms: Sequence[Term], dtypes: Sequence[DType]) -> None:
    """Check that terms read only operands that exist, and read each in its own dtype."""
    for term in (each for each in walk(terms) if each.op in ("operand", "fetch")):
        complaint = f"its term reads operand {term.number} as {term.dtype}, and there is none such"
        expect(term.number in range(len(dtypes)) and dtypes[term.number] == term.dtype, complaint)

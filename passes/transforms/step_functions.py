"""Finds whether a tensor feeds a step function, where a rounding error changes the answer."""

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.kernels.elementwise.reading import stem_of

_ROUNDING = {"floor", "ceil", "trunc", "round", "sign", "floor_divide", "fmod", "remainder"}
# A GEMM rounds again, so the search need not go past one.
_GEMMS = {"convolution", "convolution_backward", "conv1d", "conv2d", "conv3d", "mm", "bmm", "addmm"}
# Their indices only steer gradients, between values that are equal but for rounding.
_POOLS = {"max_pool2d_with_indices", "max_pool3d_with_indices"}


def reaches_a_step(value: ir.Value) -> bool:
    """Return whether a step function reads this value, with no GEMM in between.

    A step is a comparison, a rounding, or anything else that gives integers, such as a cast or
    argmax.
    """
    waiting, seen = [value], set()
    while waiting:
        for op in (use.owner.operation for use in waiting.pop().uses):
            if op in seen or stem_of(torch_ir.name_of(op)) in _GEMMS:
                continue
            seen.add(op)
            if is_step(op):
                return True
            waiting += _results_read(op)
    return False


def is_step(op: ir.Operation) -> bool:
    """Return whether an op compares, rounds, or gives integers in some other way."""
    name = torch_ir.name_of(op)
    has_rounding_mode = name.endswith("_mode") and not torch_ir.is_none(op.operands[-1])
    return (
        stem_of(name) in _ROUNDING
        or has_rounding_mode
        or any(map(_holds_integers, _results_read(op)))
    )


def _results_read(op: ir.Operation) -> list[ir.Value]:
    results = list(op.results)[: 1 if stem_of(torch_ir.name_of(op)) in _POOLS else None]
    return [each for each in results if any(each.uses)]


def _holds_integers(value: ir.Value) -> bool:
    return torch_ir.is_tensor(value) and not torch_ir.dtype_of(value).is_float

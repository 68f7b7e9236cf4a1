"""Whether a tensor feeds a step function, which turns a rounding error into another answer."""

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.ops.elementwise.reading import stem_of

_ROUNDING = {"floor", "ceil", "trunc", "round", "sign", "floor_divide", "fmod", "remainder"}
# These round again, so a search need not go past them.
_PRODUCTS = {
    "convolution",
    "convolution_backward",
    "conv1d",
    "conv2d",
    "conv3d",
    "mm",
    "bmm",
    "addmm",
}
# Their indices only steer gradients, between values that are equal but for rounding.
_POOLS = {"max_pool2d_with_indices", "max_pool3d_with_indices"}


def reaches_a_step(value: ir.Value) -> bool:
    """A comparison, a rounding, or anything else that gives integers, such as a cast or argmax."""
    waiting, seen = [value], set()
    while waiting:
        for op in (use.owner.operation for use in waiting.pop().uses):
            stem = stem_of(name := torch_ir.name_of(op))
            if op in seen or stem in _PRODUCTS:
                continue
            seen.add(op)
            results = list(op.results)[: 1 if stem in _POOLS else None]
            read = [each for each in results if any(each.uses)]
            if stem in _ROUNDING or _has_a_rounding_mode(name, op) or any(map(_is_whole, read)):
                return True
            waiting += read
    return False


def _has_a_rounding_mode(name: str, op: ir.Operation) -> bool:
    return name.endswith("_mode") and not torch_ir.is_none(op.operands[-1])


def _is_whole(value: ir.Value) -> bool:
    return torch_ir.is_tensor(value) and "float" not in torch_ir.dtype_of(value)

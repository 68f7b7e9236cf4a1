"""Scales, biases, residuals and activations join the product that they follow."""

import math
from contextlib import suppress
from dataclasses import replace

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.ops.base import read_kernel_op
from stridewise.passes.ops.products.op import ConvOp, MatmulOp, ProductOp
from stridewise.passes.signatures.permutation import Permutation
from stridewise.passes.transforms.base import Compilation, Pass

# An op's name and the values of its other operands.
_ACTIVATIONS = {
    ("aten.relu",): "relu",
    ("aten.relu6",): "relu6",
    ("aten.hardtanh", 0, 6): "relu6",
    ("aten.clamp", 0, 6): "relu6",
    ("aten.sigmoid",): "sigmoid",
    ("aten.silu",): "silu",
    ("aten.gelu", "none"): "gelu",
    ("aten.gelu", "tanh"): "gelu_tanh",
    ("aten.hardswish",): "hardswish",
}
_BINARY = {("aten.add.Tensor", 1): "add", ("aten.mul.Tensor",): "mul"}
_STEPS = {str(key[0]) for key in (*_ACTIVATIONS, *_BINARY)}
_VIEWS = ("aten.view", "aten.reshape", "aten._unsafe_view")
_CONVERT = "aten.to.dtype"
# Every step is unrolled over a register tile.
_MOST_STEPS = 6


class FuseEpilogues(Pass):
    """Runs once layouts are settled, so that a view between two ops changes nothing in memory."""

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        for op in torch_ir.find(module, ConvOp.name, MatmulOp.name):
            product = read_kernel_op(op)
            assert isinstance(product, ProductOp)
            if not (isinstance(product, ConvOp) and product.computes == "filter"):
                _fuse(op, product)
        torch_ir.erase_dead_ops(module)


def _fuse(op: ir.Operation, product: ProductOp) -> None:
    """Epilogues work in f32, so steps between a widening and the narrowing back fuse too."""
    value, dtype, best = op.result, torch_ir.dtype_of(op.result), None
    while len(product.epilogue) <= _MOST_STEPS:
        user = torch_ir.only_user(value, *_VIEWS, *_STEPS, _CONVERT)
        if user is None or not torch_ir.holds_floats(user.result):
            break
        if torch_ir.name_of(user) in _STEPS:
            with torch_ir.before(user):
                longer = _with_step(product, value, user)
            if longer is None:
                break
            product = longer
        value = user.result
        if torch_ir.dtype_of(value) == dtype and torch_ir.name_of(user) not in _VIEWS:
            best = user, product
        elif torch_ir.dtype_of(value) not in (dtype, "float32"):
            break
    if best:
        last, product = best
        with torch_ir.before(last, op.location):
            torch_ir.replace(last, torch_ir.view(product.emit(), torch_ir.shape_of(last.result)))


def _with_step(product: ProductOp, value: ir.Value, user: ir.Operation) -> ProductOp | None:
    name, others = torch_ir.name_of(user), [v for v in user.operands if v != value]
    with suppress(torch_ir.NotConstantError):
        if step := _ACTIVATIONS.get((name, *map(torch_ir.constant_of, others))):
            return replace(product, epilogue=(*product.epilogue, step))
    with suppress(torch_ir.NotConstantError):
        step = _BINARY.get((name, *map(torch_ir.constant_of, others[1:])))
        if step and (extra := _as_extra(product, others[0], torch_ir.shape_of(value))):
            return replace(
                product,
                operands=(*product.operands, extra),
                layouts=(*product.layouts, product.layouts[-1]),
                epilogue=(*product.epilogue, step),
            )
    return None


def _as_extra(product: ProductOp, other: ir.Value, seen_as: tuple[int, ...]) -> ir.Value | None:
    """`other`, which broadcasts to the view `seen_as` of the result, in the result's own axes."""
    if not torch_ir.holds_floats(other) or len(torch_ir.shape_of(other)) > len(seen_as):
        return None
    shape, stored = torch_ir.shape_of(other), product.layouts[-1](product.shape)
    shape = (1,) * (len(seen_as) - len(shape)) + shape
    if any(size not in (1, whole) for size, whole in zip(shape, seen_as)):
        return None
    if shape == seen_as:
        return torch_ir.view(other, stored)
    varying = {axis for axis, size in zip(_axes(seen_as), shape) if size != 1}
    sizes = [size if (size, stride) in varying else 1 for size, stride in _axes(stored)]
    return torch_ir.view(other, sizes) if math.prod(sizes) == math.prod(shape) else None


def _axes(shape: tuple[int, ...]) -> list[tuple[int, int]]:
    """Views share an axis if they agree on its size and stride."""
    return list(zip(shape, Permutation.identity(len(shape)).strides(shape)))

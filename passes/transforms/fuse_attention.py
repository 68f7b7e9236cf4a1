"""Two batched products with a softmax between them become `stridewise.attention`."""

import math
from contextlib import suppress
from typing import Any

from iree.compiler import ir

from stridewise.passes.backends.base import Backend
from stridewise.passes.ir import torch_ir
from stridewise.passes.ops.attention import AttentionOp
from stridewise.passes.signatures.permutation import Permutation
from stridewise.passes.transforms.base import Compilation, Pass

# Fewer queries leave most of a vector idle. With deeper heads, the scores are the small part.
_LEAST_QUERIES, _MOST_DEPTH = 8, 256
_SCALINGS = {"aten.mul.Scalar": 1, "aten.div.Scalar": -1}


class FuseAttention(Pass):
    """It matches what `scaled_dot_product_attention` decomposes into, and the same written out.

    Where something else reads the scores or the weights, as a backward pass does, they stay. So
    do they where the backend has no kernel for them.
    """

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        for op in torch_ir.find(module, "aten.bmm"):
            with suppress(_NoMatchError, torch_ir.NotConstantError), torch_ir.before(op):
                _rewrite(op, compilation.backend)
        torch_ir.erase_dead_ops(module)


class _NoMatchError(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _NoMatchError


class _Walk:
    """Goes from a value back through the ops that made it, and collects them and their scale."""

    def __init__(self, value: ir.Value) -> None:
        self.value, self.scale = value, 1.0
        self.passed: list[ir.Operation] = []

    def take(self, name: str, operand: int = 0) -> ir.Operation | None:
        if op := torch_ir.producer(self.value, name):
            self.passed.append(op)
            self.value = op.operands[operand]
        return op

    def expect(self, name: str) -> ir.Operation:
        op = self.take(name)
        _require(op)
        return op

    def skip(self, *, scalings: bool) -> None:
        """Passes aliases, and views that only regroup the batch axes."""
        while not isinstance(self.value.owner, ir.Block):
            op = self.value.owner.operation
            name = torch_ir.name_of(op)
            if scalings and name in _SCALINGS and (factor := torch_ir.constant_of(op.operands[1])):
                _require(op.operands[0].type == op.result.type)
                self.scale *= factor ** _SCALINGS[name]
            elif not _keeps_matrices(op):
                return
            self.take(name)


def _keeps_matrices(op: ir.Operation) -> bool:
    if order := torch_ir.reordering(op):
        return order == Permutation.identity(len(order))
    return (
        torch_ir.name_of(op) == "aten.view"
        and torch_ir.is_tensor(op.operands[0])
        and torch_ir.shape_of(op.operands[0])[-2:] == torch_ir.shape_of(op.result)[-2:]
    )


def _rewrite(second: ir.Operation, backend: Backend[Any]) -> None:
    _require(all(map(torch_ir.holds_floats, (*second.operands, second.result))))
    walk = _Walk(second.operands[0])
    walk.skip(scalings=False)
    guard = walk.take("aten.where.self", operand=2)
    softmax = walk.expect("aten._softmax")
    shape = torch_ir.shape_of(softmax.result)
    _require(torch_ir.constant_of(softmax.operands[1]) in (-1, len(shape) - 1))
    if guard:
        walk.passed += _ops_that_zero_empty_rows(guard, walk.value)
    masks = []
    if added := walk.take("aten.add.Tensor"):
        _require(torch_ir.constant_of(added.operands[2]) == 1)
        _require(added.operands[0].type == added.result.type)
        masks = [added.operands[1]]
    walk.skip(scalings=True)
    first = walk.expect("aten.bmm")
    within = {second, *walk.passed}
    _require(all(use.owner.operation in within for op in walk.passed for use in op.result.uses))

    tensors = (*first.operands, second.operands[1], *masks)
    _require(all(map(torch_ir.holds_floats, tensors)))
    _require(
        {torch_ir.dtype_of(tensor) for tensor in tensors} == {torch_ir.dtype_of(second.result)}
    )
    batch, queries = shape[:-2], shape[-2]
    depths = torch_ir.shape_of(tensors[0])[-1], torch_ir.shape_of(second.result)[-1]
    _require(queries >= _LEAST_QUERIES and max(depths) <= _MOST_DEPTH)

    sources = [_Walk(tensor) for tensor in tensors[:3]]
    for source, scalings in zip(sources, (True, True, False)):
        source.skip(scalings=scalings)
    operands = [torch_ir.view(s.value, batch + torch_ir.shape_of(s.value)[-2:]) for s in sources]
    operands += [torch_ir.with_rank(mask, len(shape)) for mask in masks]
    fused = AttentionOp(
        operands=tuple(operands),
        layouts=(Permutation.identity(len(shape)),) * (len(operands) + 1),
        shape=(*batch, queries, depths[1]),
        scale=math.prod(each.scale for each in (walk, *sources)),
        safe=int(guard is not None),
    )
    _require(any(backend.serving(fused.problem())))
    result = fused.emit()
    # A view there and back would stand in the way of the result's layout.
    regrouped = torch_ir.only_user(second.result, "aten.view")
    last = regrouped if regrouped and regrouped.result.type == result.type else second
    last.result.replace_all_uses_with(torch_ir.view(result, torch_ir.shape_of(last.result)))


def _ops_that_zero_empty_rows(guard: ir.Operation, scores: ir.Value) -> list[ir.Operation]:
    """`guard` has to be torch's: where(all(scores == -inf), 0, weights)."""
    empty, zeros = _Walk(guard.operands[0]), _Walk(guard.operands[1])
    # Release 0.1.0 exported all(x) as not any(not x).
    negated = empty.take("aten.logical_not")
    along = empty.expect("aten.any.dim" if negated else "aten.all.dim")
    _require(not negated or empty.take("aten.logical_not"))
    equal = empty.expect("aten.eq.Scalar")
    filled = zeros.expect("aten.full_like")
    settings = (*list(along.operands)[1:], equal.operands[1], filled.operands[1])
    axis, *others = map(torch_ir.constant_of, settings)
    _require(axis in (-1, len(torch_ir.shape_of(scores)) - 1) and others == [True, -math.inf, 0])
    _require(empty.value == scores and guard.result.type == scores.type)
    return [*empty.passed, *zeros.passed]

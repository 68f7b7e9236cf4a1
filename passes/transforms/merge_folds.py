"""Merge reductions over the same groups, where one reads the other or both read one tensor."""

from collections.abc import Iterator
from dataclasses import replace

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.terms import substituted, walk
from stridewise.passes.ir.torch_ir import shape_of
from stridewise.passes.kernels.maps.op import Operands
from stridewise.passes.kernels.op import KERNEL_OPS
from stridewise.passes.kernels.reduction.op import ReductionOp
from stridewise.passes.kernels.reduction.problem import SCANS
from stridewise.passes.transforms.rewriting import Context, Rewriting, Rules, require

# A reduction in chunks binds its partial results too, and CUDA and HIP bind at most 16 tensors.
_MOST_TENSORS, _MOST_TERMS = 12, 160
rules = Rules()


class MergeFolds(Rewriting):
    """Makes one kernel of a softmax, a norm or a cross-entropy that is written in plain ops."""

    rules, is_optional = rules, True


@rules(ReductionOp.name, context=True)
def _merge(context: Context, op: ir.Operation, *_: object) -> None:
    require(any(any(result.uses) for result in op.results))
    require(context.constants.isdisjoint(op.results))
    for earlier in _related(op):
        if context.constants.isdisjoint(earlier.results) and _merged(earlier, op):
            return


def _related(op: ir.Operation) -> Iterator[ir.Operation]:
    """Yield the earlier reductions that make an operand, or that read one of full size too."""
    shape = ReductionOp.read(op).shape
    for value in op.operands:
        if maker := torch_ir.producer(torch_ir.without_views(value), ReductionOp.name):
            yield maker
    for value in (each for each in op.operands if shape_of(each) == shape):
        users = [use.owner.operation for use in value.uses]
        folds = (user for user in users if torch_ir.name_of(user) == ReductionOp.name)
        yield from (fold for fold in folds if fold.is_before_in_block(op))


def _merged(earlier: ir.Operation, later: ir.Operation) -> bool:
    """Replace two reductions by one, at the place of the earlier, and return whether it could."""
    first, second = map(ReductionOp.read, (earlier, later))
    if (first.shape, first.spans) != (second.shape, second.spans):
        return False
    if any(term.op in SCANS for term in walk((*first.terms, *second.terms))):
        return False
    tensors, made = Operands(), dict(zip(earlier.results, first.terms))
    tensors.values = list(first.operands)
    changes = {}
    for term in (each for each in walk(second.terms) if each.op == "operand"):
        source = torch_ir.without_views(value := second.operands[term.number])
        is_inner = source in made and shape_of(source) == shape_of(value)
        changes[term] = made[source] if is_inner else tensors.read(value)
    needed = torch_ir.needed_after(tensors.values, earlier)
    if any(torch_ir.name_of(each) in KERNEL_OPS for each in needed):
        return False
    kept = {value: term for value, term in made.items() if _is_read_beside(value, later)}
    kept |= zip(later.results, substituted(second.terms, changes))
    if len(tensors.values) + len(kept) > _MOST_TENSORS or len(walk(kept.values())) > _MOST_TERMS:
        return False
    torch_ir.hoist(tensors.values, earlier)
    terms, shapes = tuple(kept.values()), tuple(map(shape_of, kept))
    merged = replace(first, operands=tuple(tensors.values), terms=terms, results=shapes)
    with torch_ir.before(earlier):
        for old, new in zip(kept, merged.emit_all()):
            old.replace_all_uses_with(new)
    for op in later, earlier:
        torch_ir.erase_with_readers(op)
    return True


def _is_read_beside(value: ir.Value, op: ir.Operation) -> bool:
    users = (use.owner.operation for use in value.uses)
    return any(
        _is_read_beside(user.result, op) if torch_ir.name_of(user) == "aten.view" else user != op
        for user in users
    )

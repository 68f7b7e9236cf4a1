"""Gives the ops in each of IREE's kernels one order of loops, for SPIR-V.

IREE moves a reduced axis to the end of the reduction's loops, but not of those of an op that it
fuses behind it. Its SPIR-V backend distributes the loops of both to threads by position, so that
threads read results which others have yet to write. A softmax over channels is such a pair.
"""

from iree.compiler import ir

from stridewise.passes.ir.modules import descendants

_GENERIC = "linalg.generic"


def match_loop_orders(module: ir.Module) -> None:
    """Reorder the loops of each all-parallel `linalg.generic` to match those of its producer."""
    with module.context:
        for op in descendants(module.operation, _GENERIC):
            if "reduction" not in str(op.attributes["iterator_types"]):
                _follow_producer(op)


def _follow_producer(op: ir.Operation) -> None:
    for operand, own in zip(op.operands, _maps(op)):
        if getattr(operand.owner, "name", None) != _GENERIC:
            continue
        producer = operand.owner.operation
        written = _maps(producer)[ir.OpResult(operand).result_number - len(producer.results)]
        pairs = sorted(
            (theirs.position, ours.position)
            for theirs, ours in zip(written.results, own.results)
            if isinstance(theirs, ir.AffineDimExpr) and isinstance(ours, ir.AffineDimExpr)
        )
        shared = [loop for _, loop in pairs]
        order = list(dict.fromkeys([*shared, *range(own.n_dims)]))
        if order != sorted(order):
            _interchange(op, order)
        return


def _maps(op: ir.Operation) -> list[ir.AffineMap]:
    return [attribute.value for attribute in op.attributes["indexing_maps"]]


def _interchange(op: ir.Operation, order: list[int]) -> None:
    """Permute the loops of a `linalg.generic`. `order` lists the present ones, outermost first."""
    places = [order.index(loop) for loop in range(len(order))]
    renaming = ir.AffineMap.get_permutation(places)
    maps = (
        ir.AffineMap.get(len(order), 0, [index.compose(renaming) for index in each.results])
        for each in _maps(op)
    )
    op.attributes["indexing_maps"] = ir.ArrayAttr.get(list(map(ir.AffineMapAttr.get, maps)))
    for index in descendants(op, "linalg.index"):
        loop = index.attributes["dim"]
        index.attributes["dim"] = ir.IntegerAttr.get(loop.type, places[loop.value])

"""Finds, before any tracing, every node of a graph that we do not take."""

from collections.abc import Iterator, Set

from stridewise.errors import UnsupportedError
from stridewise.passes.frontend.onnx.element_types import dtype_of
from stridewise.passes.frontend.onnx.known import DEPENDS_ON_DATA, FOLDED
from stridewise.passes.frontend.onnx.module import NIBBLES, Graph, is_known
from stridewise.passes.frontend.onnx.table import OPERATORS, Node


def refusals(
    graph: Graph, outer: Set[str] = frozenset(), outer_narrow: Set[str] = frozenset()
) -> Iterator[tuple[Node, str]]:
    """Yield each such node with the reason. `outer` names the known values of enclosing graphs."""
    known = {"", *outer, *(name for name, array in graph.constants.items() if is_known(array))}
    narrow = {*outer_narrow, *(n for n, a in graph.constants.items() if a.dtype.name in NIBBLES)}
    for node in graph.nodes:
        # They are widened to bytes, at which any other operator would saturate or wrap.
        misreads = not narrow.isdisjoint(node.inputs) and not node.op.endswith("DequantizeLinear")
        if reason := _reason(node, known) or misreads * "only DequantizeLinear takes 4-bit types":
            yield node, reason
        for branch in node.attributes.values() if node.op == "If" else ():
            yield from refusals(branch, known, narrow)
        # What a refused node or a branch gives may be known, so its readers get no blame.
        is_folded = node.op in FOLDED and known.issuperset(
            node.inputs[: 1 if node.op == "CastLike" else None]
        )
        if reason or is_folded or node.op in ("Shape", "Size", "If"):
            known.update(node.outputs)


def deciding_inputs(node: Node) -> dict[str, str]:
    """Return the values that decide a node's shapes, by the names of its function's parameters."""
    if node.op == "If":
        return {"condition": node.inputs[0]}
    if not (entry := OPERATORS.get(node.op)):
        return {}
    given = entry.bound(node, [name or None for name in node.inputs]).arguments
    return {
        name: given[name]
        for name in entry.deciding
        if given.get(name) and name not in node.attributes
    }


def _reason(node: Node, known: Set[str]) -> str | None:
    if node.op not in OPERATORS and node.op not in ("Shape", "Size", "If"):
        return "the operator is not supported"
    try:
        deciding = deciding_inputs(node)
        if node.op == "Cast":
            dtype_of(node.attributes["to"])
    except TypeError as error:
        return f"it has an input or an attribute that is not supported ({error})"
    except UnsupportedError as error:
        return str(error)
    unknown = (name for name, value in deciding.items() if value not in known)
    return next(map(DEPENDS_ON_DATA.format, unknown), None)

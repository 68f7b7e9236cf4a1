"""Sizes that depend on the data, which torch calls unbacked.

Each becomes a *count*: the graph computes it as a tensor, and takes it back as a dynamic size. So
`nonzero` is a sum, and then a scatter into a tensor of that length.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from stridewise.core.artifact import Guard
from stridewise.core.sizes import LARGEST_SIZE, Symbol
from stridewise.errors import CompileError
from stridewise.passes.frontend.boundary import Traced
from stridewise.passes.frontend.guards import is_asked_by_a_library
from stridewise.passes.frontend.rewrites import REWRITES
from stridewise.passes.frontend.symbolic import is_surely

aten = torch.ops.aten
# What a count is taken to be where no example says. An example's own may be as low as 0.
TYPICAL = 64
_NEVER_EMPTY = re.compile("convolution|pool|upsample|attention")
READS = aten._local_scalar_dense.default, aten.item.default


def counted(tensor: Tensor) -> Any:
    """Return a tensor's one element as a size. A call in which it is negative is refused."""
    size = tensor.item()
    torch._check(size >= 0)
    return size


def _nonzero(x: Tensor) -> Tensor:
    is_set = (x != 0).reshape(x.numel())
    count = counted(is_set.sum())
    # Each zero goes to one more place behind the others.
    places = torch.where(is_set, is_set.cumsum(0, dtype=torch.int32) - 1, count).long()
    numbers = torch.arange(x.numel(), dtype=torch.int32, device=x.device)
    flat, coordinates = numbers.new_zeros(count + 1).scatter(0, places, numbers)[:count], []
    for size in reversed(x.shape[1:]):
        coordinates.append(flat % (size := torch.sym_max(size, 1)))
        flat = flat // size
    return torch.stack([flat, *coordinates[::-1]], 1)[:, : x.dim()].long()


def _without_masks(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None] | None:
    """Return the indices with each mask as its coordinates, or None if there is no mask."""
    if not any(each is not None and each.dtype == torch.bool for each in indices):
        return None
    plain: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype != torch.bool:
            plain.append(index)
            continue
        for own, size in zip(index.shape, x.shape[len(plain) :]):
            torch._check(own == size)
        plain += _nonzero(index).unbind(1)
    return plain


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    return aten.index(x, plain) if (plain := _without_masks(x, indices)) else NotImplemented


def _put(x: Tensor, indices: Sequence[Tensor | None], *rest: Any) -> Any:
    if (made := REWRITES[aten.index_put.default](x, indices, *rest)) is not NotImplemented:
        return made
    return aten.index_put(x, plain, *rest) if (plain := _without_masks(x, indices)) else made


def _masked_select(x: Tensor, mask: Tensor) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    return _index(x.reshape(x.numel()), [mask.reshape(x.numel())])


COUNTING: dict[Any, Callable[..., Any]] = {
    aten.nonzero.default: _nonzero,
    aten.index.Tensor: _index,
    aten.index_put.default: _put,
    aten.masked_select.default: _masked_select,
}


@contextmanager
def assuming_typical_counts() -> Iterator[None]:
    """Let torch's own code branch on a count, as it would on a `TYPICAL` one, under a guard.

    The model's own branch still fails to trace: no one answer would serve its calls.
    """
    from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

    evaluate = ShapeEnv.evaluate_expr

    def deciding(env: ShapeEnv, condition: Any, *args: Any, **kwargs: Any) -> Any:
        unbacked = free_unbacked_symbols(condition) if hasattr(condition, "rel_op") else ()
        has_fallback = kwargs.get("fallback_value", args[3] if args[3:] else None) is not None
        ranges = [env.var_to_range[symbol] for symbol in unbacked]
        are_sizes = ranges and all(r.is_int and r.lower >= 0 and r.upper > 1 for r in ranges)
        if are_sizes and not has_fallback and is_asked_by_a_library():
            usual = {s: min(max(TYPICAL, r.lower), r.upper) for s, r in zip(unbacked, ranges)}
            result = condition.xreplace({**env.backed_var_to_val, **usual})
            if not ShapeEnv._suppress_guards_tls():
                env.guard_or_defer_runtime_assert(condition if result else ~condition, "a count")
            return result
        return evaluate(env, condition, *args, **kwargs)

    with mock.patch.object(ShapeEnv, "evaluate_expr", deciding):
        yield


def reads_in(graph: fx.Graph) -> list[fx.Node]:
    """Return the nodes that read a tensor's element as an int which is known not to be negative."""
    reads = ((node, node.meta["val"]) for node in graph.nodes if node.target in READS)
    return [node for node, n in reads if type(n) in (int, torch.SymInt) and is_surely(n >= 0)]


def example_counts(reads: Sequence[fx.Node], given: Mapping[fx.Node, Any]) -> list[int]:
    """Return what the reads give for the example, by running as much of their graph as that takes.

    No call depends on these. They are the sizes at which a kernel is described and profiled.
    """
    values = dict(given)
    for node in reads[0].graph.nodes:
        if node.op == "call_function":
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            try:
                values[node] = node.target(*args, **kwargs)
            except Exception as error:  # torch refuses its operands with any kind of error.
                raise CompileError(f"the model fails on its example: {error}") from error
        if node is reads[-1]:
            break
    return [values[node] for node in reads]


def with_counts(traced: Traced, example: Any) -> Traced:
    """Return a trace with a symbol for each count, and a guard for any that torch has equated."""
    symbols = traced.symbols
    if not (reads := reads_in(traced.graph)):
        return traced
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    given = {**traced.frozen, **dict(zip(traced.arguments, pytree.tree_leaves(example)))}
    counts, guards = list[tuple[fx.Node, Symbol, int]](), list[Guard]()
    # A convolution's schedule is made for tensors that are not empty.
    filled = {
        symbol
        for node in traced.graph.nodes
        if _NEVER_EMPTY.search(str(node.target))
        for symbol in free_unbacked_symbols(node.all_input_nodes[0].meta["val"])
    }
    for node, usual in zip(reads, example_counts(reads, given)):
        size = node.meta["val"]
        expr = size.node.expr if isinstance(size, torch.SymInt) else None
        symbol = Symbol(f"count{len(counts)}", max(usual, TYPICAL), int(expr in filled))
        if (
            expr is not None
            and expr.is_Symbol
            and free_unbacked_symbols(expr)
            and expr not in symbols.counted
        ):
            symbols.counted[expr], limits = symbol, symbols.env.var_to_range[expr]
            margins = [symbol.size - int(limits.lower)]
            margins += [int(limits.upper) - symbol.size] if limits.upper < LARGEST_SIZE else []
        else:
            margins = [symbol.size - symbols.size(size), symbols.size(size) - symbol.size]
        guards += [Guard(margin, "the model's shapes do not allow that") for margin in margins]
        counts.append((node.all_input_nodes[0], symbol, usual))
    return replace(traced, counts=counts, guards=(*traced.guards, *guards))

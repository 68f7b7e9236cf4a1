"""Decides whether a graph with dynamic shapes is also valid where a size is 1.

Models ask whether a batch or a sequence is 1, mostly to skip a step that would change nothing.
torch.export records the answer, and then lets a call ignore it. We trace that case too, and let a
call ignore the answer only if both graphs compute the same.
"""

from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, NamedTuple

import sympy
import torch
from torch.utils import _pytree as pytree

from stridewise.errors import StridewiseError
from stridewise.passes.frontend.boundary import Traced
from stridewise.passes.frontend.graph_equality import Numbering
from stridewise.passes.frontend.guards import guards_of

# Each set of sizes that are 1 together costs a trace. Any further set is excluded by a guard.
_MOST_TRACES = 7


class Trace(NamedTuple):
    """A traced graph, with the guards on it that a call may ignore."""

    traced: Traced
    # The guards that exclude a size of 1 and that only torch, not the model, has asked for.
    harmless: Set[Any]


# A tracer takes the example's `(args, kwargs)`, and the dynamic axes of each of its leaves.
Tracer = Callable[[Any, Sequence[dict[int, Any]]], Trace]


def conditions_of(general: Trace, example: Any, tracer: Tracer) -> list[Any]:
    """Return the conditions that a call's sizes must meet, as sympy expressions.

    It also widens the range of each symbol that turns out to be valid at 1.
    """
    env = general.traced.symbols.env
    guards, doubts = _sorted_out(general)
    waiting, done = [frozenset([symbol]) for symbol in sorted(doubts, key=str)], set[Any]()
    for ones in waiting:
        if ones in done:
            continue
        done.add(ones)
        elsewhere = sympy.Or(*(sympy.Ne(symbol, 1) for symbol in sorted(ones, key=str)))
        case = _case(general, example, tracer, ones) if len(done) <= _MOST_TRACES else None
        if case is None:
            guards.append(elsewhere)
            continue
        guards += [sympy.Or(elsewhere, guard) for guard in case[0] if guard not in guards]
        waiting += [ones | {symbol} for symbol in sorted(case[1], key=str)]
    for symbol in doubts:
        if sympy.Ne(symbol, 1) not in guards and (limits := env.var_to_range[symbol]).lower == 2:
            env.var_to_range[symbol] = type(limits)(1, limits.upper)
    return guards


def _sorted_out(trace: Trace) -> tuple[list[Any], set[Any]]:
    """Return the guards that must hold, and the symbols for which 1 may give another graph."""
    guards, doubts = [], set()
    for guard in guards_of(env) if (env := trace.traced.symbols.env) else ():
        of_shapes = guard.free_symbols & env.backed_var_to_val.keys()
        symbol = next((each for each in of_shapes if _excludes_one(guard, each)), None)
        is_harmless = guard in trace.harmless
        # Once a range starts at 2, later conditions are decided by it and leave no guard.
        if symbol is not None and (not is_harmless or env.var_to_range[symbol].lower > 1):
            doubts.add(symbol)
        elif not is_harmless:
            guards.append(guard)
    return guards, doubts


def _excludes_one(guard: Any, symbol: Any) -> bool:
    spellings = f"Ne({symbol}, 1)", f"Ne(1, {symbol})", f"{symbol} > 1", f"{symbol} >= 2"
    return str(guard) in spellings


def _case(
    general: Trace, example: Any, tracer: Tracer, ones: Set[Any]
) -> tuple[list[Any], set[Any]] | None:
    """Trace with the symbols in `ones` set to 1, and return None if that gives another graph.

    Otherwise return what `_sorted_out` does for the new trace, in the symbols of `general`.
    """
    at_one = dict.fromkeys(ones, sympy.Integer(1))
    shapes = [[size.xreplace(at_one) for size in shape] for shape in _shapes(general.traced)]
    usual = general.traced.symbols.env.backed_var_to_val

    def cut(value: Any, shape: Sequence[Any]) -> Any:
        ends = (int(size.xreplace(usual)) for size in shape)
        return value[tuple(map(slice, ends))].clone() if shape else value

    leaves, tree = pytree.tree_flatten(example)
    auto = torch.export.Dim.AUTO
    axes = [{axis: auto for axis, n in enumerate(shape) if n.free_symbols} for shape in shapes]
    try:
        case = tracer(pytree.tree_unflatten(list(map(cut, leaves, shapes)), tree), axes)
    except StridewiseError:
        return None
    pairs = [pair for both in zip(_shapes(case.traced), shapes) for pair in zip(*both)]
    shared = {own: size for own, size in pairs if own.is_Symbol}
    if any(own.free_symbols - shared.keys() for own, _ in pairs):
        return None
    numbering = Numbering()
    theirs = numbering.results(case.traced, lambda expr: expr.xreplace(shared))
    ours = numbering.results(general.traced, lambda expr: expr.xreplace(at_one))
    if (theirs, case.traced.trees[1]) != (ours, general.traced.trees[1]):
        return None
    guards, doubts = _sorted_out(case)
    env = case.traced.symbols.env
    guards = [env.replace(guard).xreplace(shared) for guard in guards]
    guards += [sympy.Eq(own.xreplace(shared), size) for own, size in pairs]
    doubted = [env.replace(symbol).xreplace(shared) for symbol in doubts]
    guards += [sympy.Ne(size, 1) for size in doubted if not size.is_Symbol]
    return guards, {size for size in doubted if size.is_Symbol}


def _shapes(traced: Traced) -> Iterator[list[Any]]:
    for node in traced.arguments:
        shape = getattr(node.meta.get("val"), "shape", ())
        yield [n.node.expr if isinstance(n, torch.SymInt) else sympy.Integer(n) for n in shape]

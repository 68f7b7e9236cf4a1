"""Models ask whether a batch or a sequence is 1, mostly to skip a step that would change nothing.

torch.export records the answer, and then lets a call ignore it. We let it only after a trial.
"""

from collections.abc import Sequence, Set
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from stridewise.passes.export.graphs import is_assertion
from stridewise.passes.export.guards import guards_of
from stridewise.passes.export.symbolic import shape_env_of

# In units of the results' rounding.
_SAME_WITHIN = 16


def admit_ones(
    module: torch.nn.Module, exported: Any, example: Any, env: Any, idle: Set[Any]
) -> set[Any]:
    """Widens the ranges of the symbols at whose 1 the graph gives the module's results.

    Returns the guards that need not be met: those that this makes idle, and the `idle` ones.
    """
    doubts = {
        guard: symbol
        for guard in guards_of(env)
        for symbol in guard.free_symbols
        if _excludes_one(guard, symbol)
        and (guard not in idle or env.var_to_range[symbol].lower > 1)
    }
    alike = {s for s in set(doubts.values()) if _agree(module, exported, example, s)}
    for symbol in alike:
        if (limits := env.var_to_range[symbol]).lower == 2:
            env.var_to_range[symbol] = type(limits)(1, limits.upper)
    return {*idle, *(guard for guard, symbol in doubts.items() if symbol in alike)}


def _excludes_one(guard: Any, symbol: Any) -> bool:
    spellings = f"Ne({symbol}, 1)", f"Ne(1, {symbol})", f"{symbol} > 1", f"{symbol} >= 2"
    return str(guard) in spellings


def _agree(module: torch.nn.Module, exported: Any, example: Any, symbol: Any) -> bool:
    names = exported.graph_signature.user_inputs
    nodes = exported.graph.find_nodes(op="placeholder")[-len(names) :]
    traced = [node.meta.get("val") for node in nodes]
    sizes = {**shape_env_of(traced).backed_var_to_val, symbol: 1}

    def cut(value: Any, like: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        ends = (n if isinstance(n, int) else int(n.node.expr.xreplace(sizes)) for n in like.shape)
        return value[tuple(map(slice, ends))].clone()

    leaves, tree = pytree.tree_flatten(example)
    args, kwargs = pytree.tree_unflatten(list(map(cut, leaves, traced)), tree)
    try:
        with torch.no_grad():
            found = _Unchecked(exported.graph_module).run(
                *exported._graph_module_flat_inputs(args, kwargs)
            )
            wanted = pytree.tree_leaves(module(*args, **kwargs))
        return all(_is_same(*pair) for pair in zip(found, wanted, strict=True))
    except Exception:  # It runs the user's code, which may raise anything.
        return False


class _Unchecked(fx.Interpreter):
    def call_function(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return None if is_assertion(target) else target(*args, **kwargs)


def _is_same(found: Any, wanted: Any) -> bool:
    if not isinstance(wanted, torch.Tensor):
        return bool(found == wanted)
    rounding = torch.finfo(wanted.dtype).eps if wanted.is_floating_point() else 0
    allowed = _SAME_WITHIN * rounding * wanted.double().norm()
    return found.shape == wanted.shape and bool((found.double() - wanted).norm() <= allowed)

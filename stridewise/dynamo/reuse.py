"""Reuses an earlier compiled graph for a new capture that computes the same at its sizes.

Dynamo captures anew wherever a size, or one that follows from it, is 1. It has then run the user's
code for that case, so if it gives the same ops on the same shapes, our kernels are right for it.
"""

import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from stridewise.core.sizes import DynamicShapeError, Size
from stridewise.dynamo.captured import ANY_STRIDE, Captured
from stridewise.dynamo.settings import BackendSettings
from stridewise.passes.frontend.guards import is_layout_guard
from stridewise.passes.frontend.symbolic import SYMBOLIC, Symbols

# In these functions torch reasons about strides, or picks a library for a convolution.
_OF_LAYOUTS = re.compile(r" in (conv|ge|should_swap|\w*(contiguous|strides|view_helper)\w*)>")
_served: "weakref.WeakSet[Serving]" = weakref.WeakSet()


class Serving:
    """A compiled graph with dynamic shapes, which new captures may reuse while Dynamo holds it."""

    def __init__(
        self, captured: Captured, compiled: Callable[..., Any], settings: BackendSettings
    ) -> None:
        self.captured, self._compiled, self._settings = captured, compiled, settings
        self._state, self._dynamic = torch._C._dynamo.guards.GlobalStateGuard(), _dynamic_setting()
        _served.add(self)

    def __call__(self, *args: Any) -> Any:
        return self._compiled(*args)

    def serve(self, new: Captured, settings: BackendSettings) -> Callable[..., Any] | None:
        """Return a function that runs `new` through this graph, or None if the two differ."""
        same_tensors = self.captured.tensors.keys() == new.tensors.keys()
        same_settings = (settings, _dynamic_setting()) == (self._settings, self._dynamic)
        if not (same_tensors and same_settings and self._state.check()):
            return None
        match = _Match(self.captured, new)
        # Evaluating a symbolic condition adds a guard, so first check them all on the example.
        conditions, arguments = list(match.conditions()), match.arguments()
        if not (all(map(_at_the_example, conditions)) and all(map(bool, conditions))):
            return None
        return lambda *args: self(*arguments(args))


class _Match:
    """Compares two captures, by computing the old graph's sizes from the new one's tensors."""

    def __init__(self, old: Captured, new: Captured) -> None:
        self._old, self._new, self._symbols = old, new, Symbols(old.env, widened=True)
        self._places = list(new.tensors.values())
        self._shown = self._symbols.sources(old.values[old.tensors[name]] for name in new.tensors)

    def _computed(self, size: int, args: Sequence[Any]) -> Any:
        if not isinstance(size, Size):
            return size
        tensors = [args[at] for at in self._places]
        return size.computed(lambda symbol: self._shown[symbol](tensors), torch.sym_max)

    def _now(self, number: Any) -> Any:
        return self._computed(self._symbols.size(number), self._new.values)

    def conditions(self) -> Iterator[Any]:
        """Yield the conditions, possibly symbolic, under which the old graph serves the new."""
        yield from (self._now(symbol.size) >= symbol.low for symbol in self._shown)
        # Branches that the user's code took on sizes show up in the tokens.
        guards = (guard.expr for guard in self._old.env.guards if not _is_ignorable(guard))
        yield from (self._now(guard.margin) >= 0 for guard in self._symbols.guards(guards))
        old, new = self._old.tokens(self._now), self._new.tokens(lambda size: size)
        yield len(old) == len(new)
        yield from map(self._is_same, old, new)

    def _is_same(self, was: Any, now: Any) -> Any:
        if now is ANY_STRIDE or was is ANY_STRIDE:
            return now is ANY_STRIDE
        if isinstance(was, torch.SymInt) or isinstance(now, torch.SymInt):
            is_whole = all(isinstance(each, int | torch.SymInt) for each in (was, now))
            return is_whole and self._now(was) == now
        if isinstance(was, torch.SymFloat) and not _follows_from_sizes(was.node.expr):
            was = _at_the_example(was)
        is_alike = type(was) is (float if isinstance(now, torch.SymFloat) else type(now))
        return is_alike and not isinstance(was, SYMBOLIC) and now == was

    def arguments(self) -> Callable[[Sequence[Any]], list[Any]]:
        """Return a function that maps the new graph's arguments to the old graph's."""
        places = {at: self._new.tensors[name] for name, at in self._old.tensors.items()}
        values = enumerate(self._old.values)
        sizes = {at: self._symbols.size(value) for at, value in values if at not in places}

        def arguments(args: Sequence[Any]) -> list[Any]:
            return [
                args[places[at]] if at in places else self._computed(sizes[at], args)
                for at in range(len(places) + len(sizes))
            ]

        arguments(self._new.values)
        return arguments


def _dynamic_setting() -> tuple[bool, bool]:
    """Return the Dynamo settings that `torch.compile(dynamic=...)` controls.

    With `dynamic=False`, the user asks for kernels that are specialized to these very sizes.
    """
    config = torch._dynamo.config
    return config.assume_static_by_default, config.automatic_dynamic_shapes


def _at_the_example(value: Any) -> Any:
    return value.node.hint if isinstance(value, SYMBOLIC) else value


def _follows_from_sizes(expr: Any) -> bool:
    return any(symbol.is_integer for symbol in expr.free_symbols)


def _is_ignorable(guard: Any) -> bool:
    """Return whether a guard only picks a layout, or is on floats, which the tokens compare."""
    is_equality = guard.expr.func.__name__ == "Equality"
    of_layouts = not is_equality and _OF_LAYOUTS.search(str(guard.sloc.framework_loc))
    return bool(of_layouts) or is_layout_guard(guard.expr) or not _follows_from_sizes(guard.expr)


def earlier_for(captured: Captured, settings: BackendSettings) -> Callable[..., Any] | None:
    """Return a function that runs a capture through an earlier graph, or None if none fits."""
    for earlier in list(_served):
        # A size that no tensor shows, or that we cannot compute, is not compared.
        with suppress(KeyError, DynamicShapeError):
            if function := earlier.serve(captured, settings):
                # Past this limit Dynamo runs eagerly. A capture that compiles nothing is exempt.
                torch._dynamo.config.recompile_limit += 1
                return function
    return None

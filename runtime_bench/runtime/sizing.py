"""Infers dynamic sizes from the shapes of a call, and checks their guards. Needs no torch."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

from stridewise.core.artifact import Interface, Manifest, phase_symbols
from stridewise.core.sizes import LARGEST_SIZE, Symbol, evaluator, is_static, symbols_in, with_sizes
from stridewise.errors import InvalidValueError
from stridewise.machine import require_memory

T = TypeVar("T")
_REMEMBERED_SIZES = 1024


class Sizer(Generic[T]):
    """Specializes a program's interface to the dynamic sizes of a call, and caches the result.

    `for_shapes` takes the shapes of the arguments, and `at` the sizes themselves. Both return what
    `fit` makes of the static interface, the sizes and the arena's bytes.
    """

    def __init__(self, manifest: Manifest, fit: Callable[[Interface, tuple[int, ...], int], T]):
        self._fit = fit
        assert manifest.dynamic
        self._manifest, self._dynamic = manifest, manifest.dynamic
        self._interface = manifest.dynamic.interface
        margins = (guard.margin for guard in self._interface.guards)
        self._margins = evaluator(margins, self._interface.symbols)
        self.at = functools.lru_cache(_REMEMBERED_SIZES)(self._at)
        self.for_shapes = functools.lru_cache(_REMEMBERED_SIZES)(self._solved)
        # For each symbol, the first axis that is `scale * symbol + offset`.
        self._axes: dict[Symbol, tuple[int, int, int, int]] = {}
        for position, spec in enumerate(self._interface.inputs):
            for axis, size in enumerate(spec.shape):
                for symbol in symbols_in(size):
                    if len(symbols_in(size)) == 1:
                        first, second = (with_sizes(size, {symbol.name: n}) for n in (1, 2))
                        if size == (scale := second - first) * symbol.size + first - scale:
                            self._axes.setdefault(symbol, (position, axis, scale, first - scale))

    def _solved(self, *shapes: Sequence[int]) -> T:
        specs = self._interface.inputs
        for spec, shape in zip(specs, shapes):
            if len(shape) != len(spec.shape):
                raise self._refusal(spec, shape, f"it needs {len(spec.shape)} axes")
        # A size that is in no shape was an int argument under torch.compile, and keeps its value.
        sizes = dict(zip(self._interface.symbols, self._manifest.sizes))
        # A call starts with its first phase alone, in which no count is known.
        pending = *self._interface.counted, *phase_symbols(len(self._interface.counts))
        sizes |= {symbol: symbol.low for symbol in pending}
        for symbol, (position, axis, scale, offset) in self._axes.items():
            sizes[symbol] = (shapes[position][axis] - offset) // scale
            low, high = (end * scale + offset for end in (symbol.low, symbol.high))
            if not low <= shapes[position][axis] <= high:
                high = high if symbol.high < LARGEST_SIZE else LARGEST_SIZE
                reason = f"axis {axis} must be {replace(symbol, low=low, high=high).range}"
                raise self._refusal(specs[position], shapes[position], reason)
        named = self._dynamic.named(sizes.values())
        for spec, shape in zip(specs, shapes):
            for axis, wanted in enumerate(with_sizes(spec.shape, named)):
                if shape[axis] != wanted:
                    why = "" if is_static(spec.shape[axis]) else f"{spec.shape[axis]} = "
                    raise self._refusal(spec, shape, f"axis {axis} must be {why}{wanted}")
        return self.at(tuple(sizes.values()))

    def _refusal(self, spec: Any, shape: Sequence[int], reason: str) -> InvalidValueError:
        return InvalidValueError(
            f"argument {spec.name!r} has shape {tuple(shape)}, but the kernel was compiled for "
            f"({', '.join(map(str, spec.shape))}): {reason}"
        )

    def _at(self, sizes: tuple[int, ...]) -> T:
        named = self._dynamic.named(sizes)
        for symbol, size in zip(self._interface.symbols, sizes):
            if not symbol.low <= size <= symbol.high:
                raise InvalidValueError(f"{symbol} is {size}, and must be {symbol.range}")
        unknown = set(self._interface.counted[sizes[-1] :])
        for guard, margin in zip(self._interface.guards, self._margins(sizes)):
            if margin < 0 and unknown.isdisjoint(symbols_in(guard)):
                given = ", ".join(self._described(s, named[s.name]) for s in symbols_in(guard))
                message = f"{self._manifest.name} cannot take {given}: {guard.message}"
                raise InvalidValueError(message)
        specs = with_sizes((self._interface.inputs, self._interface.outputs), named)
        require_memory(sum(max(spec.nbytes, 0) for spec in specs[1]), "the results")
        return self._fit(Interface(*specs), sizes, self._dynamic.arena_bytes(sizes))

    def _described(self, symbol: Symbol, size: int) -> str:
        if symbol not in self._axes:
            return f"{symbol} = {size}" + " (from the data)" * (symbol in self._interface.counted)
        position, axis, *_ = self._axes[symbol]
        return f"{symbol} = {size} (axis {axis} of {self._interface.inputs[position].name!r})"

"""Picks the version of a compiled graph that serves a call, and builds it the first time."""

import logging
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from stridewise.dynamo.assembled import Assembled, Values
from stridewise.dynamo.fallback import report_failure
from stridewise.dynamo.settings import BackendSettings
from stridewise.errors import InvalidValueError
from stridewise.forks import released_by_fork
from stridewise.machine import collector_paused
from stridewise.passes.frontend.symbolic import SYMBOLIC, Symbols, shape_env_of
from stridewise.runtime_bench.devices.torch_switches import torch_tf32_settings

# torch's tracer keeps its state in globals.
_compiling = released_by_fork(threading.RLock())
_REMEMBERED_SIZES = 4096
# Weights that have changed this often are no constants, and become arguments again.
_MOST_THAWS = 3
_log = logging.getLogger("stridewise")


@dataclass
class _ForWeights:
    """What is loaded for one set of frozen weights. `stamps` are their version counters."""

    stamps: Sequence[int] = ()
    general: dict[BackendSettings, Callable[[Values], Callable[..., Any]]] = field(
        default_factory=dict
    )
    versions: dict[Hashable, Callable[..., Any]] = field(default_factory=dict)


class VersionedGraph(ABC):
    """A callable graph that gets versions of itself on demand.

    Each setting of torch's TF32 switches has its own kernels, since torch.compile guards few of
    them. So does each set of sizes that the kernels for dynamic shapes cannot take. And as Dynamo
    runs one graph for all instances of a class, each set of frozen weights has its own copy.
    """

    def __init__(
        self,
        name: str,
        values: Sequence[Any],
        settings: BackendSettings,
        home: torch.device,
        constant: Sequence[int],
    ) -> None:
        """Take the fake arguments, and the positions of those that are to be frozen."""
        # This asks for the arguments in one list. torch's wrappers do not copy a class attribute.
        self._boxed_call = True
        self._name, self._values, self._settings, self._home = name, values, settings, home
        # torch.compile guards the static arguments, so a call need not look at them.
        self._dynamic = [at for at, value in enumerate(values) if _is_dynamic(value)]
        self._env, self._constant, self._thaws = shape_env_of(values), constant, 0
        self._general: dict[BackendSettings, Assembled | None] = {}
        self._loaded: dict[tuple[int, ...], _ForWeights] = {}

    @abstractmethod
    def _generalize(self, settings: BackendSettings) -> Assembled | None:
        """Return the version for all sizes that torch.compile passes, or None if there is none."""

    @abstractmethod
    def _for_these_sizes(
        self, settings: BackendSettings, args: Sequence[Any]
    ) -> Callable[..., Any]:
        """Return a version for the sizes of these arguments alone. It takes them in one list."""

    @abstractmethod
    def _in_torch(self) -> Callable[..., Any]:
        """Return a function that runs the graph eagerly."""

    def _key_of(self, value: Any) -> Hashable:
        return (value.shape, value.stride()) if isinstance(value, torch.Tensor) else repr(value)

    @cached_property
    def _heeds_switches(self) -> bool:
        return self._settings.may_use_tf32(self._home)

    @cached_property
    def _sources(self) -> dict[str, Callable[[Sequence[Any]], int]]:
        found = Symbols(self._env, widened=True).sources(self._values) if self._env else {}
        return {symbol.name: read for symbol, read in found.items()}

    def __call__(self, args: list[Any]) -> Any:
        convs, matmuls = torch_tf32_settings() if self._heeds_switches else (False, False)
        key = (convs, matmuls, *[self._key_of(args[position]) for position in self._dynamic])
        loaded = self._loaded_for(args)
        if not (version := loaded.versions.get(key)):
            settings = replace(self._settings, tf32_convs=convs, tf32_matmuls=matmuls)
            with _compiling, collector_paused():
                version = loaded.versions.get(key) or self._version_for(settings, loaded, args)
                if len(loaded.versions) >= _REMEMBERED_SIZES:
                    del loaded.versions[next(iter(loaded.versions))]
                loaded.versions[key] = version
        return version(args)

    def _loaded_for(self, args: Sequence[Any]) -> _ForWeights:
        """Return what is loaded for these weights, which is nothing if they are new or changed."""
        weights = [args[at] for at in self._constant]
        key = tuple(map(id, weights))
        stamps = [
            each.data_ptr() + (0 if each.is_inference() else each._version << 64)
            for each in weights
        ]
        if (loaded := self._loaded.get(key)) and loaded.stamps == stamps:
            return loaded
        with _compiling:
            self._thaws += loaded is not None
            if self._constant and self._thaws > _MOST_THAWS:
                self._constant, self._settings = (), replace(self._settings, freeze=False)
                self._loaded.clear()
                return self._loaded_for(args)
            for each in () if loaded else weights:
                weakref.finalize(each, _forget, weakref.ref(self), key)
            self._loaded[key] = loaded = _ForWeights(stamps)
        return loaded

    def _version_for(
        self, settings: BackendSettings, loaded: _ForWeights, args: Sequence[Any]
    ) -> Callable[..., Any]:
        if settings not in self._general:
            settings.check_for(self._home)
        try:
            if settings not in self._general:
                self._general[settings] = self._generalize(settings)
            if general := self._general[settings]:
                if settings not in loaded.general:
                    loaded.general[settings] = general.load(settings, self._home, args)
                try:
                    return loaded.general[settings](
                        {name: read(args) for name, read in self._sources.items()}
                    )
                except InvalidValueError as error:
                    _log.info(
                        "%s: these sizes get kernels of their own, since %s", self._name, error
                    )
            return self._for_these_sizes(settings, args)
        except Exception as error:
            report_failure(f"a {self._name} graph", error, settings.strict)
            return make_boxed_func(self._in_torch())


def _forget(graph: "weakref.ref[VersionedGraph]", key: tuple[int, ...]) -> None:
    """Free what was loaded for weights of which one is gone, before its `id` can be used again."""
    if (alive := graph()) and alive._loaded.pop(key, None):
        alive._thaws += 1


def _is_dynamic(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return has_free_symbols(value)
    return isinstance(value, SYMBOLIC)

"""Compiles a graph when it is first called: with dynamic shapes, or else for the sizes given."""

import logging
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import fx
from torch._dynamo.convert_frame import compile_lock
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv, has_free_symbols

from stridewise.core.artifact import Guard
from stridewise.core.sizes import DynamicShapeError, Symbol, symbols_in, with_sizes
from stridewise.core.targets import Target
from stridewise.dynamo.assembly import Assembled, assemble, home_of
from stridewise.dynamo.fallback import NO_FALLBACK, reason_for, report_failure
from stridewise.dynamo.nodes import aten, base_of, inherit_modules
from stridewise.dynamo.settings import BackendSettings
from stridewise.errors import FallbackWarning, InvalidValueError
from stridewise.forks import released_by_fork
from stridewise.machine import collector_paused
from stridewise.passes.frontend.decompositions import decompositions
from stridewise.passes.frontend.guards import is_layout_guard
from stridewise.passes.frontend.strided import ON_STORAGE
from stridewise.passes.frontend.symbolic import SYMBOLIC, Symbols, is_surely, shape_env_of
from stridewise.passes.signatures.attention_math import BACKWARD
from stridewise.runtime_bench.devices.torch_switches import torch_tf32_settings

# torch's tracer keeps its state in globals.
_compiling = released_by_fork(threading.RLock())
_REMEMBERED_SIZES = 4096
_log = logging.getLogger("stridewise")


class SpecializingGraph:
    """A callable graph that compiles versions of itself on demand.

    Each setting of torch's TF32 switches gets its own kernels, since torch.compile guards few of
    them. So does each set of sizes that the kernels for dynamic shapes cannot take.
    """

    def __init__(
        self,
        name: str,
        module: fx.GraphModule,
        settings: BackendSettings,
        default_dtype: torch.dtype,
    ) -> None:
        # This asks for the arguments in one list. torch's wrappers do not copy a class attribute.
        self._boxed_call = True
        self._name, self._module, self._settings = name, module, settings
        inherit_modules(module.graph)
        values = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        # torch.compile guards the static arguments, so a call need not look at them. It does not
        # guard storage offsets, however, on which `as_strided` and its scatter depend.
        on_storage = any(node.target in ON_STORAGE for node in module.graph.nodes)
        self._dynamic = [at for at, value in enumerate(values) if on_storage or _is_dynamic(value)]
        self._key_of = _key_with_offset if on_storage else _key_of
        self._default_dtype = default_dtype
        self._versions: dict[Hashable, Callable[..., Any]] = {}
        self._values, self._env = values, shape_env_of(values)
        self._general: dict[Hashable, _General | None] = {}

    @cached_property
    def _heeds_switches(self) -> bool:
        return self._settings.may_use_tf32(home_of(self._module.graph))

    def _target(self) -> Target:
        return self._settings.target_for(home_of(self._module.graph))

    def __call__(self, args: list[Any]) -> Any:
        convs, matmuls = torch_tf32_settings() if self._heeds_switches else (False, False)
        key = (convs, matmuls, *[self._key_of(args[position]) for position in self._dynamic])
        if not (version := self._versions.get(key)):
            settings = replace(self._settings, tf32_convs=convs, tf32_matmuls=matmuls)
            with _compiling, collector_paused():
                version = self._versions.get(key) or self._version_for(settings, args)
                if len(self._versions) >= _REMEMBERED_SIZES:
                    del self._versions[next(iter(self._versions))]
                self._versions[key] = version
        results = version(*args)
        args.clear()
        return results

    def _version_for(self, settings: BackendSettings, args: Sequence[Any]) -> Callable[..., Any]:
        settings.check_for(home_of(self._module.graph))
        try:
            return self._for_any_size(settings, args) or self._for_these_sizes(settings, args)
        except Exception as error:
            report_failure(f"a {self._name} graph", error, settings.strict)
            return self._module.forward

    def _for_these_sizes(
        self, settings: BackendSettings, args: Sequence[Any]
    ) -> Callable[..., Any]:
        with _tracing_alone(self._default_dtype):
            static = _retrace(self._module, _fake_args(args), decompositions(self._target))
        return assemble(self._name, static, settings, Symbols()).at({})

    def _for_any_size(
        self, settings: BackendSettings, args: Sequence[Any]
    ) -> Callable[..., Any] | None:
        """Return the dynamic version bound to these arguments' sizes, or None if it cannot be."""
        if (switches := (settings.tf32_convs, settings.tf32_matmuls)) not in self._general:
            try:
                self._general[switches] = self._env and self._generalize(settings)
            except Exception as error:
                is_refusal = settings.strict and not isinstance(error, DynamicShapeError)
                if is_refusal or isinstance(error, NO_FALLBACK):
                    raise
                effect = f"each new size of this {self._name} graph compiles anew"
                message = f"{effect}, because {reason_for(error)}"
                warnings.warn(message, FallbackWarning, stacklevel=1)
                self._general[switches] = None
        if not (general := self._general[switches]):
            return None
        values = {symbol.name: read(args) for symbol, read in general.sources.items()}
        try:
            if any(with_sizes(guard.margin, values) < 0 for guard in general.guards):
                return None
            return general.assembled.at(values)
        except InvalidValueError as error:
            _log.info("%s: these sizes get kernels of their own, since %s", self._name, error)
            return None

    def _generalize(self, settings: BackendSettings) -> "_General":
        module, env = self._module, self._env
        symbols, guarded = Symbols(env, widened=True), len(env.guards)
        if any(node.target in (*ON_STORAGE, BACKWARD) for node in module.graph.nodes):
            for node in module.graph.nodes:
                if node.target in ON_STORAGE and base_of(node).op == "placeholder":
                    raise DynamicShapeError(f"{node.target} reads an argument's storage")
            # The shape environment is unfrozen, so that it records the guards of this trace.
            with _tracing_alone(self._default_dtype), mock.patch.object(env, "frozen", False):
                module = _retrace(module, self._values, decompositions(self._target))
        assembled = assemble(self._name, module, settings, symbols)
        sources = symbols.sources(self._values)
        added = (guard.expr for guard in env.guards[guarded:] if not is_layout_guard(guard.expr))
        guards = tuple(symbols.guards(added))
        if unknown := {*assembled.symbols, *symbols_in(guards)} - sources.keys():
            raise DynamicShapeError(f"no argument shows the size {unknown.pop()}")
        return _General(assembled, sources, guards)


class _General(NamedTuple):
    """A graph compiled with dynamic shapes, with what is needed to bind it to a call."""

    assembled: Assembled
    sources: Mapping[Symbol, Callable[[Sequence[Any]], int]]
    # These guards come on top of those that torch.compile checks.
    guards: Sequence[Guard]


@contextmanager
def _tracing_alone(default_dtype: torch.dtype) -> Iterator[None]:
    """Set up tracing as when the graph was captured, whatever modes are set now.

    It takes Dynamo's lock and sets its flag, as Dynamo's own compiles do. Otherwise a compiled
    function on another thread would take itself to be traced.
    """
    with compile_lock, ExitStack() as undo:
        undo.callback(setattr, torch.compiler, "_is_compiling_flag", torch.compiler.is_compiling())
        torch.compiler._is_compiling_flag = True
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(default_dtype)
        with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
            yield


def _is_dynamic(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return has_free_symbols(value)
    return isinstance(value, SYMBOLIC)


def _key_of(value: Any) -> Hashable:
    return (value.shape, value.stride()) if isinstance(value, torch.Tensor) else repr(value)


def _key_with_offset(value: Any) -> Hashable:
    return _key_of(value), isinstance(value, torch.Tensor) and value.storage_offset()


def _fake_args(args: Sequence[Any]) -> list[Any]:
    """Return fake arguments in which the sizes, strides and ints of `args` are static."""
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    fake = partial(mode.from_tensor, static_shapes=True)
    # Each tensor is detached, or one that this call passes twice would become one argument.
    return [fake(each.detach()) if isinstance(each, torch.Tensor) else each for each in args]


def _retrace(module: fx.GraphModule, fakes: Sequence[Any], table: dict[Any, Any]) -> fx.GraphModule:
    def run(*values: Any) -> Any:
        return _Retracer(module).run(*values)

    with fx.traceback.preserve_node_meta():
        static: fx.GraphModule = make_fx(run, table, tracing_mode="fake")(*fakes)
    static.graph.eliminate_dead_code()
    return static


class _Retracer(fx.Interpreter):
    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target in (aten.view.default, aten._unsafe_view.default):
            # With the sizes known an op may pick another layout, which a view cannot always take.
            return args[0].reshape(args[1])
        if target in ON_STORAGE and (plain := ON_STORAGE[target](*args)) is not None:
            return plain
        result = super().call_function(target, args, kwargs)
        is_ours = getattr(target, "namespace", None) == "stridewise"
        if is_ours and isinstance(result, torch.Tensor) and is_surely(result.numel() == 0):
            # Empty batches are left to torch, which cannot run our own ops.
            return torch.empty_strided(
                result.shape, result.stride(), dtype=result.dtype, device=result.device
            )
        return result

"""Compiles a graph when it is first called: with dynamic shapes, or else for the sizes given."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo.convert_frame import compile_lock
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from stridewise.core.sizes import DynamicShapeError
from stridewise.core.targets import Target
from stridewise.dynamo.assembled import Assembled
from stridewise.dynamo.assembly import assemble, home_of
from stridewise.dynamo.fallback import NO_FALLBACK, reason_for
from stridewise.dynamo.nodes import aten, base_of, inherit_modules, is_write, tensors_in
from stridewise.dynamo.settings import BackendSettings
from stridewise.dynamo.versions import VersionedGraph
from stridewise.errors import FallbackWarning
from stridewise.passes.frontend.decompositions import decompositions
from stridewise.passes.frontend.guards import is_layout_guard
from stridewise.passes.frontend.strided import ON_STORAGE
from stridewise.passes.frontend.symbolic import SYMBOLIC, Symbols, is_surely
from stridewise.passes.signatures.attention_math import BACKWARD


class SpecializingGraph(VersionedGraph):
    """One of AOTAutograd's graphs. `keep` is given its general version, once that is compiled."""

    def __init__(
        self,
        name: str,
        module: fx.GraphModule,
        settings: BackendSettings,
        default_dtype: torch.dtype,
        constant: Sequence[int] = (),
    ) -> None:
        inherit_modules(module.graph)
        placeholders = module.graph.find_nodes(op="placeholder")
        written = {at for at, node in enumerate(placeholders) if any(map(is_write, node.users))}
        values = [node.meta.get("val") for node in placeholders]
        constant = [at for at in constant if at not in written]
        super().__init__(name, values, settings, home_of(module.graph), constant)
        self._module, self._default_dtype = module, default_dtype
        self.keep: Callable[[BackendSettings, Assembled], None] = lambda settings, assembled: None
        # torch.compile does not guard storage offsets, which `as_strided` and its scatter read.
        self._on_storage = any(node.target in ON_STORAGE for node in module.graph.nodes)
        if self._on_storage:
            self._dynamic = list(range(len(values)))

    def _key_of(self, value: Any) -> Hashable:
        has_offset = self._on_storage and isinstance(value, torch.Tensor)
        return super()._key_of(value), has_offset and value.storage_offset()

    def _target(self) -> Target:
        return self._settings.target_for(self._home)

    def _in_torch(self) -> Callable[..., Any]:
        return self._module.forward

    def _for_these_sizes(
        self, settings: BackendSettings, args: Sequence[Any]
    ) -> Callable[..., Any]:
        with tracing_alone(self._default_dtype):
            static = _retrace(self._module, _fake_args(args), decompositions(self._target))
        assembled = assemble(self._name, static, settings, Symbols(), self._constant)
        return assembled.load(settings, self._home, args)({})

    def _generalize(self, settings: BackendSettings) -> Assembled | None:
        if self._env:
            assembled = self._with_dynamic_shapes(settings)
        elif self._dynamic or not all(map(_is_final, self._module.graph.nodes)):
            return None
        else:
            assembled = assemble(self._name, self._module, settings, Symbols(), self._constant)
        if assembled and not self._on_storage:
            self.keep(settings, assembled)
        return assembled

    def _with_dynamic_shapes(self, settings: BackendSettings) -> Assembled | None:
        try:
            return self._for_any_size(settings)
        except Exception as error:
            is_refusal = settings.strict and not isinstance(error, DynamicShapeError)
            if is_refusal or isinstance(error, NO_FALLBACK):
                raise
            effect = f"each new size of this {self._name} graph compiles anew"
            warnings.warn(f"{effect}, because {reason_for(error)}", FallbackWarning, stacklevel=1)
            return None

    def _for_any_size(self, settings: BackendSettings) -> Assembled:
        module, env = self._module, self._env
        symbols, guarded = Symbols(env, widened=True), len(env.guards)
        if any(node.target in (*ON_STORAGE, BACKWARD) for node in module.graph.nodes):
            for node in module.graph.nodes:
                if node.target in ON_STORAGE and base_of(node).op == "placeholder":
                    raise DynamicShapeError(f"{node.target} reads an argument's storage")
            # The shape environment is unfrozen, so that it records the guards of this trace.
            with tracing_alone(self._default_dtype), mock.patch.object(env, "frozen", False):
                module = _retrace(module, self._values, decompositions(self._target))
        assembled = assemble(self._name, module, settings, symbols, self._constant)
        added = (guard.expr for guard in env.guards[guarded:] if not is_layout_guard(guard.expr))
        assembled = replace(assembled, guards=tuple(symbols.guards(added)))
        if unknown := assembled.symbols - self._sources.keys():
            raise DynamicShapeError(f"no argument shows the size {unknown.pop()}")
        return assembled


def _is_final(node: fx.Node) -> bool:
    """Return whether tracing a node again, on the call's own arguments, would change nothing."""
    value = node.meta.get("val")
    sizes = (n for tensor in tensors_in(node) for n in tensor.shape)
    is_symbolic = any(isinstance(each, SYMBOLIC) for each in (value, *sizes))
    return not is_symbolic and getattr(node.target, "namespace", None) != "stridewise"


@contextmanager
def tracing_alone(default_dtype: torch.dtype) -> Iterator[None]:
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

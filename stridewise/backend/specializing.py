"""A graph that compiles itself for the sizes that it is called with."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import fx
from torch._dynamo.convert_frame import compile_lock
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv, has_free_symbols, statically_known_true

from stridewise.backend.assembly import assemble, home_of
from stridewise.backend.nodes import aten
from stridewise.backend.settings import Settings
from stridewise.forks import released_by_fork
from stridewise.passes.export.decompositions import decompositions
from stridewise.passes.export.strided import ON_STORAGE
from stridewise.passes.ops.attention import MOST_GRADIENT_DEPTH
from stridewise.passes.signatures.tensors import dtype_name
from stridewise.runtime_bench.devices.torch_switches import torchs_switches

# torch's tracer keeps its state in globals.
_compiling = released_by_fork(threading.RLock())


class SpecializingGraph:
    """Our kernels have fixed sizes, so each set of sizes gets kernels of its own.

    So does each setting of torch's TF32 switches, not all of which torch.compile guards.
    """

    def __init__(
        self, name: str, module: fx.GraphModule, settings: Settings, default_dtype: torch.dtype
    ) -> None:
        # Asks for the arguments in one list. torch's wrappers do not copy a class attribute.
        self._boxed_call = True
        self._name, self._module, self._settings = name, module, settings
        values = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        # torch.compile's guards hold the other arguments fixed, so a call need not look at them.
        # But not where a tensor starts in its storage, which an op on storage counts from.
        on_storage = any(node.target in ON_STORAGE for node in module.graph.nodes)
        self._varying = [at for at, value in enumerate(values) if on_storage or _varies(value)]
        self._key_of = _key_with_offset if on_storage else _key_of
        self._default_dtype = default_dtype
        self._versions: dict[Hashable, Callable[..., Any]] = {}

    @cached_property
    def _heeds_switches(self) -> bool:
        return self._settings.may_use_tf32(home_of(self._module.graph))

    def _fuses_gradients(self, query: torch.Tensor, value: torch.Tensor) -> bool:
        target = self._settings.target_for(home_of(self._module.graph))
        fits = (
            query.numel() * value.numel()
            and max(query.shape[3], value.shape[3]) <= MOST_GRADIENT_DEPTH
        )
        return bool(fits) and dtype_name(query.dtype) in target.matrix_types

    def __call__(self, args: list[Any]) -> Any:
        convs, matmuls = torchs_switches() if self._heeds_switches else (False, False)
        key = (convs, matmuls, *[self._key_of(args[position]) for position in self._varying])
        if key not in self._versions:
            with _compiling:
                if key not in self._versions:
                    with _tracing_alone(self._default_dtype):
                        static = _retrace(self._module, args, decompositions(self._fuses_gradients))
                    settings = replace(self._settings, tf32_convs=convs, tf32_matmuls=matmuls)
                    self._versions[key] = assemble(self._name, static, settings)
        results = self._versions[key](*args)
        args.clear()
        return results


@contextmanager
def _tracing_alone(default_dtype: torch.dtype) -> Iterator[None]:
    """As when the graph was captured, whatever is set now, and as Dynamo's own compiles do it.

    Otherwise a compiled function on another thread would take itself to be traced.
    """
    with compile_lock, ExitStack() as undo:
        undo.callback(setattr, torch.compiler, "_is_compiling_flag", torch.compiler.is_compiling())
        torch.compiler._is_compiling_flag = True
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(default_dtype)
        with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
            yield


def _varies(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return has_free_symbols(value)
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)


def _key_of(value: Any) -> Hashable:
    return (value.shape, value.stride()) if isinstance(value, torch.Tensor) else repr(value)


def _key_with_offset(value: Any) -> Hashable:
    return _key_of(value), isinstance(value, torch.Tensor) and value.storage_offset()


def _retrace(module: fx.GraphModule, args: Sequence[Any], table: dict[Any, Any]) -> fx.GraphModule:
    """The same graph with these arguments' sizes, strides and ints as constants."""
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)

    def stand_in(value: Any) -> Any:
        # A fresh one each, or a tensor that this call passes twice would become one argument.
        is_tensor = isinstance(value, torch.Tensor)
        return mode.from_tensor(value.detach(), static_shapes=True) if is_tensor else value

    def run(*values: Any) -> Any:
        return _Retracer(module).run(*values)

    with fx.traceback.preserve_node_meta():
        fakes = [stand_in(value) for value in args]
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
        if getattr(target, "namespace", None) == "stridewise" and _has_no_elements(result):
            # Empty batches are left to torch, which cannot run our own ops.
            return torch.empty_strided(
                result.shape, result.stride(), dtype=result.dtype, device=result.device
            )
        return result


def _has_no_elements(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and statically_known_true(value.numel() == 0)

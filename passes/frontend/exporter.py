"""Exports signatures and modules as programs.

A module with static shapes goes to the fast tracer first, and to torch.export if that gives up.
Dynamic shapes always take torch.export. Either way the user's Python state is restored afterwards.
"""

import itertools
import keyword
import re
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from stridewise.core.artifact import Interface
from stridewise.core.targets import Target
from stridewise.core.weights import Weights
from stridewise.errors import CompileError, InvalidValueError, StridewiseError, UnsupportedError
from stridewise.forks import released_by_fork
from stridewise.machine import collector_paused
from stridewise.passes.frontend.boundary import Traced
from stridewise.passes.frontend.counts import (
    COUNTING,
    assuming_typical_counts,
    reads_in,
    with_counts,
)
from stridewise.passes.frontend.decompositions import decompositions
from stridewise.passes.frontend.fast_tracer import record
from stridewise.passes.frontend.gpu_ops import expose_batch_norm_updates
from stridewise.passes.frontend.graph_equality import Numbering
from stridewise.passes.frontend.guards import guards_of, tracing_any_size
from stridewise.passes.frontend.model import Model
from stridewise.passes.frontend.preserving import Snapshot
from stridewise.passes.frontend.program import Program
from stridewise.passes.frontend.quantizing import refuse_eager_quantization
from stridewise.passes.frontend.stateless import Stateless
from stridewise.passes.frontend.strided import storage_decompositions
from stridewise.passes.frontend.symbolic import Symbols, shape_env_of
from stridewise.passes.frontend.updates import find_updates
from stridewise.passes.frontend.watching import CHANGES_STATE, Watch, refusing
from stridewise.passes.signatures.signature import Signature
from stridewise.passes.signatures.tensors import empty

# Traces run one at a time, because torch's tracers keep state in globals and in the module.
_tracing = released_by_fork(threading.RLock())


class AxisName(NamedTuple):
    """What a file calls a dynamic axis, and whether a call may give it the size 0."""

    name: str
    may_be_empty: bool


AxisNames = Sequence[Mapping[int, AxisName]]


def export_signature(signature: Signature, target: Target | None = None) -> Program:
    """Export a signature's op as a program. Without a `target`, any target can compile it."""
    # Meta tensors let a problem that is too large for this machine still compile.
    args = tuple(empty(spec, "meta") for spec in signature.arguments)
    exported = _trace(signature.module(), args, {})
    if signature.needs_decomposing:
        exported = _decomposed(exported, target)
    interface = Interface(signature.arguments, signature.results)
    program = _traced(exported).program(signature.name, interface)
    return replace(program, signature=signature.to_json())


@collector_paused()
def export_module(
    module: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any = None,
    axis_names: AxisNames = (),
) -> Program:
    """Export a module as a program, with its weights frozen.

    The layouts of the arguments are read from the strides of the examples. `axis_names` may name
    the dynamic axes of each.
    """
    if not isinstance(args, tuple | list):
        raise InvalidValueError(
            f"example arguments go in a tuple, such as (images,); got {type(args).__name__}"
        )
    refuse_eager_quantization(module)
    # Each tensor is detached, or tracing would merge one that is passed twice into one argument.
    example = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (tuple(args), dict(kwargs)))

    with _tracing, refusing():
        snapshot = Snapshot(module, args, kwargs)
        try:
            with refusing():
                traced = _trace_module(module, example, dynamic_shapes, snapshot, axis_names)
        except (CompileError, UnsupportedError):
            if not (updates := find_updates(module, example, snapshot)):
                raise
            module = wrapper = Stateless.of(module, updates)
            traced = _trace_module(wrapper, example, dynamic_shapes, snapshot)
            traced = wrapper.with_state(traced, updates.state)
    program = traced.program(type(module).__name__)
    archived = _archived(traced, program.weights)
    return replace(
        program, model=Model(module, args, kwargs, archived, isinstance(module, Stateless))
    )


def _trace_module(
    module: torch.nn.Module,
    example: Any,
    dynamic_shapes: Any,
    state: Snapshot,
    axis_names: AxisNames = (),
) -> Traced:
    """Trace a module that changes no tensor, and raise if its next call would differ."""

    def trace(watch: Watch) -> Traced:
        if dynamic_shapes is not None:
            return _trace_dynamic(module, example, dynamic_shapes, watch, state, axis_names)
        with state.restored():
            if recorded := record(module, example[0], example[1], watch):
                return recorded
        with state.restored(), watch.over_export(module), assuming_typical_counts():
            traced = _traced(_decomposed(_trace(module, example[0], example[1])))
        return _guarded(traced, example, guards_of(env) if (env := traced.symbols.env) else [])

    traced = trace(watch := Watch())
    if any(t.data_ptr() in array for array in state.rewritten for t in traced.frozen.values()):
        raise UnsupportedError(CHANGES_STATE)
    if watch.keeps_tensors or (watch.changes_objects and isinstance(module, Stateless)):
        _check_same_again(traced, trace(Watch(repeated=True)))
    return traced


def _check_same_again(first: Traced, second: Traced) -> None:
    """Raise if the trace of a module's second call computes other results than that of its first.

    A cached table or a saved activation changes no result, but a running total does.
    """
    numbering = Numbering()
    if numbering.results(first) != numbering.results(second):
        raise UnsupportedError(
            "the module keeps something that changes its next call's results: make that state a "
            'buffer of a fixed shape, or use torch.compile(backend="stridewise")'
        )


def _trace_dynamic(
    module: torch.nn.Module,
    example: Any,
    dynamic_shapes: Any,
    watch: Watch,
    state: Snapshot,
    axis_names: AxisNames,
) -> Traced:
    """Trace a module with dynamic shapes, and attach the guards that each call must meet."""
    from stridewise.passes.frontend.size_one import Trace, conditions_of

    def trace(example: Any, shapes: Any, denies_one: bool = False) -> Trace:
        with (
            state.restored(),
            watch.over_export(module),
            tracing_any_size(denies_one) as harmless,
            assuming_typical_counts(),
        ):
            exported = _decomposed(_trace(module, example[0], example[1], shapes))
        return Trace(_traced(exported, axis_names), harmless)

    def with_axes(example: Any, axes: Sequence[dict[int, Any]]) -> Trace:
        shapes = torch.export.ShapesCollection()
        for leaf, own in zip(pytree.tree_leaves(example), axes):
            if own:
                shapes[leaf] = own
        return trace(example, shapes.dynamic_shapes(module, *example) if any(axes) else None)

    general = None
    if any(1 in getattr(leaf, "shape", ()) for leaf in pytree.tree_leaves(example)):
        # This fails if the model needs the 1, to broadcast it for example.
        with suppress(CompileError):
            general = trace(example, dynamic_shapes, denies_one=True)
    general = general or trace(example, dynamic_shapes)
    if not general.traced.symbols.env:
        return general.traced
    return _guarded(general.traced, example, conditions_of(general, example, with_axes))


def _guarded(traced: Traced, example: Any, conditions: Sequence[Any]) -> Traced:
    traced = with_counts(traced, example)
    return replace(traced, guards=(*traced.guards, *traced.symbols.guards(conditions)))


def _archived(
    traced: Traced, weights: Weights | None
) -> Callable[[torch.Tensor], torch.Tensor | None]:
    """Return a function that maps a weight to its frozen copy in the archive, or to None.

    The copy is memory-mapped, so it takes no memory until it is read.
    """
    memory, places = (weights.mapped(), weights.places) if weights else (None, {})
    frozen_too = *traced.frozen.items(), *traced.state.items()
    found = {_memory_of(t): places[n.name] for n, t in frozen_too if n.name in places}

    def frozen(tensor: torch.Tensor) -> torch.Tensor | None:
        if not (at := found.get(_memory_of(tensor))):
            return None
        flat = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=at.start)
        return flat.view(tensor.shape)

    return frozen


def _memory_of(tensor: torch.Tensor) -> object:
    """Return a key that is equal for identical views of one memory, or None if it has none."""
    if tensor.layout != torch.strided or torch.nn.parameter.is_lazy(tensor):
        return None
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _decomposed(
    exported: torch.export.ExportedProgram, target: Target | None = None
) -> torch.export.ExportedProgram:
    expose_batch_norm_updates(exported.graph)
    with warnings.catch_warnings():
        # torch warns about its own use of a deprecated pytree class.
        warnings.simplefilter("ignore", FutureWarning)
        try:
            table = decompositions((lambda: target) if target else None)
            exported = exported.run_decompositions(table | storage_decompositions() | COUNTING)
        except StridewiseError:
            raise
        except Exception as error:  # A decomposition refuses its operands with any kind of error.
            raise CompileError(f"torch cannot decompose the graph: {error}") from error
    return exported


def _trace(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any = None
) -> torch.export.ExportedProgram:
    try:
        return torch.export.export(
            module,
            args,
            kwargs,
            dynamic_shapes=shapes,
            prefer_deferred_runtime_asserts_over_guards=True,
        )
    except Exception as error:  # Tracing runs the user's code, which may raise anything.
        raise CompileError(f"torch.export cannot trace {type(module).__name__}: {error}") from error


def _traced(exported: torch.export.ExportedProgram, axis_names: AxisNames = ()) -> Traced:
    """Convert the result of torch.export, refusing a graph that mutates its state or arguments."""
    graph, names = exported.graph, exported.graph_signature
    if len(names.user_outputs) != len(names.output_specs):
        raise UnsupportedError(CHANGES_STATE)
    state, arguments, frozen = {**exported.state_dict, **exported.constants}, [], {}
    for node, spec in zip(graph.find_nodes(op="placeholder"), names.input_specs):
        if spec.kind == InputKind.USER_INPUT:
            arguments.append(node)
        elif isinstance(tensor := state.get(spec.target or ""), torch.Tensor):
            frozen[node] = tensor
    results: Any = graph.output_node().args[0]
    trees = exported.call_spec.in_spec, exported.call_spec.out_spec
    counts = [node.meta["val"] for node in reads_in(graph)]
    return Traced(graph, frozen, arguments, results, trees, _symbols(arguments, axis_names, counts))


def _symbols(arguments: Sequence[fx.Node], axis_names: AxisNames, counts: Sequence[Any]) -> Symbols:
    """Return the arguments' symbols, each named after its `Dim` or the first axis that has it."""
    names, emptiable, env = dict[Any, str](), set[Any](), shape_env_of(counts)
    for node, wanted in zip(arguments, itertools.chain(axis_names, itertools.repeat({}))):
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            if isinstance(size, torch.SymInt):
                env = size.node.shape_env
                for symbol in size.node.expr.free_symbols - names.keys():
                    given = env.source_name_to_debug_name
                    own = [given.get(each.name, each.name) for each in env.var_to_sources[symbol]]
                    own = [re.sub(r"\W+", "_", wanted[axis].name)] if axis in wanted else own
                    emptiable |= {symbol} if axis in wanted and wanted[axis].may_be_empty else set()
                    name = next((n for n in own if _is_free(n) and n not in names.values()), None)
                    names[symbol] = name or f"{node.name}_axis{axis}"
    return Symbols(env, names, emptiable=emptiable) if names or shape_env_of(counts) else Symbols()


def _is_free(name: str) -> bool:
    """Return whether a symbol may have this name, and still be read back from a size's text."""
    is_ours = re.fullmatch(r"max|clamp|count\d+|(first|last)_phase", name)
    return name.isidentifier() and not (is_ours or keyword.iskeyword(name))

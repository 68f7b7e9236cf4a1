"""Caches inference graphs above AOTAutograd, so that a warm start costs little more than Dynamo.

A graph is stored only if AOTAutograd's wrapper would have next to nothing to do: the compiled graph
takes Dynamo's arguments, makes their updates itself, and returns tensors that need no history.
"""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.utils import make_boxed_func

from stridewise.core.artifact import Guard
from stridewise.dynamo.assembled import Assembled, SegmentCall, TorchOp
from stridewise.dynamo.assembly import home_among
from stridewise.dynamo.captured import Captured
from stridewise.dynamo.fallback import report
from stridewise.dynamo.graph_keys import graph_key
from stridewise.dynamo.nodes import is_write
from stridewise.dynamo.scripts import NotStorableError, Script
from stridewise.dynamo.settings import BackendSettings
from stridewise.dynamo.versions import VersionedGraph
from stridewise.passes.cache import cache_key, find_piece, keep_artifact, keep_piece
from stridewise.passes.compiler.driver import find_current, toolchain_key
from stridewise.runtime_bench.devices.torch_switches import torch_tf32_settings

_log = logging.getLogger("stridewise")


@dataclass(frozen=True)
class _Part:
    """One of an assembled graph's parts, as JSON can hold it. Just one field is set."""

    size: int | None = None
    op: TorchOp | None = None
    segment: SegmentCall | None = None
    in_torch: Script | None = None


@dataclass(frozen=True)
class _Returned:
    """What AOTAutograd's wrapper does to one result."""

    # The axes that it marks as dynamic, for the graphs that follow.
    dynamic_axes: tuple[int, ...]
    # The argument that it returns in the result's place, if any.
    argument: int | None


@dataclass(frozen=True)
class _Record:
    function: Script
    parts: tuple[_Part, ...]
    fallbacks: Mapping[str, str]
    guards: tuple[Guard, ...]
    # The conditions on the sizes that tracing relied on, as torch writes them.
    assumed: str | None
    results: tuple[_Returned, ...]


class StoredGraph:
    """The place in the cache of one captured graph. It raises `NotStorableError` if it has none."""

    def __init__(
        self,
        module: fx.GraphModule,
        captured: Captured,
        settings: BackendSettings,
        constant: Sequence[int],
    ) -> None:
        self._captured, self._constant = captured, constant
        values = (node.meta.get("example_value") for node in module.graph.nodes)
        self._home = home_among(each for each in values if isinstance(each, torch.Tensor))
        switches = torch_tf32_settings() if settings.may_use_tf32(self._home) else (False, False)
        self._settings = replace(settings, tf32_convs=switches[0], tf32_matmuls=switches[1])
        target = settings.target_for(self._home)
        toolchain = settings.passes is None and toolchain_key(
            target, self._settings.options_for(target)
        )
        if settings.tune or not toolchain:
            raise NotStorableError("it is tuned, or compiled with code that is not ours")
        self._key = graph_key(module, captured, self._settings, toolchain, constant)
        self._sizes = [value for value in captured.values if isinstance(value, torch.SymInt)]

    def restored(
        self,
        settings: BackendSettings,
        through_aot: Callable[..., Callable[..., Any]],
        eager: Callable[..., Any],
    ) -> Callable[..., Any] | None:
        """Return the graph's function, or None if the cache has none that holds at these sizes."""
        if not (entry := find_piece(self._key, _Record)):
            return None
        env, hints = self._captured.env, [size.node.hint for size in self._sizes]
        if entry.assumed and not (env and env.evaluate_guards_expression(entry.assumed, hints)):
            return None
        parts: list[Any] = []
        for number, part in enumerate(entry.parts):
            if not part.segment:
                parts.append(part.op or part.size)
            elif artifact := find_current(self._key_of(number)):
                parts.append(replace(part.segment, artifact=artifact, in_torch=part.in_torch))
            else:
                return None
        if entry.assumed:
            # This adds them to the guards that Dynamo checks.
            bool(env.evaluate_guards_expression(entry.assumed, self._sizes))
        for subject, reason in entry.fallbacks.items():
            report(subject, reason, settings.strict)
        assembled = Assembled(entry.function, tuple(parts), entry.fallbacks, entry.guards)
        constant = sorted(
            {at for p in entry.parts if p.segment for at in p.segment.weights.values()}
        )
        graph = _Restored("forward", self._captured.values, settings, self._home, constant)
        graph.stored, graph.through_aot, graph.eager = (
            {self._settings: assembled},
            through_aot,
            eager,
        )
        _log.info("forward: restored from the cache")
        return partial(_as_aot_calls, graph, entry.results)

    def keeper(self, graph: fx.Graph) -> Callable[[BackendSettings, Assembled], None] | None:
        """Return a function that stores AOTAutograd's inference graph once it is compiled."""
        about = (context := torch._guards.TracingContext.get()).fw_metadata
        taken = [
            getattr(node.meta.get("desc"), "idx", None)
            for node in graph.find_nodes(op="placeholder")
        ]
        if not about or taken != list(range(len(self._captured.values))):
            return None
        kinds = [each.output_type.name for each in about.output_info]
        # A view of an argument is one of ours too, unless the argument has been written to.
        are_views_lost = "alias_of_input" in kinds and any(map(is_write, graph.nodes))
        other_kinds = set(kinds) - {"non_alias", "unsafe_view_alias", "is_input", "alias_of_input"}
        more: tuple[object, ...] = (
            about.num_mutated_inp_runtime_indices,
            about.tokens,
            are_views_lost,
            other_kinds,
        )
        more += (context.guards_context.aotautograd_guards,)
        if any(more) or about.grad_enabled_mutation is not None or about.is_rng_op_functionalized:
            return None
        env = self._captured.env
        results = tuple(
            _Returned(tuple(each.dynamic_dims or ()), each.base_idx if kind == "is_input" else None)
            for each, kind in zip(about.output_info, kinds)
        )
        guards = env and env.get_pruned_guards(self._sizes)
        assumed = env and env.produce_guards_expression(self._sizes, guards=guards)
        return partial(self._keep, assumed, results)

    def _keep(
        self, assumed: str | None, results: Any, settings: BackendSettings, assembled: Assembled
    ) -> None:
        if settings != self._settings:
            return
        try:
            parts = tuple(map(_stored_part, assembled.parts))
            function = Script.of(assembled.function)
        except NotStorableError as reason:
            _log.info("forward: not cached whole, since %s", reason)
            return
        for number, part in enumerate(assembled.parts):
            if isinstance(part, SegmentCall) and part.artifact:
                keep_artifact(self._key_of(number), part.artifact)
        keep_piece(
            self._key,
            _Record(function, parts, assembled.fallbacks, assembled.guards, assumed, results),
        )

    def _key_of(self, part: int) -> str:
        return cache_key(self._key.encode(), part)


def _stored_part(part: int | TorchOp | SegmentCall) -> _Part:
    if isinstance(part, SegmentCall):
        bare = replace(part, artifact=None, in_torch=None)
        return _Part(segment=bare, in_torch=Script.of(part.in_torch))
    if not isinstance(part, TorchOp):
        return _Part(size=part)
    if not isinstance(part.op, torch._ops.OpOverload):
        raise NotStorableError(f"it calls {part.op}")
    return _Part(op=replace(part, op=str(part.op)))


class _Restored(VersionedGraph):
    """A graph from the cache. A call that it cannot serve goes through AOTAutograd after all."""

    stored: Mapping[BackendSettings, Assembled]
    through_aot: Callable[..., Callable[..., Any]]
    eager: Callable[..., Any]

    def _generalize(self, settings: BackendSettings) -> Assembled | None:
        return self.stored.get(settings)

    def _for_these_sizes(
        self, settings: BackendSettings, args: Sequence[Any]
    ) -> Callable[..., Any]:
        return make_boxed_func(self.through_aot(args, settings))

    def _in_torch(self) -> Callable[..., Any]:
        return self.eager


def _as_aot_calls(graph: _Restored, returned: Sequence[_Returned], *args: Any) -> Any:
    """Call a graph as AOTAutograd's wrapper would: its ops have their casts, and no history."""
    with torch.no_grad(), torch._C._DisableAutocast():
        results = list(graph(list(args)))
    for at, each in enumerate(returned):
        if each.argument is not None:
            results[at] = args[each.argument]
        if each.dynamic_axes:
            _marker()(results[at], set(each.dynamic_axes))
    return results


@functools.cache
def _marker() -> Any:
    """Return AOTAutograd's function that marks axes as dynamic, whose name differs by release."""
    from torch._functorch._aot_autograd import runtime_wrappers

    known = vars(runtime_wrappers)
    return known.get("mark_dynamo_propagated_dynamic_indices") or known["maybe_mark_dynamic_helper"]

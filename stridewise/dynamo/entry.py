"""The entry point that torch.compile calls for each graph that it captures."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import aot_eager

from stridewise.dynamo.settings import BackendSettings
from stridewise.errors import InvalidValueError
from stridewise.machine import collector_paused
from stridewise.passes.compiler.presence import require_compiler


@collector_paused()
def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Split a graph into forward and backward graphs, each of which compiles when it first runs."""
    require_compiler()
    from stridewise.dynamo.fallback import NO_FALLBACK, report_failure

    if mode not in (None, "default", "reduce-overhead"):
        raise InvalidValueError(
            f"the stridewise backend has no mode {mode!r}: use reduce-overhead, or options="
        )
    settings = BackendSettings.parse({"graphs": mode == "reduce-overhead", **(options or {})})
    try:
        return _compiled(module, example_inputs, settings)
    except Exception as error:
        if isinstance(error, NO_FALLBACK):
            raise
        # If torch cannot trace it either, its own error says why.
        in_torch = aot_eager(module, list(example_inputs))
        report_failure("a graph", error, settings.strict)
        return in_torch


def _compiled(
    module: fx.GraphModule, example_inputs: Sequence[Any], settings: BackendSettings
) -> Callable[..., Any]:
    from stridewise.dynamo.captured import Captured
    from stridewise.dynamo.reuse import Serving, earlier_for
    from stridewise.dynamo.specializing import SpecializingGraph
    from stridewise.passes.frontend.decompositions import for_any_target
    from stridewise.passes.frontend.eager_equivalents import EAGER_EQUIVALENTS
    from stridewise.passes.frontend.gpu_ops import expose_batch_norm_updates

    default_dtype, captured = torch.get_default_dtype(), Captured(module)
    if earlier := earlier_for(captured, settings):
        return earlier

    def defer(name: str, graph: fx.GraphModule, _: Sequence[Any]) -> SpecializingGraph:
        return SpecializingGraph(name, graph, settings, default_dtype)

    expose_batch_norm_updates(module.graph)
    if replaced := [node for node in module.graph.nodes if node.target in EAGER_EQUIVALENTS]:
        for node in replaced:
            node.target = EAGER_EQUIVALENTS[node.target]
        module.recompile()
    backend = aot_autograd(
        fw_compiler=partial(defer, "forward"),
        bw_compiler=partial(defer, "backward"),
        # The target is known only when the graph is called.
        decompositions=dict(for_any_target()),
    )
    compiled = backend(module, example_inputs)
    return Serving(captured, compiled, settings) if captured.env else compiled

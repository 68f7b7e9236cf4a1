"""The entry point that torch.compile calls for each graph that it captures."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import fx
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
    from stridewise.dynamo.aot import constant_arguments, is_inference, through_aot
    from stridewise.dynamo.captured import Captured
    from stridewise.dynamo.reuse import Serving, earlier_for
    from stridewise.dynamo.scripts import NotStorableError
    from stridewise.dynamo.stored import StoredGraph

    captured, stored = Captured(module), None
    constant = constant_arguments(module.graph) if settings.freeze else ()
    if earlier := earlier_for(captured, settings):
        return earlier
    if is_inference(captured.values):
        with suppress(NotStorableError):
            stored = StoredGraph(module, captured, settings, constant)
    traced = partial(through_aot, module, constant, torch.get_default_dtype())
    compiled = stored and stored.restored(settings, traced, module.forward)
    compiled = compiled or traced(example_inputs, settings, stored)
    return Serving(captured, compiled, settings) if captured.env else compiled

"""Takes a Dynamo graph through AOTAutograd, which gives functional ATen graphs."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd

from stridewise.dynamo.assembly import home_among
from stridewise.dynamo.replacements import replaced
from stridewise.dynamo.saving import split_joint_graph
from stridewise.dynamo.seeds import merge_seeds
from stridewise.dynamo.settings import BackendSettings
from stridewise.dynamo.specializing import SpecializingGraph
from stridewise.dynamo.stored import StoredGraph
from stridewise.passes.frontend.attention import attention_rewrites
from stridewise.passes.frontend.decompositions import for_any_target
from stridewise.passes.frontend.gpu_ops import expose_batch_norm_updates
from stridewise.passes.frontend.quantizing import quantized_rewrites
from stridewise.passes.frontend.randomness import RANDOM_REWRITES

_OWNED = re.compile(r"\._(parameters|buffers)\[[^]]+\]$")


def is_inference(arguments: Sequence[Any]) -> bool:
    """Return whether a graph on these arguments records nothing for autograd, as it starts."""
    tensors = (each for each in arguments if isinstance(each, torch.Tensor))
    return not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))


def constant_arguments(graph: fx.Graph) -> tuple[int, ...]:
    """Return the positions of the arguments that are a module's parameters or buffers."""
    sources = (node.meta.get("grapharg") for node in graph.find_nodes(op="placeholder"))
    names = (getattr(getattr(each, "source", None), "name", "") for each in sources)
    return tuple(
        at for at, name in enumerate(names) if _OWNED.search(name() if callable(name) else name)
    )


def through_aot(
    module: fx.GraphModule,
    constant: Sequence[int],
    default_dtype: torch.dtype,
    arguments: Sequence[Any],
    settings: BackendSettings,
    stored: StoredGraph | None = None,
) -> Callable[..., Any]:
    """Return the graph's function. Its forward and backward graphs compile when they first run."""

    def defer(name: str, graph: fx.GraphModule, _: Sequence[Any]) -> SpecializingGraph:
        return SpecializingGraph(name, graph, settings, default_dtype)

    def defer_inference(graph: fx.GraphModule, _: Sequence[Any]) -> SpecializingGraph:
        merge_seeds(graph.graph)
        graph.recompile()
        origins = (node.meta.get("desc") for node in graph.graph.find_nodes(op="placeholder"))
        frozen = [at for at, each in enumerate(origins) if getattr(each, "idx", None) in constant]
        made = SpecializingGraph(
            "forward", graph, settings, default_dtype, frozen if settings.freeze else ()
        )
        made.keep = (stored and stored.keeper(graph.graph)) or made.keep
        return made

    expose_batch_norm_updates(module.graph)
    # The target is known only when the graph is called.
    table = for_any_target() | quantized_rewrites()
    # Dynamo defines this op when it first writes an optimizer's `addcmul_` with it.
    if hasattr(torch.ops.prims, "fma"):
        table[torch.ops.prims.fma.default] = lambda a, b, addend: a * b + addend
    if not settings.fallback_random:
        table |= RANDOM_REWRITES | attention_rewrites(drops=True)
    home = home_among(each for each in arguments if isinstance(each, torch.Tensor))
    backend = aot_autograd(
        fw_compiler=partial(defer, "forward"),
        bw_compiler=partial(defer, "backward"),
        inference_compiler=defer_inference,
        partition_fn=partial(split_joint_graph, on_cpu=settings.is_for_cpu(home)),
        decompositions=table,
        keep_inference_input_mutations=is_inference(arguments),
    )
    with replaced(module, draws=not settings.fallback_random):
        return backend(module, arguments)

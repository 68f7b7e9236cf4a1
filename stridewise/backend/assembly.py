"""Joins compiled segments and the ops left to torch into one Python function."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from stridewise.backend.nodes import is_item, producer_of, tensors_in
from stridewise.backend.partition import Segment
from stridewise.backend.recording import record
from stridewise.backend.segments import SegmentCompiler
from stridewise.backend.settings import Settings
from stridewise.runtime_bench.runtime.kernel import Kernel


def assemble(name: str, module: fx.GraphModule, settings: Settings) -> Callable[..., Any]:
    """A function that does what a static, functional ATen graph does."""
    home = home_of(module.graph)
    graph = fx.Graph()
    copies = {node: graph.node_copy(node) for node in module.graph.find_nodes(op="placeholder")}

    def value_of(node: fx.Node) -> fx.Node:
        """Views and constants are emitted only here, when something reads them."""
        if node not in copies:
            copies[node] = graph.node_copy(node, value_of)
        return copies[node]

    def argument_of(node: fx.Node) -> fx.Node:
        """torch traces some of its ops' lesser results, such as statistics, in another type."""
        value = value_of(node)
        if is_item(value) and isinstance(producer_of(value).target, torch._ops.OpOverload):
            return graph.call_method("to", (value, node.meta["val"].dtype))
        return value

    for step in SegmentCompiler(name, module.graph, home, settings).steps():
        if isinstance(step, fx.Node):
            value_of(step)
            continue
        segment, kernel = step
        if settings.graphs:
            kernel.session.uses_graphs = True
        args = tuple(map(argument_of, segment.inputs))
        call = graph.call_function(_caller(segment, kernel, home), args)
        for position, node in enumerate(segment.outputs):
            copies[node] = graph.call_function(operator.getitem, (call, position))
    graph.output(fx.map_arg(module.graph.output_node().args[0], value_of))
    return fx.GraphModule(module, graph).forward


def home_of(graph: fx.Graph) -> torch.device:
    return next((t.device for t in tensors_in(list(graph.nodes)) if t.is_cuda), torch.device("cpu"))


def _caller(segment: Segment, kernel: Kernel, home: torch.device) -> Callable[..., Any]:
    specs = kernel.artifact.manifest.interface.outputs
    restrided = [
        (position, traced.stride(), _same_places(traced, spec.strides))
        for position, (traced, spec) in enumerate(zip(tensors_in(segment.outputs), specs))
        if traced.stride() != spec.strides
    ]

    def run_segment(*args: torch.Tensor) -> list[torch.Tensor]:
        record(kernel, args)
        results = kernel.run(args)
        if results and results[0].device != home:
            results = [result.to(home) for result in results]
        for position, strides, in_place in restrided:
            result = results[position]
            if in_place:
                result.as_strided_(result.shape, strides)
            else:
                results[position] = result.new_empty_strided(result.shape, strides).copy_(result)
        return results

    return run_segment


def _same_places(tensor: torch.Tensor, strides: tuple[int, ...]) -> bool:
    """Whether the strides differ only where they are never used, on axes of size 1."""
    return all(n == 1 or a == b for n, a, b in zip(tensor.shape, tensor.stride(), strides))

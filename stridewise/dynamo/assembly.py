"""Joins compiled segments and the ops left to torch into one Python function."""

import operator
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import fx
from torch.fx._lazy_graph_module import _LazyGraphModule

from stridewise.core.artifact import Artifact, Dispatch
from stridewise.dynamo.assembled import Assembled, SegmentCall, TorchOp
from stridewise.dynamo.fallback import computes_nothing, depends_on_data
from stridewise.dynamo.nodes import aten, is_item, is_view, is_write, producer_of, tensors_in
from stridewise.dynamo.partition import Segment
from stridewise.dynamo.scalars import inline_constant_scalars
from stridewise.dynamo.segments import SegmentCompiler
from stridewise.dynamo.settings import BackendSettings
from stridewise.passes.frontend.graphs import origin_of_node
from stridewise.passes.frontend.symbolic import Symbols
from stridewise.runtime_bench.runtime.parts import LeftToTorch


def assemble(
    name: str,
    module: fx.GraphModule,
    settings: BackendSettings,
    symbols: Symbols,
    constant: Collection[int],
) -> Assembled:
    """Compile the segments of an ATen graph, and join them with the remaining ops.

    The arguments at the positions `constant` are frozen, unless the graph writes to them.
    """
    home, graph, source = home_of(module.graph), fx.Graph(), fx.Graph()
    source.output(source.graph_copy(module.graph, {}))
    inline_constant_scalars(source, module, home)
    for write in filter(is_write, source.nodes):
        write.replace_all_uses_with(write.all_input_nodes[0])
    given, parts = graph.placeholder("parts"), list[Any]()
    args = graph.placeholder("arguments")
    copies = {
        node: graph.call_function(operator.getitem, (args, at))
        for at, node in enumerate(source.find_nodes(op="placeholder"))
    }
    graph.call_method("clear", (args,))
    frozen = {
        node: at
        for at, node in enumerate(copies)
        if at in constant and not any(map(is_write, node.users))
    }

    def new_part(part: object) -> fx.Node:
        parts.append(part)
        return graph.call_function(operator.getitem, (given, len(parts) - 1))

    for node in _sizes_apart(source):
        copies[node] = new_part(symbols.size(node.meta["val"]))

    def value_of(node: fx.Node) -> fx.Node:
        """Return a node's copy. Views and constants are emitted only here, when they are read."""
        if node not in copies:
            copies[node] = graph.node_copy(node, value_of)
        return copies[node]

    def argument_of(node: fx.Node) -> fx.Node:
        """Return a node's copy as a kernel's argument, cast to its traced dtype if need be.

        torch traces some secondary results, such as statistics, in another dtype than eager's.
        """
        value = value_of(node)
        if is_item(node) and producer_of(node) in in_torch:
            return graph.call_method("to", (value, node.meta["val"].dtype))
        return value

    compiler = SegmentCompiler(name, source, home, settings, symbols, frozen.keys())
    in_torch: set[fx.Node] = set()
    for step in compiler.steps():
        if isinstance(step, fx.Node):
            copy = value_of(step)
            if isinstance(step.target, torch._ops.OpOverload):
                in_torch.add(step)
            if not (is_view(step) or computes_nothing(step)):
                with graph.inserting_before(copy):
                    op = new_part(TorchOp(_left_to_torch(name, step), step.target))
                copy.op, copy.target, copy.args = "call_method", "__call__", (op, *copy.args)
            continue
        segment, artifact = step
        caller = new_part(_segment_call(segment, artifact, frozen, symbols))
        inputs = [argument_of(node) for node in segment.inputs if node not in frozen]
        # The list is a node of its own, after which FX drops its names for the inputs.
        call = graph.call_method("__call__", (caller, graph.call_method("copy", (inputs,))))
        for position, node in enumerate(segment.outputs):
            copies[node] = graph.call_function(operator.getitem, (call, position))
    graph.output(fx.map_arg(source.output_node().args[0], value_of))
    return Assembled(fx.GraphModule(module, graph), tuple(parts), compiler.fallbacks)


def _left_to_torch(phase: str, node: fx.Node) -> LeftToTorch:
    module, source, glossary = origin_of_node(node)
    name = str(node.target).removesuffix(".default")
    return LeftToTorch(phase, Dispatch(name, "compute", source, module), glossary)


def _segment_call(
    segment: Segment, artifact: Artifact, frozen: Mapping[fx.Node, int], symbols: Symbols
) -> SegmentCall:
    """Describe a compiled segment, with a module that runs the same ops eagerly."""
    graph, sizes = fx.Graph(), list[int]()
    given, inputs = graph.placeholder("sizes"), sorted(segment.inputs, key=frozen.__contains__)
    copies = {node: graph.placeholder(node.name) for node in inputs}

    def value_of(node: fx.Node) -> fx.Node:
        if node not in copies and isinstance(size := node.meta.get("val"), torch.SymInt):
            sizes.append(symbols.size(size))
            copies[node] = graph.call_function(operator.getitem, (given, len(sizes) - 1))
        elif node not in copies:
            copies[node] = graph.node_copy(node, value_of)
            if str(node.target).startswith("aten.empty"):
                # Our kernels give zeros, and are verified against these ops.
                copies[node] = graph.call_function(aten.zero.default, (copies[node],))
        return copies[node]

    # Nodes are copied in graph order, so that the recursion stays shallow.
    for node in *segment.nodes, *segment.writes:
        value_of(node)
    graph.output(list(map(value_of, segment.outputs)))
    strides = tuple(tuple(map(symbols.size, t.stride())) for t in tensors_in(segment.outputs))
    weights = {node.name: frozen[node] for node in inputs if node in frozen}
    return SegmentCall(artifact, strides, weights, _LazyGraphModule({}, graph), tuple(sizes))


def _sizes_apart(graph: fx.Graph) -> list[fx.Node]:
    """Detach the nodes that compute sizes from their operands, hoist them, and return them.

    Sizes follow from the call's own, so reading one off a tensor must not end its segment.
    """
    found = [
        node
        for node in graph.nodes
        if node.op == "call_function" and isinstance(node.meta.get("val"), torch.SymInt)
        if not depends_on_data(node.meta["val"])
    ]
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node in found:
        node.target, node.args, node.kwargs = int, (), {}
        if node is not first:
            first.prepend(node)
    return found


def home_of(graph: fx.Graph) -> torch.device:
    """Return a graph's home device: that of its first CUDA tensor, or else the CPU."""
    return home_among(tensors_in(list(graph.nodes)))


def home_among(tensors: Iterable[torch.Tensor]) -> torch.device:
    """Return the device of the first CUDA tensor, or else the CPU."""
    return next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))

"""Joins compiled segments and the ops left to torch into one Python function."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import fx

from stridewise.core.artifact import Dispatch
from stridewise.core.sizes import Symbol, symbols_in, with_sizes
from stridewise.dynamo.fallback import computes_nothing, depends_on_data, report_failure
from stridewise.dynamo.nodes import is_item, is_view, producer_of, tensors_in
from stridewise.dynamo.partition import Segment
from stridewise.dynamo.scalars import inline_constant_scalars
from stridewise.dynamo.segments import SegmentCompiler
from stridewise.dynamo.settings import BackendSettings
from stridewise.passes.frontend.graphs import origin_of_node
from stridewise.passes.frontend.symbolic import Symbols
from stridewise.runtime_bench.runtime.arguments import Fitted
from stridewise.runtime_bench.runtime.kernel import Kernel
from stridewise.runtime_bench.runtime.parts import Compiled, LeftToTorch, announced

Values = Mapping[str, int]


@dataclass(frozen=True)
class Assembled:
    """A graph as a Python function, which is not yet bound to the values of its dynamic sizes.

    Each of `parts` maps those values to a size or to a segment's callable. `function` takes the
    list of what they return, and then the graph's arguments.
    """

    function: Callable[..., Any]
    parts: Sequence[Callable[[Values], Any]]
    symbols: Sequence[Symbol]

    def at(self, values: Values) -> Callable[..., Any]:
        """Return the function for these values of the symbols.

        It raises `InvalidValueError` for sizes that a kernel cannot take.
        """
        return partial(self.function, [part(values) for part in self.parts])


def assemble(
    name: str, module: fx.GraphModule, settings: BackendSettings, symbols: Symbols
) -> Assembled:
    """Compile the segments of a functional ATen graph, and join them with the remaining ops."""
    home, graph, source = home_of(module.graph), fx.Graph(), fx.Graph()
    source.output(source.graph_copy(module.graph, {}))
    inline_constant_scalars(source, module, home)
    given, parts, needed = graph.placeholder("parts"), list[Any](), list[object]()
    copies = {node: graph.node_copy(node) for node in source.find_nodes(op="placeholder")}

    def new_part(part: Callable[[Values], Any], sizes: object) -> fx.Node:
        parts.append(part)
        needed.append(sizes)
        return graph.call_function(operator.getitem, (given, len(parts) - 1))

    for node in _sizes_apart(source):
        size = symbols.size(node.meta["val"])
        copies[node] = new_part(partial(with_sizes, size), size)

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
        if is_item(value) and isinstance(producer_of(value).target, torch._ops.OpOverload):
            return graph.call_method("to", (value, node.meta["val"].dtype))
        return value

    steps = SegmentCompiler(name, source, home, settings, symbols).steps()
    for step in steps:
        if isinstance(step, fx.Node):
            value_of(step)
            continue
        segment, kernel = step
        if settings.graphs:
            kernel.session.uses_graphs = True
        strides = [tuple(map(symbols.size, t.stride())) for t in tensors_in(segment.outputs)]
        dynamic = kernel.artifact.manifest.dynamic
        own = [symbol.size for symbol in dynamic.interface.symbols] if dynamic else []
        in_torch = partial(_in_torch, segment, symbols)
        calling = partial(_caller, kernel, in_torch, own, strides, home, settings.strict)
        caller = new_part(calling, (own, strides))
        call = graph.call_method("__call__", (caller, *map(argument_of, segment.inputs)))
        for position, node in enumerate(segment.outputs):
            copies[node] = graph.call_function(operator.getitem, (call, position))
    graph.output(fx.map_arg(source.output_node().args[0], value_of))
    for step in steps:
        if isinstance(step, fx.Node) and not (is_view(step) or computes_nothing(step)):
            copies[step].target = announced(_left_to_torch(name, step), cast(Any, step.target))
    return Assembled(fx.GraphModule(module, graph).forward, parts, symbols_in(needed))


def _left_to_torch(phase: str, node: fx.Node) -> LeftToTorch:
    module, source, glossary = origin_of_node(node)
    name = str(node.target).removesuffix(".default")
    return LeftToTorch(phase, Dispatch(name, "compute", source, module), glossary)


def _in_torch(segment: Segment, symbols: Symbols, values: Values, *args: torch.Tensor) -> list[Any]:
    """Run a segment eagerly, op by op."""
    known: dict[fx.Node, Any] = dict(zip(segment.inputs, args))

    def value_of(node: fx.Node) -> Any:
        if isinstance(size := node.meta.get("val"), torch.SymInt):
            return with_sizes(symbols.size(size), values)
        if node not in known:
            positional, keywords = fx.map_arg((node.args, node.kwargs), value_of)
            known[node] = cast(Any, node.target)(*positional, **keywords)
        return known[node]

    # Nodes are evaluated in graph order, so that the recursion stays shallow.
    return [value_of(node) for node in (*segment.nodes, *segment.outputs)][len(segment.nodes) :]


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
    return next((t.device for t in tensors_in(list(graph.nodes)) if t.is_cuda), torch.device("cpu"))


def _caller(
    kernel: Kernel,
    in_torch: Callable[..., list[torch.Tensor]],
    symbols: Sequence[int],
    traced_strides: Sequence[tuple[int, ...]],
    home: torch.device,
    strict: bool,
    values: Values,
) -> Callable[..., Any]:
    """Return a function that runs a segment's kernel at these sizes, or torch if that fails.

    Its results are on the home device, and have the strides that torch traced.
    """
    sizes, wanted = with_sizes((tuple(symbols), traced_strides), values)
    fitted: Fitted = kernel.sizer.at(sizes) if kernel.sizer else kernel.fitted_to(())
    restrided = []
    for position, (strides, own) in enumerate(zip(wanted, fitted.outputs)):
        if strides != own.strides:
            # Strides on axes of size 1 are never used, so changing only those takes no copy.
            in_place = all(n == 1 or a == b for n, a, b in zip(own.shape, strides, own.strides))
            restrided.append((position, strides, in_place))

    def run_segment(*args: torch.Tensor) -> list[torch.Tensor]:
        try:
            results = kernel.run(args, None, fitted)
        except Exception as error:
            report_failure(f"a part of the {kernel.name} graph", error, strict)
            return in_torch(values, *args)
        if results and results[0].device != home:
            results = [result.to(home) for result in results]
        for position, strides, in_place in restrided:
            result = results[position]
            if in_place:
                result.as_strided_(result.shape, strides)
            else:
                results[position] = result.new_empty_strided(result.shape, strides).copy_(result)
        return results

    return announced(Compiled(kernel, sizes, partial(in_torch, values)), run_segment)

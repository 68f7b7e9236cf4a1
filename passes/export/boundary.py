"""Leaves only tensors at the boundary of an exported graph, and describes it."""

from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import InputKind

from stridewise.errors import UnsupportedError
from stridewise.passes.artifact import Interface
from stridewise.passes.export.trees import describe_tree
from stridewise.passes.signatures.tensors import spec_of


def check_pure(exported: torch.export.ExportedProgram) -> None:
    """A kernel keeps no state between calls, and has no random numbers."""
    names = exported.graph_signature
    if len(names.user_outputs) != len(names.output_specs):
        raise UnsupportedError(
            "the module changes a buffer or an argument in place: with batch norm, call .eval(), "
            'or train through torch.compile(backend="stridewise")'
        )
    for node in exported.graph.nodes:
        seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        # Attention has the tag even with no dropout.
        if seeded and "attention" not in str(node.target):
            raise UnsupportedError(
                f"the module draws random numbers in {node.target}: with dropout, call .eval()"
            )


def keep_tensors(exported: torch.export.ExportedProgram) -> Interface:
    """Other arguments and results are constants, which move into the interface's trees."""
    graph = exported.graph
    placeholders = zip(graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs)
    arguments = [node for node, spec in placeholders if spec.kind == InputKind.USER_INPUT]
    output = graph.output_node()
    results: Any = output.args[0]
    given, returned = [_value(n) for n in arguments], [_value(n) for n in results]
    inputs = []
    for node, value in zip(arguments, given):
        if isinstance(value, torch.Tensor):
            inputs.append(spec_of(node.name, value))
    tensors = [node for node in results if isinstance(_value(node), torch.Tensor)]
    if not tensors:
        raise UnsupportedError("the module returns no tensor")
    outputs = [spec_of(f"output{n}", _value(node)) for n, node in enumerate(tensors)]
    output.args = (tuple(_computed(node, output) for node in tensors),)
    for node, value in zip(arguments, given):
        if not isinstance(value, torch.Tensor):
            graph.erase_node(node)
    return Interface(
        tuple(inputs),
        tuple(outputs),
        describe_tree(exported.call_spec.in_spec, given),
        describe_tree(exported.call_spec.out_spec, returned),
    )


def _value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def _computed(node: fx.Node, output: fx.Node) -> fx.Node:
    """The importer cannot return a frozen weight as it is."""
    if node.op != "placeholder":
        return node
    with node.graph.inserting_before(output):
        clone = node.graph.call_function(torch.ops.aten.clone.default, (node,))
    clone.meta = {"val": node.meta["val"]}
    return clone

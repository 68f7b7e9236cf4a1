"""Nodes of a static, functional ATen graph to a program."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from stridewise.passes.artifact import Interface
from stridewise.passes.export.importing import import_function
from stridewise.passes.export.program import Program
from stridewise.passes.ir.locations import label_nodes
from stridewise.passes.signatures.tensors import spec_of

aten = torch.ops.aten

_IDENTITIES = (aten.detach.default, aten.alias.default, aten.lift_fresh.default)
_LABEL = re.compile(r'File "[^"@]*@([^"]+)", line (\d+)')
# Dynamo spells the path `stem.0` as `L['self']._modules['stem']._modules['0']`, or with getattr.
_PATH_NOISE = re.compile(r"getattr\(|^[LG]\['\w+'\]|(?<=\()[LG]\['\w+'\]|\b_modules\b")


def export_nodes(
    name: str, nodes: Sequence[fx.Node], inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]
) -> Program:
    """`nodes` compute `outputs` from `inputs`. Each one's `meta["val"]` gives its layout."""
    interface = Interface(
        tuple(spec_of(node.name, node.meta["val"]) for node in inputs),
        tuple(spec_of(node.name, node.meta["val"]) for node in outputs),
    )
    graph = _extract(nodes, inputs, outputs)
    bytecode = import_function(lambda importer: importer.import_stateless_graph(graph), interface)
    return Program(name, interface, bytecode, traced=True)


def source_of(node: fx.Node) -> str | None:
    """The `file:line` of the user's code that a node came from."""
    graph = fx.Graph()
    copy = graph.placeholder(node.name)
    copy.meta = _portable_meta(node)
    label_nodes(graph)
    found = _LABEL.search(copy.meta["stack_trace"] or "")
    return f"{found[1]}:{found[2]}" if found else None


def _extract(
    nodes: Sequence[fx.Node], inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]
) -> fx.Graph:
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = {"val": node.meta["val"]}
    for node in nodes:
        if node.target in _IDENTITIES:
            copies[node] = copies[node.all_input_nodes[0]]
            continue
        copy = copies[node] = graph.node_copy(node, copies.__getitem__)
        copy.meta = _portable_meta(node)
        if node.target is aten.lift_fresh_copy.default:
            # The importer wants a literal here, and the constant has become an argument.
            copy.target = aten.clone.default
    graph.output(tuple(copies[node] for node in outputs))
    label_nodes(graph)
    return graph


def _portable_meta(node: fx.Node) -> dict[str, Any]:
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    return {
        "val": node.meta.get("val"),
        "stack_trace": node.meta.get("stack_trace"),
        "nn_module_stack": {
            key: (".".join(re.findall(r"\w+", _PATH_NOISE.sub("", path))), kind)
            for key, (path, kind) in modules.items()
        },
    }

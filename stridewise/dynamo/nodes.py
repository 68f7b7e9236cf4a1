"""Helpers that inspect the nodes of an ATen graph."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

aten = torch.ops.aten


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Return the fake tensors that a node, or a pytree of nodes, produces."""
    nodes = [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, fx.Node)]
    leaves = pytree.tree_leaves([node.meta.get("val") for node in nodes])
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def operands_of(node: fx.Node) -> list[torch.Tensor]:
    """Return the fake tensors that a node reads."""
    return tensors_in(node.all_input_nodes)


def is_item(node: fx.Node) -> bool:
    """Return whether a node picks one result of an op that has several."""
    return node.target is operator.getitem


def producer_of(node: fx.Node) -> fx.Node:
    """Return the op node behind any `getitem`s, or else the node itself."""
    return producer_of(node.all_input_nodes[0]) if is_item(node) else node


def is_view(node: fx.Node) -> bool:
    """Return whether a node is the result of an ATen view op."""
    op = producer_of(node).target
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten":
        return False
    return op.is_view or op is aten._unsafe_view.default


def base_of(node: fx.Node) -> fx.Node:
    """Return the node that owns the storage of this node's first operand."""
    operand = node.all_input_nodes[0]
    return base_of(operand) if is_view(operand) else operand


def form_of(node: fx.Node) -> str:
    """Return a key that is equal for nodes with the same op, shapes, dtypes and constants."""

    def describe(operand: fx.Node) -> str:
        return str([(tensor.dtype, tuple(tensor.shape)) for tensor in tensors_in(operand)])

    return f"{node.target}{fx.map_arg((node.args, node.kwargs), describe)}"


def inherit_modules(graph: fx.Graph) -> None:
    """Attribute the nodes of a backward graph to modules.

    A backward op takes its forward op's module, and a sum of gradients takes its last term's.
    """
    for node in graph.nodes:
        meta = node.meta
        if meta.get("fwd_nn_module_stack"):
            meta["nn_module_stack"] = meta["fwd_nn_module_stack"]
        elif meta.get("is_gradient_acc") and not meta.get("nn_module_stack"):
            last = max(node.all_input_nodes).meta
            meta |= {key: last[key] for key in ("nn_module_stack", "stack_trace") if key in last}


def is_write(node: fx.Node) -> bool:
    """Return whether a node writes to an argument. AOTAutograd puts those last in a graph."""
    op = node.target
    is_mutable = isinstance(op, torch._ops.OpOverload) and op._schema.is_mutable
    return is_mutable and node.all_input_nodes[0].op == "placeholder"


def readers_of(node: fx.Node) -> Iterator[fx.Node]:
    """Yield the ops that read a node's memory, directly or through views."""
    for user in node.users:
        if is_view(user):
            yield from readers_of(user)
        elif user.op != "output":
            yield user

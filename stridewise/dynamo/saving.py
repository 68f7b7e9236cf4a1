"""Chooses what a forward pass saves, and what its backward pass computes again.

torch's min-cut partitioner does the choosing. It knows what Inductor fuses, so the values that cost
our kernels nothing to compute again are marked for it.
"""

from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import CheckpointPolicy

from stridewise.dynamo.nodes import aten, is_view, operands_of, tensors_in
from stridewise.dynamo.seeds import merge_seeds
from stridewise.passes.frontend.randomness import draws_seeds
from stridewise.passes.signatures.random_math import RANDOM_BITS

_CASTS = aten._to_copy.default, torch.ops.prims.convert_element_type.default


def split_joint_graph(joint: fx.GraphModule, inputs: Any, **given: Any) -> Any:
    """Return the forward and the backward graph of AOTAutograd's joint one."""
    merge_seeds(joint.graph)
    free, needed = _free_to_recompute(joint.graph), set[fx.Node]()
    for node in reversed(joint.graph.nodes):
        if node.meta.get("partitioner_tag") == "is_backward":
            needed.update(node.all_input_nodes)
        elif node in free and node in needed:
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            needed.update(node.all_input_nodes)
    joint.recompile()
    return min_cut_rematerialization_partition(joint, inputs, **given)


def _free_to_recompute(graph: fx.Graph) -> set[fx.Node]:
    """Return the widened copies of tensors, and what follows from seeds alone, such as masks."""
    drawn, widened = set[fx.Node](), set[fx.Node]()
    for node in (each for each in graph.nodes if each.op == "call_function"):
        sources = [each for each in node.all_input_nodes if tensors_in(each)]
        is_light = is_view(node) or node.target in (*_CASTS, RANDOM_BITS) or _is_pointwise(node)
        if is_light and sources and all(each in drawn or draws_seeds(each) for each in sources):
            drawn.add(node)
        elif _widens(node) or (is_view(node) and sources[0] in widened):
            widened.add(node)
    return drawn | widened


def _is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _widens(node: fx.Node) -> bool:
    if node.target not in _CASTS:
        return False
    (narrow,), (wide,) = operands_of(node), tensors_in(node)
    return narrow.itemsize < wide.itemsize and narrow.device == wide.device

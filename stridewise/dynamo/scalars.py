"""Handles the scalars that a graph holds as 0-d tensors, which torch lets stay on the host."""

from operator import attrgetter

import torch
from torch import fx

from stridewise.dynamo.nodes import aten, is_view, operands_of, tensors_in


def inline_constant_scalars(graph: fx.Graph, owner: fx.GraphModule, home: torch.device) -> None:
    """Turn each `torch.tensor(2.5)` that only ops on `home` read into a constant of kernels."""
    for node in graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        (source,), traced = node.all_input_nodes, node.meta["val"]
        if source.op != "get_attr" or traced.dim() or not all(_is_on(home, u) for u in node.users):
            continue
        if isinstance(value := attrgetter(str(source.target))(owner).item(), complex):
            continue
        node.target, node.args = aten.full.default, ([], value)
        node.kwargs = {"dtype": traced.dtype, "device": home}
        with traced.fake_mode:
            node.meta["val"] = torch.empty((), dtype=traced.dtype, device=home)


def _is_on(home: torch.device, node: fx.Node) -> bool:
    results = tensors_in(node)
    return bool(results) and not is_view(node) and all(each.device == home for each in results)


def is_host_arithmetic(node: fx.Node, home: torch.device) -> bool:
    """Return whether an op of a GPU's graph only computes a number on the host, as in eager."""
    tensors = (*operands_of(node), *tensors_in(node))
    return home.type != "cpu" and all(each.is_cpu and not each.dim() for each in tensors)

"""Draws all the seeds of a graph's random ops at once."""

import torch
from torch import fx

from stridewise.dynamo.nodes import aten
from stridewise.passes.frontend.randomness import draws_seeds, new_seed


def merge_seeds(graph: fx.Graph) -> None:
    """Replace the seeds of each device by the rows of one tensor, which is drawn first of all."""
    by_device: dict[torch.device, list[fx.Node]] = {}
    for node in filter(draws_seeds, graph.nodes):
        by_device.setdefault(node.meta["val"].device, []).append(node)
    for device, seeds in by_device.items():
        model, first = seeds[0], next(node for node in graph.nodes if node.op != "placeholder")
        with graph.inserting_before(first), model.meta["val"].fake_mode:
            args = *model.args[:2], [len(seeds), 2]
            every = graph.call_function(aten.randint.low, args, model.kwargs)
            every.meta["val"] = rows = new_seed(device, len(seeds))
            for number, node in enumerate(seeds):
                node.target, node.args, node.kwargs = aten.select.int, (every, 0, number), {}
                node.meta["val"] = rows[number]

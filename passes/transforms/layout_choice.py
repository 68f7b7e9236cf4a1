"""Picks a memory order for every tensor, so that the fewest elements have to be copied.

Tensors that are joined by ops which take any order form a group, and share one order. Where a group
meets an op that needs the logical order, or the function's boundary, that tensor votes with its
size. A kernel op votes for the order that it favours, scaled by its `layout_vote`.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from iree.compiler import ir

from stridewise.core.permutation import Permutation
from stridewise.core.sizes import example
from stridewise.passes.ir import torch_ir
from stridewise.passes.kernels.op import KERNEL_OPS, KernelOp
from stridewise.passes.transforms import layout_rules


def choose_layouts(function: ir.Operation) -> dict[ir.Value, Permutation]:
    """Return the memory order for a function's tensors. Those left out keep the logical order."""
    ballot, body = _Ballot(), torch_ir.body_of(function)
    ballot.require_logical(body.arguments)
    for op in body:
        ballot.consider(op.operation)
    return ballot.count()


class _Ballot:
    def __init__(self) -> None:
        # Each value's neighbours, with the neighbour's axis for each of the value's own.
        self._links: dict[ir.Value, list[tuple[ir.Value, Permutation]]] = defaultdict(list)
        self._votes: dict[ir.Value, dict[Permutation, float]] = defaultdict(dict)

    def consider(self, op: ir.Operation) -> None:
        name = torch_ir.name_of(op)
        if order := torch_ir.reordering(op):
            self._link(op.operands[0], op.result, order.inverse())
        elif layout_rules.has_layouts(op):
            self._consider_kernel(op, KERNEL_OPS[name])
        elif layout_rules.takes_any_order(op):
            rank = layout_rules.rank_of(op)
            tensors = (*op.results, *layout_rules.tensor_operands(op))
            first, *others = (v for v in tensors if len(torch_ir.shape_of(v)) == rank)
            for other in others:
                self._link(first, other, Permutation.identity(rank))
        elif name not in torch_ir.FROZEN and not _feeds_cat(op):
            self.require_logical([*op.operands, *op.results])

    def _consider_kernel(self, op: ir.Operation, kind: type[KernelOp]) -> None:
        favoured = Permutation.channels_last if kind.spatial else Permutation.identity
        for value, layout in zip((*op.operands, op.result), op.attributes["layouts"]):
            wanted = Permutation(layout).inverse() * favoured(len(layout))
            self._vote(value, wanted, kind.layout_vote)

    def require_logical(self, values: Sequence[ir.Value]) -> None:
        for value in filter(torch_ir.is_tensor, values):
            self._vote(value, Permutation.identity(len(torch_ir.shape_of(value))), 1)

    def _vote(self, value: ir.Value, layout: Permutation, weight: float) -> None:
        """Record a vote for a tensor's order, weighted by its size.

        Equal votes do not add up, since one copy serves every op that wants the same order.
        """
        votes, elements = self._votes[value], math.prod(map(example, torch_ir.shape_of(value)))
        votes[layout] = max(votes.get(layout, 0), weight * elements)

    def _link(self, a: ir.Value, b: ir.Value, axes: Permutation) -> None:
        self._links[a].append((b, axes))
        self._links[b].append((a, axes.inverse()))

    def count(self) -> dict[ir.Value, Permutation]:
        chosen: dict[ir.Value, Permutation] = {}
        for root in list(self._votes):
            if root not in chosen:
                group = self._group_of(root)
                candidates = dict.fromkeys(self._candidates(group))
                winner = next(iter(candidates))
                if len(candidates) > 1:
                    winner = max(candidates, key=lambda layout: self._support(group, layout))
                chosen |= {value: winner * axes for value, axes in group.items()}
        return chosen

    def _group_of(self, root: ir.Value) -> dict[ir.Value, Permutation]:
        """Return each tensor in the root's group, with its axis for each of the root's axes."""
        group, waiting = {root: Permutation.identity(len(torch_ir.shape_of(root)))}, [root]
        while waiting:
            value = waiting.pop()
            for neighbour, axes in self._links[value]:
                if neighbour not in group:
                    group[neighbour] = group[value] * axes
                    waiting.append(neighbour)
        return group

    def _candidates(self, group: dict[ir.Value, Permutation]) -> Iterator[Permutation]:
        for value, axes in group.items():
            yield from (layout * axes.inverse() for layout in self._votes[value])

    def _support(self, group: dict[ir.Value, Permutation], root_layout: Permutation) -> float:
        return sum(
            weight
            for value, axes in group.items()
            for layout, weight in self._votes[value].items()
            if layout.same_layout(root_layout * axes, torch_ir.shape_of(value))
        )


def _feeds_cat(op: ir.Operation) -> bool:
    cat = torch_ir.name_of(op) == torch_ir.LIST and torch_ir.only_user(op.result, "aten.cat")
    return bool(cat and layout_rules.takes_any_order(cat))

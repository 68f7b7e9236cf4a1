"""Partitions a graph into segments, which we compile, and single ops that are left to torch."""

from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property

from torch import fx

from stridewise.dynamo.nodes import (
    aten,
    is_item,
    is_view,
    is_write,
    operands_of,
    producer_of,
    readers_of,
    tensors_in,
)


@dataclass(frozen=True)
class Segment:
    """A set of ops that compile as one program, with the values that enter and leave it."""

    nodes: tuple[fx.Node, ...]
    inputs: tuple[fx.Node, ...]
    outputs: tuple[fx.Node, ...]
    # The `copy_` nodes to its inputs that it carries out itself, in place.
    writes: tuple[fx.Node, ...] = ()


@dataclass
class Partition:
    """A split of a graph that leaves `in_torch` to torch, and starts a segment at each of `cuts`.

    Any view outside `in_torch` *floats*: whoever reads it, a segment or torch, takes it from its
    base. So a view is never copied to cross between them, and results alias each other as they do
    in eager.
    """

    graph: fx.Graph
    in_torch: set[fx.Node] = field(default_factory=set)
    cuts: set[fx.Node] = field(default_factory=set)

    @cached_property
    def writes(self) -> list[fx.Node]:
        """The nodes that write to arguments. Any that no segment takes runs in torch, last."""
        return list(filter(is_write, self.graph.nodes))

    def floats(self, node: fx.Node) -> bool:
        """Return whether a node is a view that each of its readers takes for itself."""
        return is_view(node) and producer_of(node) not in self.in_torch

    def steps(self) -> list[fx.Node | list[fx.Node]]:
        """Return the steps in execution order: single ops for torch, and lists to compile."""
        # Even stages are torch's and odd ones ours. Each op takes the earliest that it can.
        stage_of: dict[fx.Node, int] = {}
        members: defaultdict[int, list[fx.Node]] = defaultdict(list)
        earliest = {"torch": 0, "compiled": 1}
        for node in self.graph.nodes:
            if is_write(node) or node.op == "output":
                continue
            stage = max((stage_of[operand] for operand in node.all_input_nodes), default=0)
            if node in self.in_torch:
                # Never before an earlier one, so that random numbers are drawn in eager's order.
                stage = earliest["torch"] = max(stage + stage % 2, earliest["torch"])
                members[stage].append(node)
            elif node.op == "call_function" and not is_item(node) and not is_view(node):
                if node in self.cuts:
                    earliest["compiled"] = (max(members, default=0) + 1) | 1
                stage = max(stage | 1, earliest["compiled"])
                members[stage].append(node)
            stage_of[node] = stage
        steps: list[fx.Node | list[fx.Node]] = []
        for stage, nodes in sorted(members.items()):
            steps.extend([nodes] if stage % 2 else nodes)
        return steps

    def segment(self, ops: Sequence[fx.Node]) -> Segment:
        """Return the segment that holds `ops` and the floating views that they read."""
        computed = {*ops, *(user for op in ops for user in op.users if is_item(user))}
        inside, entering = set(computed), set()
        writes = [node for node in self.writes if self._can_write(node, computed)]
        pending = [operand for op in (*ops, *writes) for operand in op.all_input_nodes]
        while pending:
            node = pending.pop()
            if node not in inside and self.floats(node):
                inside.add(node)
                pending.extend(node.all_input_nodes)
            elif node not in inside and tensors_in(node):
                entering.add(node)

        done = {*computed, *writes}

        def escapes(node: fx.Node) -> bool:
            return any(
                escapes(user) if self.floats(user) else user not in done for user in node.users
            )

        # Nodes sort in the graph's order.
        leaving = filter(escapes, computed)
        return Segment(*(tuple(sorted(nodes)) for nodes in (inside, entering, leaving, writes)))

    def _can_write(self, write: fx.Node, computed: Set[fx.Node]) -> bool:
        """Return whether these ops give an argument's new value, and alone read its old one."""
        if write.target is not aten.copy_.default or len(write.all_input_nodes) != 2:
            return False
        (argument, new), (old, value) = write.all_input_nodes, operands_of(write)
        kinds = [(each.dtype, each.device, str(each.shape)) for each in (old, value)]
        while self.floats(new):
            new = new.all_input_nodes[0]
        readers = set(readers_of(argument)) - {write}
        return kinds[0] == kinds[1] and new in computed and readers <= computed

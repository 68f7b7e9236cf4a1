"""Turns a traced module into a program whose arguments and results are all tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from stridewise.core.artifact import Count, Guard, Interface, phase_symbols
from stridewise.core.sizes import Symbol
from stridewise.errors import UnsupportedError
from stridewise.passes.frontend.graphs import export_nodes
from stridewise.passes.frontend.program import Program
from stridewise.passes.frontend.symbolic import Symbols
from stridewise.passes.frontend.trees import describe_tree
from stridewise.passes.frontend.watching import CHANGES_STATE
from stridewise.passes.signatures.tensors import spec_of


@dataclass(frozen=True)
class Traced:
    """A module's functional ATen graph, as either tracer produces it.

    Each argument and result is a node, or else a constant. `frozen` maps placeholders to the
    weights that they stand for, and `trees` says how the arguments and the results nest.
    """

    graph: fx.Graph
    frozen: Mapping[fx.Node, torch.Tensor]
    arguments: Sequence[Any]
    results: Sequence[Any]
    trees: tuple[pytree.TreeSpec, pytree.TreeSpec]
    symbols: Symbols = field(default_factory=Symbols)
    guards: tuple[Guard, ...] = ()
    # The tensor arguments that a call updates, by position, and the placeholder and initial value
    # of each tensor of state. The last of `results` are the new values of both.
    updated: tuple[int, ...] = ()
    state: Mapping[fx.Node, torch.Tensor] = field(default_factory=dict)
    # For each size that depends on the data: its tensor's node, its symbol, the example's value.
    counts: Sequence[tuple[fx.Node, Symbol, int]] = ()

    def program(self, name: str, interface: Interface | None = None) -> Program:
        """Export the graph as a program. Values that are not tensors go into the interface."""
        _check_not_random(self.graph)
        own = len(self.results) - len(self.updated) - len(self.state)
        inputs, outputs = (
            [node for node in side if isinstance(_value(node), torch.Tensor)]
            for side in (self.arguments, self.results[:own])
        )
        if not (outputs or self.updated or self.state):
            raise UnsupportedError("the module returns no tensor")
        interface = interface or Interface(
            tuple(self.symbols.spec(node.name, _value(node)) for node in inputs),
            tuple(self.symbols.spec(f"output{n}", _value(node)) for n, node in enumerate(outputs)),
            describe_tree(self.trees[0], [*map(_value, self.arguments)]),
            describe_tree(self.trees[1], [*map(_value, self.results[:own])]),
            updated=self.updated,
            state=tuple(spec_of(node.name, tensor) for node, tensor in self.state.items()),
        )
        counts = (Count(self.symbols.spec(s.name, _value(n)), usual) for n, s, usual in self.counts)
        symbols = *(symbol for _, symbol, _ in self.counts), *phase_symbols(len(self.counts))
        interface = replace(interface, guards=self.guards, counts=tuple(counts), symbols=symbols)
        outputs += [node for node, *_ in self.counts]
        inputs, outputs = [*inputs, *self.state], [*outputs, *self.results[own:]]
        for at, node in zip(interface.updates, self.results[own:]):
            old, new = (self.symbols.spec("", _value(each)) for each in (inputs[at], node))
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                raise UnsupportedError(CHANGES_STATE)
        nodes, known = list(self.graph.nodes), {**self.frozen, **self.state}
        return export_nodes(name, nodes, inputs, outputs, self.symbols, known, interface)


def _check_not_random(graph: fx.Graph) -> None:
    for node in graph.nodes:
        seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        # Attention ops carry the tag even without dropout.
        if seeded and "attention" not in str(node.target):
            raise UnsupportedError(
                f"the module draws random numbers in {node.target}: with dropout, call .eval()"
            )


def _value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, fx.Node) else node

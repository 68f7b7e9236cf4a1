"""Flattens a Dynamo graph into a list of tokens, so that two captures can be compared.

A token is an op, a constant, a piece of tensor metadata or a reference to an earlier result. A node
that computes a number does not appear: its value, which may be symbolic, takes its place.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from stridewise.passes.frontend.symbolic import SYMBOLIC, is_surely, shape_env_of

# This token stands for the stride of an axis of size 1, which may be anything.
ANY_STRIDE = object()


class NodeToken(NamedTuple):
    """The token that refers to an earlier node."""

    node: str


class _Step(NamedTuple):
    name: str
    tokens: Sequence[Any]
    # For an `expand`, this holds the operand's name and each size before and after.
    expands: tuple[str, Sequence[tuple[Any, Any]]] | None


class Captured:
    """A record of a Dynamo graph. It is taken at once, since compiling changes the graph."""

    def __init__(self, module: fx.GraphModule) -> None:
        placeholders = module.graph.find_nodes(op="placeholder")
        self.values: list[Any] = list(map(_value_of, placeholders))
        self.env = shape_env_of(self.values)
        self.tensors = {
            node.name: at
            for at, node in enumerate(placeholders)
            if isinstance(self.values[at], torch.Tensor)
        }
        self._arguments = list(self._argument_tokens())
        self._steps = [
            _Step(node.name, list(_tokens_of(node)), _expansion(node))
            for node in module.graph.nodes
            if node.op != "placeholder" and not _is_numbers(_value_of(node))
        ]

    def _argument_tokens(self) -> Iterator[Any]:
        storages: dict[int, str] = {}
        for name, at in sorted(self.tensors.items()):
            yield from _described(tensor := self.values[at])
            if tensor.layout == torch.strided:
                yield storages.setdefault(tensor.untyped_storage()._cdata, name)
                pairs = zip(tensor.shape, tensor.stride())
                yield from (ANY_STRIDE if is_surely(n == 1) else stride for n, stride in pairs)

    def every_token(self) -> Iterator[Any]:
        """Yield all of the record, with the order of the arguments and each one's strides."""
        yield from (*self.tensors, *self.tensors.values(), *self._arguments)
        for value in self.values:
            yield from value.stride() if isinstance(value, torch.Tensor) else [value]
        for step in self._steps:
            yield from (step.name, *step.tokens)

    def tokens(self, size_of: Callable[[Any], Any]) -> list[Any]:
        """Return the graph's tokens, leaving out each `expand` that does nothing at these sizes.

        Models skip such an `expand` at a size of 1. `size_of` maps the graph's sizes to the call's.
        """
        tokens, known = list(self._arguments), dict[str, object]()
        for name, own, expands in self._steps:
            if expands and all(is_surely(size_of(a) == size_of(b)) for a, b in expands[1]):
                known[name] = known.get(expands[0], expands[0])
            else:
                tokens += [
                    known.get(w.node, w.node) if isinstance(w, NodeToken) else w for w in own
                ]
                known[name] = f"token {len(tokens)}"
        return tokens


def _value_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _expansion(node: fx.Node) -> tuple[str, Sequence[tuple[Any, Any]]] | None:
    """Return the operand and the pairs of sizes of a rank-preserving `expand`, or else None."""
    is_expand = (node.op, node.target) == ("call_method", "expand")
    if is_expand and isinstance(x := node.args[0], fx.Node):
        before, after = _value_of(x).shape, _value_of(node).shape
        return (x.name, list(zip(before, after))) if len(before) == len(after) else None
    return None


def _tokens_of(node: fx.Node) -> Iterator[Any]:
    value, given = _value_of(node), (*node.args, *node.kwargs.values())
    # The graph of a higher-order op is not compared. And torch's resizing has a formula of its own
    # for aligned corners and a result of size 1, for which it leaves no guard.
    aligns = "interpolate" in node.name and any(each is True for each in given)
    unique = node.op == "get_attr" or (aligns and any(is_surely(n == 1) for n in value.shape[2:]))
    yield from (node.op, object() if unique else node.target)
    yield from _flattened((node.args, node.kwargs))
    for result in value if isinstance(value, tuple | list) else [value]:
        yield from _described(result)


def _flattened(value: Any) -> Iterator[Any]:
    if isinstance(value, fx.Node):
        known = _value_of(value)
        yield from _flattened(known) if _is_numbers(known) else [NodeToken(value.name)]
    elif isinstance(value, slice):
        yield from _flattened(("slice", value.start, value.stop, value.step))
    elif isinstance(value, Mapping):
        yield from _flattened(list(value.items()))
    elif isinstance(value, tuple | list):
        yield len(value)
        for item in value:
            yield from _flattened(item)
    else:
        yield object() if isinstance(value, torch.Tensor) else value


def _is_numbers(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_numbers, value))
    return isinstance(value, SYMBOLIC | int | float)


def _described(value: Any) -> Sequence[Any]:
    if not isinstance(value, torch.Tensor):
        return ()
    return type(value), value.dtype, value.device, value.layout, value.requires_grad, *value.shape

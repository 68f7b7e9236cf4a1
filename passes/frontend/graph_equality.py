"""Decides from their ops alone whether two functional ATen graphs compute the same results.

It uses value numbering: each value gets a number from its op and its operands' numbers. View ops
that keep the row-major order of elements keep the number, and the several forms of a linear layer
share one. Equal numbers prove equal values, but unequal numbers prove nothing.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from stridewise.passes.frontend.boundary import Traced
from stridewise.passes.frontend.counts import READS
from stridewise.passes.frontend.symbolic import SYMBOLIC

aten = torch.ops.aten

# If one of these ops keeps the number of elements, it also keeps their row-major order.
_IN_ORDER = {"_unsafe_view", "alias", "clone", "detach", "expand", "lift_fresh", "lift_fresh_copy"}
_IN_ORDER |= {"repeat", "reshape", "select", "slice", "squeeze", "unsqueeze", "view"}
# These ops read only the metadata of their first operand.
_LIKE = ("full_like", "new_zeros")
# The results of these ops depend on how the operand is laid out in storage.
_OF_STORAGE = ("as_strided", "as_strided_scatter")
_OF_LAYOUTS = ("memory_format", "pin_memory")


class _Tensor(NamedTuple):
    # The value number, which is equal for tensors with the same elements in row-major order.
    number: int
    shape: tuple[Any, ...]
    dtype: torch.dtype


class Numbering:
    """Value numbering over several graphs, whose arguments correspond by position."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        # Each matrix that was expanded to a batch, keyed by the value number of that batch.
        self._matrices: dict[int, _Tensor] = {}
        self._constants: list[torch.Tensor] = []

    def results(self, traced: Traced, expression: Callable[[Any], Any] | None = None) -> list[Any]:
        """Return a key for each of a graph's results. Equal keys mean equal values.

        `expression` rewrites the graph's size expressions in the symbols that all the graphs share.
        """

        # A size that is read from a tensor is named after that tensor's value number.
        read: dict[Any, Any] = {}

        def plain(value: Any) -> Any:
            if isinstance(value, SYMBOLIC):
                expr = value.node.expr.xreplace(read)
                expr = expression(expr) if expression else expr
                is_whole = isinstance(value, torch.SymInt)
                return (int if is_whole else float)(expr) if expr.is_number else expr.expand()
            return value

        def tensor(key: Hashable, value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return self._number(key)
            number = key.number if isinstance(key, _Tensor) else self._number((key, value.dtype))
            return _Tensor(number, tuple(map(plain, value.shape)), value.dtype)

        known: dict[fx.Node, Any] = {}
        for node in traced.graph.nodes:
            value = node.meta.get("val")
            if isinstance(value, SYMBOLIC | int | float):
                if node.target in READS and isinstance(value, SYMBOLIC):
                    name = f"element{known[node.all_input_nodes[0]].number}"
                    symbols = value.node.expr.free_symbols - read.keys()
                    read |= {s: type(s)(name) for s in symbols if not s.name.startswith("s")}
                known[node] = plain(value)
            elif node in traced.frozen:
                known[node] = tensor(("constant", self._constant(traced.frozen[node])), value)
            elif node.op == "placeholder":
                known[node] = tensor(("argument", _place(node, traced.arguments)), value)
            elif node.op == "call_function":
                args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
                shape = tuple(map(plain, getattr(value, "shape", ())))
                known[node] = tensor(self._key(node.target, args, kwargs, shape), value)
            else:
                known[node] = object()
        return [repr(fx.map_arg(result, known.__getitem__)) for result in traced.results]

    def _number(self, key: Hashable) -> int:
        # Keys are compared as text, because 1, 1.0 and True are equal in Python.
        return self._numbers.setdefault(repr(key), len(self._numbers))

    def _key(self, op: Any, args: Any, kwargs: Any, shape: tuple[Any, ...]) -> Any:
        """Return what identifies an op's result: a key, or the operand that it equals."""
        name = op.overloadpacket.__name__ if getattr(op, "namespace", "") == "aten" else ""
        first: Any = args[0] if args else None
        if name in _OF_STORAGE:
            return "unlike any other", len(self._numbers)
        if name in _IN_ORDER and op is not aten.view.dtype and _has_as_many(first.shape, shape):
            return first
        if name in ("permute", "transpose", "t"):
            order = [axis for axis in _order(name, args) if first.shape[axis] != 1]
            sizes = [first.shape[axis] for axis in order]
            ranks = [sorted(order).index(axis) for axis in order]
            return first if order == sorted(order) else ("permute", first.number, ranks, sizes)
        if linear := not kwargs and self._of_a_linear(name, args, shape):
            return linear
        if name in _LIKE:
            args = args[1:]
        return op, args, {k: v for k, v in kwargs.items() if k not in _OF_LAYOUTS}, shape

    def _of_a_linear(self, name: str, args: Any, shape: tuple[Any, ...]) -> Any:
        """Return a canonical key if the op may be part of a linear layer, or else a false value.

        Which ops a linear layer becomes depends on its input's strides, and so on sizes of 1.
        """
        if name == "addmm" and args[0].shape == shape[-1:]:
            matmul = self._number((self._of_a_linear("mm", args[1:], shape), args[1].dtype))
            return "add a row", matmul, args[0].number, shape[-1:]
        if name == "add" and all(isinstance(each, _Tensor) for each in args):
            is_of_a_row = (args[0].shape, args[1].shape) == (shape, shape[-1:])
            return is_of_a_row and ("add a row", args[0].number, args[1].number, shape[-1:])
        if name == "expand" and args[0].shape == shape[1:]:
            key = "batch of", args[0].number, shape
            self._matrices[self._number((key, args[0].dtype))] = args[0]
            return key
        if name in ("mm", "bmm"):
            right = self._matrices.get(args[1].number)
            if right and right.shape == args[1].shape[1:]:
                return "mm", args[0].number, right.number, right.shape
            if math.prod(shape[:-2]) == 1:
                return "mm", args[0].number, args[1].number, args[1].shape[-2:]
        return None

    def _constant(self, tensor: torch.Tensor) -> int:
        """Return the number of a constant, comparing first by address and then by contents.

        A weight is the same object in every graph, but a literal is made anew in each call.
        """
        kind = tensor.shape, tensor.dtype, tensor.device
        for is_same in (_is_the_same_memory, _has_the_same_bits):
            for number, other in enumerate(self._constants):
                if kind == (other.shape, other.dtype, other.device) and is_same(tensor, other):
                    return number
        self._constants.append(tensor)
        return len(self._constants) - 1


def _place(node: fx.Node, arguments: Sequence[Any]) -> int:
    return [each for each in arguments if isinstance(each, fx.Node)].index(node)


def _has_as_many(shape: Sequence[Any], other: Sequence[Any]) -> bool:
    difference = math.prod(shape) - math.prod(other)
    return bool((difference if isinstance(difference, int) else difference.expand()) == 0)


def _order(name: str, args: Sequence[Any]) -> list[int]:
    if not (axes := list(range(len(args[0].shape)))):
        return []
    if name == "permute":
        return [axes[axis] for axis in args[1]]
    one, other = args[1:] or (0, -1)
    axes[one], axes[other] = axes[other], axes[one]
    return axes


def _is_the_same_memory(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    return (tensor.data_ptr(), tensor.stride()) == (other.data_ptr(), other.stride())


def _has_the_same_bits(*pair: torch.Tensor) -> bool:
    one, other = (each.detach().reshape(-1).contiguous().view(torch.uint8) for each in pair)
    return torch.equal(one, other)

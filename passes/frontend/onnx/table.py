"""The table of ONNX's operators, and how a node's inputs and attributes reach an entry.

An entry takes the node's inputs by position, and its attributes by name. So one function serves
both the opsets in which `axes` is an attribute, and the later ones in which it is an input.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from stridewise.errors import UnsupportedError

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Node:
    """A node of the graph, in Python's types. An input or output that is left out is ""."""

    name: str
    # The operator's name, behind its domain unless that is ONNX's own.
    op: str
    opset: int
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any]
    proto: Any

    def __str__(self) -> str:
        return f"{self.name!r} ({self.op}, opset {self.opset})"

    def gives(self, number: int) -> bool:
        """Return whether the graph names the output with this number."""
        return number < len(self.outputs) and bool(self.outputs[number])


@dataclass(frozen=True)
class Operator:
    """An entry of the table. A function also gets the `node` and a random `key`, if it asks."""

    function: Callable[..., Any]
    # The inputs that decide a shape. They arrive as Python's numbers and lists, never as tensors.
    deciding: Sequence[str]
    # The inputs that arrive so if they are known while tracing, and otherwise as tensors.
    either: Sequence[str]
    # Whether its second input may arrive as a number, if it is known and has one element.
    takes_number: bool
    # The endings of the inputs that arrive as a `Uniform`, if they are one.
    uniform: tuple[str, ...]

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        """The function's signature."""
        return inspect.signature(self.function)

    @property
    def is_random(self) -> bool:
        """Whether it draws random numbers."""
        return "key" in self.signature.parameters

    def bound(self, node: Node, inputs: Sequence[Any], key: Any = None) -> inspect.BoundArguments:
        """Bind a node's inputs and attributes. Any that the function lacks raises `TypeError`."""
        given = list(inputs)
        while given and given[-1] is None:
            given.pop()
        context = {"node": node, "key": key}
        context = {
            name: each for name, each in context.items() if name in self.signature.parameters
        }
        return self.signature.bind(*given, **node.attributes, **context)


OPERATORS: dict[str, Operator] = {}


def operator(
    *names: str,
    deciding: Sequence[str] = (),
    either: Sequence[str] = (),
    takes_number: bool = False,
    uniform: tuple[str, ...] = (),
) -> Callable[[F], F]:
    """Return a decorator that enters a function in the table under these names."""

    def enter(function: F) -> F:
        OPERATORS.update(
            dict.fromkeys(names, Operator(function, deciding, either, takes_number, uniform))
        )
        return function

    return enter


def choice(attribute: str, value: Any, choices: Mapping[Any, Any]) -> Any:
    """Return what an attribute's value stands for, or refuse a value that is not among those."""
    if value not in choices:
        raise UnsupportedError(f"its {attribute} {value!r} is not supported")
    return choices[value]

"""An ONNX graph as a torch module, whose `forward` runs the graph's nodes in order."""

import functools
import math
import re
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from stridewise.core.dtypes import DType
from stridewise.errors import UnsupportedError
from stridewise.passes.frontend.onnx.known import (
    FOLDED,
    MOST_ELEMENTS,
    Known,
    bound,
    folded,
    numbers_of,
)
from stridewise.passes.frontend.onnx.table import OPERATORS, Node
from stridewise.passes.frontend.quantizing import nibbles
from stridewise.passes.frontend.randomness import Key
from stridewise.passes.frontend.watching import Refusal
from stridewise.passes.signatures.tensors import as_tensor, dtype_name, torch_dtype

_SCOPES = "pkg.torch.onnx.name_scopes"
# An initializer of more floats than this is a weight. Fewer may be a resize's scales.
_MOST_KNOWN_FLOATS = 10
# A weight of one of these types is stored two to a byte, with this added to make it unsigned.
NIBBLES = {"uint4": 0, "int4": 8}


@dataclass(frozen=True)
class Graph:
    """A graph in Python's types. A branch of an `If` is one too, and reads its parent's values."""

    nodes: Sequence[Node]
    constants: Mapping[str, Any]
    outputs: Sequence[str]

    @property
    def is_random(self) -> bool:
        """Whether a node draws random numbers."""
        entries = (OPERATORS.get(node.op) for each in self.all_graphs() for node in each.nodes)
        return any(entry and entry.is_random for entry in entries)

    def all_graphs(self) -> Iterator["Graph"]:
        """Yield this graph, and those inside it."""
        yield self
        for node in self.nodes:
            for value in node.attributes.values():
                yield from value.all_graphs() if isinstance(value, Graph) else ()


def is_known(array: Any) -> bool:
    """Return whether a constant is small enough to take part in arithmetic on shapes."""
    if array.dtype.name in NIBBLES:
        return False
    return bool(array.size <= (MOST_ELEMENTS if array.dtype.kind in "biu" else _MOST_KNOWN_FLOATS))


class TiedAxes(NamedTuple):
    """Axes, each as (input, axis), that the file says are equal, and their least size."""

    axes: Sequence[tuple[int, int]]
    least: int


class OnnxModule(torch.nn.Module):
    """Runs a graph. Each node is a submodule, so that profiles name it as they name a layer."""

    def __init__(self, graph: Graph, inputs: Sequence[str], tied: Sequence[TiedAxes]) -> None:
        super().__init__()
        self._graph, self._inputs, self._tied = graph, inputs, tied
        # This follows `module.to`, and so says what has become of float32, and of the device.
        self.register_buffer("like", torch.empty(0))
        self._weights: dict[int, str] = {}
        self._steps: dict[int, torch.nn.Module] = {}
        for each in graph.all_graphs():
            for array in each.constants.values():
                if not is_known(array):
                    self._weights[id(array)] = name = f"weight{len(self._weights)}"
                    self.register_buffer(name, as_tensor(_packed(array)))
            self._steps |= {id(node): self._place(node) for node in each.nodes}

    def _place(self, node: Node) -> torch.nn.Module:
        """Add a node's submodule, under the path of the torch module that it came from."""
        scopes = next((each.value for each in node.proto.metadata_props if each.key == _SCOPES), "")
        path = "/".join(re.findall(r"'([^']*)'", scopes)[-2:]) or node.name
        parent: torch.nn.Module = self
        *outer, name = re.findall(r"\w+", path, re.ASCII) or ["node"]
        for part in outer:
            while hasattr(parent, part) and not isinstance(getattr(parent, part), _Scope):
                part += "_"
            if not hasattr(parent, part):
                parent.add_module(part, _Scope())
            parent = parent.get_submodule(part)
        name += f"_{len(parent._modules)}" * hasattr(parent, name)
        while hasattr(parent, name):
            name += "_"
        parent.add_module(name, step := _step_class(node.op)())
        return step

    def forward(self, *inputs: torch.Tensor) -> Any:
        """Apply the graph's nodes to its inputs, and return its outputs."""
        for ((first, axis), *others), least in self._tied:
            torch._check(inputs[first].shape[axis] >= least)
            for other, own in others:
                torch._check(inputs[other].shape[own] == inputs[first].shape[axis])
        call = _Call(Key(inputs[-1]) if self._graph.is_random else None, {})
        results = self._run(self._graph, ChainMap(dict(zip(self._inputs, inputs))), call)
        tensors = tuple(map(self._tensor, results))
        return tensors[0] if len(tensors) == 1 else tensors

    def _run(self, graph: Graph, outer: ChainMap[str, Any], call: "_Call") -> list[Any]:
        values = outer.new_child()
        for name, array in graph.constants.items():
            weight = self._weights.get(id(array))
            values[name] = _unpacked(self.get_buffer(weight), array) if weight else Known.of(array)
        for node in graph.nodes:
            try:
                values.update(zip(node.outputs, self._results(node, values, call)))
            except UnsupportedError as error:
                raise Refusal(f"the node {node} is not supported: {error}") from None
            except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
                error.args = (f"in the node {node}: {error}",)
                raise
        return [values[name] for name in graph.outputs]

    def _results(self, node: Node, values: ChainMap[str, Any], call: "_Call") -> Sequence[Any]:
        inputs: list[Any] = [values[name] if name else None for name in node.inputs]
        if node.op in ("Shape", "Size"):
            return [_measured(node, inputs[0].shape)]
        if node.op == "If":
            (condition,) = np.ravel(numbers_of("condition", inputs[0]))
            branch = node.attributes["then_branch" if condition else "else_branch"]
            return self._run(branch, values, call)
        if node.op == "CastLike" and list(map(type, inputs)).count(Known) == 1:
            inputs[1] = Known.of(np.empty(0, _type_of(inputs[1])))
        if OPERATORS[node.op].is_random:
            return self._computed(node, inputs, call.key)
        # Exporters repeat nodes, and two `NonZero`s of one mask must give one size.
        given = [each.identity if isinstance(each, Known) else id(each) for each in inputs]
        settings = [each.SerializeToString() for each in node.proto.attribute]
        if (key := (node.op, *given, *settings, *map(bool, node.outputs))) not in call.done:
            are_known = all(each is None or isinstance(each, Known) for each in inputs)
            results = folded(node, inputs) if are_known and node.op in FOLDED else None
            call.done[key] = inputs, results or self._computed(node, inputs)
        return call.done[key][1]

    def _computed(self, node: Node, inputs: Sequence[Any], key: Key | None = None) -> list[Any]:
        """Return the results of a node's entry in the table."""
        function, args, kwargs = bound(node, inputs, self._tensor, key)
        made = self._steps[id(node)](function, *args, **kwargs)
        made = made if isinstance(made, tuple | list) else [made]
        if any(map(node.gives, range(len(made), len(node.outputs)))):
            raise UnsupportedError(f"only its first {len(made)} outputs are")
        if node.op == "Range":  # Numbers do not say which type they had.
            made = [made[0].to(torch_dtype(_type_of(inputs[0])))]
        return [self._in_its_type(each) for each in made]

    def _tensor(self, value: Any) -> torch.Tensor:
        if not isinstance(value, Known):
            return value  # type: ignore[no-any-return]
        like, dtype = self.get_buffer("like"), torch_dtype(_type_of(value))
        return value.tensor(like.dtype if dtype == torch.float32 else dtype, like.device)

    def _in_its_type(self, value: Any) -> Any:
        """Return a node's result on the module's device, and in its dtype in place of f32."""
        if not isinstance(value, torch.Tensor):
            return value
        like = self.get_buffer("like")
        dtype = like.dtype if value.dtype == torch.float32 else value.dtype
        return (
            value
            if (value.dtype, value.device) == (dtype, like.device)
            else value.to(like.device, dtype)
        )


class _Call(NamedTuple):
    """A call's source of random numbers, and the inputs and results of each node so far."""

    key: Key | None
    done: dict[Hashable, tuple[Sequence[Any], Sequence[Any]]]


class _Scope(torch.nn.Module):
    """A level of the nodes' paths."""


def _packed(array: Any) -> Any:
    if array.dtype.name not in NIBBLES:
        return array
    codes = (array.astype(np.int8).ravel() + NIBBLES[array.dtype.name]).astype(np.uint8)
    codes = np.pad(codes, (0, len(codes) % 2))
    return codes[::2] | codes[1::2] << 4


def _unpacked(stored: torch.Tensor, array: Any) -> torch.Tensor:
    if array.dtype.name not in NIBBLES:
        return stored
    return (
        nibbles(stored)[: array.size].view(array.shape).to(torch.int8) - NIBBLES[array.dtype.name]
    )


def _forward(_: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _type_of(value: Any) -> DType:
    return DType(value.dtype.name) if isinstance(value, Known) else dtype_name(value.dtype)


@functools.cache
def _step_class(op: str) -> type[torch.nn.Module]:
    """Return the class of a node's submodule, which profiles show as its kind."""
    return type(op.rpartition(".")[2], (torch.nn.Module,), {"forward": _forward})


def _measured(node: Node, shape: Sequence[Any]) -> Known:
    if node.op == "Shape":
        ends = slice(node.attributes.get("start"), node.attributes.get("end"))
        return Known.of(list(shape)[ends], np.int64)
    count = Known.of([math.prod(shape)], np.int64)
    return Known(count.array.reshape(()), count.dtype)

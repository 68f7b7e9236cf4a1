"""Pairs a module with example arguments, given a function or an `ExportedProgram`."""

import math
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from stridewise.core.artifact import Interface
from stridewise.core.nesting import named_tree
from stridewise.errors import InvalidValueError
from stridewise.passes.frontend.exporter import AxisName, export_module
from stridewise.passes.frontend.program import Program


class Names(NamedTuple):
    """What a file calls its inputs and outputs, and each input's dynamic axes."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    axes: Sequence[Mapping[int, str]]
    # The axes that may be 0, as a KV cache's length is at first.
    emptiable: Set[str | None]
    # Whether the last input is the seed of the random operators, which the file does not have.
    is_seeded: bool = False

    @property
    def axis_names(self) -> list[dict[int, AxisName]]:
        """For each input, what the exporter is to know of its dynamic axes."""
        return [{a: AxisName(n, n in self.emptiable) for a, n in own.items()} for own in self.axes]

    def given_to(self, interface: Interface) -> Interface:
        """Return the interface under these names, by which calls may then pass and read tensors."""
        inputs, outputs = (
            tuple(replace(spec, name=name) for spec, name in zip(specs, names))
            for specs, names in ((interface.inputs, self.inputs), (interface.outputs, self.outputs))
        )
        results = named_tree(self.outputs) if len(outputs) > 1 else None
        return replace(
            interface,
            inputs=inputs,
            outputs=outputs,
            input_tree=named_tree(self.inputs, self.is_seeded),
            output_tree=results,
        )


@dataclass(frozen=True)
class Example:
    """A named module, with the example arguments on which to trace it."""

    name: str
    module: torch.nn.Module
    args: Sequence[Any]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    dynamic_shapes: Any = None
    names: Names | None = None

    def export(self) -> Program:
        """Trace the module on its arguments, and return the program."""
        if not (names := self.names):
            program = export_module(self.module, self.args, self.kwargs, self.dynamic_shapes)
            return replace(program, name=self.name)
        axes = tuple(dict.fromkeys(own, torch.export.Dim.AUTO) for own in names.axes)
        program = export_module(
            self.module, self.args, {}, (axes,) if any(axes) else None, names.axis_names
        )
        return replace(program, name=self.name, interface=names.given_to(program.interface))


def function_example(function: Callable[..., Any], args: Sequence[Any], **more: Any) -> Example:
    """Wrap a function or a module's bound method as an example. `more` sets its other fields."""
    name = getattr(function, "__name__", "function")
    return Example(name, _FunctionModule(function), args, **more)


class _FunctionModule(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        if isinstance(owner := getattr(function, "__self__", None), torch.nn.Module):
            self.model = owner
        self.forward = function


def program_example(exported: torch.export.ExportedProgram, name: str) -> Example:
    """Return an exported program's module, with the example arguments that were saved in it."""
    if exported.example_inputs is None:
        raise InvalidValueError(f"{name} holds no example arguments, which give the shapes")
    return Example(name, exported.module(), *exported.example_inputs)


def own_ranges(exported: torch.export.ExportedProgram, example: Example) -> Any:
    """Return the `dynamic_shapes` that the program was exported with, or None if it is static."""
    nodes = zip(exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs)
    values = [node.meta.get("val") for node, spec in nodes if spec.kind == InputKind.USER_INPUT]
    ranges = exported.range_constraints
    shapes, dynamic = torch.export.ShapesCollection(), False
    for tensor, value in zip(pytree.tree_leaves((example.args, example.kwargs)), values):
        axes = {}
        for axis, size in enumerate(getattr(value, "shape", ())):
            if isinstance(size, torch.SymInt) and (ends := ranges.get(size.node.expr)):
                # torch itself accepts a size of 1 where the range starts at 2.
                low = int(ends.lower) if ends.lower > 2 else None
                high = int(ends.upper) if float(ends.upper) < math.inf else None
                axes[axis] = torch.export.Dim.DYNAMIC(min=low, max=high)
        if axes:
            shapes[tensor], dynamic = axes, True
    return shapes.dynamic_shapes(example.module, example.args, example.kwargs) if dynamic else None

"""Turns a torch-dialect function with static shapes into a torch module, to be traced as usual."""

import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from iree.compiler import ir
from torch import fx

from stridewise.errors import UnsupportedError
from stridewise.passes.frontend.onnx_ops import ADAPTED
from stridewise.passes.ir import torch_ir
from stridewise.passes.signatures.tensors import as_tensor, torch_dtype

_UNCHANGED = ("derefine", "tensor_static_info_cast", "prim.unchecked_cast")
_OF_SHAPES = ("aten.size", "aten.size.int", "aten.dim", "aten.numel", "prim.dtype", "prim.device")
_NAME = re.compile(r'loc\("([^"]+)"')


@dataclass(frozen=True)
class _Ref:
    """A reference by name to a tensor that each call computes, or to a buffer."""

    name: str


class _TorchCall(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    results: Sequence[str]


@dataclass
class _Reader:
    """Runs the function on examples, and records the torch calls that depend on its tensors.

    Whatever follows from sizes and constants alone is constant-folded.
    """

    examples: dict[str, torch.Tensor]
    buffers: dict[str, torch.Tensor]
    values: dict[ir.Value, Any] = field(default_factory=dict)
    # The name of each ONNX node, with the torch calls that compute it.
    nodes: list[tuple[str, list[_TorchCall]]] = field(default_factory=list)

    def visit(self, op: ir.Operation) -> Sequence[Any]:
        """Run one op, and return its results as constants or as references."""
        name, args = torch_ir.name_of(op), [self.values[value] for value in op.operands]
        if name.startswith("constant."):
            return [torch_ir.constant_of(op.result)]
        if name == torch_ir.LITERAL:
            return [_literal(op)]
        if name in (torch_ir.LIST, "prim.ListUnpack", "runtime.assert", *_UNCHANGED):
            return [args] if name == torch_ir.LIST else args[0] if "Unpack" in name else args
        function = _function(op, name)
        if name == "aten.mul.Tensor" and (gated := _gated_by_itself(op)) is not None:
            function, args = torch.nn.functional.silu, [self.values[gated]]
        given = _filled(args, self.examples)
        try:
            found = function(*given)
        except Exception as error:  # torch refuses operands with many kinds of error.
            raise _refusal(op, f"torch refuses its {name}: {error}") from None
        results = list(found) if len(op.results) > 1 else [found]
        if name in _OF_SHAPES or not _refs_in(args):
            return results
        if not all(isinstance(each, torch.Tensor) for each in results):
            raise _refusal(op, "it takes a size or a setting from a tensor that is not constant")
        return self._computed(op, function, args, results)

    def _computed(
        self, op: ir.Operation, function: Any, args: list[Any], results: Sequence[torch.Tensor]
    ) -> list[_Ref]:
        names = [f"t{len(self.examples) + n}" for n in range(len(results))]
        self.examples |= zip(names, results)
        if not self.nodes or self.nodes[-1][0] != _node_of(op):
            self.nodes.append((_node_of(op), []))
        self.nodes[-1][1].append(_TorchCall(function, self.stored(args), names))
        return list(map(_Ref, names))

    def stored(self, args: Sequence[Any]) -> Any:
        """Return `args` with each constant tensor moved to a buffer and replaced by a reference."""

        def ref(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            self.buffers[name := f"constant{len(self.buffers)}"] = value
            return _Ref(name)

        return fx.node.map_aggregate(args, ref)


def interpreted(
    module: ir.Module, inputs: Mapping[str, torch.Tensor], weights: Mapping[str, torch.Tensor]
) -> torch.nn.Module:
    """Return a torch module that computes the first function of `module`.

    That function takes the inputs, for which `inputs` are examples, and then the weights.
    """
    function = torch_ir.functions(module.operation)[0]
    given = {f"input{n}": tensor.detach().cpu() for n, tensor in enumerate(inputs.values())}
    buffers = {f"weight{n}": tensor for n, tensor in enumerate(weights.values())}
    reader = _Reader(given | buffers, buffers)
    *ops, end = (op.operation for op in torch_ir.body_of(function))
    reader.values |= zip(torch_ir.body_of(function).arguments, map(_Ref, reader.examples))
    with module.context, torch.no_grad():
        for op in ops:
            reader.values |= zip(op.results, reader.visit(op))
    results = reader.stored([reader.values[value] for value in end.operands])
    return _Graph(reader, [ref.name for ref in results])


class _Graph(torch.nn.Module):
    """The resulting module, whose submodules are named after ONNX nodes for profiles to show."""

    def __init__(self, reader: _Reader, results: Sequence[str]) -> None:
        super().__init__()
        self._results, self._order = results, list[_Node]()
        for name, tensor in reader.buffers.items():
            self.register_buffer(name, tensor)
        needed = set(results)
        for name, steps in reversed(reader.nodes):
            if needed.isdisjoint(result for step in steps for result in step.results):
                continue
            read = {ref.name for step in steps for ref in _refs_in(step.args)}
            self._order.insert(0, _Node(steps, read - needed))
            needed |= read
            self._place(self._order[0], [re.sub(r"\W", "_", p) for p in name.split("/") if p])

    def _place(self, node: torch.nn.Module, path: Sequence[str]) -> None:
        owner: torch.nn.Module = self
        *outer, last = path or ["node"]
        for name in outer:
            if name not in owner._modules:
                owner.add_module(name := _unused(owner, name), torch.nn.Module())
            owner = owner.get_submodule(name)
        owner.add_module(_unused(owner, last), node)

    def forward(self, *input: torch.Tensor) -> Any:
        held = {f"input{n}": tensor for n, tensor in enumerate(input)} | self._buffers
        for node in self._order:
            node(held)
        results = tuple(held[name] for name in self._results)
        return results[0] if len(results) == 1 else results


class _Node(torch.nn.Module):
    def __init__(self, steps: Sequence[_TorchCall], last_read: set[str]) -> None:
        super().__init__()
        self._steps, self._last_read = steps, last_read

    def forward(self, held: dict[str, torch.Tensor]) -> None:
        for function, args, names in self._steps:
            found = function(*_filled(args, held))
            held.update(zip(names, found if len(names) > 1 else [found]))
        for name in self._last_read:
            del held[name]


def _unused(owner: torch.nn.Module, name: str) -> str:
    return _unused(owner, f"{name}_") if hasattr(owner, name) else name


def _filled(args: Sequence[Any], held: Mapping[str, torch.Tensor]) -> Any:
    return fx.node.map_aggregate(args, lambda v: held[v.name] if isinstance(v, _Ref) else v)


def _refs_in(args: Sequence[Any]) -> list[_Ref]:
    nested = (_refs_in(each) if isinstance(each, list | tuple) else [each] for each in args)
    return [each for items in nested for each in items if isinstance(each, _Ref)]


def _gated_by_itself(product: ir.Operation) -> ir.Value | None:
    """Return `x` if this multiplication is `x * sigmoid(x)`, and otherwise None.

    ONNX spells SiLU out, and only as one op does it fuse into the convolution before it.
    """
    for x, gate in itertools.permutations(product.operands):
        if (sigmoid := torch_ir.producer(gate, "aten.sigmoid")) and sigmoid.operands[0] == x:
            return x
    return None


def _function(op: ir.Operation, name: str) -> Callable[..., Any]:
    """Return the torch function for an op. It takes every argument by position, as the IR does."""
    if name in ADAPTED:
        return ADAPTED[name]
    space, stem, *overload = (*name.split("."), "default")
    try:
        target = getattr(getattr(getattr(torch.ops, space), stem), overload[0])
    except (AttributeError, IndexError):
        raise _refusal(op, f"IREE's importer does not take {name}") from None
    keywords = tuple(each.name for each in target._schema.arguments if each.kwarg_only)
    return functools.partial(_call, target, len(target._schema.arguments) - len(keywords), keywords)


def _call(target: Any, positional: int, keywords: Sequence[str], *args: Any) -> Any:
    return target(*args[:positional], **dict(zip(keywords, args[positional:])))


def _literal(op: ir.Operation) -> torch.Tensor:
    if not torch_ir.is_tensor(op.result):
        raise _refusal(op, f"a constant is {op.result.type}")
    (shape, dtype), value = torch_ir.type_of(op.result), op.attributes["value"]
    if 0 in shape:
        return torch.empty(shape, dtype=torch_dtype(dtype))
    if value.is_splat:
        return torch.full(shape, value.get_splat_value().value, dtype=torch_dtype(dtype))
    return as_tensor(np.array(value)).to(torch_dtype(dtype))


def _node_of(op: ir.Operation) -> str:
    found = _NAME.match(str(op.location))
    return found[1] if found else ""


def _refusal(op: ir.Operation, reason: str) -> UnsupportedError:
    return UnsupportedError(f"the ONNX node {_node_of(op)!r} cannot be compiled: {reason}")

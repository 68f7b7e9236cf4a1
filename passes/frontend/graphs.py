"""Exports nodes of a functional ATen graph as a program."""

import math
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes

from stridewise.core.artifact import Glossary, Guard, Interface, guards_to_fit
from stridewise.core.dtypes import F32, F64
from stridewise.core.sizes import (
    DynamicShapeError,
    compared_in,
    is_static,
    largest,
    may_be_empty,
    symbols_in,
)
from stridewise.core.weights import Weights
from stridewise.errors import UnsupportedError
from stridewise.passes.frontend.importing import TYPES, import_graph
from stridewise.passes.frontend.program import Program
from stridewise.passes.frontend.strided import ON_STORAGE
from stridewise.passes.frontend.symbolic import SYMBOLIC, Symbols
from stridewise.passes.ir.locations import label_nodes
from stridewise.passes.ir.terms import to_text
from stridewise.passes.ir.torch_ir import TensorType
from stridewise.passes.kernels.gemm.problem import NARROW
from stridewise.passes.signatures.tensors import bytes_of, dtype_name, spec_of
from stridewise.scripts import short_path

aten = torch.ops.aten

_IDENTITIES = (aten.detach.default, aten.alias.default, aten.lift_fresh.default)
_LABEL = re.compile(r'File "([^"@]*)@([^"]+)", line (\d+)')
# Dynamo spells the path `stem.0` as `L['self']._modules['stem']._modules['0']`, or with getattr.
_PATH_NOISE = re.compile(r"getattr\(|^[LG]\['\w+'\]|(?<=\()[LG]\['\w+'\]|\b_modules\b")


_library = torch.library.Library("stridewise", "FRAGMENT")
for _schema in "weight(str key) -> Tensor", "size(str text) -> SymInt", "float(str text) -> float":
    _library.define(_schema)
# Their kernels are right where an operand turns out empty and the result does not.
_TAKE_EMPTY_OPERANDS = re.compile(
    r"aten\.(sum|mean|prod|any|all|cat|constant_pad_nd|index_put|scatter\w*|slice_scatter|new_\w+)\.\w+"
)
_ASSERTIONS = ("_assert_scalar", "sym_constrain_range", "_assert_tensor_metadata")


def export_nodes(
    name: str,
    nodes: Sequence[fx.Node],
    inputs: Sequence[fx.Node],
    outputs: Sequence[fx.Node],
    symbols: Symbols,
    frozen: Mapping[fx.Node, torch.Tensor],
    interface: Interface,
) -> Program:
    """Return the program in which `nodes` compute `outputs` from `inputs` and `frozen` weights.

    The nodes follow `interface.functional`. An input that is also in `frozen` is state, and starts
    from that value.
    """
    copier = _Copier(symbols, frozen)
    graph = copier.extract(nodes, inputs, outputs)
    last = interface.symbols
    found = [*(s for s in symbols_in((interface, copier.sizes)) if s not in last), *last]
    guards = [
        Guard(n - (not may_be_empty(n)), "a tensor would be empty") for n in copier.dimensions
    ]
    guards += copier.guards
    guards += guards_to_fit(copier.dimensions, 32, "a tensor would be too large")
    parts = (part for size in copier.numbers for part in (size, *compared_in(size)))
    guards += guards_to_fit(parts, 64, "arithmetic on sizes would overflow", widens=False)
    interface = replace(interface, symbols=tuple(found), guards=(*interface.guards, *guards))
    glossary = label_nodes(graph)
    initial = {node.name: frozen[node] for node in inputs if node in frozen}
    bytecode, tensors = import_graph(graph, interface.functional), copier.weights | initial
    # Under torch.compile the weights are fake, and each call's own are archived later.
    weights = None if any(map(_is_fake, tensors.values())) else archive_of(tensors)
    return Program(name, interface, bytecode, traced=True, weights=weights, glossary=glossary)


def archive_of(tensors: Mapping[str, torch.Tensor]) -> Weights | None:
    """Return an archive of these tensors, each in row-major order, or None if there are none."""
    buffers = {
        key: bytes_of(each) if each.is_cpu and each.is_contiguous() else partial(bytes_of, each)
        for key, each in tensors.items()
    }
    return Weights.of(buffers) if buffers else None


def _is_fake(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "fake_mode")


class Origin(NamedTuple):
    """The place in the user's model that a node came from."""

    module: str | None
    # The `file:line` of the user's code.
    source: str | None
    glossary: Glossary


def origin_of_node(node: fx.Node) -> Origin:
    """Return the module path and the source line that produced a node, where they are known."""
    graph = fx.Graph()
    copy = graph.placeholder(node.name)
    copy.meta = _portable_meta(node)
    glossary = label_nodes(graph)
    if not (found := _LABEL.search(copy.meta["stack_trace"] or "")):
        return Origin(None, None, glossary)
    return Origin(found[1] or None, f"{short_path(found[2])}:{found[3]}", glossary)


class _Copier:
    """Copies nodes into a graph that IREE's importer can take.

    There a weight is an op that holds its key, and a number that is computed from dynamic sizes is
    an op that holds the expression's text.
    """

    def __init__(self, symbols: Symbols, frozen: Mapping[fx.Node, torch.Tensor]) -> None:
        self._symbols, self._frozen, self._graph = symbols, frozen, fx.Graph()
        self._copies: dict[fx.Node, Any] = {}
        self.weights: dict[str, torch.Tensor] = {}
        self.sizes: list[object] = []
        self.dimensions: dict[int, None] = {}
        self.numbers: list[int] = []
        self.guards: list[Guard] = []

    def extract(
        self, nodes: Sequence[fx.Node], inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]
    ) -> fx.Graph:
        for node in inputs:
            self._copies[node] = self._graph.placeholder(node.name)
            self._copies[node].meta = {"val": node.meta["val"]}
        for node in nodes:
            if node.op == "call_function" and not (_is_number(node) or is_assertion(node.target)):
                self._copies[node] = self._copy(node)
        self._graph.output(tuple(map(self._operand, outputs)))
        return self._graph

    def _copy(self, node: fx.Node) -> Any:
        if node.target in _IDENTITIES:
            return self._operand(node.all_input_nodes[0])
        if not (isinstance(node.target, torch._ops.OpOverload) or node.target is operator.getitem):
            subject = " at ".join(filter(None, (str(node.target), origin_of_node(node).source)))
            raise UnsupportedError(f"{subject} cannot be compiled: it is not an ATen op")
        copy = self._graph.node_copy(node, self._operand)
        copy.meta = _portable_meta(node)
        value = node.meta.get("val")
        results = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(n, torch.SymInt) for each in results for n in getattr(each, "shape", ())):
            kinds = copy.meta[TYPES] = list(map(self._type, results))
            dynamic = [n for kind in kinds if kind for n in kind.shape if not is_static(n)]
            if dynamic and node.target in ON_STORAGE:
                raise DynamicShapeError(f"{node.target} cannot take dynamic shapes")
            self.sizes += dynamic
            self.dimensions |= dict.fromkeys(dynamic)
        if self._symbols.counted or self._symbols.emptiable:
            self._refuse_empty_operands(node, results)
        return copy

    def _refuse_empty_operands(self, node: fx.Node, results: Sequence[Any]) -> None:
        """Guard against an empty operand, unless the op takes one or its results are empty too."""
        if _TAKE_EMPTY_OPERANDS.fullmatch(str(node.target)) or node.target is operator.getitem:
            return
        operands = filter(None, (self._type(each.meta.get("val")) for each in node.all_input_nodes))
        made = sum(math.prod(kind.shape) for kind in map(self._type, results) if kind)
        for size in {n for kind in operands for n in kind.shape if may_be_empty(n)}:
            self.guards.append(
                Guard(largest(size - 1, -made), f"{node.target} takes no empty tensor")
            )

    def _type(self, value: object) -> TensorType | None:
        if not isinstance(value, torch.Tensor):
            return None
        return TensorType(tuple(map(self._symbols.size, value.shape)), dtype_name(value.dtype))

    def _operand(self, node: fx.Node) -> Any:
        if node not in self._copies:
            self._copies[node] = self._number(node) if _is_number(node) else self._weight(node)
        return self._copies[node]

    def _number(self, node: fx.Node) -> Any:
        value, own = node.meta["val"], torch.ops.stridewise
        if isinstance(value, torch.SymBool):
            raise DynamicShapeError(f"an op takes the condition {value}")
        if isinstance(value, torch.SymFloat):
            # Python computes it in float64, which not every GPU has.
            read_as = {getattr(user.meta.get("val"), "dtype", None) for user in node.users}
            dtype = F64 if torch.float64 in read_as else F32
            self.sizes.append(term := self._symbols.term(value, dtype))
            return self._call(own.float.default, value, to_text([term]))
        self.sizes.append(size := self._symbols.size(value))
        self.numbers.append(size)
        return size if is_static(size) else self._call(own.size.default, value, repr(size))

    def _weight(self, node: fx.Node) -> fx.Node:
        if node not in self._frozen:
            raise UnsupportedError(f"{node.target} cannot be compiled: it is not an ATen op")
        tensor, value = self._frozen[node], node.meta["val"]
        spec_of(node.name, tensor)
        if not tensor.numel():
            return self._call(aten.empty.memory_format, value, list(tensor.shape))
        low, high = _integer_range(tensor)
        # The passes see no data, and symmetric weights' zero points are all 0.
        if low == high:
            return self._call(aten.full.default, value, list(tensor.shape), low)
        key = next((key for key, other in self.weights.items() if other is tensor), node.name)
        self.weights[key] = tensor
        weight = self._call(torch.ops.stridewise.weight.default, value, key)
        if tensor.dtype == torch.int8 and max(-low, high) <= NARROW:
            # This changes nothing, but tells the passes that an instruction cannot saturate.
            return self._call(aten.clamp.default, value, weight, -NARROW, NARROW)
        return weight

    def _call(self, op: Any, value: object, *arguments: Any) -> fx.Node:
        node = self._graph.call_function(op, arguments)
        node.meta["val"] = value
        return node


def _integer_range(tensor: torch.Tensor) -> tuple[float, float]:
    """Return the least and the most of a tensor of integers, and for any other the infinities."""
    if _is_fake(tensor) or tensor.is_meta or dtype_name(tensor.dtype).kind not in ("i", "u"):
        return -math.inf, math.inf
    with _disable_current_modes():
        low, high = tensor.aminmax()
        return int(low), int(high)


def is_assertion(target: object) -> bool:
    """Return whether an op only asserts something about sizes or tensor metadata."""
    return any(name in str(target) for name in _ASSERTIONS)


def _is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), SYMBOLIC | int | float)


def _portable_meta(node: fx.Node) -> dict[str, Any]:
    """Return the parts of a node's `meta` that the importer needs, with plain module paths."""
    modules = node.meta.get("nn_module_stack") or {}
    return {
        "val": node.meta.get("val"),
        "stack_trace": node.meta.get("stack_trace"),
        "nn_module_stack": {
            key: (".".join(re.findall(r"\w+", _PATH_NOISE.sub("", path))), kind)
            for key, (path, kind) in modules.items()
        },
    }

"""Converts an FX graph to MLIR bytecode, through IREE's importer."""

from typing import Any

import torch
from iree.compiler import ir
from iree.compiler.extras.fx_importer import ContextCache, FxImporter, GraphNodeImporter
from torch import fx
from torch._ops import OpOverload

from stridewise.core.artifact import Interface
from stridewise.errors import CompileError
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.modules import add_guards, to_bytecode

# This key of a node's `meta` holds the types of its results, if any of them has a dynamic size.
TYPES = "stridewise.types"


class _Types(ContextCache):  # type: ignore[misc]
    def value_info_to_type(self, value: Any, **options: Any) -> ir.Type:
        """Return the MLIR type of any tensor. The base class knows only torch's fake tensors."""
        if isinstance(value, torch.Tensor):
            return self.get_vtensor_type(value.shape, value.dtype)
        return super().value_info_to_type(value, **options)


class _NodeImporter(GraphNodeImporter):  # type: ignore[misc]
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._constants: dict[str, ir.Value] = {}

    def bind_node_value(self, node: fx.Node, value: ir.Value, result_index: int = 0) -> None:
        super().bind_node_value(node, value, result_index)
        if TYPES in node.meta and isinstance(node.target, OpOverload) and not result_index:
            torch_ir.set_types(value.owner.operation, value.owner.results, node.meta[TYPES])

    def _import_argument(self, loc: ir.Location, arg: Any, kind: Any = None) -> ir.Value:
        """Import an operand, emitting each distinct constant only once.

        Otherwise constants would be most of the ops that every pass walks.
        """
        found: list[fx.Node] = []
        fx.map_arg(arg, found.append)
        if found:
            return super()._import_argument(loc, arg, kind)
        if (key := f"{arg!r} {kind}") not in self._constants:
            self._constants[key] = super()._import_argument(loc, arg, kind)
        return self._constants[key]


def import_graph(graph: fx.Graph, interface: Interface) -> bytes:
    """Return a graph as torch-dialect bytecode, with the layouts and guards of `interface`."""
    context = ir.Context()
    context.enable_multithreading(False)
    importer = FxImporter(context=context, graph_node_importer_cls=_NodeImporter)
    importer._cc = _Types(context)
    try:
        function = importer.import_stateless_graph(graph)
        with context, function.location:
            _cross_in_memory_order(function, interface)
            add_guards(importer.module.operation, interface.guards)
        importer.module.operation.verify()
    except Exception as error:  # The importer raises any kind of error, even assertions.
        raise CompileError(f"IREE cannot import the graph: {error}") from error
    return to_bytecode(importer.module)


def _cross_in_memory_order(function: ir.Operation, interface: Interface) -> None:
    """Make the function take and return its tensors in memory order.

    IREE's buffers are dense and row-major, so layouts become permutes at the boundary.
    """
    body = torch_ir.body_of(function)
    kinds = [torch_ir.tensor_type(spec.memory_shape, spec.dtype) for spec in interface.inputs]
    torch_ir.set_types(function, body.arguments, kinds)
    with ir.InsertionPoint.at_block_begin(body):
        for argument, spec in zip(body.arguments, interface.inputs, strict=True):
            uses = [(use.owner, use.operand_number) for use in argument.uses]
            logical = torch_ir.permute(argument, spec.permutation.inverse())
            for user, position in uses:
                user.operands[position] = logical
    terminator = torch_ir.terminator_of(function)
    with ir.InsertionPoint(terminator):
        for position, spec in enumerate(interface.outputs):
            result = terminator.operands[position]
            terminator.operands[position] = torch_ir.permute(result, spec.permutation)
    torch_ir.update_function_type(function)

"""Results and intermediates move into storage that the caller owns."""

from iree.compiler import ir
from iree.compiler.dialects import hal

from stridewise.core.artifact import ENTRY_POINT
from stridewise.errors import CompileError
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.modules import WRAPPED, children, declare_entry, graph_of
from stridewise.passes.transforms.base import Compilation, Pass


class ExternalizeBuffers(Pass):
    """Wraps the graph in an entry point that takes inputs, results and the arena as buffers.

    IREE's torch pipeline ignores `iree.abi.output`, so the wrapper is written out here. Tensors
    with no elements get no buffer, because drivers refuse empty ones. Our own linker writes an
    entry point with the same arguments, and so a program with dynamic shapes is left as it is.
    """

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        if ENTRY_POINT in (op.attributes["sym_name"].value for op in children(module, "util.func")):
            return
        if not (graph := graph_of(module)):
            raise CompileError(f"externalize-buffers needs a func.func named @{ENTRY_POINT}")
        if any(torch_ir.SHAPES in op.attributes for op in (graph, *children(graph))):
            return
        graph.attributes["sym_name"] = ir.StringAttr.get(WRAPPED)
        graph.attributes["sym_visibility"] = ir.StringAttr.get("private")
        arguments = list(torch_ir.body_of(graph).arguments)
        results = list(torch_ir.terminator_of(graph).operands)
        if compilation.options.plain:
            _wrap_with_views(module, graph, arguments, results)
            return
        filled = [value for value in (*arguments, *results) if _has_elements(value)]
        with ir.InsertionPoint(torch_ir.body_of(module)), graph.location:
            kind = [ir.Type.parse("!hal.buffer")]
            entry = declare_entry(kind * (len(filled) + 1), kind * sum(map(_has_elements, results)))
        *storage, arena = entry.arguments
        with ir.InsertionPoint(entry), graph.location:
            inputs = [_load(value, storage) for value in arguments]
            outputs = filter(_has_elements, _call(inputs, results))
            stored = [_store(value, buffer, arena) for value, buffer in zip(outputs, storage)]
            ir.Operation.create("util.return", [], stored)


def _wrap_with_views(
    module: ir.Operation, graph: ir.Operation, arguments: list[ir.Value], results: list[ir.Value]
) -> None:
    """Emit IREE's usual entry point, which checks its buffer views and allocates the rest."""
    view = ir.Type.parse("!hal.buffer_view")
    with ir.InsertionPoint(torch_ir.body_of(module)), graph.location:
        entry = declare_entry([view] * len(arguments), [view] * len(results))
    with ir.InsertionPoint(entry), graph.location:
        inputs = [_load(value, [given]) for value, given in zip(arguments, entry.arguments)]
        tensors = map(torch_ir.to_builtin, _call(inputs, results))
        views = [hal.TensorExportOp(view, t, ir.TypeAttr.get(t.type), []).result for t in tensors]
        ir.Operation.create("util.return", [], views)


def _call(inputs: list[ir.Value], like: list[ir.Value]) -> list[ir.Value]:
    callee = {"callee": ir.FlatSymbolRefAttr.get(WRAPPED)}
    return list(ir.Operation.create("func.call", [r.type for r in like], inputs, callee).results)


def _has_elements(value: ir.Value) -> bool:
    if not torch_ir.is_tensor(value):
        raise CompileError(f"arguments and results must be tensors of known shape: {value.type}")
    return 0 not in torch_ir.shape_of(value)


def _load(like: ir.Value, storage: list[ir.Value]) -> ir.Value:
    """Emit a tensor over the first buffer in `storage`, and pop it. An empty tensor takes none."""
    kind = torch_ir.builtin_type(*torch_ir.type_of(like))
    if _has_elements(like):
        tensor = hal.TensorImportOp(kind, storage.pop(0), ir.TypeAttr.get(kind), []).result
    else:
        tensor = ir.Operation.create("tensor.empty", [kind]).result
    return torch_ir.from_builtin(tensor, torch_ir.type_of(like))


def _store(value: ir.Value, buffer: ir.Value, arena: ir.Value) -> ir.Value:
    tensor = torch_ir.to_builtin(value)
    tensor = hal.TensorAliasOp(tensor, [], buffer).result
    tensor = hal.TensorTransientsOp(tensor, [], arena).result
    return hal.TensorExportOp(buffer.type, tensor, ir.TypeAttr.get(tensor.type), []).result

"""An FX graph to bytecode, through IREE's importer."""

from collections.abc import Callable

from iree.compiler import ir
from iree.compiler.extras.fx_importer import FxImporter

from stridewise.errors import CompileError
from stridewise.passes.artifact import Interface
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.modules import to_bytecode


def import_function(read: Callable[[FxImporter], ir.Operation], interface: Interface) -> bytes:
    """`read` gives the importer its graph."""
    importer = FxImporter(context=ir.Context())
    try:
        function = read(importer)
        importer.module.operation.verify()
    except Exception as error:  # It refuses a graph with any kind of error, asserts too.
        raise CompileError(f"IREE cannot import the graph: {error}") from error
    with importer.module.context, function.location:
        _cross_in_memory_order(function, interface)
    return to_bytecode(importer.module)


def _cross_in_memory_order(function: ir.Operation, interface: Interface) -> None:
    """IREE's buffers are dense and row-major, so layouts become permutes at the boundary."""
    body = torch_ir.body_of(function)
    with ir.InsertionPoint.at_block_begin(body):
        for argument, spec in zip(body.arguments, interface.inputs, strict=True):
            uses = [(use.owner, use.operand_number) for use in argument.uses]
            argument.set_type(torch_ir.with_shape(argument, spec.memory_shape))
            logical = torch_ir.permute(argument, spec.permutation.inverse())
            for user, position in uses:
                user.operands[position] = logical
    terminator = torch_ir.terminator_of(function)
    with ir.InsertionPoint(terminator):
        for position, spec in enumerate(interface.outputs):
            result = terminator.operands[position]
            terminator.operands[position] = torch_ir.permute(result, spec.permutation)
    torch_ir.update_function_type(function)

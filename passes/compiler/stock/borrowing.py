"""Keeps a program from writing to its arguments.

IREE updates a tensor in place at its last use, as in `slice_scatter`, even if it is the caller's.
"""

from iree.compiler import ir
from iree.compiler.dialects import arith, stream

from stridewise.passes.ir.executables import WRITES, entry_of
from stridewise.passes.ir.modules import descendants

_TARGET_OPERAND = {"stream.cmd.copy": 3, "stream.cmd.fill": 0}


def protect_arguments(module: ir.Module) -> None:
    """Make the program work on a copy of each argument that it would otherwise change."""
    with module.context:
        for op in list(descendants(entry_of(module), "stream.tensor.import")):
            # Only inputs are borrowed: results are consumed, and the arena is transient.
            borrowed = not op.opview.consume and "external" in str(op.result.type)
            if borrowed and _is_written(op.result):
                with op.location:
                    _copy_after(op)


def _is_written(resource: ir.Value) -> bool:
    for use in resource.uses:
        user, position = use.owner.operation, use.operand_number
        if user.name == "stream.cmd.execute":
            written = _is_written(user.regions[0].blocks[0].arguments[position])
        elif user.name == "stream.cmd.dispatch":
            accesses = zip(user.opview.resources, user.attributes["resource_accesses"])
            written = any(bound == resource and access.value & WRITES for bound, access in accesses)
        else:
            written = position == _TARGET_OPERAND.get(user.name)
        if written:
            return True
    return False


def _copy_after(imported: ir.Operation) -> None:
    original = imported.result
    size, affinity = imported.opview.result_size, imported.opview.affinity
    uses = [(use.owner, use.operand_number) for use in original.uses]
    with ir.InsertionPoint.after(imported):
        zero = arith.constant(size.type, 0)
        copy = stream.ResourceAllocOp(original.type, size, uninitialized=True, affinity=affinity)
        timepoint = ir.Type.parse("!stream.timepoint")
        execution = stream.CmdExecuteOp(
            timepoint, [original, copy.result], [size, size], affinity=affinity
        )
        ready = stream.TimepointAwaitOp([original.type], [copy.result], [size], execution.result)
    block = execution.body.blocks.append(original.type, original.type)
    with ir.InsertionPoint(block):
        source, target = block.arguments
        stream.CmdCopyOp(source, size, zero, target, size, zero, size)
        ir.Operation.create("stream.yield")
    for user, position in uses:
        user.operands[position] = ready.result

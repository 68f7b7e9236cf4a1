"""Keeps every binding of every kernel aligned.

IREE lets a kernel read a slice, or write its part of a concatenation, in place. With a binding for
each tensor it still compiles that kernel for aligned memory, so an odd offset would fault.
"""

from iree.compiler import ir
from iree.compiler.dialects import arith, stream

from stridewise.passes.ir.executables import READS, WRITES, constant_of
from stridewise.passes.ir.index import round_up
from stridewise.passes.ir.modules import descendants

# This is the strictest alignment that any GPU asks of a binding's offset.
_SPACING = 256


def align_bindings(module: ir.Module, alignment: int) -> None:
    """Give each kernel an aligned copy, in a spare buffer, of any range that is misaligned."""
    with module.context:
        hosts = [op.operation for op in module.body if op.operation.name != "hal.executable"]
        for execution in [op for host in hosts for op in descendants(host, "stream.cmd.execute")]:
            dispatches = descendants(execution, "stream.cmd.dispatch")
            odd = [(op, positions) for op in dispatches if (positions := _unaligned(op, alignment))]
            if odd:
                with execution.location:
                    _reroute(execution, odd)


def _unaligned(dispatch: ir.Operation, alignment: int) -> list[int]:
    offsets = map(constant_of, dispatch.opview.resource_offsets)
    return [position for position, offset in enumerate(offsets) if offset and offset % alignment]


def _room(dispatch: ir.Operation, position: int) -> int:
    length = constant_of(dispatch.opview.resource_lengths[position])
    assert length is not None
    return round_up(length, _SPACING)


def _reroute(execution: ir.Operation, odd: list[tuple[ir.Operation, list[int]]]) -> None:
    """Point the misaligned bindings in `odd` at a spare buffer, with copies in and out."""
    total = sum(_room(dispatch, position) for dispatch, positions in odd for position in positions)
    execution, spare, size = _with_spare_buffer(execution, total)
    used = 0
    for dispatch, positions in odd:
        # Its neighbours may run at the same time, so it and its copies get an order of their own.
        serial = ir.Operation.create("stream.cmd.serial", regions=1, ip=ir.InsertionPoint(dispatch))
        with ir.InsertionPoint(serial.regions[0].blocks.append()):
            end = ir.Operation.create("stream.yield")
        dispatch.move_before(end)
        bindings = len(dispatch.opview.resources)
        for position in positions:
            with ir.InsertionPoint(execution):
                copy = [spare, size, arith.constant(size.type, used)]
            used += _room(dispatch, position)
            # The operands end with all resources, then their sizes, offsets and lengths.
            slots = [len(dispatch.operands) - part * bindings + position for part in (4, 3, 2, 1)]
            *original, length = (dispatch.operands[slot] for slot in slots)
            access = dispatch.attributes["resource_accesses"][position].value
            if access & READS:
                stream.CmdCopyOp(*original, *copy, length, ip=ir.InsertionPoint(dispatch))
            if access & WRITES:
                stream.CmdCopyOp(*copy, *original, length, ip=ir.InsertionPoint(end))
            for slot, value in zip(slots, copy):
                dispatch.operands[slot] = value


def _with_spare_buffer(
    execution: ir.Operation, nbytes: int
) -> tuple[ir.Operation, ir.Value, ir.Value]:
    """Replace an execution with one that also holds a new buffer of `nbytes`.

    Return the new execution, the buffer as its block argument, and the buffer's size.
    """
    old, kind = execution.opview, ir.Type.parse("!stream.resource<transient>")
    with ir.InsertionPoint(execution):
        size = arith.constant(ir.IndexType.get(), nbytes)
        buffer = stream.ResourceAllocOp(kind, size, uninitialized=True, affinity=old.affinity)
        new = stream.CmdExecuteOp(
            execution.result.type,
            [*old.resource_operands, buffer.result],
            [*old.resource_operand_sizes, size],
            await_timepoint=old.await_timepoint,
            once=old.once,
            affinity=old.affinity,
        )
    block = old.body.blocks[0]
    spare = block.add_argument(kind, execution.location)
    block.append_to(new.body)
    execution.result.replace_all_uses_with(new.result)
    execution.erase()
    return new.operation, spare, size

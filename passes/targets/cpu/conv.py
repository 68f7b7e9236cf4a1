"""The CPU kernel for convolutions of every direction, layout and rank, and so for matmuls.

The problem is cut into blocks that fit L2. A chunk is one block along the reduced (K) axes. For
each chunk of each result block, the kernel brings in the operands as the schedule places them, and
multiplies them in register tiles.
"""

import math
from collections.abc import Mapping

from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import Index, delinearize, share_of
from stridewise.passes.ir.terms import Term
from stridewise.passes.kernels.gemm.nest import Nest, Tensor
from stridewise.passes.targets.cpu import staging
from stridewise.passes.targets.cpu.block_gemm import Destination, multiply_block
from stridewise.passes.targets.cpu.builder import CpuBuilder
from stridewise.passes.targets.cpu.magnitudes import Bounds
from stridewise.passes.targets.cpu.plan import Plan
from stridewise.passes.targets.cpu.prefetching import Upcoming
from stridewise.passes.targets.cpu.redoing import Redo
from stridewise.passes.targets.cpu.schedule import IN_PLACE, CpuSchedule, Placement
from stridewise.passes.targets.cpu.staging import Block, Stager
from stridewise.passes.targets.cpu.view import NO_EPILOGUE, Epilogue, View


def emit_conv(
    b: CpuBuilder,
    *buffers: Buffer,
    plan: Plan,
    plain: Nest,
    schedule: CpuSchedule,
    term: Term | None,
    start: int = 0,
) -> None:
    """Emit the kernel: each workgroup takes a range of result blocks, and accumulates each one.

    `buffers` holds the two operands, the epilogue's tensors, those that are `also_unpacked`, and
    the result once for each split-K part, from `start` on. `plain` is the nest without Winograd.
    """
    nest = plan.nest
    *inputs, output = buffers
    placed = dict(zip((*nest.operands, nest.result), schedule.placements))
    staged = [tensor for tensor, placement in placed.items() if placement == "staged"]
    stager = Stager(b, plan, staged, staged)
    epilogue = Epilogue(term, [View(extra, 0, at) for extra, at in zip(inputs[2:], nest.extras)])

    unpacked = dict(enumerate(inputs[:2]))
    unpacked.update(zip(also_unpacked(schedule), inputs[2 + len(nest.extras) :]))
    if nest.rounds_tiles:
        bounds, redo = Bounds(b, plan), Redo(b, plan, plain, schedule, [*unpacked.values()])

    def mend(staged: View, extents: Mapping[str, Index]) -> None:
        bounds.mark(staged, extents)
        redo.where_not_finite(staged, extents, numbers, (first_chunk, beyond_chunk))

    counts = {"split": schedule.splits} | plan.counts_of(nest.result)
    first, beyond = _share(b.workgroup, schedule.workgroups, counts)
    for item in b.loop(first, beyond):
        numbers = delinearize(item, counts)
        home = Block.at(b, plan, numbers)
        target = staging.in_place(nest.result, output, home)
        target = target.shifted(start + numbers["split"] * nest.result.elements)
        finish = epilogue.at(home.corner(nest.result))
        first_chunk, beyond_chunk = _share(numbers["split"], schedule.splits, plan.chunk_counts)
        for chunk in b.loop(first_chunk, beyond_chunk):
            block = Block.at(b, plan, numbers | delinearize(chunk, plan.chunk_counts))
            operands = []
            for tensor, buffer in zip(nest.operands, inputs):
                if placed[tensor] == IN_PLACE:
                    operands.append(staging.in_place_with_edges(plan, tensor, buffer, block))
                elif placed[tensor] == "packed":
                    operands.append(_packed_view(plan, tensor, buffer, block))
                else:
                    operands.append(stager.place_of(tensor))
                    changed = b.any(b.less(item, first + 1), b.less(item % plan.reuse(tensor), 1))
                    with b.when(changed):
                        stager.read(tensor, buffer, block, operands[-1])
            continues, finishes = b.less(first_chunk, chunk), b.less(beyond_chunk - 2, chunk)
            if nest.result in staged:
                to = Destination(stager.place_of(nest.result), continues, False, NO_EPILOGUE)
            else:
                to = Destination(target, continues, finishes, finish)
            # A thread's next workgroup is mostly the one that follows.
            onward = b.min(item + 1, math.prod(counts.values()) - 1)
            following = delinearize(b.choose(finishes, onward, item), counts)
            following |= delinearize(b.choose(finishes, first_chunk, chunk + 1), plan.chunk_counts)
            upcoming = [
                _upcoming(plan, tensor, buffer, Block.at(b, plan, following), placed[tensor])
                for tensor, buffer in zip(nest.operands, inputs)
                if schedule.prefetch
                and plan.reuse(tensor) == 1
                and packed_blocks(plan, tensor) != 1
            ]
            multiply_block(b, plan, schedule, operands, to, block.extents, upcoming)
            if nest.rounds_tiles:
                bounds.take(operands, block.extents, continues, finishes)
        if nest.result in staged:
            stager.write(nest.result, target, home, finish, mend)


def also_unpacked(schedule: CpuSchedule) -> list[int]:
    """Return which packed operands a Winograd kernel also takes unpacked, to recompute from."""
    rounds = schedule.winograd and not schedule.paired
    return [at for at in (0, 1) if rounds and schedule.placements[at] == "packed"]


def _upcoming(
    plan: Plan, tensor: Tensor, buffer: Buffer, block: Block, placement: Placement
) -> Upcoming:
    if placement != "packed":
        return Upcoming(staging.in_place(tensor, buffer, block), plan.spans(tensor))
    start = _packed_view(plan, tensor, buffer, block).offset
    return Upcoming(View(buffer, start, {"all": 1}), {"all": plan.layout(tensor).elements})


def packed_blocks(plan: Plan, tensor: Tensor) -> int:
    """Return the number of blocks that `tensor` is packed into."""
    return math.prod(plan.counts_of(tensor).values())


def packed_elements(plan: Plan, tensor: Tensor) -> int:
    """Return the size in floats of the buffer that holds all of `tensor` once it is packed."""
    return packed_blocks(plan, tensor) * plan.room_for(tensor) + staging.SLACK


def emit_pack(b: CpuBuilder, *buffers: Buffer, plan: Plan, tensor: Tensor) -> None:
    """Emit the packing kernel: each workgroup stages one block of `tensor` in the packed buffer."""
    source, *_, target = buffers
    block = Block.at(b, plan, delinearize(b.workgroup, plan.counts_of(tensor)), tensor)
    stager = Stager(b, plan, [], [tensor])
    stager.read(tensor, source, block, _packed_view(plan, tensor, target, block))


def _share(taker: Index, takers: int, counts: Mapping[str, int]) -> tuple[Index, Index]:
    return share_of(taker, takers, math.prod(counts.values()))


def _packed_view(plan: Plan, tensor: Tensor, buffer: Buffer, block: Block) -> View:
    number: Index = 0
    for axis, count in plan.counts_of(tensor).items():
        number = number * count + block.numbers[axis]
    return plan.layout(tensor).view(buffer, number * plan.room_for(tensor))

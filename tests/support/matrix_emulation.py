"""Matrix instructions through workgroup memory, so that Vulkan can run their kernels.

The register layouts are written here from the element's side, apart from the generator's tables:
each function gives the lane and the register that hold an element.
"""

import copy

from stridewise.core.dtypes import DType


def mfma():
    def operand(position, k):
        return position + k // 4 * 16, k % 4

    return operand, operand, lambda lane, register: (lane // 16 * 4 + register, lane % 16)


def wmma():
    def operand(position, k):
        return position, k

    return operand, operand, lambda lane, register: (register * 2 + lane // 16, lane % 16)


def wmma12():
    def operand(position, k):
        return position + k // 8 * 16, k % 8

    return operand, operand, lambda lane, register: (lane // 16 * 8 + register, lane % 16)


def depth_of(b):
    """16, in a form that Mesa cannot see through. It takes minutes over the unrolled loops."""
    return 16 + b.thread * (b.thread + 1) % 2


def emulated(unit, dtype):
    *holders, sum_in = {"mfma": mfma, "wmma": wmma, "wmma12": wmma12}[unit.name]()
    memories, exchanged = {}, {}

    def multiply(b, first, second, sums):
        lane = b.thread % unit.lanes
        pitch = len(first) + len(second)
        memory = memories[b]
        for register, raw in enumerate((*first, *second)):
            b.write_stored(raw, memory, b.thread * pitch + register)
        b.barrier()
        totals = dict(enumerate(sums))
        for k in b.loop(depth_of(b), carried=totals):
            for register in totals:
                factors = []
                for holder, position, start in zip(
                    holders, sum_in(lane, register), (0, len(first))
                ):
                    owner, slot = holder(position, k)
                    factors += b.read(memory, (b.thread - lane + owner) * pitch + start + slot)
                totals[register] = b.fma(*factors, totals[register])
        b.barrier()
        return list(totals.values())

    def exchange(b, value, apart):
        b.store(value, memory := exchanged[b], b.thread)
        b.barrier()
        theirs = b.load(memory, b.thread + apart - b.thread // apart % 2 * 2 * apart)
        b.barrier()
        return theirs

    def held(side, lane):
        if not isinstance(lane, int) and lane.math not in memories:
            memories[lane.math] = lane.math.shared(128 * 32, DType(dtype))
            exchanged[lane.math] = lane.math.shared(256)
        return unit.held(side, lane)

    stand_in = copy.copy(unit)
    stand_in.multiply, stand_in.held, stand_in.exchange = multiply, held, exchange
    return stand_in

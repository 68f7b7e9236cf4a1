"""The cp.async instructions.

The bytes are copied at once, but nothing may touch them until the issuing thread has waited.
"""

from dataclasses import replace
from typing import cast

import numpy as np

from stridewise.runtime_bench.simulator.decoder import Decoder, Run, Source, instruction
from stridewise.runtime_bench.simulator.global_memory import GlobalMemory
from stridewise.runtime_bench.simulator.lanes import Array, Fault, both, expand, forbid, uniform
from stridewise.runtime_bench.simulator.machine import Machine
from stridewise.runtime_bench.simulator.memory_ops import PREFETCHES, without_cache_policy
from stridewise.runtime_bench.simulator.operands import Operand, Register
from stridewise.runtime_bench.simulator.shared_races import Write


@instruction("cp")
def _copy(d: Decoder) -> Run:
    d.need("async")
    d.since(80)
    form = d.need("ca", "cg", "commit_group", "wait_group", "wait_all")
    if form in ("ca", "cg"):
        return _issue(d, (4, 8, 16) if form == "ca" else (16,))
    operands = d.exactly(int(form == "wait_group"))
    allowed = d.constant(operands[0]) if operands else 0

    def run(machine: Machine) -> None:
        if form != "wait_group":
            machine.copies.commit(machine.active)
        if form != "commit_group":
            for request, threads in machine.copies.wait(machine.active, allowed):
                shape = max(len(threads), len(request.addresses)), machine.threads
                addresses, mask = expand(request.addresses, shape), expand(threads, shape)
                machine.shared.races.land(addresses, mask, request.size, request.line)

    return run


def _issue(d: Decoder, sizes: tuple[int, ...]) -> Run:
    d.need("shared", "shared::cta")
    d.need("global")
    d.take(*PREFETCHES)
    operands = d.exactly(4 if len(without_cache_policy(d)) > 3 else 3)
    to, origin, size = d.address(operands[0]), d.address(operands[1]), d.constant(operands[2])
    if size not in sizes:
        raise Fault(f"{d.opcode} cannot copy {size} bytes")
    wanted = _source_size(d, operands[-1], size)

    def run(machine: Machine) -> None:
        values = _fetch(machine, origin(machine), wanted(machine), size)
        request = machine.request(to(machine), machine.mask, size)
        request = machine.shared.write(request, values.view(request.item), Write.COPY)
        machine.copies.issue(request, machine.active)

    return run


def _source_size(d: Decoder, operand: Operand, size: int) -> Source:
    if isinstance(operand, Register) and operand.bits == 1:
        ignored = d.source(operand, "pred")
        return lambda machine: ~ignored(machine) * uniform(size, 32)
    return d.source(operand, "u32")


def _fetch(machine: Machine, addresses: Array, sizes: Array, size: int) -> Array:
    """Read `sizes` bytes of global memory for each thread, and pad with zeros to `size`."""
    forbid(sizes > size, machine.mask, f"the source size is more than the {size} bytes copied")
    memory, reading = cast(GlobalMemory, machine.space("global")), both(machine.mask, sizes != 0)
    if not reading.any():
        return np.zeros((1, 1), (np.void, size))
    request = machine.request(addresses, None if reading.all() else reading, size)
    if not (reading & (sizes != size)).any():
        values = memory.load(request)
        if request.mask is not None:
            values[~request.mask] = np.zeros((), request.item)
        return values
    request = machine.request(addresses, reading, size)
    memory.count(request, sizes)
    found = np.zeros((*request.addresses.shape, size), np.uint8)
    for byte in range(int(np.where(reading, sizes, 0).max())):
        mask = expand(reading & (sizes > byte), request.addresses.shape)
        one = replace(request, addresses=request.addresses + byte, mask=mask, size=1)
        found[:, :, byte] = memory.fetch(one).view(np.uint8) * mask
    return found.view(request.item)[:, :, 0]

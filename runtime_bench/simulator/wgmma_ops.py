"""The wgmma instructions: a warpgroup's asynchronous MMAs.

An MMA is computed when it is issued. Its registers and its shared memory are then held until the
warpgroup has waited for it, so a kernel that could tell the difference raises.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stridewise.runtime_bench.simulator import fragments, lanes
from stridewise.runtime_bench.simulator.counters import MATRIX_INSTRUCTIONS
from stridewise.runtime_bench.simulator.decoder import Decoder, Run, Source, instruction
from stridewise.runtime_bench.simulator.descriptors import chunk_addresses
from stridewise.runtime_bench.simulator.fragments import ELEMENT_BITS
from stridewise.runtime_bench.simulator.lanes import Array, Fault
from stridewise.runtime_bench.simulator.machine import Held, Machine
from stridewise.runtime_bench.simulator.mma_ops import types
from stridewise.runtime_bench.simulator.operands import Operand, VectorOperand
from stridewise.runtime_bench.simulator.shared_races import CHUNK

_ROWS = 64
_K_BITS = 256


@instruction("wgmma")
def _wgmma(d: Decoder) -> Run:
    if d.target != "sm_90a":
        raise Fault(f"wgmma exists on sm_90a alone, but the .target is {d.target}")
    form = d.need("mma_async", "fence", "commit_group", "wait_group")
    d.sync_aligned(lanes.WARPGROUP)
    if form == "mma_async":
        return _MmaAsync(d).run
    operands = d.exactly(int(form == "wait_group"))
    allowed = d.constant(operands[0]) if operands else 0

    def run(machine: Machine) -> None:
        machine.align(lanes.WARPGROUP)
        if form == "fence":
            machine.unfenced.clear()
            machine.ever_fenced = machine.ever_fenced | machine.active
        elif form == "commit_group":
            machine.wgmmas.commit(machine.active)
        else:
            _wait(machine, allowed)

    return run


def _wait(machine: Machine, allowed: int) -> None:
    for (chunks, line), threads in machine.wgmmas.wait(machine.active, allowed):
        last = not machine.wgmmas.in_flight
        machine.shared.races.end_wgmma(chunks, _of_groups(machine, threads), line, last)


def _of_groups(machine: Machine, values: Array) -> Array:
    """Return the value of the first thread of each whole warpgroup."""
    return values[:, : machine.threads // lanes.WARPGROUP * lanes.WARPGROUP : lanes.WARPGROUP]


@dataclass
class _Accumulators:
    """Accumulators that stay a matrix between wgmmas, and become registers on demand."""

    matrix: Array
    type: str

    @cached_property
    def registers(self) -> Array:
        return fragments.from_accumulators(self.matrix, self.type)

    def __getitem__(self, position: int) -> Array:
        return np.asarray(self.registers[position])


class _MmaAsync:
    """A decoded wgmma.mma_async. `acc` lists its accumulator registers."""

    def __init__(self, d: Decoder) -> None:
        shape = d.shape()
        self.type, self.left, self.right = types(d)
        integer, bits = self.type == "s32", ELEMENT_BITS[self.left]
        self.saturates = integer and d.flag("satfinite")
        widths = [n for n in range(8, 257, 8) if not integer or n <= 24 or n % 16 == 0]
        if bits > 32 or shape not in [(_ROWS, n, _K_BITS // bits) for n in widths]:
            raise Fault(f"unknown instruction {d.opcode}: no such shape for .{self.left}")
        self.columns = shape[1]
        in_registers = len(d.operands) > 1 and isinstance(d.operands[1], VectorOperand)
        scales, flips = 0 if integer else 2, (2 - in_registers) * (bits == 16)
        acc, a, b, keeps, *constants = d.exactly(4 + scales + flips)
        self.acc = self._registers(d, acc, self.columns // (4 if self.type == "f16" else 2))
        d.op.writes += self.acc
        self.roles = [(position, len(self.acc)) for position in range(len(self.acc))]
        self.a = self._registers(d, a, 4) if in_registers else d.source(a, "b64")
        self.b, self.keeps = d.source(b, "b64"), d.source(keeps, "pred")
        numbers = [d.constant(constant) for constant in constants]
        if not (set(numbers[:scales]) <= {1, -1} and set(numbers[scales:]) <= {0, 1}):
            raise Fault("a scale must be 1 or -1, and a transposition 0 or 1")
        self.negated = numbers[:scales].count(-1) == 1
        self.a_transposed, self.b_transposed = map(bool, [0, 0, *numbers[scales:]][-2:])

    @staticmethod
    def _registers(d: Decoder, operand: Operand, count: int) -> list[int]:
        indices = [d.register(item, 32).index for item in d.items(operand, count)]
        d.op.reads += indices
        return indices

    def run(self, machine: Machine) -> None:
        machine.align(lanes.WARPGROUP)
        machine.tally[MATRIX_INSTRUCTIONS] += machine.count_warps(machine.mask)
        lanes.forbid(
            ~machine.ever_fenced, machine.mask, "no wgmma.fence comes before the first wgmma"
        )
        registers = self.acc + (self.a if isinstance(self.a, list) else [])
        if not machine.unfenced.isdisjoint(registers):
            raise Fault("its registers were written with no wgmma.fence since")
        if isinstance(self.a, list):
            first = self._from_registers(machine, self.a)
        else:
            first = self._from_shared(machine, self.a, _ROWS, self.a_transposed, self.left)
        second = self._from_shared(machine, self.b, self.columns, self.b_transposed, self.right)
        product = (-first if self.negated else first) @ second.swapaxes(2, 3)
        warps = machine.threads // lanes.WARP
        product = lanes.expand(product, (len(product), warps // 4, _ROWS, self.columns))
        product = product.reshape(len(product), -1, 16, self.columns)
        if idle := warps % 4:
            product = np.pad(product, ((0, 0), (0, idle), (0, 0), (0, 0)))
        self._accumulate(machine, product)

    def _accumulate(self, machine: Machine, product: Array) -> None:
        before, groups = self._accumulators(machine)
        keeps = lanes.compact(self.keeps(machine))
        kept = before if keeps.all() else np.where(keeps[:, :: lanes.WARP, None, None], before, 0)
        matrix = fragments.accumulate(product, kept, self.type, self.saturates)
        if machine.partial:
            matrix = np.where(machine.active[:, :: lanes.WARP, None, None], matrix, before)
            groups = np.where(machine.active, machine.wgmmas.open, groups)
        else:
            groups = machine.wgmmas.open
        acc = _Accumulators(matrix, self.type)
        for index, role in zip(self.acc, self.roles):
            machine.registers[index] = Held(machine, groups, machine.line, acc, role[0], role)

    def _accumulators(self, machine: Machine) -> tuple[Array, Array]:
        """Return the accumulator matrix, and the wgmma group that each thread must wait for."""
        registers = [machine.registers[index] for index in self.acc]
        held = [register for register in registers if isinstance(register, Held)]
        if [register.role for register in held] == self.roles:
            acc = held[0].fragments
            same = all(register.fragments is acc for register in held)
            if same and isinstance(acc, _Accumulators) and acc.type == self.type:
                return acc.matrix, held[0].groups
        groups = np.zeros((1, 1), np.int32)
        for register, role in zip(registers, self.roles):
            if isinstance(register, Held):
                groups = np.maximum(groups, register.groups)
                if register.role != role:
                    register.check("accumulates in another shape or order into")
        values = [x.value if isinstance(x, Held) else x for x in registers]
        return fragments.to_accumulators(values, machine.threads, 16, self.type), groups

    def _from_registers(self, machine: Machine, indices: list[int]) -> Array:
        values = []
        for index in indices:
            register = machine.registers[index]
            # Several wgmmas in flight may read the same A.
            is_operand = isinstance(register, Held) and register.role is None
            value = register.value if isinstance(register, Held) and is_operand else register
            values.append(value.view(lanes.UNSIGNED[32]))
            held = Held(machine, machine.wgmmas.open, machine.line, values[-1:], 0, None)
            machine.move(index, held, fenced=True)
        matrix = fragments.operand(values, machine.threads, 16, self.left)
        groups = machine.threads // lanes.WARPGROUP
        return matrix[:, : 4 * groups].reshape(len(matrix), groups, _ROWS, -1)

    def _from_shared(
        self, machine: Machine, source: Source, side: int, transposed: bool, name: str
    ) -> Array:
        """Read an operand from shared memory, as (blocks, warpgroups, side, K).

        The warpgroup axis has length 1 if all warpgroups read the same operand.
        """
        descriptors, taking_part = self._descriptors(machine, source)
        listed = [chunk_addresses(x, side, transposed) for x in descriptors.reshape(-1).tolist()]
        chunks = np.array(listed).reshape(*descriptors.shape, -1)
        shared = machine.shared
        shared.check_chunks(chunks, taking_part)
        shared.races.begin_wgmma(chunks, taking_part, machine.memories.fence_copies)
        machine.wgmmas.issue((chunks, machine.line), machine.active)
        matrix = fragments.elements(shared.gather(chunks, CHUNK), name)
        if transposed:
            return matrix.reshape(*matrix.shape[:2], -1, side).swapaxes(2, 3)
        return matrix.reshape(*matrix.shape[:2], side, -1)

    @staticmethod
    def _descriptors(machine: Machine, source: Source) -> tuple[Array, Array]:
        """Return each warpgroup's descriptor, and whether the warpgroup is active.

        An inactive warpgroup borrows an active one's descriptor.
        """
        values, taking_part = source(machine), _of_groups(machine, machine.active)
        if values.shape[1] > 1:
            firsts = values[:, :: lanes.WARPGROUP].repeat(lanes.WARPGROUP, axis=1)[
                :, : machine.threads
            ]
            problem = "the threads of a warpgroup give different descriptors"
            lanes.forbid(values != firsts, machine.mask, problem)
        descriptors = _of_groups(machine, values)
        if not taking_part.all():
            descriptors, chosen = np.broadcast_arrays(descriptors, taking_part)
            descriptors = np.where(chosen, descriptors, descriptors[chosen][0])
        return lanes.compact(descriptors), taking_part

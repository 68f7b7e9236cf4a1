"""Recurrent layers on the CPU. A workgroup takes one direction and a few rows through all steps."""

import itertools
from collections.abc import Sequence

from iree.compiler import ir

from stridewise.core.sizes import typical
from stridewise.core.targets import CpuTarget
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import Index, ceil_div, round_up, unflatten
from stridewise.passes.ir.launch import KernelLibrary, Launch
from stridewise.passes.kernels.generator import Generator
from stridewise.passes.kernels.recurrence import BLOCK, Recurrence
from stridewise.passes.targets.cpu.builder import CpuBuilder, cpu_loops


class CpuRecurrences(Generator[Recurrence, CpuTarget]):
    """Generates kernels whose sums for all gates of some units and rows stay in registers."""

    family = Recurrence

    def lower(
        self, library: KernelLibrary, problem: Recurrence, _: None, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        target, p = self.target, problem
        tiles = target.registers * 3 // 4 // p.gates
        rows = min(tiles, ceil_div(typical(p.batch) * p.directions, target.cores), typical(p.batch))
        width = BLOCK if rows * BLOCK <= tiles * target.lanes else target.lanes
        groups, room = ceil_div(p.batch, rows), round_up(p.hidden, BLOCK)

        def emit(b: CpuBuilder, *buffers: Buffer) -> None:
            way, group = unflatten(b.workgroup, (p.directions, groups))
            # The last group may compute the last row more than once.
            own = [b.min(group * rows + m, p.batch - 1) for m in range(rows)]
            scratch = b.scratch(2 * p.states * rows * room)

            def held(step: Index, state: int, m: int, unit: Index) -> Index:
                """Return the place of a state before `step`. Even and odd steps take turns."""
                return ((step % 2 * p.states + state) * rows + m) * room + unit

            for state, m in itertools.product(range(p.states), range(rows)):
                for unit, count in b.pieces(p.hidden, b.lanes):
                    value = b.load(
                        buffers[3], p.offset(3, state, way, own[m], unit), b.lanes, count
                    )
                    b.store(value, scratch, held(0, state, m, unit))
            for step in b.loop(p.steps):
                for start, units in b.pieces(p.hidden, width):
                    assert isinstance(units, int)
                    vectors = range(0, units, b.lanes)
                    keys = itertools.product(range(rows), vectors, range(p.gates))
                    sums = dict.fromkeys(keys, b.constant(0, b.lanes))
                    for k in b.loop(p.hidden, carried=sums):
                        hs = [b.load(scratch, held(step, 0, m, k)) for m in range(rows)]
                        for lane, gate in itertools.product(vectors, range(p.gates)):
                            at = p.offset(1, way, start // BLOCK, k, gate, start % BLOCK + lane)
                            weight = b.load(buffers[1], at, b.lanes)
                            for m, h in enumerate(hs):
                                key = m, lane, gate
                                sums[key] = b.fma(b.broadcast(h, b.lanes), weight, sums[key])
                    for m, lane in itertools.product(range(rows), vectors):
                        unit, states = start + lane, range(p.states)
                        old = [b.load(scratch, held(step, s, m, unit), b.lanes) for s in states]
                        gates = [sums[m, lane, gate] for gate in range(p.gates)]
                        count = min(units - lane, b.lanes)
                        new = p.advance(b, buffers, (way, step, own[m], unit), gates, old, count)
                        for state, value in enumerate(new):
                            b.store(value, scratch, held(step + 1, state, m, unit))

        body = cpu_loops(target, p.directions * groups, emit)
        return library.launch(Launch(problem, problem.dispatch, body), operands)

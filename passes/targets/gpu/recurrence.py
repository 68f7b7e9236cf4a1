"""Recurrent layers on a GPU. A workgroup takes one direction of one row."""

from collections.abc import Sequence

from iree.compiler import ir

from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Index, ceil_div, round_up, unflatten
from stridewise.passes.ir.launch import KernelLibrary, Launch
from stridewise.passes.kernels.generator import Generator
from stridewise.passes.kernels.recurrence import BLOCK, Recurrence
from stridewise.passes.targets.gpu.builder import (
    GpuBuilder,
    gpu_loops,
    most_elements,
    require_short_loops,
)

_MOST_THREADS, _UNROLLED = 256, 16


class GpuRecurrences(Generator[Recurrence, GpuTarget]):
    """Generates kernels that keep the states in shared memory, with one barrier for each step."""

    family = Recurrence

    def lower(
        self, library: KernelLibrary, problem: Recurrence, _: None, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        p = problem
        threads = min(round_up(p.hidden, 32), _MOST_THREADS, self.target.workgroup_threads)
        turns = ceil_div(p.hidden, threads) * (p.hidden // _UNROLLED + 3) + 2
        require_short_loops(library, (p.steps + 2) * turns, "a recurrent layer's sequence")

        def emit(b: GpuBuilder, *buffers: Buffer) -> None:
            way, row = unflatten(b.workgroup, (p.directions, p.batch))
            shared, states = b.shared(2 * p.states * p.hidden), range(p.states)

            def held(step: Index, state: int, unit: Index) -> Index:
                """Return the place of a state before `step`. Even and odd steps take turns."""
                return (step % 2 * p.states + state) * p.hidden + unit

            for unit in b.loop(b.thread, p.hidden, step=threads):
                for s in states:
                    b.store(
                        b.load(buffers[3], p.offset(3, s, way, row, unit)), shared, held(0, s, unit)
                    )
            for step in b.loop(p.steps):
                b.barrier()
                for unit in b.loop(b.thread, p.hidden, step=threads):
                    sums = dict.fromkeys(range(p.gates), b.constant(0))

                    def add(
                        ks: Sequence[Index],
                        step: Index = step,
                        unit: Index = unit,
                        sums: dict[int, Value] = sums,
                    ) -> None:
                        for k in ks:
                            h = b.load(shared, held(step, 0, k))
                            for gate in sums:
                                at = p.offset(1, way, unit // BLOCK, k, gate, unit % BLOCK)
                                sums[gate] = b.fma(h, b.load(buffers[1], at), sums[gate])

                    whole = p.hidden - p.hidden % _UNROLLED
                    for first in b.loop(whole // _UNROLLED, carried=sums):
                        add([first * _UNROLLED + n for n in range(_UNROLLED)])
                    add(range(whole, p.hidden))
                    old = [b.load(shared, held(step, s, unit)) for s in states]
                    new = p.advance(b, buffers, (way, step, row, unit), [*sums.values()], old)
                    for s, value in enumerate(new):
                        b.store(value, shared, held(step + 1, s, unit))

        body = gpu_loops(self.target, p.directions * p.batch, threads, most_elements(p.specs), emit)
        return library.launch(Launch(problem, problem.dispatch, body), operands)

"""Map kernels (elementwise ops, view ops and gathers) on a GPU."""

import math
from typing import ClassVar

from stridewise.core.sizes import common_factor, example, largest
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import Index, unflatten
from stridewise.passes.ir.launch import Loops
from stridewise.passes.ir.terms import walk
from stridewise.passes.kernels.maps.group import MapGroup
from stridewise.passes.kernels.maps.kernel import MapGenerator, emit_run
from stridewise.passes.kernels.maps.problem import Map, parts_of_put
from stridewise.passes.targets.gpu.builder import GpuBuilder, thread_for_each, widest_access

# With fewer elements, a thread for each one is faster.
_FEWEST_FOR_VECTORS = 2**10


class GpuMaps(MapGenerator[GpuTarget]):
    """Generates maps with one thread for each vector of the result."""

    builder: ClassVar[type[GpuBuilder]] = GpuBuilder

    def loops(self, group: MapGroup) -> Loops:
        lanes = [min(self._lanes(each.problem) for each in run) for run in group.runs]
        counts = [math.prod(run[0].problem.shape) // n for run, n in zip(group.runs, lanes)]

        def emit(b: GpuBuilder, number: Index, *buffers: Buffer) -> None:
            for run, width, count in zip(group.runs, lanes, counts):
                *outer, length = run[0].problem.shape
                with b.when(len(counts) == 1 or b.less(number, count)):
                    *row, vector = unflatten(number, [*outer, length // width])
                    emit_run(b, run, buffers, (*row, vector * width), width, width)

        widths = {
            slot: 1 if factor is None else width
            for run, width in zip(group.runs, lanes)
            for problem, slots in run
            for slot, factor in zip(slots, _row_factors(problem))
        }
        in_order = [widths[slot] for slot in sorted(widths)]
        return thread_for_each(
            self.target, largest(*counts), group.tensors, in_order, emit, self.builder
        )

    def _lanes(self, problem: Map) -> int:
        """Return the elements in one access to each tensor that a map takes in whole rows."""
        specs, length = (*problem.operands, problem.result), problem.shape[-1]
        in_order = {
            s: factor for s, factor in zip(specs, _row_factors(problem)) if factor is not None
        }
        lanes = common_factor(widest_access(self.target, [*in_order]), length, *in_order.values())
        return lanes if example(math.prod(problem.shape)) >= _FEWEST_FOR_VECTORS else 1


def _row_factors(problem: Map) -> list[int | None]:
    """Return `_row_factor` for each operand, and then for the result."""
    (start, (*steps, last)), (*_, unit) = problem.target, parts_of_put(problem.term)
    written = common_factor(start, unit, *steps) if last == 1 else 1
    return [*(_row_factor(problem, number) for number in range(len(problem.operands))), written]


def _row_factor(problem: Map, number: int) -> int | None:
    """Return the alignment in elements of an operand's rows, or None unless they are contiguous."""
    terms = (t for t in walk([problem.term]) if t.op in ("operand", "fetch") and t.number == number)
    start, (*outer, step) = problem.accesses[number]
    found = [
        problem.along_rows.get(t.args[0], (0, 0))
        if t.args
        else (step, common_factor(start, *outer))
        for t in terms
    ]
    return math.gcd(*(n for _, n in found)) if all(step == 1 for step, _ in found) else None

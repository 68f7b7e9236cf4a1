"""Map kernels (elementwise ops, view ops and gathers) on a GPU."""

import math

from stridewise.core.sizes import common_factor, example
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import Index, unflatten
from stridewise.passes.ir.launch import Loops
from stridewise.passes.ir.terms import walk
from stridewise.passes.kernels.maps.kernel import Elements, MapGenerator
from stridewise.passes.kernels.maps.problem import Map
from stridewise.passes.targets.gpu.builder import GpuBuilder, thread_for_each, widest_access

# With fewer elements, a thread for each one is faster.
_FEWEST_FOR_VECTORS = 2**10


class GpuMaps(MapGenerator[GpuTarget]):
    """Generates maps with one thread for each vector of the result."""

    def loops(self, problem: Map) -> Loops:
        (*outer, length), specs = problem.shape, (*problem.operands, problem.result)
        # These are the alignments of each tensor's rows, or None where it is not read contiguously.
        factors = [_row_factor(problem, number) for number in range(len(problem.operands))]
        start, (*steps, last) = problem.target
        factors.append(common_factor(start, *steps) if last == 1 else 1)
        in_order = {spec: factor for spec, factor in zip(specs, factors) if factor is not None}
        lanes = common_factor(widest_access(self.target, [*in_order]), length, *in_order.values())
        lanes = lanes if example(math.prod(problem.shape)) >= _FEWEST_FOR_VECTORS else 1

        def emit(b: GpuBuilder, number: Index, *buffers: Buffer) -> None:
            *row, vector = unflatten(number, [*outer, length // lanes])
            Elements(b, problem, buffers, (*row, vector * lanes), lanes, lanes).emit()

        widths = [1 if factor is None else lanes for factor in factors]
        count = math.prod(problem.shape) // lanes
        return thread_for_each(self.target, count, specs, widths, emit)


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

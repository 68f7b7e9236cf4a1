"""Map kernels (elementwise ops, view ops and gathers) on a GPU."""

import math
from collections.abc import Sequence

from stridewise.core.sizes import common_factor, example, largest
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import Index, unflatten
from stridewise.passes.ir.launch import Loops
from stridewise.passes.ir.terms import walk
from stridewise.passes.kernels.maps.kernel import Elements, MapGenerator, each_with_its_own
from stridewise.passes.kernels.maps.problem import Map, parts_of_put
from stridewise.passes.targets.gpu.builder import GpuBuilder, thread_for_each, widest_access

# With fewer elements, a thread for each one is faster.
_FEWEST_FOR_VECTORS = 2**10


class GpuMaps(MapGenerator[GpuTarget]):
    """Generates maps with one thread for each vector of the result."""

    def loops(self, problems: Sequence[Map]) -> Loops:
        widths = list(map(self._widths, problems))
        counts = [math.prod(p.shape) // own[-1] for p, own in zip(problems, widths)]

        def emit(b: GpuBuilder, number: Index, *buffers: Buffer) -> None:
            for (problem, own), count in zip(each_with_its_own(problems, buffers), counts):
                (*outer, length), lanes = problem.shape, own[-1].width
                with b.when(len(problems) == 1 or b.less(number, count)):
                    *row, vector = unflatten(number, [*outer, length // lanes])
                    Elements(b, problem, own, (*row, vector * lanes), lanes, lanes).emit()

        specs = [spec for problem in problems for spec in (*problem.operands, problem.result)]
        in_order = [n for own in widths for n in own[:-1]] + [own[-1] for own in widths]
        return thread_for_each(self.target, largest(*counts), specs, in_order, emit)

    def _widths(self, problem: Map) -> list[int]:
        """Return the elements in one access to each operand, and then to the result."""
        # These are the alignments of each tensor's rows, or None where it is not read contiguously.
        factors = [_row_factor(problem, number) for number in range(len(problem.operands))]
        (start, (*steps, last)), (*_, unit) = problem.target, parts_of_put(problem.term)
        factors.append(common_factor(start, unit, *steps) if last == 1 else 1)
        specs, length = (*problem.operands, problem.result), problem.shape[-1]
        in_order = {spec: factor for spec, factor in zip(specs, factors) if factor is not None}
        lanes = common_factor(widest_access(self.target, [*in_order]), length, *in_order.values())
        lanes = lanes if example(math.prod(problem.shape)) >= _FEWEST_FOR_VECTORS else 1
        return [1 if factor is None else lanes for factor in factors]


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

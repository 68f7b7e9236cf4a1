"""GEMV kernels on a GPU. Neighbouring threads read neighbouring weights, in either order.

A workgroup takes a few columns, and its threads share out K. They add their sums through shared
memory, in a fixed order.
"""

import itertools
import math
from collections.abc import Mapping, Sequence

from iree.compiler import ir

from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import Index, ceil_div, unflatten
from stridewise.passes.ir.launch import KernelLibrary, Launch, Loops
from stridewise.passes.kernels.gemm.epilogue import apply_epilogue
from stridewise.passes.kernels.gemm.gemv import GemvSchedule, PrefersGemv, runs_along_k
from stridewise.passes.kernels.gemm.launches import conv_dispatch
from stridewise.passes.kernels.gemm.nest import nest_of
from stridewise.passes.kernels.gemm.problem import MatmulProblem
from stridewise.passes.targets.gpu.builder import (
    GpuBuilder,
    gpu_loops,
    most_elements,
    require_short_loops,
    widest_access,
)
from stridewise.passes.targets.gpu.gemm_launches import PortableGemms

_THREADS, _NEIGHBOURS = 128, 32
# Where weights are contiguous along N, a workgroup reads this much of each row.
_STRIP_BYTES = 64


class GpuGemv(PrefersGemv):
    """The mixin that gives a GPU's GEMM generator the GEMV kernel."""

    def most_rows(self, problem: MatmulProblem) -> int:
        return 4

    def lower_gemv(
        self,
        library: KernelLibrary,
        problem: MatmulProblem,
        splits: int,
        operands: Sequence[ir.Value],
    ) -> list[ir.Value]:
        dispatch = conv_dispatch(problem, GemvSchedule(), problem.operands)
        return library.launch(Launch(problem, dispatch, self._loops(library, problem)), operands)

    def _loops(self, library: KernelLibrary, problem: MatmulProblem) -> Loops:
        nest, (x, weights, *_) = nest_of(problem), problem.operands
        groups, rows, k, columns = (nest.extents[axis] for axis in "gwck")
        along_k, widest = runs_along_k(nest), widest_access(self.target, (x, weights))
        # A thread's load covers `deep` steps of K in one column, or one step in `wide` columns.
        deep, wide = (math.gcd(widest, k), 1) if along_k else (1, math.gcd(widest, columns))
        abreast = _THREADS // _NEIGHBOURS
        if not along_k:
            abreast = max(_STRIP_BYTES // (wide * weights.dtype.itemsize), 1)
        sharers, strips = _THREADS // abreast, ceil_div(columns, abreast * wide)
        require_short_loops(library, k // (sharers * deep) + 4 * _THREADS, "a product's sum")

        def emit(b: GpuBuilder, x: Buffer, weights: Buffer, *others: Buffer) -> None:
            group, strip = unflatten(b.workgroup, (groups, strips))

            def offset(strides: Mapping[str, int], **at: Index) -> Index:
                return sum(n * strides.get(axis, 0) for axis, n in {"g": group, **at}.items())

            order = unflatten(b.thread, (abreast, sharers) if along_k else (sharers, abreast))
            seat, sharer = order if along_k else order[::-1]
            column = b.min((strip * abreast + seat) * wide, columns - wide)
            sums = dict.fromkeys(itertools.product(range(rows), range(wide)), b.constant(0))
            for step in b.loop(ceil_div(k, sharers * deep), carried=sums):
                exists = b.less(at := (step * sharers + sharer) * deep, k)
                loaded = b.read(weights, offset(nest.filter.strides, c=at, k=column), exists)
                for m in range(rows):
                    factors = b.read(x, offset(nest.windowed.strides, w=m, c=at), exists)
                    for n, weight in enumerate(loaded):
                        sums[m, n % wide] = b.fma(factors[n % deep], weight, sums[m, n % wide])
            shared, outputs = b.shared(len(sums) * _THREADS), (rows, abreast, wide)
            for (m, n), value in sums.items():
                b.store(
                    value, shared, ((m * abreast + seat) * wide + n) + sharer * math.prod(outputs)
                )
            b.barrier()
            for number in b.loop(b.thread, math.prod(outputs), step=_THREADS):
                total = {0: b.constant(0)}
                for other in b.loop(sharers, carried=total):
                    total[0] = b.add(total[0], b.load(shared, number + other * math.prod(outputs)))
                row, within = unflatten(number, (rows, abreast * wide))
                with b.when(b.less(own := strip * abreast * wide + within, columns)):
                    places = (offset(s, w=row, k=own) for s in (*nest.extras, nest.plain.strides))
                    *extras, result = zip(others, places)
                    read = itertools.starmap(b.load, extras)
                    b.store(apply_epilogue(b, problem.term, total[0], read), *result)

        specs = *problem.operands, problem.result
        widths = deep, deep * wide, *[1] * (len(specs) - 2)
        return gpu_loops(self.target, groups * strips, _THREADS, most_elements(specs), emit, widths)


class GpuProducts(GpuGemv, PortableGemms):
    """Generates every convolution and matmul for any GPU."""

    schedule_types = (*PortableGemms.schedule_types, GemvSchedule)

"""GEMV kernels on the CPU. Each thread streams its own share of the weights from memory.

One stream of reads keeps too few misses in flight. So the rows of weights that are read together
lie far apart, and each is the next part of a long stream, which the hardware's prefetcher follows.
"""

import math
from collections.abc import Sequence
from functools import partial

from iree.compiler import ir

from stridewise.core.artifact import Dispatch
from stridewise.core.sizes import typical
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import Index, ceil_div, round_up, share_of, unflatten
from stridewise.passes.ir.launch import KernelLibrary, Launch, Loops
from stridewise.passes.kernels.gemm.gemv import GemvSchedule, PrefersGemv, runs_along_k
from stridewise.passes.kernels.gemm.launches import conv_dispatch
from stridewise.passes.kernels.gemm.nest import Nest, nest_of
from stridewise.passes.kernels.gemm.problem import MatmulProblem
from stridewise.passes.targets.cpu.builder import CpuBuilder, cpu_loops
from stridewise.passes.targets.cpu.copying import fill_zeros
from stridewise.passes.targets.cpu.dots import add_scaled_rows, dot_products
from stridewise.passes.targets.cpu.gemm_launches import CpuGemms
from stridewise.passes.targets.cpu.view import Epilogue, View

_BYTES_FOR_A_WORKGROUP, _LONG_RUN_BYTES = 2**16, 2**15
# This many rows of weights share each load of the sums.
_STREAMS = 8
# The sums of a strip of columns stay in L1.
_MOST_SUMS = 4096


class CpuProducts(PrefersGemv, CpuGemms):
    """Generates every convolution and matmul for the CPU."""

    schedule_types = (*CpuGemms.schedule_types, GemvSchedule)

    def most_rows(self, problem: MatmulProblem) -> int:
        # The GEMM kernel gains on frozen weights, which it packs at load.
        return 7 if problem.frozen_filter else 16

    def gemv_splits(self, problem: MatmulProblem) -> int:
        """Give each thread whole rows of weights, where its share of a row would be short."""
        nest, threads = nest_of(problem), self._workgroups(problem)
        row_bytes = nest.extents["k"] * problem.operands[1].dtype.itemsize
        if runs_along_k(nest) or nest.extents["g"] != 1 or row_bytes >= threads * _LONG_RUN_BYTES:
            return 1
        return max(min(threads, nest.extents["c"] // (_STREAMS * (8 + nest.extents["w"]))), 1)

    def _workgroups(self, problem: MatmulProblem) -> int:
        worthwhile = ceil_div(typical(problem.operands[1].nbytes), _BYTES_FOR_A_WORKGROUP)
        return min(worthwhile, self.target.cores)

    def lower_gemv(
        self,
        library: KernelLibrary,
        problem: MatmulProblem,
        splits: int,
        operands: Sequence[ir.Value],
    ) -> list[ir.Value]:
        taken = None if splits == 1 else 2
        dispatch = conv_dispatch(problem, GemvSchedule(splits), problem.operands[:taken])
        kernel = Launch((problem, splits), dispatch, self._loops(problem, splits))
        written = library.launch(kernel, operands[:taken])
        if splits == 1:
            return written
        specs = dispatch.operands[-1], *problem.extras, problem.result
        body = cpu_loops(self.target, 1, partial(_add_splits, problem=problem, splits=splits))
        kernel = Launch((problem, splits), Dispatch.over("sum_splits", "compute", specs), body)
        return library.launch(kernel, [*written, *operands[2:]])

    def _loops(self, problem: MatmulProblem, splits: int) -> Loops:
        nest, workgroups = nest_of(problem), self._workgroups(problem)
        groups, rows, k, columns = (nest.extents[axis] for axis in "gwck")
        strips = round_up(ceil_div(columns * rows, _MOST_SUMS), ceil_div(workgroups, splits))
        width = round_up(ceil_div(columns, strips), self.target.lanes)
        counts, each = (groups, splits, ceil_div(columns, width)), ceil_div(k, splits)
        term, extras = (problem.term, nest.extras) if splits == 1 else (None, ())

        def emit(b: CpuBuilder, *buffers: Buffer) -> None:
            strides = nest.windowed.strides, nest.filter.strides, *extras, nest.plain.strides
            views = [View(buffer, 0, own) for buffer, own in zip(buffers, strides)]
            sums = View(b.scratch(rows * width), 0, {"w": width, "k": 1}, padded=True)
            for item in b.loop(*share_of(b.workgroup, workgroups, math.prod(counts))):
                group, split, number = unflatten(item, counts)
                count = b.min(width, columns - number * width)
                corner = {"g": group, "c": split * each, "k": number * width}
                x, weights, *others, result = (view.at(corner) for view in views)
                if runs_along_k(nest):
                    _dot_strip(b, nest, x, weights, sums, count)
                else:
                    _axpy_strip(b, rows, b.min(each, k - split * each), x, weights, sums, count)
                result = result.shifted(split * problem.result.elements)
                for row in b.loop(rows):
                    for column, lanes in b.pieces(count, b.lanes):
                        at = {"w": row, "k": column}
                        value = (
                            Epilogue(term, others)
                            .at(at)
                            .apply(b, sums.at(at).load(b, "k", lanes), "k", lanes)
                        )
                        result.at(at).store(b, value, "k", lanes)

        return cpu_loops(self.target, workgroups, emit)


def _add_splits(
    b: CpuBuilder, parts: Buffer, *others: Buffer, problem: MatmulProblem, splits: int
) -> None:
    """Emit the kernel that adds the splits' sums, and applies the epilogue."""
    nest = nest_of(problem)
    *extras, result = map(View, others, [0] * len(others), (*nest.extras, nest.plain.strides))
    for row in b.loop(nest.extents["w"]):
        for column, lanes in b.pieces(nest.extents["k"], b.lanes):
            at, total = {"w": row, "k": column}, {0: b.constant(0, b.lanes)}
            for split in b.loop(splits, carried=total):
                own = View(parts, split * problem.result.elements, nest.plain.strides).at(at)
                total[0] = b.add(total[0], own.load(b, "k", lanes))
            value = Epilogue(problem.term, extras).at(at).apply(b, total[0], "k", lanes)
            result.at(at).store(b, value, "k", lanes)


def _dot_strip(b: CpuBuilder, nest: Nest, x: View, weights: View, sums: View, count: Index) -> None:
    """Compute a strip of columns, a vector at a time, from weights that are contiguous along K."""
    rows, k, apart = nest.extents["w"], nest.extents["c"], sums.stride("w") // b.lanes
    tiles = ceil_div(rows, b.accumulators // 4)
    for first in b.loop(apart):
        columns = [weights.at({"k": b.min(first + n * apart, count - 1)}) for n in range(b.lanes)]
        for tile in range(tiles):
            taken = range(tile * rows // tiles, (tile + 1) * rows // tiles)
            # Later tiles find these weights in the cache, so each fetches a share of the next.
            ahead = {n: k for n in range(tile, b.lanes, tiles) if tiles > 1}
            own = [x.at({"w": m}) for m in taken]
            for m, value in zip(taken, dot_products(b, own, columns, "c", k, ahead)):
                spread = View(sums.buffer, sums.at({"w": m, "k": first}).offset, {"k": apart})
                spread.store(b, value, "k", b.lanes)


def _axpy_strip(
    b: CpuBuilder, rows: int, k: Index, x: View, weights: View, sums: View, count: Index
) -> None:
    """Compute a strip of columns over `k` steps, from weights that are contiguous along N."""
    fill_zeros(b, View(sums.buffer, 0, {"all": 1}), {"all": rows * sums.stride("w")})
    totals, apart = [sums.at({"w": m}) for m in range(rows)], k // _STREAMS
    # The hardware's prefetcher is enough for whole rows, unless there is much to compute.
    ahead = weights.stride("c") * (rows > 1 or sums.stride("w") < weights.stride("c"))

    def add(steps: Sequence[Index]) -> None:
        places = [[x.at({"w": m, "c": n}).offset for n in steps] for m in range(rows)]
        factors = [[b.load(x.buffer, at) for at in own] for own in places]
        add_scaled_rows(
            b, factors, [weights.at({"c": n}) for n in steps], totals, "k", count, ahead
        )

    for first in b.loop(apart):
        add([first + n * apart for n in range(_STREAMS)])
    for step in b.loop(_STREAMS * apart, k):
        add([step])

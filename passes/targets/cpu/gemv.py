"""GEMV kernels on the CPU. Each thread streams its own share of the weights from memory.

The hardware's prefetcher stops at every page, so the kernels fetch the next weights themselves.
"""

import math
from functools import partial

from stridewise.core.sizes import typical
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import Index, ceil_div, round_up, share_of, unflatten
from stridewise.passes.ir.launch import Loops
from stridewise.passes.kernels.gemm.gemv import GemvSchedule, PrefersGemv, runs_along_k
from stridewise.passes.kernels.gemm.nest import Nest, nest_of
from stridewise.passes.kernels.gemm.problem import MatmulProblem
from stridewise.passes.targets.cpu.builder import CpuBuilder, cpu_loops
from stridewise.passes.targets.cpu.copying import fill_zeros
from stridewise.passes.targets.cpu.dots import add_scaled_rows, dot_products
from stridewise.passes.targets.cpu.gemm_launches import CpuGemms
from stridewise.passes.targets.cpu.prefetching import LINE_BYTES
from stridewise.passes.targets.cpu.view import Epilogue, View

_BYTES_FOR_A_WORKGROUP = 2**16
# Rows that share each load of the weights, and weight rows that share each load of the sums.
_ROWS_TOGETHER, _STREAMS = 4, 8
# The sums of a strip of columns stay in L1.
_MOST_SUMS = 4096


class CpuProducts(PrefersGemv, CpuGemms):
    """Generates every convolution and matmul for the CPU."""

    schedule_types, most_rows = (*CpuGemms.schedule_types, GemvSchedule), 7

    def gemv_loops(self, problem: MatmulProblem) -> Loops:
        nest, target = nest_of(problem), self.target
        groups, rows, columns = (nest.extents[axis] for axis in "gwk")
        worthwhile = ceil_div(typical(problem.operands[1].nbytes), _BYTES_FOR_A_WORKGROUP)
        workgroups = min(worthwhile, target.cores)
        if runs_along_k(nest):
            width, strip = target.lanes, _dot_strip
        else:
            strips = round_up(ceil_div(columns * rows, _MOST_SUMS), workgroups)
            width, strip = round_up(ceil_div(columns, strips), 2 * target.lanes), _axpy_strip
        counts = groups, ceil_div(columns, width)

        def emit(b: CpuBuilder, *buffers: Buffer) -> None:
            strides = nest.windowed.strides, nest.filter.strides, *nest.extras, nest.plain.strides
            views = [View(buffer, 0, own) for buffer, own in zip(buffers, strides)]
            sums = View(b.scratch(rows * width), 0, {"w": width, "k": 1}, padded=True)
            for item in b.loop(*share_of(b.workgroup, workgroups, math.prod(counts))):
                group, number = unflatten(item, counts)
                count = b.min(width, columns - number * width) if columns % width else width
                x, weights, *extras, result = (
                    view.at({"g": group, "k": number * width}) for view in views
                )
                strip(b, nest, x, weights, sums, count)
                for row in b.loop(rows):
                    for column, lanes in b.pieces(count, b.lanes):
                        at = {"w": row, "k": column}
                        total = sums.at(at).load(b, "k", lanes)
                        value = Epilogue(problem.term, extras).at(at).apply(b, total, "k", lanes)
                        result.at(at).store(b, value, "k", lanes)

        return cpu_loops(target, workgroups, emit)


def _dot_strip(b: CpuBuilder, nest: Nest, x: View, weights: View, sums: View, count: Index) -> None:
    """Compute one vector of columns, from weights that are contiguous along K."""
    rows, k, line = (
        nest.extents["w"],
        nest.extents["c"],
        LINE_BYTES // weights.buffer.dtype.itemsize,
    )
    columns = [weights.at({"k": b.min(n, count - 1)}) for n in range(b.lanes)]

    def fetch_next_strip(is_wanted: bool, done: Index, elements: int) -> None:
        for offset in range(0, elements * is_wanted, line):
            b.prefetch(weights.buffer, weights.offset + b.lanes * k + done + offset)

    for first in range(0, rows, _ROWS_TOGETHER):
        taken = range(first, min(first + _ROWS_TOGETHER, rows))
        own, fetch = [x.at({"w": m}) for m in taken], partial(fetch_next_strip, not first)
        for m, value in zip(taken, dot_products(b, own, columns, "c", k, fetch)):
            sums.at({"w": m}).store(b, value, "k", b.lanes)


def _axpy_strip(
    b: CpuBuilder, nest: Nest, x: View, weights: View, sums: View, count: Index
) -> None:
    """Compute a strip of columns, from weights that are contiguous along N."""
    rows = range(nest.extents["w"])
    fill_zeros(b, View(sums.buffer, 0, {"all": 1}), {"all": len(rows) * sums.stride("w")})
    for first, steps in b.pieces(nest.extents["c"], _STREAMS):
        assert isinstance(steps, int)
        streams = [weights.at({"c": first + n}) for n in range(steps)]

        def fetch_next_rows(at: Index, streams: list[View] = streams) -> None:
            for each in streams:
                b.prefetch(each.buffer, each.at({"c": _STREAMS, "k": at}).offset)

        factors = [
            [b.load(x.buffer, x.at({"w": m, "c": first + n}).offset) for n in range(steps)]
            for m in rows
        ]
        totals = [sums.at({"w": m}) for m in rows]
        add_scaled_rows(b, factors, streams, totals, "k", count, fetch_next_rows)

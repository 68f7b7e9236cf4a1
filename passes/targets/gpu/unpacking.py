"""The matmul by packed weights on any GPU. A workgroup takes one panel, for a few rows.

Neighbouring threads take neighbouring columns, so they read whole rows of words. The *sharers* of a
column take turns through its blocks, and add their sums in shared memory.
"""

import functools
from collections.abc import Sequence

from iree.compiler import ir

from stridewise.core.sizes import typical
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import ceil_div, unflatten
from stridewise.passes.ir.launch import KernelLibrary, Launch
from stridewise.passes.kernels.gemm.epilogue import apply_epilogue
from stridewise.passes.kernels.gemm.unpacking import PANEL, UnpackingProblem, WordBlock
from stridewise.passes.kernels.generator import Generator
from stridewise.passes.targets.gpu.builder import GpuBuilder, gpu_loops, most_elements

_SHARERS, _MOST_ROWS = 4, 8


class GpuUnpacking(Generator[UnpackingProblem, GpuTarget]):
    """Generates a GPU's matmuls by packed weights."""

    family = UnpackingProblem

    def lower(
        self,
        library: KernelLibrary,
        problem: UnpackingProblem,
        _: None,
        operands: Sequence[ir.Value],
    ) -> list[ir.Value]:
        (rows, k), (panels, blocks, *_rest) = (spec.shape for spec in problem.operands[:2])
        own, columns, height = (
            problem.format,
            problem.result.shape[1],
            min(typical(rows), _MOST_ROWS),
        )
        grid = ceil_div(rows, height), panels

        def emit(b: GpuBuilder, x: Buffer, words: Buffer, *others: Buffer) -> None:
            (tile, panel), (sharer, seat) = (
                unflatten(b.workgroup, grid),
                unflatten(b.thread, (_SHARERS, PANEL)),
            )
            sums = dict.fromkeys(range(height), b.constant(0))
            for block in b.loop(sharer, blocks, sums, _SHARERS):
                reader = WordBlock(
                    b, own, words, (panel * blocks + block) * own.rows * PANEL + seat
                )
                settings = reader.scale_and_zero()
                for row in b.loop(0, own.rows - own.header, sums):
                    for n, weight in enumerate(reader.weights(row, *settings)):
                        step = block * own.block + row * own.in_a_word + n
                        for m, total in sums.items():
                            factor = b.load(x, b.min(tile * height + m, rows - 1) * k + step)
                            sums[m] = b.fma(factor, weight, total)
            shared = b.shared(height * _SHARERS * PANEL)
            for m, total in sums.items():
                b.store(total, shared, m * _SHARERS * PANEL + b.thread)
            b.barrier()
            for turn in b.loop(sharer, height, step=_SHARERS):
                w, column = tile * height + turn, panel * PANEL + seat
                with b.when(b.all(b.less(w, rows), b.less(column, columns))):
                    parts = (
                        b.load(shared, (turn * _SHARERS + n) * PANEL + seat)
                        for n in range(_SHARERS)
                    )
                    places = (w * each["w"] + column * each["k"] for each in problem.extra_strides)
                    extras = map(b.load, others[:-1], places)
                    value = apply_epilogue(b, problem.term, functools.reduce(b.add, parts), extras)
                    b.store(value, others[-1], w * columns + column)

        dispatch = problem.dispatch
        largest = most_elements(dispatch.operands)
        body = gpu_loops(self.target, grid[0] * panels, _SHARERS * PANEL, largest, emit)
        return library.launch(Launch(problem, dispatch, body), operands)

"""Concatenations and slices in one launch, with a thread for each vector of the result."""

import math
from collections.abc import Sequence

from iree.compiler import ir

from stridewise.passes.artifact import Dispatch
from stridewise.passes.backends.gpu.builder import GpuBuilder, gpu_loops, widest_access
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import ceil_div
from stridewise.passes.ir.launch import KernelLibrary, Launch
from stridewise.passes.ops.generator import Generator
from stridewise.passes.ops.splicing import Splicing
from stridewise.passes.targets import GpuTarget

_THREADS = 128


class GpuSplices(Generator[Splicing, GpuTarget]):
    family = Splicing

    def lower(
        self, library: KernelLibrary, problem: Splicing, _: None, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        specs, elements = (*problem.operands, problem.result), problem.result.elements
        *pitches, length = (spec.elements // problem.rows for spec in specs)
        ends = (end for part in problem.parts for end in part)
        width = math.gcd(widest_access(self.target, specs), *pitches, *ends)

        def emit(b: GpuBuilder, *buffers: Buffer) -> None:
            number, before = b.workgroup * _THREADS + b.thread, 0
            row, column = number // (length // width), number % (length // width) * width
            for buffer, pitch, (start, end) in zip(buffers, pitches, problem.parts):
                with b.when(
                    b.all(b.less(row, problem.rows), b.within(column - before, end - start))
                ):
                    value = b.load(buffer, row * pitch + column - before + start, width)
                    b.store(value, buffers[-1], number * width)
                before += end - start

        workgroups, largest = ceil_div(elements, width * _THREADS), max(s.elements for s in specs)
        body = gpu_loops(self.target, workgroups, _THREADS, largest, emit, [width] * len(specs))
        dispatch = Dispatch.over(f"splice_{problem.rows}x{length}", "copy", specs, flops=0)
        return library.launch(Launch(problem, dispatch, body), operands)

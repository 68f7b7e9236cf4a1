"""Concatenations and slices in one launch, with a thread for each vector of the result."""

import math
from collections.abc import Sequence

from iree.compiler import ir

from stridewise.passes.artifact import Dispatch
from stridewise.passes.backends.gpu.builder import GpuBuilder, thread_for_each, widest_access
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import Index
from stridewise.passes.ir.launch import KernelLibrary, Launch
from stridewise.passes.ops.generator import Generator
from stridewise.passes.ops.splicing import Splicing
from stridewise.passes.targets import GpuTarget


class GpuSplices(Generator[Splicing, GpuTarget]):
    family = Splicing

    def lower(
        self, library: KernelLibrary, problem: Splicing, _: None, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        specs, elements = (*problem.operands, problem.result), problem.result.elements
        *pitches, length = (spec.elements // problem.rows for spec in specs)
        ends = (end for part in problem.parts for end in part)
        width = math.gcd(widest_access(self.target, specs), *pitches, *ends)

        def emit(b: GpuBuilder, number: Index, *buffers: Buffer) -> None:
            row, column = number // (length // width), number % (length // width) * width
            before = 0
            for buffer, pitch, (start, end) in zip(buffers, pitches, problem.parts):
                with b.when(b.within(column - before, end - start)):
                    value = b.load(buffer, row * pitch + column - before + start, width)
                    b.store(value, buffers[-1], number * width)
                before += end - start

        body = thread_for_each(self.target, elements // width, specs, [width] * len(specs), emit)
        dispatch = Dispatch.over(f"splice_{problem.rows}x{length}", "copy", specs, flops=0)
        return library.launch(Launch(problem, dispatch, body), operands)

"""Embeddings, with a thread for each vector of the result."""

import math
from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith

from stridewise.passes.artifact import Dispatch
from stridewise.passes.backends.gpu.builder import GpuBuilder, thread_for_each, widest_access
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.evaluation import evaluate
from stridewise.passes.ir.index import Index
from stridewise.passes.ir.launch import KernelLibrary, Launch
from stridewise.passes.ir.terms import clamped_index, operand
from stridewise.passes.ops.generator import Generator
from stridewise.passes.ops.lookups import Lookup
from stridewise.passes.targets import GpuTarget


class GpuLookups(Generator[Lookup, GpuTarget]):
    family = Lookup

    def lower(
        self, library: KernelLibrary, problem: Lookup, _: None, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        specs, rows = (problem.table, problem.indices, problem.result), problem.table.shape[0]
        length, elements = problem.table.elements // rows, problem.result.elements
        width = math.gcd(widest_access(self.target, [problem.table]), length)
        index = operand(0, problem.indices.dtype)
        inside = clamped_index(index, rows, problem.wraps).to("int32")

        def emit(
            b: GpuBuilder, number: Index, table: Buffer, indices: Buffer, result: Buffer
        ) -> None:
            across = length // width
            known = {index: b.load(indices, number // across)}
            (row,) = evaluate([inside], known, lambda *_: None)
            row = row if row.type == b.index_type else arith.index_cast(b.index_type, row)
            at = b.variable(row, 0, rows - 1) * length + number % across * width
            b.store(b.load(table, at, width), result, number * width)

        body = thread_for_each(self.target, elements // width, specs, (width, 1, width), emit)
        name = f"lookup_{elements // length}x{length}"
        moved = 2 * problem.result.nbytes + problem.indices.nbytes
        dispatch = Dispatch(name, "copy", flops=0, bytes=moved, operands=specs)
        return library.launch(Launch(problem, dispatch, body), operands)

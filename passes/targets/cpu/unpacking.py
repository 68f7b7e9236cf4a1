"""The matmul by packed weights on the CPU. Each thread streams its own panels.

For a row or two, weights go from their words straight into the FMAs. For more, a part of the panel
is unpacked into scratch once, and the GEMM's microkernel reads it there.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

from iree.compiler import ir

from stridewise.core.dtypes import F32, FP8_TYPES, I32
from stridewise.core.sizes import ends, is_static, typical
from stridewise.core.targets import CpuTarget
from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Index, ceil_div, share_of
from stridewise.passes.ir.launch import KernelLibrary, Launch
from stridewise.passes.ir.terms import Term, operand
from stridewise.passes.kernels.gemm.unpacking import PANEL, UnpackingProblem, WordBlock
from stridewise.passes.kernels.generator import Generator
from stridewise.passes.targets.cpu.builder import CpuBuilder, cpu_loops
from stridewise.passes.targets.cpu.copying import copy, fill_zeros
from stridewise.passes.targets.cpu.microkernel import accumulate, tile_points
from stridewise.passes.targets.cpu.prefetching import LINE_BYTES
from stridewise.passes.targets.cpu.view import Epilogue, View

_FEW_ROWS, _WEIGHTS_FOR_A_WORKGROUP = 2, 2**16
# These many rows share the unpacking of these many steps of K, which stay in L1.
_MOST_ROWS, _MOST_STEPS, _TILE_ROWS = 192, 256, 6
# The sums that hide the latency of an FMA, and how many words ahead the stream is fetched.
_CHAINS, _AHEAD = 4, 1024


class CpuUnpacking(Generator[UnpackingProblem, CpuTarget]):
    """Generates the CPU's matmuls by packed weights."""

    family = UnpackingProblem

    def lower(
        self,
        library: KernelLibrary,
        problem: UnpackingProblem,
        _: None,
        operands: Sequence[ir.Value],
    ) -> list[ir.Value]:
        (rows, k), panels = problem.operands[0].shape, problem.operands[1].shape[0]
        worthwhile = ceil_div(typical(rows) * k * panels * PANEL, _WEIGHTS_FOR_A_WORKGROUP)
        workgroups = min(worthwhile, panels, self.target.cores)

        def emit(b: CpuBuilder, *buffers: Buffer) -> None:
            kernel = _Panels(b, problem, buffers, share_of(b.workgroup, workgroups, panels))
            if ends(rows)[0] <= _FEW_ROWS:
                with b.when(b.less(rows, _FEW_ROWS + 1)):
                    kernel.row_by_row()
            if ends(rows)[1] > _FEW_ROWS:
                with b.when(b.less(_FEW_ROWS, rows)):
                    kernel.in_tiles()

        body = cpu_loops(self.target, workgroups, emit)
        return library.launch(Launch(problem, problem.dispatch, body), operands)


class _Panels:
    """Emits the work of one workgroup, whose panels are those in the range `share`."""

    def __init__(
        self,
        b: CpuBuilder,
        problem: UnpackingProblem,
        buffers: Sequence[Buffer],
        share: tuple[Index, Index],
    ) -> None:
        x, self._words, *extras, result = buffers
        self._b, self._format, self._share = b, problem.format, share
        (self._rows, self._k), self._columns = problem.operands[0].shape, problem.result.shape[1]
        self._blocks, self._x = self._k // self._format.block, View(x, 0, {"w": self._k, "c": 1})
        self._result = View(result, 0, {"w": self._columns, "k": 1})
        views = [View(each, 0, strides) for each, strides in zip(extras, problem.extra_strides)]
        self._epilogue = Epilogue(problem.term, views)

    def _vectors(self, panel: Index, block: Index) -> list[WordBlock]:
        b, start = self._b, (panel * self._blocks + block) * self._format.rows * PANEL
        each = partial(WordBlock, b, self._format, self._words)
        return [each(start + column, b.lanes) for column in range(0, PANEL, b.lanes)]

    def _word_rows(
        self, vectors: Sequence[WordBlock], carried: dict[object, Value]
    ) -> Iterator[Index]:
        """Loop over a block's rows of weights, and prefetch the stream, header and all."""
        b, own, line = self._b, self._format, LINE_BYTES // 4
        for at in range(0, own.header * PANEL, line):
            b.prefetch(self._words, vectors[0].start + _AHEAD + at)
        for row in b.loop(0, own.rows - own.header, carried):
            for at in range(own.header * PANEL, (own.header + 1) * PANEL, line):
                b.prefetch(self._words, vectors[0].start + row * PANEL + _AHEAD + at)
            yield row

    def _finish(self, sums: View, row: Index, rows: Index, panel: Index) -> None:
        at, columns = (
            {"w": row, "k": panel * PANEL},
            self._b.min(PANEL, self._columns - panel * PANEL),
        )
        copy(self._b, sums, self._result.at(at), {"w": rows, "k": columns}, self._epilogue.at(at))

    def _in_place(self, word: Term, number: int) -> tuple[Term, float]:
        """Return a weight times a power of two, which saves a shift, and that power."""
        own = self._format
        if own.element in FP8_TYPES or number == own.in_a_word - 1:
            return own.code(word, number), 1
        return (word & 2**own.bits - 1 << own.bits * number).to(F32), 2.0 ** (own.bits * number)

    def row_by_row(self) -> None:
        """Emit the path for few rows. A block's zero point is applied to the sum of its inputs."""
        b, own, word = self._b, self._format, operand(0, I32)
        codes, powers = zip(*(self._in_place(word, n) for n in range(own.in_a_word)))
        scaled, totals = b.scratch(self._k), b.scratch(self._blocks)
        sums = View(b.scratch(PANEL), 0, {"k": 1}, padded=True)
        count, chains = PANEL // b.lanes, max(_CHAINS * b.lanes // PANEL, 1)
        for row in b.loop(self._rows):
            self._prepare(row, powers, scaled, totals)
            for panel in b.loop(*self._share):
                found = dict.fromkeys(range(count), b.constant(0, b.lanes))
                for block in b.loop(0, self._blocks, found):
                    vectors, keys = (
                        self._vectors(panel, block),
                        itertools.product(found, range(chains)),
                    )
                    acc: dict[object, Value] = dict.fromkeys(keys, b.constant(0, b.lanes))
                    for at in self._word_rows(vectors, acc):
                        known = [{word: each.word(at)} for each in vectors]
                        for n, code in enumerate(codes):
                            x = b.load(scaled, block * own.block + at * own.in_a_word + n)
                            for v in found:
                                (weight,), key = b.evaluate([code], known[v]), (v, n % chains)
                                acc[key] = b.fma(b.broadcast(x, b.lanes), weight, acc[key])
                    lost = b.broadcast(b.load(totals, block), b.lanes)
                    for v, each in enumerate(vectors):
                        (scale, zero), total = each.scale_and_zero(), acc[v, 0]
                        for chain in range(1, chains):
                            total = b.add(total, acc[v, chain])
                        total = total if own.zero == 0 else b.fma(zero, lost, total)
                        found[v] = b.fma(total, scale, found[v])
                for v, value in found.items():
                    b.store(value, sums.buffer, v * b.lanes)
                self._finish(sums, row, 1, panel)

    def _prepare(self, row: Index, powers: Sequence[float], scaled: Buffer, totals: Buffer) -> None:
        """Store a row of inputs over their weights' `powers`, and minus the sum of each block."""
        b, own, lanes = self._b, self._format, 8
        inverse = b.pack([b.constant(1 / powers[n % len(powers)]) for n in range(lanes)])
        for block in b.loop(self._blocks):
            total = {0: b.constant(0, lanes)}
            for at in b.loop(block * own.block, (block + 1) * own.block, total, lanes):
                x = b.load(self._x.buffer, row * self._k + at, lanes)
                b.store(b.mul(x, inverse), scaled, at)
                total[0] = b.sub(total[0], x)
            b.store(b.across_lanes(b.add, total[0]), totals, block)

    def in_tiles(self) -> None:
        """Emit the path for many rows."""
        b, own = self._b, self._format
        together, width = (
            max(_MOST_STEPS // own.block, 1),
            min(b.accumulators // _TILE_ROWS * b.lanes, PANEL),
        )
        weights = View(
            b.scratch(together * own.block * PANEL), 0, {"c": PANEL, "k": 1}, padded=True
        )
        sums = View(b.scratch(_MOST_ROWS * PANEL), 0, {"w": PANEL, "k": 1}, padded=True)
        for top in b.loop(0, self._rows, step=_MOST_ROWS):
            rows = b.min(_MOST_ROWS, self._rows - top)
            for panel in b.loop(*self._share):
                fill_zeros(b, sums, {"w": rows, "k": PANEL})
                for first in b.loop(0, self._blocks, step=together):
                    blocks = b.min(together, self._blocks - first)
                    for block in b.loop(blocks):
                        self._unpack(panel, first + block, weights.at({"c": block * own.block}))
                    x = self._x.at({"w": top, "c": first * own.block})
                    for column in b.loop(0, PANEL, step=width):
                        for row, height in self._tiles(rows):
                            corner = {"w": row, "k": column}
                            points = tile_points({"w": height, "k": width}, "k", b.lanes)
                            factors, steps = (
                                [x.at(corner), weights.at(corner)],
                                {"c": blocks * own.block},
                            )
                            for point, value in accumulate(
                                b, factors, points, "k", steps, {"c": 4}
                            ).items():
                                to = sums.at(corner).at(point.position)
                                to.store(b, b.add(value, to.load(b, "k", b.lanes)), "k", b.lanes)
                self._finish(sums, top, rows, panel)

    def _tiles(self, rows: Index) -> Iterator[tuple[Index, int]]:
        b = self._b
        for tile in b.loop(rows // _TILE_ROWS):
            yield tile * _TILE_ROWS, _TILE_ROWS
        for rest in (
            {self._rows % _TILE_ROWS} - {0} if is_static(self._rows) else range(1, _TILE_ROWS)
        ):
            with b.when(b.within(rows % _TILE_ROWS - rest, 1)):
                yield rows // _TILE_ROWS * _TILE_ROWS, rest

    def _unpack(self, panel: Index, block: Index, to: View) -> None:
        b, vectors = self._b, self._vectors(panel, block)
        settings = [each.scale_and_zero() for each in vectors]
        for row in self._word_rows(vectors, {}):
            for v, each in enumerate(vectors):
                for n, value in enumerate(each.weights(row, *settings[v])):
                    at = {"c": row * self._format.in_a_word + n, "k": v * b.lanes}
                    to.at(at).store(b, value, "k", b.lanes)

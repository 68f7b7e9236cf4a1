"""The body of a tensor-core GEMM: its blocks' main loops, and what becomes of their sums."""

from collections.abc import Sequence
from dataclasses import dataclass

from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import Index, delinearize
from stridewise.passes.ir.terms import Term
from stridewise.passes.kernels.gemm.addressing import Phases, Position
from stridewise.passes.targets.cuda.column_sums import BlockSums, shared_bytes
from stridewise.passes.targets.cuda.mma import mma_of
from stridewise.passes.targets.cuda.output import PartialSums, Result
from stridewise.passes.targets.cuda.pipeline import Pipeline
from stridewise.passes.targets.cuda.ptx import PtxBuilder
from stridewise.passes.targets.cuda.staging import stage_accumulators, write_out
from stridewise.passes.targets.cuda.stream_k import Turn, Turns
from stridewise.passes.targets.cuda.tiling import TILE_ALIGNMENT, Tiling
from stridewise.passes.targets.gpu.output import select_phase


@dataclass(frozen=True)
class GemmKernel:
    """Emits a GEMM under a tiling, with its epilogue and any column sums.

    The *outputs* of its kernels are the epilogue's extras, the result, and a tensor for each sum.
    """

    tiling: Tiling
    epilogue: Term | None
    summed: Sequence[Term]

    def emit(self, b: PtxBuilder, first: Buffer, second: Buffer, *outputs: Buffer) -> None:
        """Emit the kernel in which a workgroup takes one block."""
        tiling, memory = self.tiling, self._allocate(b)
        place, mma = delinearize(b.workgroup, tiling.grid), mma_of(b, tiling)
        for phases in select_phase(b, tiling.gemm.nest, place["phase"]):
            (pipeline := Pipeline(mma, memory, (first, second), phases, place)).start()
            acc = pipeline.run()
            b.barrier()
            stage_accumulators(mma, acc, memory)
            b.barrier()
            self._write(b, memory, phases, place, outputs)

    def emit_persistent(self, b: PtxBuilder, *buffers: Buffer) -> None:
        """Emit the kernel of a persistent grid. With stream-K, its last buffer is the slots.

        A block's first copies start before the epilogue of the block before it.
        """
        tiling, turns, memory = self.tiling, Turns(self.tiling), self._allocate(b)
        outputs = buffers[2 : -1 if tiling.shared_blocks else None]
        mma, (phases,), count = mma_of(b, tiling), tiling.gemm.every_phase, turns.count(b)

        def pipeline(turn: Turn) -> Pipeline:
            place = delinearize(turn.block, tiling.grid)
            return Pipeline(mma, memory, buffers[:2], phases, place, turn.share)

        def start(number: Index) -> None:
            if (exists := b.less(number, count)) is not False:
                with b.when(exists):
                    pipeline(turns.turn(b, number)).start()

        start(0)
        for number in b.loop(count):
            acc = pipeline(turn := turns.turn(b, number)).run()
            if turn.is_whole is not True:
                with b.when(b.negated(turn.is_whole)):
                    turns.store(b, acc, buffers[-1], turn.block)
            if turn.is_whole is not False:
                with b.when(turn.is_whole):
                    stage_accumulators(mma, acc, memory + tiling.staging_offset)
            b.barrier()
            start(number + 1)
            if turn.is_whole is not False:
                with b.when(turn.is_whole):
                    place = delinearize(turn.block, tiling.grid)
                    self._write(b, memory + tiling.staging_offset, phases, place, outputs)

    def emit_shared(self, b: PtxBuilder, slots: Buffer, *outputs: Buffer) -> None:
        """Emit stream-K's second kernel, in which a workgroup finishes one shared block."""
        tiling, turns, memory = self.tiling, Turns(self.tiling), self._allocate(b)
        mma, place = mma_of(b, tiling), delinearize(turns.whole + b.workgroup, tiling.grid)
        stage_accumulators(mma, turns.total(mma, slots, b.workgroup), memory)
        b.barrier()
        self._write(b, memory, tiling.gemm.every_phase[0], place, outputs)

    def _allocate(self, b: PtxBuilder) -> Index:
        return b.shared_bytes(shared_bytes(self.tiling, self.summed), TILE_ALIGNMENT)

    def _write(
        self,
        b: PtxBuilder,
        staged: Index,
        phases: Phases,
        place: Position,
        outputs: Sequence[Buffer],
    ) -> None:
        tiling, gemm, last = self.tiling, self.tiling.gemm, len(outputs) - len(self.summed) - 1
        output: Result | PartialSums = PartialSums(b, gemm, outputs[last], place)
        if tiling.schedule.splits == 1:
            sums = BlockSums(b, tiling, self.summed, outputs[last + 1 :]) if self.summed else None
            settings = gemm.result_width, self.epilogue, outputs[:last], phases, place, sums
            output = Result(b, gemm, outputs[last], *settings)
        write_out(b, tiling, staged, place, output)

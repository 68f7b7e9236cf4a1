"""Runs our passes in MLIR's PassManager."""

from collections.abc import Sequence
from functools import partial

from iree.compiler import ir
from iree.compiler.passmanager import ExternalPass, PassManager

from stridewise.errors import CompileError, InvalidValueError
from stridewise.passes.artifact import Stage
from stridewise.passes.export.program import to_listing
from stridewise.passes.transforms.base import Compilation, Pass
from stridewise.passes.transforms.copy_before_updates import CopyBeforeUpdates
from stridewise.passes.transforms.externalize_buffers import ExternalizeBuffers
from stridewise.passes.transforms.fold_batch_norm import FoldBatchNorm
from stridewise.passes.transforms.fold_pad import FoldPad
from stridewise.passes.transforms.fuse_attention import FuseAttention
from stridewise.passes.transforms.fuse_epilogues import FuseEpilogues
from stridewise.passes.transforms.lower_to_kernels import LowerToKernels
from stridewise.passes.transforms.normalize_convs import NormalizeConvs
from stridewise.passes.transforms.normalize_matmuls import NormalizeMatmuls
from stridewise.passes.transforms.normalize_pools import NormalizePools
from stridewise.passes.transforms.normalize_resizes import NormalizeResizes
from stridewise.passes.transforms.propagate_permutations import PropagatePermutations

PIPELINE: tuple[Pass, ...] = (
    NormalizeConvs(),
    FuseAttention(),
    NormalizeMatmuls(),
    NormalizePools(),
    NormalizeResizes(),
    FoldPad(),
    FoldBatchNorm(),
    PropagatePermutations(),
    # Again, for the pads that a permute stood behind.
    FoldPad(),
    FuseEpilogues(),
    CopyBeforeUpdates(),
    ExternalizeBuffers(),
    LowerToKernels(),
)
# IREE cannot lower the batch norm that torch exports.
STOCK_PIPELINE: tuple[Pass, ...] = (
    FoldBatchNorm(),
    CopyBeforeUpdates(),
    ExternalizeBuffers(),
)


def passes_named(names: Sequence[str]) -> list[Pass]:
    known = {step.name: step for step in PIPELINE}
    for name in names:
        if name not in known:
            raise InvalidValueError(f"unknown pass {name!r}: the passes are {', '.join(known)}")
    return [known[name] for name in names]


def run_passes(module: ir.Module, passes: Sequence[Pass], compilation: Compilation) -> list[Stage]:
    """Rewrite `module`, verifying it after each pass. Returns the IR before and after each."""
    stages = [Stage("input", to_listing(module.operation))]
    failures: list[BaseException] = []

    def run(step: Pass, op: ir.Operation, handle: ExternalPass) -> None:
        try:
            step.apply(op.operation, compilation)
            op.operation.verify()
            stages.append(Stage(step.name, to_listing(op.operation)))
        except BaseException as error:  # It cannot unwind through C++, so it is raised below.
            failures.append(error)
            handle.signal_pass_failure()

    with module.context, ir.Location.unknown():
        manager = PassManager("builtin.module")
        manager.enable_verifier(False)
        for step in passes:
            manager.add(partial(run, step), name=step.name)
        try:
            manager.run(module.operation)
        except ir.MLIRError as error:
            cause = failures.pop() if failures else error
            if isinstance(cause, ir.MLIRError):
                failed = passes[len(stages) - 1].name
                raise CompileError(f"{failed} left invalid IR: {cause}") from None
            raise cause from None
    return stages

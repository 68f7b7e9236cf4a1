"""Which passes a compile runs, and running them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from iree.compiler import ir

from stridewise.errors import CompileError, InvalidValueError
from stridewise.passes.artifact import Options
from stridewise.passes.transforms.base import Compilation, Pass
from stridewise.passes.transforms.copy_before_updates import CopyBeforeUpdates
from stridewise.passes.transforms.externalize_buffers import ExternalizeBuffers
from stridewise.passes.transforms.fold_batch_norm import FoldBatchNorm
from stridewise.passes.transforms.fold_pad import FoldPad
from stridewise.passes.transforms.foreign import MlirPass, apply_foreign, plugin_passes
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


# IREE can take nothing that has not been through these. Each leaves alone what already has.
_NEEDED = (CopyBeforeUpdates(), ExternalizeBuffers(), LowerToKernels())


def default_passes() -> list[Pass]:
    """Those that a compile runs unless it is given others, in order."""
    return list(PIPELINE)


def is_ours(step: Pass) -> bool:
    return type(step) in map(type, PIPELINE)


def chosen_passes(options: Options) -> list[Pass]:
    """Unless the options name the passes, those of any plugins come before the default ones."""
    added = [step for path in options.plugins for step in plugin_passes(Path(path))]
    known = {step.name: [step] for step in (*PIPELINE, *added)} | {"default": default_passes()}
    chosen = []
    for item in (*added, *PIPELINE) if options.passes is None else options.passes:
        if isinstance(item, str):
            chosen += known.get(item) or [MlirPass(item, known)]
        elif isinstance(item, Pass):
            chosen.append(item)
        else:
            raise InvalidValueError(
                f"a pass is an instance of stridewise.Pass, or a name; got {item!r}"
            )
    return chosen


def whole_pipeline(options: Options) -> list[Pass]:
    if options.stock:
        return list(STOCK_PIPELINE)
    chosen = chosen_passes(options)
    return [*chosen, *(step for step in _NEEDED if type(step) not in map(type, chosen))]


def run_passes(
    module: ir.Module, passes: Sequence[Pass], compilation: Compilation
) -> Iterator[Pass]:
    """Rewrites `module`. Each pass is yielded once it has run, and what it left is verified."""
    for step in passes:
        with module.context, ir.Location.unknown():
            if not is_ours(step):
                apply_foreign(step, module.operation, compilation)
            else:
                try:
                    step.apply(module.operation, compilation)
                    module.operation.verify()
                except ir.MLIRError as error:
                    raise CompileError(f"{step.name} left invalid IR: {error}") from None
        yield step

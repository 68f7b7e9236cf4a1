"""Which passes a compile runs, and running them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from iree.compiler import ir

from stridewise.errors import CompileError, InvalidValueError
from stridewise.passes.artifact import Options
from stridewise.passes.transforms.add_checks import AddChecks
from stridewise.passes.transforms.base import Compilation, Pass
from stridewise.passes.transforms.copy_before_updates import CopyBeforeUpdates
from stridewise.passes.transforms.externalize_buffers import ExternalizeBuffers
from stridewise.passes.transforms.flatten_channels_last import FlattenChannelsLast
from stridewise.passes.transforms.fold_batch_norm import FoldBatchNorm
from stridewise.passes.transforms.fold_pad import FoldPad
from stridewise.passes.transforms.foreign import MlirPass, apply_foreign, plugin_passes
from stridewise.passes.transforms.fuse_attention import FuseAttention
from stridewise.passes.transforms.fuse_epilogues import FuseEpilogues
from stridewise.passes.transforms.fuse_folds import FuseFolds
from stridewise.passes.transforms.lower_elementwise import LowerElementwise
from stridewise.passes.transforms.lower_indexing import LowerIndexing
from stridewise.passes.transforms.lower_moves import LowerMoves
from stridewise.passes.transforms.lower_to_kernels import LowerToKernels
from stridewise.passes.transforms.merge_products import MergeProducts
from stridewise.passes.transforms.normalize_attention import NormalizeAttention
from stridewise.passes.transforms.normalize_convs import NormalizeConvs
from stridewise.passes.transforms.normalize_copies import NormalizeCopies
from stridewise.passes.transforms.normalize_matmuls import NormalizeMatmuls
from stridewise.passes.transforms.normalize_norms import LeaveFoldsToIree, NormalizeNorms
from stridewise.passes.transforms.normalize_pools import NormalizePools
from stridewise.passes.transforms.normalize_reductions import NormalizeReductions
from stridewise.passes.transforms.normalize_resizes import NormalizeResizes
from stridewise.passes.transforms.normalize_windows import NormalizeWindows
from stridewise.passes.transforms.propagate_permutations import PropagatePermutations

PIPELINE: tuple[Pass, ...] = (
    NormalizeConvs(),
    FuseAttention(),
    NormalizeAttention(),
    NormalizeMatmuls(),
    NormalizePools(),
    NormalizeResizes(),
    NormalizeWindows(),
    NormalizeNorms(),
    NormalizeReductions(),
    AddChecks(),
    FoldPad(),
    FoldBatchNorm(),
    FlattenChannelsLast(),
    PropagatePermutations(),
    # Again, for the pads that a permute stood behind.
    FoldPad(),
    FuseEpilogues(),
    MergeProducts(),
    FuseFolds(),
    NormalizeCopies(),
    LowerIndexing(),
    LowerElementwise(),
    LowerMoves(),
    CopyBeforeUpdates(),
    ExternalizeBuffers(),
    LowerToKernels(),
)
# IREE cannot lower most of the norms that torch exports.
STOCK_PIPELINE: tuple[Pass, ...] = (
    FoldBatchNorm(),
    NormalizeNorms(),
    LeaveFoldsToIree(),
    CopyBeforeUpdates(),
    ExternalizeBuffers(),
)


# A program is right without these. Each of the others leaves alone what has been through it.
_FOR_SPEED = (
    NormalizeConvs,
    FuseAttention,
    NormalizeMatmuls,
    NormalizePools,
    FoldPad,
    FlattenChannelsLast,
    PropagatePermutations,
    FuseEpilogues,
    MergeProducts,
    FuseFolds,
    NormalizeCopies,
)


def default_passes() -> list[Pass]:
    """Those that a compile runs unless it is given others, in order."""
    return list(PIPELINE)


def is_ours(step: Pass) -> bool:
    return type(step) in map(type, (*PIPELINE, *STOCK_PIPELINE))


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
    # One that is missing goes in front of the next that is there, or else last.
    place = len(chosen)
    for step in reversed([each for each in PIPELINE if not isinstance(each, _FOR_SPEED)]):
        if type(step) in (kinds := list(map(type, chosen))):
            place = min(place, kinds.index(type(step)))
        else:
            chosen.insert(place, step)
    return chosen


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

"""The default passes, in the order in which they run."""

from stridewise.passes.transforms.add_checks import AddChecks
from stridewise.passes.transforms.base import Pass
from stridewise.passes.transforms.flatten_channels_last import FlattenChannelsLast
from stridewise.passes.transforms.fold_batch_norm import FoldBatchNorm
from stridewise.passes.transforms.fold_pad import FoldPad
from stridewise.passes.transforms.fuse_attention import FuseAttention
from stridewise.passes.transforms.fuse_epilogues import FuseEpilogues
from stridewise.passes.transforms.fuse_folds import FuseFolds
from stridewise.passes.transforms.lower_elementwise import LowerElementwise
from stridewise.passes.transforms.lower_indexing import LowerIndexing
from stridewise.passes.transforms.lower_moves import LowerMoves
from stridewise.passes.transforms.lower_to_kernels import LowerToKernels
from stridewise.passes.transforms.merge_folds import MergeFolds
from stridewise.passes.transforms.merge_products import MergeProducts
from stridewise.passes.transforms.merge_repeats import MergeRepeats
from stridewise.passes.transforms.normalize_attention import NormalizeAttention
from stridewise.passes.transforms.normalize_convs import NormalizeConvs
from stridewise.passes.transforms.normalize_copies import NormalizeCopies
from stridewise.passes.transforms.normalize_matmuls import NormalizeMatmuls
from stridewise.passes.transforms.normalize_norms import NormalizeNorms
from stridewise.passes.transforms.normalize_pools import NormalizePools
from stridewise.passes.transforms.normalize_reductions import NormalizeReductions
from stridewise.passes.transforms.normalize_resizes import NormalizeResizes
from stridewise.passes.transforms.normalize_windows import NormalizeWindows
from stridewise.passes.transforms.propagate_permutations import PropagatePermutations
from stridewise.passes.transforms.quantization.folding import FoldQuantization
from stridewise.passes.transforms.update_in_place import UpdateInPlace

PIPELINE: tuple[Pass, ...] = (
    FoldQuantization(),
    NormalizeConvs(),
    FuseAttention(),
    MergeRepeats(),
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
    # This runs again, for the pads that a permute had separated from their convolution.
    FoldPad(),
    FuseEpilogues(),
    MergeProducts(),
    FuseFolds(),
    MergeFolds(),
    NormalizeCopies(),
    LowerIndexing(),
    LowerElementwise(),
    LowerMoves(),
    UpdateInPlace(),
    LowerToKernels(),
)

"""The ops that are known to match torch. Any other is left to torch, or refused.

`scripts/conformance.py` holds this list against torch's own tests of its ops and modules.
"""

from collections.abc import Set

from stridewise.passes.ops.elementwise.formulas import FORMULAS
from stridewise.passes.ops.elementwise.reading import CASTS, stem_of


def _aten(names: str) -> set[str]:
    return {f"aten.{name}" for name in names.split()}


# Our passes rewrite these, and the elementwise ones in `FORMULAS`.
REWRITTEN = _aten("""
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward _adaptive_avg_pool3d
    _adaptive_avg_pool3d_backward _log_softmax _log_softmax_backward_data
    _native_batch_norm_legit.no_stats _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _softmax _softmax_backward_data _unsafe_index.Tensor
    adaptive_max_pool2d adaptive_max_pool3d addmm bmm mm all all.dim all.dims amax amin any
    any.dim any.dims arange.start_step argmax argmin avg_pool2d avg_pool2d_backward avg_pool3d
    avg_pool3d_backward convolution_backward copy cumprod cumsum embedding empty.memory_format
    empty_permuted empty_strided fill.Scalar full full_like gather index.Tensor index_put
    index_select max max.dim max_pool2d max_pool2d_with_indices max_pool3d max_pool3d_with_indices
    mean mean.dim min min.dim native_batch_norm_backward native_group_norm
    native_group_norm_backward native_layer_norm native_layer_norm_backward new_zeros
    prod prod.dim_int
    scalar_tensor scatter.reduce scatter.src scatter.value scatter.value_reduce scatter_add
    scatter_reduce.two sort sort.stable sum sum.dim_IntList topk upsample_bilinear2d.vec
    upsample_nearest2d.vec var.correction var_mean.correction
""") | {*CASTS, "stridewise.attention_backward", "stridewise.max_pool_backward"}
# These only move elements. IREE lowers any that `lower-moves` does not.
_MOVING = _aten("""
    _assert_tensor_metadata _unsafe_view alias as_strided cat clone constant_pad_nd detach diagonal
    expand flip lift_fresh lift_fresh_copy permute repeat reshape select.int
    select_scatter slice.Tensor slice_scatter split_with_sizes squeeze.dim t transpose.int unfold
    unsqueeze view
""")
# And these, in the types that our own kernels lack.
_PRODUCTS = _aten("addmm bmm convolution convolution_backward mm")
# In f64 these would take a library of functions, which IREE lacks.
_WITHOUT_F64 = _aten("acos asin atan atan2 cos erf erfc gelu sin tan tanh")


def is_ours(name: str) -> bool:
    return name in REWRITTEN or stem_of(name) in FORMULAS


def why_unknown(name: str, dtypes: Set[str], lowered: bool = False) -> str | None:
    """`dtypes` are those of its tensors. Once a graph is `lowered`, only IREE is left."""
    if "float64" in dtypes and f"aten.{stem_of(name)}" in _WITHOUT_F64:
        return "it is not known to match torch in float64"
    if name in _PRODUCTS:
        return "it is not known to match torch on bools" if "bool" in dtypes else None
    if name in _MOVING or (is_ours(name) and not lowered):
        return None
    return f"it is not known to match torch{' with these arguments' * is_ours(name)}"

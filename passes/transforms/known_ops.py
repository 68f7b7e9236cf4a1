"""Says which torch ops the passes compile. Any other is left to torch, or refused.

The list follows from the passes' rule tables. `scripts/conformance.py` checks all of it against
torch's own samples.
"""

from collections.abc import Set

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.kernels.elementwise.reading import stem_of
from stridewise.passes.transforms.lower_moves import LowerMoves
from stridewise.passes.transforms.pipeline import PIPELINE
from stridewise.passes.transforms.rewriting import any_overload

# The front end rewrites these two before any pass runs.
_VIEW_OPS = {*LowerMoves().lowers, "aten.as_strided", "aten.split_with_sizes"}
_COMPUTING_OPS = {name for step in PIPELINE for name in step.lowers} - _VIEW_OPS
# In f64 these would need a math library, which IREE does not link.
_WITHOUT_F64 = {"acos", "asin", "atan", "atan2", "cos", "erf", "erfc", "gelu", "sin", "tan", "tanh"}
_WITHOUT_F64 |= {"gelu_backward"}
_WITHOUT_BOOL = {"addmm", "bmm", "convolution", "convolution_backward", "mm"}


def has_own_lowering(name: str) -> bool:
    """Return whether a pass computes this op, so that torch must not decompose it."""
    return name in _COMPUTING_OPS or any_overload(name) in _COMPUTING_OPS


def why_unknown(name: str, dtypes: Set[str]) -> str | None:
    """Return why an op cannot be compiled on tensors of these dtypes, or None if it can."""
    if "float64" in dtypes and stem_of(name) in _WITHOUT_F64:
        return "it has no lowering in float64"
    if "bool" in dtypes and stem_of(name) in _WITHOUT_BOOL:
        return "it has no lowering for bools"
    return None if name in _VIEW_OPS or has_own_lowering(name) else "it has no lowering"


def why_left(op: ir.Operation) -> str:
    """Return why the passes did not lower an op that is still there after them."""
    dtypes = {torch_ir.dtype_of(v) for v in (*op.operands, *op.results) if torch_ir.is_tensor(v)}
    reason = why_unknown(torch_ir.name_of(op), dtypes)
    return reason or "it has no lowering for these arguments"

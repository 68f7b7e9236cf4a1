"""Rewrite attention's backward pass as `stridewise.attention_gradients`."""

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.kernels.attention import AttentionGradientsOp
from stridewise.passes.kernels.reduction.op import Reducing
from stridewise.passes.signatures.attention_math import TOKENS_FIRST
from stridewise.passes.transforms.rewriting import Rewriting, Rules

rules = Rules()


@rules("stridewise.attention_backward")
def _gradients(
    op: ir.Operation,
    gradient: ir.Value,
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    result: ir.Value,
    mask: ir.Value | None,
    causal: bool,
    scale: float,
    seed: ir.Value | None = None,
    dropout: float = 0.0,
) -> None:
    *operands, gradient, result = (
        torch_ir.permute(tensor, TOKENS_FIRST) for tensor in (query, key, value, gradient, result)
    )
    r = Reducing("attention_delta", torch_ir.shape_of(result), [3])
    delta = r.emit(((r.input(gradient) * r.input(result)).apply("sum"), r.kept))
    optional = (torch_ir.with_rank(each, 4) for each in (mask, seed) if each is not None)
    fused = AttentionGradientsOp(
        operands=(*operands, gradient, *delta, *optional),
        scale=scale,
        causal=int(causal),
        dropout=dropout,
    )
    for old, new in zip(op.results, fused.emit_all()):
        old.replace_all_uses_with(torch_ir.permute(new, TOKENS_FIRST))


class NormalizeAttention(Rewriting):
    """Emits a reduction for delta = rowsum(dO * O), and then the fused backward op.

    A graph has `stridewise.attention_backward` only where its target has the kernels.
    """

    rules = rules

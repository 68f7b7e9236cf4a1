"""Decomposes torch's fused attention ops into plain ones, in a form that suits training.

torch's own decomposition of the CPU op returns the attention weights in place of the log-sum-exp,
from which the backward op would compute wrong gradients. Its result also has another layout than
the op's, so a `view` that works in eager fails.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stridewise.passes.frontend.randomness import new_seed
from stridewise.passes.signatures.attention_math import (
    BACKWARD,
    TOKENS_FIRST,
    dropped,
    scale_of,
    scores_of,
    softmax_and_d_scores,
    stored_in,
    whole_mask,
)
from stridewise.passes.signatures.tensors import at_least_f32

aten = torch.ops.aten

# CUDA's memory-efficient op pads the rows of its log-sum-exp to a multiple of this.
_EFFICIENT_ROWS = 32


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: Any,
    order: Sequence[int],
    seed: Tensor | None,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    """Return attention's result, laid out in `order`, and the log-sum-exp of each row of scores."""
    mask, grouped = whole_mask(query, key, mask, causal), bool(query.shape[1] != key.shape[1])
    if seed is None:
        result, _ = aten._scaled_dot_product_attention_math(
            query, key, value, mask, scale=scale, enable_gqa=grouped
        )
    else:
        result = _with_dropout(query, key, value, mask, scale_of(query, scale), seed, dropout)
    logsumexp = scores_of(query, key, mask, scale_of(query, scale)).logsumexp(-1)
    return stored_in(order, result), logsumexp.nan_to_num(torch.nan, torch.inf, 0)


def _with_dropout(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, *dropout: Any
) -> Tensor:
    """Return attention's result by the ops of torch's own decomposition, but for dropout's."""
    group = query.shape[1] // key.shape[1]
    q, k, v = map(at_least_f32, (query, key, value))
    k, v = (each if group == 1 else each.repeat_interleave(group, 1) for each in (k, v))
    scores = q @ k.mT * scale
    weights = aten._safe_softmax(scores if mask is None else scores + mask, -1)
    return (dropped(weights, *dropout) @ v).to(query.dtype)


def attention_rewrites(drops: bool = False) -> dict[Any, Callable[..., Any]]:
    """Return a decomposition for each of torch's fused attention ops, forward and backward.

    A backward op becomes `stridewise.attention_backward`, which `plain_backward` decomposes further
    for some targets. Ops with dropout are left as they are, unless `drops` is set.
    """
    names = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
    ops = (
        getattr(aten, f"_scaled_dot_product_{name}{end}")
        for name in names
        for end in ("", "_backward")
    )
    return {op.default: partial(_rewrite, op.default, drops) for op in ops}


def _rewrite(op: Any, drops: bool, *args: Any, **kwargs: Any) -> Any:
    """Decompose one call of a fused attention op, with results in the form that `op` returns."""
    name, declared = op._schema.name, op._schema.arguments
    given = {each.name: each.default_value for each in declared}
    given |= dict(zip(given, args)) | kwargs
    query, key, value, causal = (given[each] for each in ("query", "key", "value", "is_causal"))
    mask, on_cpu = given.get("attn_mask", given.get("attn_bias")), "for_cpu" in name
    # With unequal lengths, GPU flash attention aligns its causal mask at the bottom right.
    shifted = causal and "flash" in name and not on_cpu and query.shape[2] != key.shape[2]
    dropout = float(given["dropout_p"])
    if shifted or (dropout and not (drops and dropout < 1 and not on_cpu)):
        return NotImplemented
    if name.endswith("backward"):
        scale = scale_of(query, given["scale"])
        operands: tuple[Any, ...] = args[0], query, key, value, given["out"], mask, causal, scale
        operands += (given["philox_seed"], dropout) if dropout else ()
        if "efficient" not in name:
            return BACKWARD(*operands)
        d_mask = None
        if mask is not None and given["grad_input_mask"][3]:
            d_mask = softmax_and_d_scores(*operands)[1].sum_to_size(mask.shape).to(mask.dtype)
        return *BACKWARD(*operands), d_mask
    order = TOKENS_FIRST.axes if "efficient" in name else query.dim_order()
    own = new_seed(query.device) if dropout else None
    result, logsumexp = _forward(
        query, key, value, mask, causal, given["scale"], order, own, dropout
    )
    if on_cpu:
        return result, logsumexp
    # The remaining results serve only dropout and variable-length sequences.
    seed, offset = (query.new_zeros((), dtype=torch.int64) for _ in range(2))
    seed = seed if own is None else own
    if "efficient" in name:
        length = query.shape[2]
        rows = length + -length % _EFFICIENT_ROWS if given["compute_log_sumexp"] else 0
        return result, aten.constant_pad_nd(logsumexp, [0, rows - length]), seed, offset
    logsumexp = logsumexp[..., None] if "cudnn" in name else logsumexp
    lengths = None, None, query.shape[2], key.shape[2]
    return result, logsumexp, *lengths, seed, offset, query.new_empty(0)

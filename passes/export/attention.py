"""torch's fused CPU attention in plain ops, fit for training.

Its own decomposition returns the weights in place of the log-sum-exp, from which the backward op
would compute wrong gradients. Its result also lies in another order than the op's, so that a
`view` which holds in eager fails.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from stridewise.passes.signatures.permutation import Permutation

# The order in memory of the gradients that torch's op returns.
_HEADS_INSIDE_TOKENS = (0, 2, 1, 3)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    grouped = bool(query.shape[1] != key.shape[1])
    result, _ = torch.ops.aten._scaled_dot_product_attention_math(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=grouped
    )
    result = _stored_in(query.dim_order(), result)
    scores = _scores(query, key, is_causal, attn_mask, scale)
    return result, scores.logsumexp(-1).nan_to_num(torch.nan, torch.inf, 0)


def attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    """Computes the weights again, so the forward pass keeps nothing and can be one kernel."""
    weights = torch.ops.aten._safe_softmax(_scores(query, key, is_causal, attn_mask, scale), -1)
    gradient = _widened(gradient)
    d_weights = gradient @ _for_each_head(value, query).mT
    d_scores = weights * (d_weights - (gradient * _widened(result)).sum(-1, keepdim=True))
    d_query = d_scores @ _for_each_head(key, query) * _scale(query, scale)
    d_key = d_scores.mT @ _widened(query) * _scale(query, scale)
    d_value = weights.mT @ gradient
    return tuple(map(_summed_like, (d_query, d_key, d_value), (query, key, value)))


def _scores(
    query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: float | None
) -> Tensor:
    scores = _widened(query) @ _for_each_head(key, query).mT * _scale(query, scale)
    if is_causal:
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        scores = torch.where(visible, scores, -torch.inf)
    return scores if mask is None else scores + mask


def _scale(query: Tensor, given: float | None) -> float:
    return query.shape[-1] ** -0.5 if given is None else given


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    """Several heads of queries may share one of keys and values."""
    if shared.shape[1] != query.shape[1]:
        shared = shared.repeat_interleave(query.shape[1] // shared.shape[1], 1)
    return _widened(shared)


def _summed_like(gradient: Tensor, shared: Tensor) -> Tensor:
    if gradient.shape[1] != shared.shape[1]:
        gradient = gradient.unflatten(1, (shared.shape[1], -1)).sum(2)
    return _stored_in(_HEADS_INSIDE_TOKENS, gradient.to(shared.dtype))


def _stored_in(order: Sequence[int], tensor: Tensor) -> Tensor:
    return tensor.permute(*order).contiguous().permute(Permutation(order).inverse().axes)

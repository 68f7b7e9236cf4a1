"""Attention's gradients as one op of ours, and what that op means in plain ones."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise.core.permutation import Permutation

aten = torch.ops.aten

# The order in memory of the gradients that torch's ops return, and of most models' heads.
TOKENS_FIRST = Permutation((0, 2, 1, 3))

_library = torch.library.Library("stridewise", "FRAGMENT")
_library.define(
    "attention_backward(Tensor gradient, Tensor query, Tensor key, Tensor value, Tensor result, "
    "Tensor? mask, bool causal, float scale) -> (Tensor, Tensor, Tensor)"
)
BACKWARD = torch.ops.stridewise.attention_backward.default


def slopes(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The weights and the scores' gradient. A forward pass keeps neither."""
    mask, gradient = whole_mask(query, key, mask, causal), _widened(gradient)
    weights = aten._safe_softmax(scores_of(query, key, mask, scale), -1)
    d_weights = gradient @ _for_each_head(value, query).mT
    return weights, weights * (d_weights - (gradient * _widened(result)).sum(-1, keepdim=True))


def plain_backward(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    (weights, d_scores), scale = slopes(gradient, query, key, value, *rest), rest[-1]
    d_query = d_scores @ _for_each_head(key, query) * scale
    d_key = d_scores.mT @ _widened(query) * scale
    d_value = weights.mT @ _widened(gradient)
    return tuple(map(_summed_like, (d_query, d_key, d_value), (query, key, value)))


_library.impl("attention_backward", plain_backward, "CompositeExplicitAutograd")
_library.impl(
    "attention_backward",
    lambda _, *args: tuple(stored_in(TOKENS_FIRST.axes, x.new_empty(x.shape)) for x in args[:3]),
    "Meta",
)


def whole_mask(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool) -> Tensor | None:
    """`fuse-attention` knows a causal one by this form."""
    if not causal:
        return mask
    queries, keys = (torch.arange(0, x.shape[-2], 1, device=x.device) for x in (query, key))
    seen, hidden = (
        torch.full((), n, dtype=_widened(query).dtype, device=query.device) for n in (0, -math.inf)
    )
    triangle = torch.where(keys <= queries.view(-1, 1), seen, hidden)
    return triangle if mask is None else triangle + mask


def scores_of(query: Tensor, key: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    scores = _widened(query) @ _for_each_head(key, query).mT * scale
    return scores if mask is None else scores + mask


def scale_of(query: Tensor, given: float | None) -> float:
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
    return stored_in(TOKENS_FIRST.axes, gradient.to(shared.dtype))


def stored_in(order: Sequence[int], tensor: Tensor) -> Tensor:
    return tensor.permute(*order).contiguous().permute(Permutation(order).inverse().axes)

"""Defines the op `stridewise.attention_backward`, and its decomposition into plain ops.

The forward pass is S = scale * Q K^T + mask, P = softmax(S) and O = P V. The backward pass computes
P again, and then:

    dP = dO V^T
    delta = rowsum(dO * O)
    dS = P * (dP - delta)
    dQ = scale * dS K,  dK = scale * dS^T Q,  dV = P^T dO

Dropout multiplies P by a mask M, which holds 0 or 1 / (1 - p). Then dV = (P * M)^T dO, and dP is
multiplied by M too.

Where query heads share a head of keys and values, dK and dV are summed over each group.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise.core.permutation import Permutation
from stridewise.passes.signatures.random_math import dropout_factors
from stridewise.passes.signatures.tensors import at_least_f32

aten = torch.ops.aten

# BSHD is the memory order of the gradients that torch's ops return, and of most models' heads.
TOKENS_FIRST = Permutation((0, 2, 1, 3))

_library = torch.library.Library("stridewise", "FRAGMENT")
_library.define(
    "attention_backward(Tensor gradient, Tensor query, Tensor key, Tensor value, Tensor result, "
    "Tensor? mask, bool causal, float scale, Tensor? seed=None, float dropout=0.) "
    "-> (Tensor, Tensor, Tensor)"
)
BACKWARD = torch.ops.stridewise.attention_backward.default


def softmax_and_d_scores(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    seed: Tensor | None = None,
    dropout: float = 0,
) -> tuple[Tensor, Tensor]:
    """Return P after dropout, and dS, in at least f32. The forward pass keeps neither."""
    scores = scores_of(query, key, whole_mask(query, key, mask, causal), scale)
    d_weights = product_with_shared(gradient, value.mT)
    # These ops become one kernel. A row that the mask hides entirely gets zeros.
    top = scores.amax(-1, keepdim=True)
    weights = (scores - torch.where(top == -math.inf, 0, top)).exp()
    total = weights.sum(-1, keepdim=True)
    weights = weights * torch.where(total == 0, 0, 1 / total)
    delta = (at_least_f32(gradient) * at_least_f32(result)).sum(-1, keepdim=True)
    d_scores = weights * (dropped(d_weights, seed, dropout) - delta)
    return dropped(weights, seed, dropout), d_scores


def dropped(weights: Tensor, seed: Tensor | None, chance: float) -> Tensor:
    """Apply dropout if there is a seed. `fuse-attention` recognizes it by exactly this form."""
    if seed is None:
        return weights
    kept, scale = dropout_factors(seed, weights.shape, chance)
    return weights * kept * scale


def plain_backward(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    """Return dQ, dK and dV by plain ops. `rest` is the remaining operands of the op."""
    weights, d_scores = softmax_and_d_scores(gradient, query, key, value, *rest)
    d_query = product_with_shared(d_scores, key) * rest[3]
    d_key = torch.bmm(_by_group(d_scores, key).mT, _by_group(query, key)) * rest[3]
    d_value = torch.bmm(_by_group(weights, key).mT, _by_group(gradient, key))
    pairs = zip((d_query, d_key, d_value), (query, key, value))
    return tuple(stored_in(TOKENS_FIRST.axes, d.view(x.shape).to(x.dtype)) for d, x in pairs)


_library.impl("attention_backward", plain_backward, "CompositeExplicitAutograd")
_library.impl(
    "attention_backward",
    lambda _, *args: tuple(stored_in(TOKENS_FIRST.axes, x.new_empty(x.shape)) for x in args[:3]),
    "Meta",
)


def whole_mask(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool) -> Tensor | None:
    """Return the additive mask, with the causal triangle added to it if `causal` is set.

    `fuse-attention` recognizes a causal mask by exactly this form.
    """
    if not causal:
        return mask
    queries, keys = (torch.arange(0, x.shape[-2], 1, device=x.device) for x in (query, key))
    seen, hidden = (
        torch.full((), n, dtype=at_least_f32(query).dtype, device=query.device)
        for n in (0, -math.inf)
    )
    triangle = torch.where(keys <= queries.view(-1, 1), seen, hidden)
    return triangle if mask is None else triangle + mask


def scores_of(query: Tensor, key: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Return S = scale * Q K^T + mask, in at least f32."""
    scores = product_with_shared(query, key.mT) * scale
    return scores if mask is None else scores + mask


def scale_of(query: Tensor, given: float | None) -> float:
    """Return the given scale, or torch's default of 1 / sqrt(head_dim)."""
    return query.shape[-1] ** -0.5 if given is None else given


def product_with_shared(x: Tensor, shared: Tensor) -> Tensor:
    """Return `x @ shared` in at least f32, where each head of `shared` serves a group of `x`'s."""
    product = torch.bmm(_by_group(x, shared), at_least_f32(shared).flatten(0, 1))
    return product.view(*x.shape[:3], shared.shape[3])


def _by_group(x: Tensor, shared: Tensor) -> Tensor:
    """Return a batch of matrices, each with the rows of all the heads that share one head."""
    rows = x.shape[1] // shared.shape[1] * x.shape[2]
    return at_least_f32(x).reshape(shared.shape[0] * shared.shape[1], rows, x.shape[3])


def stored_in(order: Sequence[int], tensor: Tensor) -> Tensor:
    """Return the tensor with the same shape and values, laid out densely in memory `order`."""
    return tensor.permute(*order).contiguous().permute(Permutation(order).inverse().axes)

"""torch's fused attention ops in plain ones, fit for training.

Its own decomposition of the CPU's returns the weights in place of the log-sum-exp, from which the
backward op would compute wrong gradients. Its result also lies in another order than the op's, so
that a `view` which holds in eager fails.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stridewise.passes.ops.attention import TOKENS_FIRST
from stridewise.passes.signatures.permutation import Permutation

aten = torch.ops.aten

_library = torch.library.Library("stridewise", "FRAGMENT")
_library.define(
    "attention_backward(Tensor gradient, Tensor query, Tensor key, Tensor value, Tensor result, "
    "Tensor? mask, bool causal, float scale) -> (Tensor, Tensor, Tensor)"
)
BACKWARD = torch.ops.stridewise.attention_backward.default
# The rows of the log-sum-exp that CUDA's memory-efficient op returns are a multiple of this.
_EFFICIENT_ROWS = 32


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: Any,
    order: Sequence[int],
) -> tuple[Tensor, Tensor]:
    mask, grouped = _whole_mask(query, key, mask, causal), bool(query.shape[1] != key.shape[1])
    result, _ = aten._scaled_dot_product_attention_math(
        query, key, value, mask, scale=scale, enable_gqa=grouped
    )
    logsumexp = _scores(query, key, mask, _scale(query, scale)).logsumexp(-1)
    return _stored_in(order, result), logsumexp.nan_to_num(torch.nan, torch.inf, 0)


def _slopes(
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
    mask, gradient = _whole_mask(query, key, mask, causal), _widened(gradient)
    weights = aten._safe_softmax(_scores(query, key, mask, scale), -1)
    d_weights = gradient @ _for_each_head(value, query).mT
    return weights, weights * (d_weights - (gradient * _widened(result)).sum(-1, keepdim=True))


def plain_backward(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    (weights, d_scores), scale = _slopes(gradient, query, key, value, *rest), rest[-1]
    d_query = d_scores @ _for_each_head(key, query) * scale
    d_key = d_scores.mT @ _widened(query) * scale
    d_value = weights.mT @ _widened(gradient)
    return tuple(map(_summed_like, (d_query, d_key, d_value), (query, key, value)))


_library.impl("attention_backward", plain_backward, "CompositeExplicitAutograd")
_library.impl(
    "attention_backward",
    lambda _, *args: tuple(_stored_in(TOKENS_FIRST.axes, x.new_empty(x.shape)) for x in args[:3]),
    "Meta",
)


def attention_rewrites() -> dict[Any, Callable[..., Any]]:
    """Backward ops become ours, which `plain_backward` takes apart for some targets."""
    names = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
    ops = (
        getattr(aten, f"_scaled_dot_product_{name}{end}")
        for name in names
        for end in ("", "_backward")
    )
    return {op.default: partial(_rewrite, op.default) for op in ops}


def _rewrite(op: Any, *args: Any, **kwargs: Any) -> Any:
    name, declared = op._schema.name, op._schema.arguments
    given = {each.name: each.default_value for each in declared}
    given |= dict(zip(given, args)) | kwargs
    query, key, value, causal = (given[each] for each in ("query", "key", "value", "is_causal"))
    mask, on_cpu = given.get("attn_mask", given.get("attn_bias")), "for_cpu" in name
    # Of unequal lengths, this one aligns the ends.
    shifted = causal and "flash" in name and not on_cpu and query.shape[2] != key.shape[2]
    if given["dropout_p"] or shifted:
        return NotImplemented
    if name.endswith("backward"):
        scale = _scale(query, given["scale"])
        operands = args[0], query, key, value, given["out"], mask, causal, scale
        if "efficient" not in name:
            return BACKWARD(*operands)
        d_mask = None
        if mask is not None and given["grad_input_mask"][3]:
            d_mask = _slopes(*operands)[1].sum_to_size(mask.shape).to(mask.dtype)
        return *BACKWARD(*operands), d_mask
    order = TOKENS_FIRST.axes if "efficient" in name else query.dim_order()
    result, logsumexp = _forward(query, key, value, mask, causal, given["scale"], order)
    if on_cpu:
        return result, logsumexp
    # The rest are for dropout, and for sequences of several lengths.
    seed, offset = (query.new_zeros((), dtype=torch.int64) for _ in range(2))
    if "efficient" in name:
        rows = (
            query.shape[2] + -query.shape[2] % _EFFICIENT_ROWS if given["compute_log_sumexp"] else 0
        )
        return result, aten.constant_pad_nd(logsumexp, [0, rows - query.shape[2]]), seed, offset
    logsumexp = logsumexp[..., None] if "cudnn" in name else logsumexp
    lengths = None, None, query.shape[2], key.shape[2]
    return result, logsumexp, *lengths, seed, offset, query.new_empty(0)


def _whole_mask(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool) -> Tensor | None:
    """`fuse-attention` knows a causal one by this form."""
    if not causal:
        return mask
    queries, keys = (torch.arange(0, x.shape[-2], 1, device=x.device) for x in (query, key))
    seen, hidden = (
        torch.full((), n, dtype=_widened(query).dtype, device=query.device) for n in (0, -math.inf)
    )
    triangle = torch.where(keys <= queries.view(-1, 1), seen, hidden)
    return triangle if mask is None else triangle + mask


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    scores = _widened(query) @ _for_each_head(key, query).mT * scale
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
    return _stored_in(TOKENS_FIRST.axes, gradient.to(shared.dtype))


def _stored_in(order: Sequence[int], tensor: Tensor) -> Tensor:
    return tensor.permute(*order).contiguous().permute(Permutation(order).inverse().axes)

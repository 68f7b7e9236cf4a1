"""The fused operators of the domain com.microsoft, which ONNX Runtime's optimizers write."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stridewise.errors import UnsupportedError
from stridewise.passes.frontend.onnx.layers import rms_norm
from stridewise.passes.frontend.onnx.table import choice, operator

Maybe = Tensor | None


def _plus(x: Tensor, bias: Maybe) -> Tensor:
    return x if bias is None else x + bias


@operator("com.microsoft.FastGelu")
def _fast_gelu(x: Tensor, bias: Maybe = None) -> Tensor:
    return functional.gelu(_plus(x, bias), approximate="tanh")


@operator("com.microsoft.BiasGelu")
def _bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(x + bias)


@operator("com.microsoft.QuickGelu")
def _quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * torch.sigmoid(x * alpha)


@operator("com.microsoft.FusedMatMul")
def _fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a, b = (x.movedim(0, -2) if moves else x for x, moves in ((a, transBatchA), (b, transBatchB)))
    a, b = (x.mT if flips and x.dim() > 1 else x for x, flips in ((a, transA), (b, transB)))
    return a @ b if alpha == 1 else a @ b * alpha


@operator("com.microsoft.SkipLayerNormalization")
def _skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Maybe = None,
    bias: Maybe = None,
    *,
    epsilon: float = 1e-12,
) -> Any:
    total = _plus(x, bias) + skip
    return *torch.native_layer_norm(total, total.shape[-1:], gamma, beta, epsilon), total


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Maybe = None, *, epsilon: float = 1e-12
) -> Any:
    total = _plus(x, bias) + skip
    return rms_norm(total, gamma, epsilon=epsilon), None, None, total


@operator("com.microsoft.EmbedLayerNormalization")
def _embed(
    tokens: Tensor,
    segments: Maybe,
    words: Tensor,
    places: Tensor,
    kinds: Maybe,
    gamma: Tensor,
    beta: Tensor,
    mask: Maybe = None,
    positions: Maybe = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Any:
    positions = (
        torch.arange(tokens.shape[1], device=tokens.device) if positions is None else positions
    )
    total = functional.embedding(tokens, words) + functional.embedding(positions, places)
    if segments is not None and kinds is not None:
        total = total + functional.embedding(segments, kinds)
    lengths = tokens.new_zeros(tokens.shape[0]) if mask is None else (mask == 1).sum(1).int()
    return torch.layer_norm(total, total.shape[-1:], gamma, beta, epsilon), lengths, total


def _attend(
    projections: Sequence[Tensor],
    mask: Maybe,
    bias: Maybe,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Tensor:
    """Return attention over (batch, token, hidden) tensors, under ONNX Runtime's kinds of mask."""
    q, k, v = (
        x.unflatten(-1, (num_heads, -1)).transpose(1, 2) if x.dim() == 3 else x for x in projections
    )
    keys = torch.arange(k.shape[2], device=k.device)
    if mask is not None:
        if choice("mask's rank", mask.dim(), {1: True, 2: False, 3: False}):
            torch._check(mask.shape[0] == q.shape[0])
            mask = keys < mask[:, None]
        seen = (mask if mask.dim() == 3 else mask[:, None])[:, None] > 0
        bias = _plus(torch.where(seen, 0, mask_filter_value).to(q.dtype), bias)
    if unidirectional:
        is_past = keys <= torch.arange(q.shape[2], device=q.device)[:, None]
        bias = _plus(torch.where(is_past, 0, -torch.inf).to(q.dtype), bias)
    mixed = functional.scaled_dot_product_attention(q, k, v, bias, scale=scale or None)
    return mixed.transpose(1, 2).flatten(2)


@operator("com.microsoft.Attention")
def _attention(
    x: Tensor,
    weights: Tensor,
    bias: Maybe = None,
    mask: Maybe = None,
    past: Maybe = None,
    attention_bias: Maybe = None,
    *,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    **settings: Any,
) -> Tensor:
    if past is not None or do_rotary:
        raise UnsupportedError("it has a past, or rotary embeddings")
    projected = _plus(x @ weights, bias)
    parts = projected.split(list(qkv_hidden_sizes or [weights.shape[1] // 3] * 3), -1)
    return _attend(parts, mask, attention_bias, **settings)


@operator("com.microsoft.MultiHeadAttention")
def _multi_head_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Maybe = None,
    mask: Maybe = None,
    attention_bias: Maybe = None,
    **settings: Any,
) -> Tensor:
    parts = [q, k, v]
    if bias is not None:
        choice("key's rank, with a bias,", k.dim(), {3: None})
        parts = list(map(torch.add, parts, bias.split([x.shape[-1] for x in parts])))
    return _attend(parts, mask, attention_bias, **settings)

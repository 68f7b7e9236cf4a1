"""ONNX's random operators. Every call has a seed of its own, so a node's `seed` is not used."""

from collections.abc import Sequence
from typing import Any

import onnx
import torch
from torch import Tensor

from stridewise.passes.frontend.onnx.element_types import dtype_of
from stridewise.passes.frontend.onnx.table import operator
from stridewise.passes.frontend.randomness import Key

_FLOAT, _INT32 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT32


def _typed(x: Tensor, dtype: int | None, like: Tensor | None) -> Tensor:
    return x.to(dtype_of(dtype or _FLOAT) if dtype or like is None else like.dtype)


@operator("RandomUniform", "RandomUniformLike")
def _uniform(
    like: Any = None,
    *,
    shape: Sequence[int] = (),
    low: float = 0.0,
    high: float = 1.0,
    dtype: int | None = None,
    seed: float = 0,
    key: Key,
) -> Tensor:
    return _typed(key.uniform(getattr(like, "shape", shape)) * (high - low) + low, dtype, like)


@operator("RandomNormal", "RandomNormalLike")
def _normal(
    like: Any = None,
    *,
    shape: Sequence[int] = (),
    mean: float = 0.0,
    scale: float = 1.0,
    dtype: int | None = None,
    seed: float = 0,
    key: Key,
) -> Tensor:
    return _typed(key.normal(getattr(like, "shape", shape)) * scale + mean, dtype, like)


@operator("Bernoulli")
def _bernoulli(chance: Tensor, *, dtype: int | None = None, seed: float = 0, key: Key) -> Tensor:
    return _typed(key.uniform(chance.shape) < chance, dtype, chance)


@operator("Multinomial")
def _multinomial(
    logits: Tensor, *, dtype: int = _INT32, sample_size: int = 1, seed: float = 0, key: Key
) -> Tensor:
    sums = torch.softmax(logits.float(), -1).cumsum(-1)
    drawn = key.uniform([logits.shape[0], sample_size, 1]) * sums[:, None, -1:]
    return (sums[:, None, :-1] <= drawn).sum(-1).to(dtype_of(dtype))

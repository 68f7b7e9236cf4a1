"""ONNX's operators whose results have a size that depends on the data."""

import math
from typing import Any

import torch
from torch import Tensor

from stridewise.passes.frontend.onnx.table import operator
from stridewise.passes.frontend.sequential import suppress_overlaps


@operator("NonZero")
def _nonzero(x: Tensor) -> Tensor:
    return (x if x.dim() else x[None]).nonzero().T


@operator("Compress")
def _compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x = x.flatten() if axis is None else x
    return x.index_select(axis or 0, condition.nonzero()[:, 0])


@operator("NonMaxSuppression")
def _suppress(
    boxes: Tensor,
    scores: Tensor,
    most: Any = None,
    overlap: Any = None,
    least_score: Any = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    corners = torch.cat([torch.minimum(first, second), torch.maximum(first, second)], -1).float()
    ranked, order = scores.sort(dim=-1, descending=True, stable=True)
    images = torch.arange(boxes.shape[0], device=boxes.device)[:, None, None]
    passing = ranked > (-math.inf if least_score is None else least_score.reshape(()))
    most, overlap = (scores.new_zeros(1) if t is None else t.reshape(1) for t in (most, overlap))
    kept = suppress_overlaps(
        corners[images, order].flatten(0, 1),
        passing.flatten(0, 1).int(),
        most.long().clamp(0, 2**31 - 1).int(),
        overlap.float(),
    )
    image, kind, rank = kept.view(order.shape).nonzero().unbind(1)
    return torch.stack([image, kind, order[image, kind, rank]], 1)

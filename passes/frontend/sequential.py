"""Torch ops for two loops that no ATen op expresses: a recurrent layer, and greedy suppression.

Each compiles to one kernel. The implementations here serve only eager calls and references.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stridewise.passes.kernels.recurrence import BLOCK, CELLS

_library = torch.library.Library("stridewise", "FRAGMENT")
_library.define(
    "recur(Tensor inputs, Tensor weights, Tensor bias, Tensor first, str cell) -> Tensor"
)
_library.define("keep_apart(Tensor boxes, Tensor passing, Tensor most, Tensor overlap) -> Tensor")
_library.impl("keep_apart", lambda boxes, passing, *_: passing.new_empty(passing.shape), "Meta")
_library.impl(
    "recur",
    lambda x, _, __, first, cell: x.new_empty(len(first), *x.shape[:3], first.shape[3]),
    "Meta",
)


def recur(cell: str, x: Tensor, weights: Tensor, bias: Tensor, first: list[Tensor]) -> Tensor:
    """Return each state after each step, as (state, direction, step, batch, hidden), in f32.

    `x` is the projected input (direction, step, batch, gates * hidden). `weights` (direction,
    gates * hidden, hidden) and `bias` project the hidden state. `first` holds the initial states.
    """
    hidden = weights.shape[2]
    # A block of units lies together, with all its gates, so that a step reads the weights in order.
    gates = weights.float().unflatten(1, (CELLS[cell].gates, hidden))
    blocks = functional.pad(gates, (0, 0, 0, -hidden % BLOCK)).unflatten(2, (-1, BLOCK))
    given = x.float(), blocks.permute(0, 2, 4, 1, 3), bias.float(), torch.stack(first).float()
    return torch.ops.stridewise.recur(*given, cell)  # type: ignore[no-any-return]


@torch.library.impl(_library, "recur", "CompositeExplicitAutograd")
def _recur_in_torch(x: Tensor, blocks: Tensor, bias: Tensor, first: Tensor, cell: str) -> Tensor:
    own, states = CELLS[cell], [first]
    weights = blocks.permute(0, 2, 3, 1, 4).flatten(3)[..., : first.shape[3]].flatten(2)
    for step in x.unbind(1):
        parts = (t.chunk(own.gates, -1) for t in (step, states[-1][0] @ weights + bias[:, None]))
        states.append(torch.stack(own.step(torch, *parts, states[-1])))
    return torch.stack(states[1:], 2)


def suppress_overlaps(boxes: Tensor, passing: Tensor, most: Tensor, overlap: Tensor) -> Any:
    """Return 1 for each box that is kept, in rows of (row, box, 4) corners with the best first.

    A row keeps up to `most` of those that are `passing`, and none whose intersection over union
    with one that it has kept is above `overlap`.
    """
    return torch.ops.stridewise.keep_apart(boxes, passing, most, overlap)


@torch.library.impl(_library, "keep_apart", "CompositeExplicitAutograd")
def _keep_apart_in_torch(boxes: Tensor, passing: Tensor, most: Tensor, overlap: Tensor) -> Tensor:
    low, high, kept = boxes[..., :2], boxes[..., 2:], torch.zeros_like(passing)
    areas = (high - low).prod(-1)
    for n in passing.any(0).nonzero().flatten().tolist():
        sides = torch.minimum(high, high[:, n, None]) - torch.maximum(low, low[:, n, None])
        common = sides.clamp(min=0).prod(-1)
        is_hidden = ((common / (areas + areas[:, n, None] - common) > overlap) & (kept > 0)).any(1)
        kept[:, n] = (passing[:, n] > 0) & ~is_hidden & (kept.sum(1) < most)
    return kept

"""ONNX's Fourier transforms, as products with a table of sines and cosines.

The sums are in f64. In f32 they would lose weak frequencies that an FFT keeps.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from stridewise.errors import UnsupportedError
from stridewise.passes.frontend.onnx.movement import padded, sizes_of
from stridewise.passes.frontend.onnx.table import Node, operator

# The table grows with the square of the length.
_LONGEST = 2048


def _transformed(x: Tensor, length: int, count: int, sign: int) -> Tensor:
    """Return `count` frequencies of (..., sample, part) signals that repeat after `length`."""
    if not isinstance(length, int) or length > _LONGEST:
        raise UnsupportedError(f"its length must be static, and at most {_LONGEST}")
    wide = padded(x, [0, 0], [min(length - x.shape[-2], 0), 0]).double()
    turns = np.outer(np.arange(wide.shape[-2]), np.arange(count)) % length / length
    cos, sin = np.cos(2 * np.pi * turns), sign * np.sin(2 * np.pi * turns)
    rows = [np.stack(row, -1).reshape(len(cos), -1) for row in ([cos, sin], [-sin, cos])]
    table = torch.from_numpy(np.stack(rows[: x.shape[-1]], 1)).to(x.device).flatten(0, 1)
    return (wide.flatten(-2) @ table).unflatten(-1, (count, 2))  # type: ignore[no-any-return]


@operator("DFT", deciding=["length", "axis"])
def _dft(
    x: Tensor,
    length: Any = None,
    axis: Any = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    node: Node,
) -> Tensor:
    axis = (-2 if node.opset >= 20 else 1) if axis is None else sizes_of(axis)[0]
    signal, to_real = x.movedim(axis, -2), inverse and onesided
    given = signal.shape[-2]
    (length,) = sizes_of(length or (2 * given - 2 if to_real else given))
    if to_real:
        # Each frequency stands for its mirror image too, unless it is its own.
        bins = torch.arange(given, device=x.device)[:, None]
        signal = signal * ((2 * bins <= length).int() + ((bins > 0) & (2 * bins < length)).int())
    count = length // 2 + 1 if onesided and not inverse else length
    y = _transformed(signal, length, count, 1 if inverse else -1)[..., : 1 if to_real else 2]
    return (y / length if inverse else y).movedim(-2, axis).to(x.dtype)


@operator("STFT", deciding=["step", "length"])
def _stft(
    x: Tensor, step: Any, window: Any = None, length: Any = None, *, onesided: int = 1
) -> Tensor:
    x = x if x.dim() == 3 else x[..., None]
    (length,) = sizes_of(length or (x.shape[1] if window is None else window.shape[0]))
    frames = x.unfold(1, length, sizes_of(step)[0])
    frames = frames if window is None else frames * window
    return _transformed(frames.mT, length, length // 2 + 1 if onesided else length, -1).to(x.dtype)

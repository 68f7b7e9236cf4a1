"""ONNX's resizing and sampling. A resize that torch has is torch's; any other goes axis by axis."""

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stridewise.errors import UnsupportedError
from stridewise.passes.frontend.onnx.table import Node, choice, operator
from stridewise.passes.frontend.symbolic import is_surely
from stridewise.passes.signatures.tensors import dtype_name

Numbers = Sequence[Any] | None
_ROUNDINGS = {
    "round_prefer_floor": lambda at: torch.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: torch.floor(at + 0.5),
    "floor": torch.floor,
    "ceil": torch.ceil,
}


@operator("Upsample", deciding=["scales"])
def _upsample(x: Tensor, scales: Sequence[float], *, mode: str = "nearest") -> Tensor:
    # A nearest element is rounded down, but up along an axis that shrinks.
    for rounding, pick in ("floor", max), ("ceil", min):
        own = [pick(scale, 1.0) for scale in scales]
        x = _resized(
            x,
            None,
            own,
            mode=mode,
            coordinate_transformation_mode="asymmetric",
            nearest_mode=rounding,
        )
    return x


@operator("Resize", deciding=["roi", "scales", "sizes"])
def _resize(
    x: Tensor,
    roi: Numbers = None,
    scales: Numbers = None,
    sizes: Numbers = None,
    *,
    node: Node,
    **settings: Any,
) -> Tensor:
    if node.opset < 11:
        return _upsample(x, roi or (), **settings)
    return _resized(x, roi, scales, sizes, **settings)


def _resized(
    x: Tensor,
    roi: Numbers,
    scales: Numbers,
    sizes: Numbers = None,
    *,
    antialias: int = 0,
    axes: Numbers = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    axes, how = [axis % x.dim() for axis in axes or range(x.dim())], coordinate_transformation_mode
    olds = [x.shape[axis] for axis in axes]
    if scales:
        sizes = [
            old * int(s) if s == int(s) else math.floor(old * s) for old, s in zip(olds, scales)
        ]
    elif sizes and keep_aspect_ratio_policy != "stretch":
        pick = choice(
            "keep_aspect_ratio_policy",
            keep_aspect_ratio_policy,
            {"not_larger": min, "not_smaller": max},
        )
        scales = [pick(new / old for old, new in zip(olds, sizes))] * len(axes)
        sizes = [math.floor(old * scales[0] + 0.5) for old in olds]
    assert sizes, "it has neither scales nor sizes"
    changed = {
        axis: (at, sizes[at], scales[at] if scales else None)
        for at, axis in enumerate(axes)
        if how == "tf_crop_and_resize"
        or not (scales[at] == 1 if scales else is_surely(sizes[at] == olds[at]))
    }
    is_exact = all(scale is None or scale == int(scale) for *_, scale in changed.values())
    if (
        changed
        and x.dim() == 4
        and changed.keys() <= {2, 3}
        and is_exact
        and x.is_floating_point()
        and not antialias
    ):
        shape = [changed[axis][1] if axis in changed else x.shape[axis] for axis in (2, 3)]
        if (mode, how, nearest_mode) == ("nearest", "asymmetric", "floor") and scales:
            factors = [float(changed[axis][2] or 1) if axis in changed else 1.0 for axis in (2, 3)]
            return functional.interpolate(x, scale_factor=factors)
        if mode == "linear" and (
            how in ("half_pixel", "align_corners")
            or (how == "pytorch_half_pixel" and all(n > 1 for n in shape))
        ):
            return functional.interpolate(
                x, shape, mode="bilinear", align_corners=how == "align_corners"
            )
    dtype, y = x.dtype, x if mode == "nearest" or x.is_floating_point() else x.float()
    for axis, (at, size, scale) in changed.items():
        old, region = x.shape[axis], (roi[at], roi[at + len(axes)]) if roi else (0, 1)
        places = _sources(how, old, size, scale, region).to(x.device)
        if mode == "nearest":
            nearest = choice("nearest_mode", nearest_mode, _ROUNDINGS)(places)
            y = y.index_select(axis, nearest.long().clamp(0, old - 1))
        else:
            reach, weigh = choice(
                "mode", mode, {"linear": (1, _tent), "cubic": (2, partial(_cubic, cubic_coeff_a))}
            )
            shrink = min(scale or size / old, 1) if antialias else 1
            y = _filtered(
                y, axis, places, math.ceil(reach / shrink), shrink, weigh, exclude_outside
            )
        if how == "tf_crop_and_resize":
            outside = ((places < 0) | (places > old - 1)).view(-1, *[1] * (x.dim() - 1 - axis))
            y = y.masked_fill(outside, extrapolation_value)
    return y if y.dtype == dtype else y.round().clamp(*dtype_name(dtype).limits).to(dtype)


def _sources(
    how: str, old: int, size: int, scale: float | None, region: tuple[float, float]
) -> Tensor:
    """Return the position in the input of each element of a resized axis."""
    places = torch.arange(size).float()
    exact: float = old * scale if scale else size

    def stretched(own: Tensor) -> Tensor:
        # Without a scale, multiplying first keeps a position that is a whole number exact.
        return own / scale if scale else own * old / size

    if how in ("align_corners", "tf_crop_and_resize"):
        low, high = region if how == "tf_crop_and_resize" else (0, 1)
        exact = size if how == "align_corners" else exact
        if not exact > 1:
            return places + (low + high) / 2 * (old - 1) * (how != "align_corners")
        return places * ((high - low) * (old - 1)) / (exact - 1) + low * (old - 1)
    if how == "pytorch_half_pixel" and not size > 1:
        return places
    halves = {
        "half_pixel": 0.5,
        "pytorch_half_pixel": 0.5,
        "half_pixel_symmetric": 0.5,
        "tf_half_pixel_for_nn": 0,
    }
    if how == "asymmetric":
        return stretched(places)
    centred = stretched(places + 0.5) - choice("coordinate_transformation_mode", how, halves)
    return centred + old / 2 * (1 - size / exact) if how == "half_pixel_symmetric" else centred  # type: ignore[no-any-return]


def _tent(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _cubic(a: float, distance: Tensor) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return torch.where(distance <= 1, near, torch.where(distance < 2, far, 0))


def _filtered(
    x: Tensor,
    axis: int,
    places: Tensor,
    reach: int,
    shrink: float,
    weigh: Any,
    exclude_outside: int,
) -> Tensor:
    """Return the weighted sums of the `2 * reach` elements around each place along an axis."""
    taps = places.floor() + torch.arange(1 - reach, reach + 1, device=x.device)[:, None]
    weights, last = weigh((taps - places).abs() * shrink), x.shape[axis] - 1
    if exclude_outside:
        weights = torch.where((taps < 0) | (taps > last), 0, weights)
    weights = (weights / weights.sum(0)).view(2 * reach, -1, *[1] * (x.dim() - 1 - axis))
    gathered = torch.ops.aten.index(x, [*[None] * axis, taps.long().clamp(0, last)])
    return (gathered * weights).sum(axis).to(x.dtype)  # type: ignore[no-any-return]


@operator("GridSample")
def _grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    choice("rank", x.dim(), {4: None})
    mode = mode if mode in ("nearest", "bilinear", "bicubic") else f"bi{mode}"
    return functional.grid_sample(x, grid.to(x.dtype), mode, padding_mode, bool(align_corners))


@operator("AffineGrid", deciding=["size"])
def _affine_grid(theta: Tensor, size: list[int], *, align_corners: int = 0) -> Tensor:
    return functional.affine_grid(theta, size, bool(align_corners))


@operator("RoiAlign")
def _align_regions(
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    node: Node,
) -> Tensor:
    if sampling_ratio < 1:
        raise UnsupportedError(
            "without a sampling_ratio, its number of samples depends on the data"
        )
    is_centred = node.opset >= 16 and coordinate_transformation_mode == "half_pixel"
    corners, sides = regions.float() * spatial_scale - 0.5 * is_centred, []
    for axis, bins in (1, output_height), (0, output_width):
        start, size, count = corners[:, axis, None], x.shape[3 - axis], bins * sampling_ratio
        length = (corners[:, axis + 2, None] - start).clamp(min=-math.inf if is_centred else 1)
        places = start + (torch.arange(count, device=x.device) + 0.5) * length / count
        is_inside, places = (places >= -1) & (places <= size), places.clamp(0, size - 1)
        low, rest = places.long(), places - places.floor()
        high = (low + 1).clamp(max=size - 1)
        sides.append([(low, (1 - rest) * is_inside), (high, rest * is_inside)])
    # Each term is (region, row, column, channel).
    terms = (
        x[images[:, None, None], :, rows[:, :, None], columns[:, None]]
        * (down[:, :, None] * across[:, None])[..., None]
        for (rows, down), (columns, across) in itertools.product(*sides)
    )
    is_mean = choice("mode", mode, {"avg": True, "max": False})
    samples = reduce(torch.add if is_mean else torch.maximum, terms)
    samples = samples.unflatten(2, (output_width, sampling_ratio))
    samples = samples.unflatten(1, (output_height, sampling_ratio))
    return (samples.mean if is_mean else samples.amax)((2, 4)).permute(0, 3, 1, 2).to(x.dtype)  # type: ignore[no-any-return]

"""Parses oneDNN's problem descriptors, such as `g2mb4ic64ih56oc64oh56kh3ph1n"name*3"`."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.errors import InvalidValueError
from stridewise.passes.signatures.conv import ConvSignature, check_groups
from stridewise.runtime_bench.workloads.limits import bounded_integer
from stridewise.runtime_bench.workloads.onednn_tags import activation_layout, tag_of, weight_layout
from stridewise.runtime_bench.workloads.outcome import Found, SkipOp, quoted

ENTRY = r"(?:g|mb|[io]c|[iokspd][dhw])[0-9]+_*"

_ENTRY = re.compile(r"(g|mb|[io]c|[iokspd][dhw])([0-9]+)_*", re.IGNORECASE)
_REPEATS = re.compile(r"(.*)\*([0-9]+)")
_DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class DescriptorContext:
    """The settings that oneDNN states beside a descriptor. `tags` are for src, weights and dst."""

    transposed: bool = False
    direction: str = "forward"
    bias: bool = False
    # The types of src, the weights and dst, or one for all.
    dtypes: tuple[str, ...] = ("f32",)
    tags: tuple[str, str, str] = ("any", "any", "any")
    batch: int | None = None
    has_attributes: bool = False
    # A tensor's explicit strides, if any, take the place of its tag.
    strides: tuple[tuple[int, ...], ...] = ((), (), ())


class _Axis(NamedTuple):
    size: int
    window: int
    stride: int
    dilation: int
    padding: tuple[int, int]
    output_padding: int


def parse_descriptor(descriptor: str, context: DescriptorContext) -> Found:
    """Parse a descriptor into a convolution, with the label and the count that its name gives."""
    values, name = _entries(descriptor)
    source, weight, *_ = context.dtypes * 2
    is_int8 = source in ("u8", "s8") and weight == "s8" and context.direction == "forward"
    if not is_int8 and (len({*context.dtypes}) > 1 or source not in _DTYPES):
        types = " with ".join(sorted({*context.dtypes}))
        raise SkipOp(
            "conv", f"{types} is not implemented; only all f32, f16 or bf16, or forward int8"
        )
    for key in ("ic", "oc"):
        if key not in values:
            raise InvalidValueError(f"the descriptor {quoted(descriptor)} has no {key}")
    for key, value in values.items():
        if value == 0 and key in ("g", "ic", "oc"):
            raise InvalidValueError(f"{key} must be at least 1, got 0")
    groups, channels, filters = values.get("g", 1), values["ic"], values["oc"]
    check_groups(groups, channels, filters)
    axes = [_axis(values, letter, context.transposed) for letter in _axis_letters(values)]
    weights = (channels, filters // groups) if context.transposed else (filters, channels // groups)
    warnings: list[str] = []
    if context.has_attributes:
        warnings.append("post-ops, scales and zero points are left out of the cases")
    if is_int8 and context.dtypes[-1] != "s32":
        warnings.append("an int8 case gives its int32 sums, whatever the type of dst")
    src, wei, dst = map(tag_of, context.tags, context.strides)
    signature = ConvSignature(
        (context.batch or values.get("mb", 2), channels, *(axis.size for axis in axes)),
        (*weights, *(axis.window for axis in axes)),
        stride=[axis.stride for axis in axes],
        padding=[axis.padding for axis in axes],
        dilation=[axis.dilation for axis in axes],
        groups=groups,
        bias=context.bias,
        transposed=context.transposed,
        output_padding=[axis.output_padding for axis in axes],
        dtype="int8" if is_int8 else _DTYPES[source],
        unsigned_input=source == "u8",
        input_layout=activation_layout(src, len(axes), warnings),
        weight_layout=weight_layout(
            wei, len(axes), context.transposed, weights[0] // groups, warnings
        ),
        output_layout=activation_layout(dst, len(axes), warnings),
        direction=context.direction,
    )
    filter_shape = (groups, filters // groups, channels // groups, *signature.weight_shape[2:])
    shapes = signature.input_shape, filter_shape, signature.output_shape
    if not all(map(_is_dense, shapes, context.strides)):
        raise SkipOp("conv", "strides that leave gaps are not implemented")
    repeats = 1
    if repeated := _REPEATS.fullmatch(name):
        name, repeats = repeated[1], bounded_integer("the count", repeated[2])
        if repeats < 1:
            raise InvalidValueError("the count after * must be at least 1")
    return Found((signature,), repeats, name or None, tuple(warnings))


def canonical(conv: ConvSignature) -> str:
    """Return a convolution's descriptor as benchdnn prints it, with equal axes given once."""
    entries = {
        "i": conv.input_shape[2:],
        "o": conv.output_shape[2:],
        "k": conv.weight_shape[2:],
        "s": conv.stride * (max(conv.stride) > 1),
        "p": tuple(before for before, _ in conv.sides),
        "d": tuple(n - 1 for n in conv.dilation) * (max(conv.dilation) > 1),
    }
    letters = "dhw"[-len(conv.stride) :]
    letters = letters[0] if all(len(set(each)) <= 1 for each in entries.values()) else letters
    i, o, *rest = (
        "".join(f"{key}{letter}{n}" for letter, n in zip(letters, each))
        for key, each in entries.items()
    )
    batch, channels = conv.input_shape[:2]
    start = f"g{conv.groups}" * (conv.groups > 1) + f"mb{batch}" * (batch != 2)
    return f"{start}ic{channels}{i}oc{conv.out_channels}{o}{''.join(rest)}"


def _is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    reach = 1 + sum((n - 1) * step for n, step in zip(reversed(shape), reversed(strides)))
    return not strides or reach == math.prod(shape)


def _entries(descriptor: str) -> tuple[dict[str, int], str]:
    values, position = {}, 0
    while entry := _ENTRY.match(descriptor, position):
        values[entry[1].lower()] = bounded_integer(entry[1], entry[2])
        position = entry.end()
    rest = descriptor[position:]
    if rest and rest[0] not in "nN":
        raise InvalidValueError(
            f"cannot read the descriptor {quoted(descriptor)} from {quoted(rest)} on"
        )
    return values, rest[1:].replace('"', "").strip("\\'")


def _axis_letters(values: Mapping[str, int]) -> str:
    """Return, for each spatial axis, the letter (d, h or w) whose entries describe it."""

    def is_given(letter: str) -> bool:
        sized = any(values.get(key + letter) for key in "iokpd")
        return sized or values.get("s" + letter, 1) != 1

    given = "".join(filter(is_given, "dhw"))
    if given in ("dh", "dw"):
        raise InvalidValueError("a 3-D descriptor must give depth alone, or all three axes")
    if not given:
        raise InvalidValueError("the descriptor has no spatial size, such as ih and kh")
    return {"d": "ddd", "h": "hh"}.get(given, given)


def _axis(values: Mapping[str, int], letter: str, transposed: bool) -> _Axis:
    size, out, window = (values.get(key + letter, 0) for key in "iok")
    stride, dilation = values.get("s" + letter, 1), values.get("d" + letter, 0) + 1
    if not (size and window and stride):
        raise InvalidValueError(f"i{letter}, k{letter} and s{letter} must each be at least 1")
    span = (window - 1) * dilation + 1
    if not out:
        before = values.get("p" + letter, 0)
        return _Axis(size, window, stride, dilation, (before, before), 0)
    narrow, wide = (size, out) if transposed else (out, size)
    total = (narrow - 1) * stride + span - wide
    # benchdnn's division rounds towards zero.
    before = values.get("p" + letter, int(total / 2))
    after, extra = total - before, 0
    if transposed:
        room = max(stride, dilation)
        # torch pads both sides alike and adds output padding, so prefer that reading.
        extra = before - after if 0 <= before - after < room else max(-after, 0)
        fits, after = extra < room, after + extra
    else:
        # Any padding from `after` up to a stride more gives the same output.
        fits = after > -stride
        after = before if 0 <= before - after < stride else max(after, 0)
    if before < 0 or not fits:
        raise SkipOp("conv", "an output size that implies negative padding is not implemented")
    return _Axis(size, window, stride, dilation, (before, after), extra)

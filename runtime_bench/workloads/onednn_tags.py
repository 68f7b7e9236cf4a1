"""Converts oneDNN's memory tags, such as `acdb` or `aBcd8b`, to layouts."""

import re
import string
from collections.abc import Sequence

from stridewise.errors import InvalidValueError
from stridewise.runtime_bench.workloads.outcome import quoted

_INEXACT = (
    "blocked layouts such as aBcd8b, and weights with their groups apart, "
    "are read as the plain layout with the same outer order"
)
_UNSPECIFIED = ("any", "undef", "", "blocked", "wino_fmt")
_BLOCKS = re.compile(r"[0-9].*")


class OtherRankError(InvalidValueError):
    """The error for a well-formed tag that is meant for a tensor of another rank."""


def tag_of(tag: str, strides: Sequence[int]) -> str:
    """Return the tag that explicit strides stand for, or `tag` if there are none."""
    if strides and tag not in _UNSPECIFIED:
        raise InvalidValueError("a tensor cannot have both a tag and --strides")
    steps = sorted(zip(strides, string.ascii_lowercase), key=lambda pair: -pair[0])
    return "".join(letter for _, letter in steps) or tag


def activation_layout(tag: str, spatial: int, warnings: list[str]) -> str | None:
    """Return the layout, such as NHWC, of an input's or output's tag, or None if unspecified."""
    if tag.lower() in _UNSPECIFIED:
        return None
    return _outer_order(tag, "nc" + "dhw"[-spatial:], warnings).upper()


def weight_layout(
    tag: str, spatial: int, transposed: bool, per_group: int, warnings: list[str]
) -> str | None:
    """Return the layout of a weight's tag in torch's axes, or None if it is unspecified.

    `per_group` is one group's share of torch's first weight axis, which holds the groups.
    """
    if tag.lower() in _UNSPECIFIED:
        return None
    outer = _BLOCKS.sub("", tag).lower()
    grouped = ("c" in outer or "g" in outer) if "x" in outer else len(outer) == spatial + 3
    order = _outer_order(tag, "g" * grouped + "oi" + "dhw"[-spatial:], warnings)
    first, second = "io" if transposed else "oi"
    if grouped and per_group == 1:
        order = order.replace(first, "").replace("g", first)
    elif grouped:
        if "g" + first not in order:
            warnings.append(_INEXACT)
        order = order.replace("g", "")
    return order.translate(str.maketrans(first + second, "nc")).upper()


def _outer_order(tag: str, names: str, warnings: list[str]) -> str:
    """Return a tag's axes, outermost first, in the letters of the logical order `names`."""
    outer = _BLOCKS.sub("", tag).lower()
    if len(outer) < len(tag):
        warnings.append(_INEXACT)
    for letters in ("abcdef"[: len(names)], names):
        # x stands for all the axes that the tag does not name.
        spelled = outer.replace("x", "".join(c for c in letters if c not in outer))
        if sorted(spelled) == sorted(letters):
            return spelled.translate(str.maketrans(letters, names))
    usual = len(set(outer)) == len(outer) != len(names) and set(outer) <= set("abcdefgniohw")
    raise (OtherRankError if usual else InvalidValueError)(
        f"the tag {quoted(tag)} is not an order of {len(names)} axes"
    )

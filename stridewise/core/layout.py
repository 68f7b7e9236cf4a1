"""Layout strings, and the permutations that they name."""

import functools
import re
import string
from collections.abc import Iterable, Sequence

from stridewise.core.permutation import Permutation
from stridewise.errors import InvalidValueError

LOGICAL_ORDER = {3: "NCW", 4: "NCHW", 5: "NCDHW"}
# The letters for a vector's axis, and for a matrix's rows and columns.
_OTHER_AXES = {1: "V", 2: "RC"}

AnyLayout = str | Iterable[int] | None

# Layout names have one digit an axis.
_MOST_AXES = 10
_FILTER_AXES = str.maketrans("ZYXTRS", "DHWDHW")


def layout_name(order: Permutation) -> str:
    """Return a layout's name, such as NHWC, or its axis numbers if the rank has no letters."""
    letters = LOGICAL_ORDER.get(len(order)) or [str(axis) for axis in range(len(order))]
    return "".join(order(letters))


@functools.lru_cache(maxsize=1024)
def lettered(text: str) -> str:
    """Return `text` for display, with each layout in axis numbers rewritten in letters."""

    def letters(found: re.Match[str]) -> str:
        axes, rank = [int(digit) for digit in found[0]], len(found[0])
        names = LOGICAL_ORDER.get(rank) or _OTHER_AXES.get(rank) or string.ascii_uppercase
        return "".join(names[axis] for axis in axes) if sorted(axes) == [*range(rank)] else found[0]

    return re.sub(r"(?<![^\s/])[0-9]+(?![^\s/])", letters, text)


def parse_layout(layout: str | Permutation, rank: int, field: str) -> Permutation:
    """Return the permutation for an order of NCW, NCHW or NCDHW. Errors name `field`."""
    return _parse(layout, layout.upper() if isinstance(layout, str) else "", rank, field)


def parse_weight_layout(layout: str | Permutation, rank: int, transposed: bool) -> Permutation:
    """Return the permutation for a weight's layout, also if spelled as OIHW, KYXC or KRSC."""
    letters = layout.upper().translate(_FILTER_AXES) if isinstance(layout, str) else ""
    if "O" in letters or "K" in letters:
        output, other = "CN" if transposed else "NC"
        letters = letters.translate(str.maketrans("OKICN", output * 2 + other * 2 + "?"))
    return _parse(layout, letters, rank, "weight_layout")


def _parse(layout: str | Permutation, letters: str, rank: int, field: str) -> Permutation:
    logical = LOGICAL_ORDER[rank]
    if isinstance(layout, Permutation) and len(layout) == rank:
        return layout
    if sorted(letters) != sorted(logical):
        raise InvalidValueError(
            f"{field} {layout!r} is not a layout of a {rank - 2}-D convolution: "
            f"use an order of {logical}, such as {layout_name(Permutation.channels_last(rank))}"
        )
    return Permutation.between(logical, letters)


def parse_order(layout: AnyLayout, rank: int, field: str) -> Permutation:
    """Return the permutation for a layout of any rank, in letters or in axis numbers.

    Axis numbers look like "10" or (1, 0). None means row-major.
    """
    if rank > _MOST_AXES:
        raise InvalidValueError(f"a tensor can have at most {_MOST_AXES} axes, got {rank}")
    if layout is None:
        return Permutation.identity(rank)
    given = [str(axis).upper() for axis in layout] if isinstance(layout, Iterable) else []
    numbers = "".join(map(str, range(rank)))
    spellings = dict.fromkeys((LOGICAL_ORDER.get(rank, numbers), numbers))
    for logical in spellings:
        if sorted(given) == sorted(logical):
            return Permutation(map(logical.index, given))
    raise InvalidValueError(f"{field} {layout!r} must be an order of {' or '.join(spellings)}")


def merged_axes(axes: Iterable[Sequence[int]]) -> list[tuple[int, ...]]:
    """Coalesce neighbouring axes that are contiguous in every tensor, and drop those of size 1.

    Each axis is its size and then its stride in each tensor. The outermost comes first.
    """
    merged: list[tuple[int, ...]] = []
    for size, *strides in (axis for axis in axes if axis[0] != 1):
        joins = merged and merged[-1][1:] == tuple(size * stride for stride in strides)
        merged.append((size * (merged.pop()[0] if joins else 1), *strides))
    return merged

"""The memory order of a tensor's axes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, overload

from stridewise.errors import InvalidValueError

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


@dataclass(frozen=True, init=False, repr=False)
class Permutation:
    """An order of axes: `p(seq)[i] == seq[p[i]]`.

    As a layout it lists the logical axes from outermost to innermost in memory.
    """

    axes: tuple[int, ...]

    def __init__(self, axes: Iterable[int]) -> None:
        try:
            order = tuple(operator.index(axis) for axis in axes)
        except TypeError:
            raise InvalidValueError(f"a permutation takes integers, got {axes!r}") from None
        if sorted(order) != list(range(len(order))):
            raise InvalidValueError(
                f"{order} is not a permutation: it must hold each of 0..{len(order) - 1} once"
            )
        object.__setattr__(self, "axes", order)

    @classmethod
    @functools.cache
    def identity(cls, rank: int) -> Permutation:
        """Return the order that leaves the axes in place, which is torch's contiguous layout."""
        return cls(range(rank))

    @classmethod
    def channels_last(cls, rank: int) -> Permutation:
        """Return the layout with the second axis innermost and the others in order."""
        return cls((0, *range(2, rank), 1)) if rank > 2 else cls.identity(rank)

    @classmethod
    def between(cls, source: str, target: str) -> Permutation:
        """Return the permutation that turns the letters of `source` into those of `target`."""
        start, goal = source.upper(), target.upper()
        if sorted(start) != sorted(goal) or len(set(start)) != len(start):
            raise InvalidValueError(f"{target!r} is not an order of the letters of {source!r}")
        return cls(start.index(letter) for letter in goal)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Permutation:
        """Return a tensor's layout.

        Where axes of size 1 leave a choice, it prefers contiguous and then channels-last.
        """
        return cls.of_strides(tensor.shape, tensor.stride())

    @classmethod
    def of_strides(cls, shape: Sequence[int], strides: Sequence[int]) -> Permutation:
        """Return the layout of a tensor with this shape and these strides, as `of` does."""
        rank = len(shape)
        placed = [axis for axis in range(rank) if shape[axis] != 1 and strides[axis] != 0]
        for usual in (cls.identity(rank), cls.channels_last(rank)):
            steps = [strides[axis] for axis in usual if axis in placed]
            if steps == sorted(steps, reverse=True):
                return usual
        return cls(sorted(range(rank), key=lambda axis: -strides[axis]))

    @overload
    def __call__(self, items: torch.Tensor) -> torch.Tensor: ...
    @overload
    def __call__(self, items: Sequence[T]) -> tuple[T, ...]: ...
    def __call__(self, items: Any) -> Any:
        is_tensor = hasattr(items, "permute")
        rank = items.dim() if is_tensor else len(items)
        if rank != len(self):
            raise InvalidValueError(f"{self} orders {len(self)} axes, but was given {rank}")
        return items.permute(self.axes) if is_tensor else tuple(items[axis] for axis in self)

    def __mul__(self, first: Permutation) -> Permutation:
        """Compose two permutations: `p * q` applies q, then p."""
        return Permutation(self(first.axes)) if isinstance(first, Permutation) else NotImplemented

    def inverse(self) -> Permutation:
        """Return the permutation that undoes this one."""
        return Permutation(self.axes.index(axis) for axis in range(len(self)))

    def strides(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the strides, in logical order, of a dense tensor with this layout."""
        strides, step = [0] * len(self), 1
        for axis in reversed(self.axes):
            strides[axis] = step
            step *= shape[axis] or 1
        return tuple(strides)

    def same_layout(self, other: Permutation, shape: Sequence[int]) -> bool:
        """Return whether both layouts put the elements of `shape` in the same order."""
        return [a for a in self if shape[a] != 1] == [a for a in other if shape[a] != 1]

    def __iter__(self) -> Iterator[int]:
        return iter(self.axes)

    def __len__(self) -> int:
        return len(self.axes)

    def __getitem__(self, position: int) -> int:
        return self.axes[position]

    def __repr__(self) -> str:
        return f"Permutation({self.axes})"

"""The launch plan: a compiled program's kernels, its memory, and the order of its launches.

The *arena* is the one buffer that holds all of a call's intermediate tensors.

Where sizes depend on the data, a call has *phases*. Each but the last ends with a *count*, which
the host reads, and passes to the later ones as a size.

A call whose inputs are donated may run in *stages*. Between them the host frees the inputs that
are done with, and allocates the next results.

The CUDA launcher issues a plan directly, and the host program for IREE's runtime is generated from
it. With dynamic shapes, any size, grid or constant may be a `Size`. Needs neither torch nor IREE.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

# An argument is an input or a result of a call, and the arena is a call's working memory. A weight
# comes from the parameter archive, a constant is computed at load, and an intermediate lives in a
# block of the arena.
Role = Literal["argument", "arena", "weight", "constant", "intermediate"]


@dataclass(frozen=True)
class Storage:
    """The memory of a tensor, and of any that are computed from it in place."""

    role: Role
    nbytes: int
    # A weight's key in the archive.
    key: str | None = None
    # An intermediate's place in `LaunchPlan.blocks`.
    block: int | None = None


@dataclass(frozen=True)
class ArenaBlock:
    """A tensor in the arena. It starts where the last of the earlier blocks `below` it ends."""

    nbytes: int
    below: tuple[int, ...]


def block_starts(blocks: Iterable[ArenaBlock], maximum: Callable[..., Any] = max) -> list[Any]:
    """Return each block's offset. The last block is empty, so its offset is the arena's size."""
    starts: list[Any] = []
    tops: list[Any] = []
    for block in blocks:
        below = [tops[n] for n in block.below]
        starts.append(functools.reduce(maximum, below) if below else 0)
        tops.append(starts[-1] + block.nbytes)
    return starts


@dataclass(frozen=True)
class KernelCode:
    """What a driver needs to launch a kernel."""

    # The kernel's source is the bytes from `start` to `stop` of the artifact's binary.
    start: int
    stop: int
    block: tuple[int, ...]
    # Dynamic shared memory.
    shared_bytes: int


@dataclass(frozen=True)
class Step:
    """A launch. The kernel takes the addresses of `storages`, and then `constants` as u32."""

    kernel: str
    grid: tuple[int, ...]
    storages: tuple[int, ...]
    constants: tuple[int, ...] = ()
    # It is skipped if any of these is negative: in another phase, or where a tensor is empty.
    margins: tuple[int, ...] = ()


@dataclass(frozen=True)
class LaunchPlan:
    """A program's storages, and the steps that run at load and in each call.

    Steps name storages by number. The call's tensors come first, then any state, then the arena.
    """

    storages: tuple[Storage, ...]
    # The steps that depend on weights alone run once, at load.
    loading: tuple[Step, ...]
    call: tuple[Step, ...]
    blocks: tuple[ArenaBlock, ...] = ()
    # By name, on a target whose kernels we launch ourselves.
    kernels: Mapping[str, KernelCode] = field(default_factory=dict)
    # The steps of `call` that start a stage, after the first.
    cuts: tuple[int, ...] = ()

    @property
    def arena(self) -> int:
        """The arena's storage number, which is also the count of the call's tensors and state."""
        return next(n for n, storage in enumerate(self.storages) if storage.role == "arena")

    @property
    def resident(self) -> list[int]:
        """The weights and constants that calls read. Any other can be freed after loading."""
        read = dict.fromkeys(number for step in self.call for number in step.storages)
        return [n for n in read if self.storages[n].role in ("weight", "constant")]

    @functools.cached_property
    def stages(self) -> list[tuple[slice, list[int]]]:
        """The steps of each stage, and the call's tensors that they use."""
        arena, spans = self.arena, map(slice, (0, *self.cuts), (*self.cuts, None))
        return [
            (span, sorted({n for step in self.call[span] for n in step.storages if n < arena}))
            for span in spans
        ]

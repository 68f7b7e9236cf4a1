"""Places tensors in one buffer, the arena, so that those never live together share space.

Placement is greedy by size: each tensor takes the lowest offset at which it overlaps no tensor that
is live at the same time. The result records only which blocks lie below which, and so it also gives
valid offsets under dynamic shapes.
"""

from collections.abc import Iterable, Mapping, Sequence

from stridewise.core.plan import ArenaBlock
from stridewise.core.sizes import example
from stridewise.passes.ir.index import round_up


def arrange(
    steps: Iterable[Sequence[int]],
    nbytes: Mapping[int, int],
    alignment: int,
    phases: Sequence[int] = (),
) -> tuple[dict[int, int], tuple[ArenaBlock, ...]]:
    """Return the block number of each storage in `nbytes`, and the blocks, with one for the end.

    `steps` lists the storages that each step uses. The largest are placed first, at the example's
    sizes. The order found holds at any others. `phases` may give each step's phase: a block lies
    above those of earlier phases, which must not move once its size is known.
    """
    lives: dict[int, tuple[int, int]] = {}
    for at, storages in enumerate(steps):
        for storage in filter(nbytes.__contains__, storages):
            lives[storage] = lives.get(storage, (at, at))[0], at
    rooms = {storage: round_up(nbytes[storage], alignment) for storage in lives}
    starts: dict[int, int] = {}
    rivals: dict[int, list[int]] = {storage: [] for storage in lives}
    born = {storage: phases[first] if phases else 0 for storage, (first, _) in lives.items()}
    for storage in sorted(lives, key=lambda each: (born[each], -example(rooms[each]))):
        (first, last), start = lives[storage], 0
        live = [other for other in starts if lives[other][0] <= last and first <= lives[other][1]]
        for other in sorted(live, key=starts.__getitem__):
            if starts[other] < start + example(rooms[storage]) or born[other] < born[storage]:
                start = max(start, starts[other] + example(rooms[other]))
        for other in live:
            low, high = (other, storage) if starts[other] < start else (storage, other)
            rivals[high].append(low)
        starts[storage] = start
    numbers = {each: n for n, each in enumerate(sorted(starts, key=starts.__getitem__))}
    below = [sorted(map(numbers.__getitem__, rivals[each])) for each in numbers]
    nearest = _nearest([*below, list(range(len(numbers)))])
    return numbers, tuple(map(ArenaBlock, [*map(rooms.__getitem__, numbers), 0], nearest))


def _nearest(below: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    """Return the transitive reduction of the lists of blocks that lie below each block."""
    reaches: list[int] = []
    nearest = []
    for own in below:
        reach, kept = 0, []
        for other in reversed(own):
            if not reach >> other & 1:
                reach |= reaches[other] | 1 << other
                kept.append(other)
        reaches.append(reach)
        nearest.append(tuple(kept))
    return nearest

"""What IREE's runtime asks of a card, at load and in a call, whatever the addresses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from stridewise.passes.artifact import Varying, block_starts
from stridewise.sizes import with_sizes

Triple = tuple[int, int, int]


class Place(NamedTuple):
    """A call's tensors are the first regions, and its arena the next."""

    region: int
    offset: int = 0


@dataclass(frozen=True)
class Launch:
    ptx: str = field(repr=False)
    name: str
    grid: Triple
    block: Triple
    shared_bytes: int
    parameters: tuple[Place | int, ...]


@dataclass(frozen=True)
class Copy:
    to: Place
    source: Place
    nbytes: int


@dataclass(frozen=True)
class Fill:
    to: Place
    value: int
    width: int
    count: int


@dataclass(frozen=True)
class Upload:
    to: Place
    data: bytes = field(repr=False)


Step = Launch | Copy | Fill | Upload


@dataclass(frozen=True)
class Plan:
    arena_bytes: int
    # The bytes of each region that is the program's own.
    regions: Mapping[int, int]
    loading: Sequence[Step]
    call: Sequence[Step]


def places_of(step: Step) -> list[Place]:
    values = step.parameters if isinstance(step, Launch) else vars(step).values()
    return [value for value in values if isinstance(value, Place)]


def call_at(plan: Plan, varying: Varying, sizes: Sequence[int]) -> list[Step]:
    """The plan's call at other sizes. Such a program has nothing but launches."""
    blocks, placings = with_sizes((varying.blocks, varying.placings), varying.named(sizes))
    starts, steps = block_starts(blocks), list[Step]()
    for step, placing in zip(plan.call, placings, strict=True):
        assert isinstance(step, Launch)
        places = (
            place if block is None else Place(place.region, starts[block])
            for place, block in zip(places_of(step), placing.blocks, strict=True)
        )
        x, y, z = placing.grid
        steps.append(replace(step, grid=(x, y, z), parameters=(*places, *placing.numbers)))
    return steps

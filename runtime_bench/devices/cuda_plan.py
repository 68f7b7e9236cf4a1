"""What IREE's runtime asks of a card, at load and in a call, whatever the addresses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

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

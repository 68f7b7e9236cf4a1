"""What the state spaces have in common, and the simplest of them, a thread's local memory."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from stridewise.runtime_bench.simulator.lanes import GARBAGE, Array, Fault, Mask, both, spread

WINDOW = 1 << 32
WINDOWS = {"shared": 1 << 44, "local": 1 << 45}
"""Where these spaces lie among generic addresses. A global address is its own generic one."""


@dataclass(frozen=True)
class MemoryRequest:
    """One instruction's access. Addresses and mask have one shape, a column for each thread."""

    addresses: Array
    mask: Mask
    size: int
    line: int
    tally: list[int]
    strong: bool = False

    @property
    def item(self) -> np.dtype[np.void]:
        return np.dtype((np.void, self.size))

    def pick(self, values: Array, shape: tuple[int, ...]) -> Array:
        """The values of the threads that take part, flat."""
        values = spread(values, shape)
        return values.reshape(-1) if self.mask is None else values[spread(self.mask, shape)]

    def fault(self, wrong: Array, problem: str) -> Fault:
        wrong = both(self.mask, wrong)
        address = int(self.addresses[wrong][0]) % (1 << 64)
        return Fault(f"the access of {self.size} bytes at {address:#x} {problem}", wrong)

    def check_alignment(self) -> None:
        addresses = self.addresses if self.mask is None else self.addresses[self.mask]
        if np.bitwise_or.reduce(addresses, axis=None) & self.size - 1:
            raise self.fault(self.addresses % self.size != 0, "is misaligned")

    def within(self, start: int, end: int, what: str) -> Array:
        """The addresses, with `start` for the threads that take no part."""
        addresses = self.addresses
        if self.mask is not None:
            addresses = np.where(self.mask, addresses, start)
        if addresses.min() < start or addresses.max() > end - self.size:
            outside = (addresses < start) | (addresses > end - self.size)
            raise self.fault(outside, f"is out of bounds: {what} is {start:#x} to {end:#x}")
        return addresses


@dataclass(frozen=True)
class Target:
    """Where some threads' atomic operations land."""

    items: Array
    places: Array
    threads: Array
    """Flat indices into (blocks, threads)."""


class Space(Protocol):
    """Values travel as opaque items of the request's size, one for each thread."""

    def load(self, request: MemoryRequest) -> Array: ...

    def store(self, request: MemoryRequest, values: Array) -> None: ...

    def targets(self, request: MemoryRequest) -> list[Target]: ...


class LocalMemory:
    def __init__(self, shape: tuple[int, int], size: int) -> None:
        self.shape, self.size = shape, size
        self.pitch = -(-size // 32) * 32
        self.data = np.full(shape[0] * shape[1] * self.pitch // 8, GARBAGE, np.uint64)

    def load(self, request: MemoryRequest) -> Array:
        return self.data.view(request.item).take(self._places(request))

    def store(self, request: MemoryRequest, values: Array) -> None:
        places = request.pick(self._places(request), self.shape)
        self.data.view(request.item).put(places, request.pick(values, self.shape))

    def targets(self, request: MemoryRequest) -> list[Target]:
        raise Fault("an atomic operation cannot address local memory", request.mask)

    def _places(self, request: MemoryRequest) -> Array:
        addresses = request.within(0, self.size, "local memory")
        starts = np.arange(self.shape[0] * self.shape[1]).reshape(self.shape) * self.pitch
        return np.asarray((starts + addresses) // request.size)

"""The interface of PTX's state spaces, and the simplest of them, a thread's local memory."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from stridewise.runtime_bench.simulator.lanes import GARBAGE, Array, Fault, Mask, both, expand

WINDOW = 1 << 32
WINDOWS = {"shared": 1 << 44, "local": 1 << 45}
"""The base of each space's window in generic addressing. Global addresses need no offset."""


@dataclass(frozen=True)
class MemoryRequest:
    """One instruction's access to memory, of `size` bytes for each thread.

    `addresses` and `mask` have the same shape, with a column for each thread. A `strong` access is
    atomic, volatile or has a memory order.
    """

    addresses: Array
    mask: Mask
    size: int
    line: int
    tally: list[int]
    strong: bool = False

    @property
    def item(self) -> np.dtype[np.void]:
        """The opaque dtype that holds one thread's bytes."""
        return np.dtype((np.void, self.size))

    def pick(self, values: Array, shape: tuple[int, ...]) -> Array:
        """Return the active threads' values as a flat array."""
        values = expand(values, shape)
        return values.reshape(-1) if self.mask is None else values[expand(self.mask, shape)]

    def fault(self, wrong: Array, problem: str) -> Fault:
        """Return a `Fault` that blames the active threads in `wrong`, with the first's address."""
        wrong = both(self.mask, wrong)
        address = int(self.addresses[wrong][0]) % (1 << 64)
        return Fault(f"the access of {self.size} bytes at {address:#x} {problem}", wrong)

    def check_alignment(self) -> None:
        """Raise a `Fault` if an active thread's address is not a multiple of the size."""
        addresses = self.addresses if self.mask is None else self.addresses[self.mask]
        if np.bitwise_or.reduce(addresses, axis=None) & self.size - 1:
            raise self.fault(self.addresses % self.size != 0, "is misaligned")

    def within(self, start: int, end: int, what: str) -> Array:
        """Check the bounds, and return the addresses with `start` for the inactive threads."""
        addresses = self.addresses
        if self.mask is not None:
            addresses = np.where(self.mask, addresses, start)
        if addresses.min() < start or addresses.max() > end - self.size:
            outside = (addresses < start) | (addresses > end - self.size)
            raise self.fault(outside, f"is out of bounds: {what} is {start:#x} to {end:#x}")
        return addresses


@dataclass(frozen=True)
class Target:
    """The memory that an atomic instruction updates: `places` are indices into `items`."""

    items: Array
    places: Array
    threads: Array
    """The thread of each place, as a flat index into (blocks, threads)."""


class Space(Protocol):
    """A state space. Values pass as opaque items of the request's size, one for each thread."""

    def load(self, request: MemoryRequest) -> Array:
        """Return the item that each thread reads."""

    def store(self, request: MemoryRequest, values: Array) -> None:
        """Write each active thread's item."""

    def targets(self, request: MemoryRequest) -> list[Target]:
        """Check an atomic access, and return the memory for the caller to update."""


class LocalMemory:
    """The local state space, in which each thread has `size` private bytes."""

    def __init__(self, shape: tuple[int, int], size: int) -> None:
        self.shape, self.size = shape, size
        self.pitch = -(-size // 32) * 32
        self.data = np.full(shape[0] * shape[1] * self.pitch // 8, GARBAGE, np.uint64)

    def load(self, request: MemoryRequest) -> Array:
        """Return the item that each thread reads from its own memory."""
        return self.data.view(request.item).take(self._places(request))

    def store(self, request: MemoryRequest, values: Array) -> None:
        """Write each active thread's item to its own memory."""
        places = request.pick(self._places(request), self.shape)
        self.data.view(request.item).put(places, request.pick(values, self.shape))

    def targets(self, request: MemoryRequest) -> list[Target]:
        """Raise a `Fault`, since atomics cannot address local memory."""
        raise Fault("an atomic operation cannot address local memory", request.mask)

    def _places(self, request: MemoryRequest) -> Array:
        addresses = request.within(0, self.size, "local memory")
        starts = np.arange(self.shape[0] * self.shape[1]).reshape(self.shape) * self.pitch
        return np.asarray((starts + addresses) // request.size)

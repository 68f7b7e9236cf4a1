"""The commit groups of asynchronous operations, for cp.async and wgmma."""

from typing import Generic, TypeVar

import numpy as np

from stridewise.runtime_bench.simulator.lanes import Array, compact

Operation = TypeVar("Operation")


class Groups(Generic[Operation]):
    """The operations in flight, each with its threads and group. Threads number groups from 1."""

    def __init__(self) -> None:
        self.open: Array = np.ones((1, 1), np.int32)
        self.finished: Array = np.zeros((1, 1), np.int32)
        self.in_flight: list[tuple[Operation, Array, Array]] = []

    def issue(self, operation: Operation, threads: Array) -> None:
        """Add an operation to these threads' open group."""
        self.in_flight.append((operation, threads, self.open))

    def commit(self, threads: Array) -> None:
        """Close these threads' open group, and start the next."""
        self.open = compact(self.open + threads)

    def wait(self, threads: Array, allowed: int) -> list[tuple[Operation, Array]]:
        """Finish all but these threads' `allowed` newest committed groups.

        Return the operations that finish, each with the threads for which it does.
        """
        reached = np.where(threads, self.open - 1 - allowed, 0)
        self.finished = compact(np.maximum(self.finished, reached))
        finished, remaining = [], []
        for operation, issuers, group in self.in_flight:
            over = group <= self.finished
            if (done := issuers & over).any():
                finished.append((operation, done))
            if (left := issuers & ~over).any():
                remaining.append((operation, left, group))
        self.in_flight = remaining
        return finished

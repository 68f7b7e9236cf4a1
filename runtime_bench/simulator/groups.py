"""Asynchronous operations, which each thread commits in groups and later waits for."""

from typing import Generic, TypeVar

import numpy as np

from stridewise.runtime_bench.simulator.lanes import Array, compact

Operation = TypeVar("Operation")


class Groups(Generic[Operation]):
    """Each thread numbers its groups from 1."""

    def __init__(self) -> None:
        self.open: Array = np.ones((1, 1), np.int32)
        self.finished: Array = np.zeros((1, 1), np.int32)
        self.in_flight: list[tuple[Operation, Array, Array]] = []

    def issue(self, operation: Operation, threads: Array) -> None:
        self.in_flight.append((operation, threads, self.open))

    def commit(self, threads: Array) -> None:
        self.open = compact(self.open + threads)

    def wait(self, threads: Array, allowed: int) -> list[tuple[Operation, Array]]:
        """Returns the operations that this finishes, each with the threads for which it does."""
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

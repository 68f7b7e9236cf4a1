"""Takes the simulated card's place behind IREE's driver, and writes the work down."""

from collections.abc import Sequence

import numpy as np

from stridewise.runtime_bench.devices.cuda_plan import (
    Copy,
    Fill,
    Launch,
    Place,
    Plan,
    Step,
    Triple,
    Upload,
    places_of,
)
from stridewise.runtime_bench.devices.simulated_card import Bytes, Function, Memory

_ALIGNMENT = 256


class Recorder:
    """`arguments` are the addresses of a call's tensors, None for an empty one, and its arena."""

    def __init__(self, memory: Memory, arguments: Sequence[int | None]) -> None:
        self._memory, self._arena = memory, len(arguments) - 1
        self._numbers = {start: at for at, start in enumerate(arguments) if start}
        # Holding them keeps an address from being used twice.
        self._regions: dict[int, Bytes] = {}
        self._shared: set[int] = set()
        self.steps: list[Step] = []
        self._uploads: list[Step] = []

    def launch(
        self, function: Function, grid: Triple, block: Triple, shared: int, values: Sequence[int]
    ) -> None:
        pairs = zip(function.parameters, values)
        parameters = tuple(self._place(value) if bits == 64 else value for bits, value in pairs)
        self.steps.append(Launch(function.ptx, function.name, grid, block, shared, parameters))

    def copy(self, to: int, source: int, nbytes: int) -> None:
        self.steps.append(Copy(self._place(to), self._place(source), nbytes))

    def fill(self, width: int, to: int, value: int, count: int) -> None:
        self.steps.append(Fill(self._place(to), value, width, count))

    def upload(self, to: int, data: bytes) -> None:
        """From a constant, so that no call reads the host's memory."""
        source = Place(self._new_region(np.frombuffer(data, np.uint8)))
        self._uploads.append(Upload(source, data))
        self.steps.append(Copy(self._place(to), source, len(data)))

    def _new_region(self, contents: Bytes) -> int:
        self._regions[number := self._arena + 1 + len(self._regions)] = contents
        return number

    def _place(self, address: int) -> Place:
        start, contents = self._memory.holding(address)
        if start not in self._numbers:
            self._numbers[start] = number = self._new_region(contents)
            if start in self._memory.shared_with_host:
                self._shared.add(number)
                self._uploads.append(Upload(Place(number), contents.tobytes()))
        return Place(self._numbers[start], address - start)

    def plan(self, last_call: int, arena_bytes: int) -> Plan | None:
        """After the load and two calls, since a load may go on into the first.

        None if the host reads anything back, on which its further work could depend.
        """
        earlier, call = self.steps[:last_call], self.steps[last_call:]
        if any(isinstance(s, Copy) and s.to.region in self._shared for s in self.steps):
            return None
        lasting = {place.region for step in (*self._uploads, *earlier) for place in places_of(step)}
        moved = {}
        for number in sorted(self._regions.keys() - lasting):
            moved[number] = arena_bytes + -arena_bytes % _ALIGNMENT
            arena_bytes = moved[number] + self._regions[number].size
        call = [self._in_arena(step, moved) for step in call]
        loading = [*self._uploads, *earlier[: len(earlier) - len(call)]]
        used = {place.region for step in (*loading, *call) for place in places_of(step)}
        sizes = {number: own.size for number, own in self._regions.items() if number in used}
        return Plan(arena_bytes, sizes, loading, call)

    def _in_arena(self, step: Step, starts: dict[int, int]) -> Step:
        """For what a call would allocate."""

        def moved(value: object) -> object:
            if isinstance(value, Place) and value.region in starts:
                return Place(self._arena, starts[value.region] + value.offset)
            return tuple(map(moved, value)) if type(value) is tuple else value

        return type(step)(*map(moved, vars(step).values()))  # type: ignore[arg-type]

"""Issues a launch plan on the CPU without IREE's VM, which takes longer than a small kernel."""

import ctypes
import struct
from collections.abc import Sequence
from ctypes import byref
from functools import partial

from stridewise.core.plan import Step
from stridewise.core.sizes import Symbol, evaluator, example

# It takes three pointers. Declaring none spares their conversion in each call. Ours cannot fail.
_ENTRY = ctypes.CFUNCTYPE(None)
# iree_hal_executable_dispatch_state_v0_t: the grid, the constants, the bindings and their lengths.
_STATE, _GRID_AT = struct.Struct("12xIIH2xPPP"), 12


class CpuLauncher:
    """Calls each step's entry point directly.

    Steps may bind only the call's own tensors, and only the first axis of a grid may be dynamic.
    """

    def __init__(
        self, steps: Sequence[Step], entries: Sequence[int], symbols: Sequence[Symbol]
    ) -> None:
        addresses = [Symbol(f"a{n}", 0) for n in range(1 + max(max(s.storages) for s in steps))]
        self._memory, self._zeros = map(ctypes.create_string_buffer, (1024 * len(steps), 1024))
        fields, self._calls, self._grids = list[int](), [], []

        def place_of(values: list[int]) -> int:
            """Return where a run of values lies. Runs overlap where they can, to write less."""
            found = (at for at in range(len(fields)) if fields[at : at + len(values)] == values)
            if (at := next(found, len(fields))) == len(fields):
                fields.extend(values)
            return at

        pointers = [[addresses[n].size for n in step.storages] for step in steps]
        bindings = [8 * place_of(each) for each in pointers[::-1]][::-1]
        count, start, unused = len(fields), ctypes.addressof(self._memory), byref(self._zeros)
        for step, entry, offset in zip(steps, entries, bindings):
            constants = 4 * (count + place_of(list(step.constants)))
            places = start + constants, start + offset, ctypes.addressof(self._zeros)
            state = ctypes.create_string_buffer(_STATE.pack(*map(example, step.grid), *places))
            self._calls.append(partial(_ENTRY(entry), unused, byref(state), unused))
            self._grids.append(ctypes.c_uint32.from_buffer(state, _GRID_AT))
        self._pack = struct.Struct(f"{count}P{len(fields) - count}I").pack_into
        self._fields = evaluator(fields, [*addresses, *symbols])
        self._counts = evaluator((step.grid[0] for step in steps), [*addresses, *symbols])
        self._last: tuple[int, ...] = ()

    def __call__(self, addresses_and_sizes: Sequence[int]) -> None:
        """Run every step. The addresses are those of the call's inputs and results, in order."""
        self._pack(self._memory, 0, *self._fields(addresses_and_sizes))
        if (counts := self._counts(addresses_and_sizes)) != self._last:
            for grid, count in zip(self._grids, counts):
                grid.value = count
            self._last = counts
        for call in self._calls:
            call()

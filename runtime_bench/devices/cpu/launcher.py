"""Issues a launch plan on the CPU without IREE's VM, which takes longer than a small kernel."""

import ctypes
import struct
from collections.abc import Sequence
from ctypes import c_int32, c_void_p

from stridewise.core.plan import Step
from stridewise.core.sizes import Symbol, evaluator

_ENTRY = ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p, c_void_p)
# iree_hal_executable_dispatch_state_v0_t: the grid, the constants, the bindings and their lengths.
_STATE = "12xIIH2xPPP"


class CpuLauncher:
    """Calls each step's entry point directly. Steps may bind only the call's own tensors."""

    def __init__(
        self, steps: Sequence[Step], entries: Sequence[int], symbols: Sequence[Symbol]
    ) -> None:
        count = 1 + max(number for step in steps for number in step.storages)
        addresses = [Symbol(f"address{number}", 0) for number in range(count)]
        # One buffer holds all that a call changes, so that one call of `pack_into` writes it.
        arrays = {("P", tuple(addresses[n].size for n in step.storages)): 0 for step in steps}
        arrays |= {("I", step.constants): 0 for step in steps}
        self._memory, self._zeros = map(ctypes.create_string_buffer, (4096 * len(steps), 1024))
        start, zeros, layout = *map(ctypes.addressof, (self._memory, self._zeros)), ""
        for kind, values in arrays:
            arrays[kind, values] = start + struct.calcsize(layout)
            layout += f"{len(values)}{kind}0P"
        fields, self._calls = [value for _, values in arrays for value in values], []
        for step, entry in zip(steps, entries):
            bindings = arrays["P", tuple(addresses[n].size for n in step.storages)]
            state = c_void_p(start + struct.calcsize(layout))
            self._calls.append((_ENTRY(entry), (c_void_p(zeros), state, c_void_p(zeros))))
            fields += [*step.grid, arrays["I", step.constants], bindings, zeros]
            layout += _STATE
        self._pack = struct.Struct(layout).pack_into
        self._fields = evaluator(fields, [*addresses, *symbols])

    def __call__(self, addresses_and_sizes: Sequence[int]) -> None:
        """Run every step. The addresses are those of the call's inputs and results, in order."""
        self._pack(self._memory, 0, *self._fields(addresses_and_sizes))
        for entry, arguments in self._calls:
            entry(*arguments)

"""Launches CPU kernels without IREE's VM, whose call takes longer than a small reorder does."""

import ctypes
import struct
from collections.abc import Sequence
from ctypes import c_int32, c_void_p

_ENTRY = ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p, c_void_p)
# iree_hal_executable_dispatch_state_v0_t, from the workgroup counts on.
_STATE, _COUNTS_AT = struct.Struct("12xIIH2xPPP"), 12
_WORD = 8


class DirectLaunches:
    """Kernels that each bind the first so many of a call's buffers, and take the same sizes.

    A kernel's constants are a length for each buffer, which ours never read, and then the sizes.
    """

    def __init__(self, entries: Sequence[int], bindings: Sequence[int], sizes: int) -> None:
        most = max(bindings)
        self._given = struct.Struct(f"{most}P{most * _WORD}x{sizes}q")
        self._memory = ctypes.create_string_buffer(self._given.size)
        self._zeros = ctypes.create_string_buffer(1024)
        buffers, zeros = map(ctypes.addressof, (self._memory, self._zeros))
        self._launches = []
        for entry, count in zip(entries, bindings):
            constants = buffers + (2 * most - count) * _WORD
            state = ctypes.create_string_buffer(_STATE.pack(1, 1, 1, constants, buffers, zeros))
            arguments = c_void_p(zeros), c_void_p(ctypes.addressof(state)), c_void_p(zeros)
            workgroups = c_int32.from_buffer(state, _COUNTS_AT)
            self._launches.append((_ENTRY(entry), arguments, workgroups))

    def run(self, workgroups: int, *addresses_and_sizes: int) -> None:
        self._given.pack_into(self._memory, 0, *addresses_and_sizes)
        for entry, arguments, count in self._launches:
            count.value = workgroups
            entry(*arguments)

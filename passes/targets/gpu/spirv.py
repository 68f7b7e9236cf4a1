"""Reads a kernel's workgroup size and shared memory from its SPIR-V."""

import array
import math
from collections.abc import Iterator
from typing import Any

from stridewise.core.artifact import MATRIX_INSTRUCTIONS, SHARED_MEMORY_BYTES, WORKGROUP_SIZE

# Opcodes and enumerants of the SPIR-V specification.
_ENTRY_POINT, _EXECUTION_MODE = 15, 16
_INT, _FLOAT, _VECTOR, _ARRAY, _STRUCT, _POINTER = 21, 22, 23, 28, 30, 32
_CONSTANT, _VARIABLE, _MATRIX_MULTIPLY_ADD = 43, 59, 4459
_LOCAL_SIZE, _WORKGROUP = 17, 4
_HEADER_WORDS = 5


def read_spirv(binary: bytes) -> tuple[str, dict[str, int]]:
    """Return the name and the resource use of a module's only entry point."""
    name = ""
    resources = {SHARED_MEMORY_BYTES: 0, MATRIX_INSTRUCTIONS: 0}
    # This maps an id to a constant's value, or to a type's bytes (for a pointer, its pointee's).
    known: dict[int, int] = {}
    for opcode, words in _instructions(binary):
        if opcode == _ENTRY_POINT:
            name = words[2:].tobytes().partition(b"\0")[0].decode()
        elif opcode == _EXECUTION_MODE and words[1] == _LOCAL_SIZE:
            resources[WORKGROUP_SIZE] = math.prod(words[2:])
        elif opcode in (_INT, _FLOAT):
            known[words[0]] = words[1] // 8
        elif opcode == _VECTOR:
            known[words[0]] = known.get(words[1], 0) * words[2]
        elif opcode == _ARRAY:
            known[words[0]] = known.get(words[1], 0) * known.get(words[2], 0)
        elif opcode == _STRUCT:
            known[words[0]] = sum(known.get(member, 0) for member in words[1:])
        elif opcode == _POINTER:
            known[words[0]] = known.get(words[2], 0)
        elif opcode == _CONSTANT:
            known[words[1]] = words[2]
        elif opcode == _VARIABLE and words[2] == _WORKGROUP:
            resources[SHARED_MEMORY_BYTES] += known[words[0]]
        elif opcode == _MATRIX_MULTIPLY_ADD:
            resources[MATRIX_INSTRUCTIONS] += 1
    return name, resources


def _instructions(binary: bytes) -> Iterator[tuple[int, Any]]:
    """Yield the opcode and the operand words of each instruction."""
    words, position = array.array("I", binary), _HEADER_WORDS
    while position < len(words):
        length, opcode = divmod(words[position], 2**16)
        yield opcode, words[position + 1 : position + length]
        position += max(length, 1)

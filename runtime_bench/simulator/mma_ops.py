"""The warp-level matrix instructions: mma.sync, ldmatrix, stmatrix and movmatrix."""

from collections.abc import Callable

import numpy as np

from stridewise.runtime_bench.simulator import fragments
from stridewise.runtime_bench.simulator.counters import MATRIX_INSTRUCTIONS
from stridewise.runtime_bench.simulator.decoder import Decoder, Run, instruction
from stridewise.runtime_bench.simulator.fragments import ELEMENT_BITS
from stridewise.runtime_bench.simulator.lanes import WARP, Array, Fault, both, expand
from stridewise.runtime_bench.simulator.machine import Machine
from stridewise.runtime_bench.simulator.operands import Operand
from stridewise.runtime_bench.simulator.spaces import WINDOWS, MemoryRequest

_ROW_BYTES = 16
# FORMS gives each operand type its accumulator types, and the first architecture with each (M, K).
_INTEGER = ("s32",), {(8, 16): 75, (16, 16): 80, (16, 32): 80}
_FP8 = ("f16", "f32"), {(16, 16): 89, (16, 32): 89}
FORMS: dict[str, tuple[tuple[str, ...], dict[tuple[int, int], int]]] = {
    "f16": (("f16", "f32"), {(16, 8): 75, (16, 16): 80}),
    "bf16": (("f32",), {(16, 8): 80, (16, 16): 80}),
    "tf32": (("f32",), {(16, 4): 80, (16, 8): 80}),
    "f64": (("f64",), {(8, 4): 80, (16, 4): 90, (16, 8): 90, (16, 16): 90}),
    "s8": _INTEGER,
    "u8": _INTEGER,
    "e4m3": _FP8,
    "e5m2": _FP8,
}


def types(d: Decoder) -> tuple[str, str, str]:
    """Consume and return the types of an MMA's result, A and B, checking that they go together."""
    result, left, right = d.need("f16", "f32", "f64", "s32"), d.need(*FORMS), d.need(*FORMS)
    if result not in FORMS[left][0] or FORMS[left] is not FORMS[right]:
        raise Fault(f"unknown instruction {d.opcode}: these types do not go together")
    return result, left, right


@instruction("mma")
def _mma(d: Decoder) -> Run:
    d.sync_aligned(WARP)
    shape = d.shape()
    if (d.need("row", "col"), d.need("row", "col")) != ("row", "col"):
        raise Fault(f"unknown instruction {d.opcode}: only .row.col is simulated")
    result, left, right = types(d)
    added, saturates = d.need(*FORMS[left][0]), result == "s32" and d.flag("satfinite")
    if len(shape) != 3 or shape[1] != 8 or (shape[0], shape[2]) not in FORMS[left][1]:
        raise Fault(f"unknown instruction {d.opcode}: no such shape for .{left}")
    rows, _, k = shape
    d.since(FORMS[left][1][rows, k])
    word = 64 if left == "f64" else 32

    def registers(operand: Operand, count: int, name: str) -> tuple[Operand, ...]:
        return d.items(operand, count * ELEMENT_BITS.get(name, 32) // (WARP * word))

    operands = d.exactly(4)
    sizes = (rows * k, left), (8 * k, right), (rows * 8, added)
    a, b, c = (
        [d.source(item, f"b{word}") for item in registers(operand, *size)]
        for operand, size in zip(operands[1:], sizes)
    )
    sinks = [d.sink(item, f"b{word}") for item in registers(operands[0], rows * 8, result)]

    def run(machine: Machine) -> None:
        machine.align(WARP)
        machine.tally[MATRIX_INSTRUCTIONS] += machine.count_warps(machine.mask)
        threads = machine.threads
        first = fragments.operand([source(machine) for source in a], threads, rows, left)
        second = fragments.operand([source(machine) for source in b], threads, 8, right)
        acc = fragments.to_accumulators([source(machine) for source in c], threads, rows, added)
        product = first @ np.ascontiguousarray(second.swapaxes(2, 3))
        acc = fragments.accumulate(product, acc, result, saturates)
        for sink, register in zip(sinks, fragments.from_accumulators(acc, result)):
            sink(machine, register)

    return run


def _rows(d: Decoder, operand: Operand) -> tuple[int, bool, Callable[[Machine], MemoryRequest]]:
    """Decode what ldmatrix and stmatrix have in common.

    Return the number of matrices, whether they are transposed, and a closure that gives the request
    of the lanes that supply row addresses.
    """
    d.sync_aligned(WARP)
    d.need("m8n8")
    d.need("b16")
    count, transposed = int(d.need("x1", "x2", "x4")[1]), d.flag("trans")
    address = d.address(operand, 0 if d.take("shared", "shared::cta") else -WINDOWS["shared"])

    def request(machine: Machine) -> MemoryRequest:
        machine.align(WARP)
        mask = machine.mask if count == 4 else both(machine.mask, machine.batch.lane < 8 * count)
        return machine.request(address(machine), mask, _ROW_BYTES)

    return count, transposed, request


def _transpose(matrices: Array) -> Array:
    """Transpose 8x8 matrices of 16-bit elements, each held as 32 words along the last axis."""
    elements = matrices.view(np.uint16).reshape(*matrices.shape[:-1], 8, 8)
    return np.ascontiguousarray(elements.swapaxes(-1, -2)).view(np.uint32).reshape(matrices.shape)


@instruction("ldmatrix")
def _load_matrices(d: Decoder) -> Run:
    d.since(75)
    results, operand = d.exactly(2)
    count, transposed, request = _rows(d, operand)
    sinks = [d.sink(result, "b32") for result in d.items(results, count)]

    def run(machine: Machine) -> None:
        rows = machine.shared.load(request(machine))
        machine.clocks.sync_warps(machine.mask)
        matrices = rows.view(np.uint32).reshape(machine.blocks, -1, 4, WARP)[:, :, :count]
        matrices = _transpose(matrices) if transposed else matrices
        for number, sink in enumerate(sinks):
            sink(machine, matrices[:, :, number].reshape(machine.shape))

    return run


@instruction("stmatrix")
def _store_matrices(d: Decoder) -> Run:
    d.since(90)
    operand, values = d.exactly(2)
    count, transposed, request = _rows(d, operand)
    sources = [d.source(value, "b32") for value in d.items(values, count)]

    def run(machine: Machine) -> None:
        asked = request(machine)
        matrices = np.zeros((machine.blocks, machine.threads // WARP, 4, WARP), np.uint32)
        for number, source in enumerate(sources):
            lanes = expand(source(machine), machine.shape)
            matrices[:, :, number] = lanes.reshape(machine.blocks, -1, WARP)
        matrices = _transpose(matrices) if transposed else matrices
        machine.stores += 1
        machine.shared.store(asked, matrices.view(asked.item).reshape(machine.shape))
        machine.clocks.sync_warps(machine.mask)

    return run


@instruction("movmatrix")
def _move_matrix(d: Decoder) -> Run:
    d.sync_aligned(WARP)
    for modifier in ("m8n8", "trans", "b16"):
        d.need(modifier)
    result, operand = d.exactly(2)
    source, sink = d.source(operand, "b32"), d.sink(result, "b32")

    def run(machine: Machine) -> None:
        machine.align(WARP)
        lanes = np.ascontiguousarray(expand(source(machine), machine.shape))
        sink(machine, _transpose(lanes.reshape(-1, WARP)).reshape(machine.shape))

    return run

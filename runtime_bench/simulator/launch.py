"""Launches a kernel: checks it as the driver would, binds its arguments, and runs the grid."""

from collections.abc import Sequence
from math import prod

import numpy as np

from stridewise.errors import InvalidValueError, SimulationError
from stridewise.runtime_bench.simulator.clocks import History
from stridewise.runtime_bench.simulator.counters import Counters
from stridewise.runtime_bench.simulator.global_races import MOST_BLOCKS
from stridewise.runtime_bench.simulator.lanes import Array, Fault
from stridewise.runtime_bench.simulator.linker import PARAMETERS_START, SHARED_START
from stridewise.runtime_bench.simulator.machine import Machine, Memories
from stridewise.runtime_bench.simulator.operands import Literal, literal
from stridewise.runtime_bench.simulator.program import PtxProgram, load
from stridewise.runtime_bench.simulator.regions import Region, place
from stridewise.runtime_bench.simulator.scheduler import Scheduler
from stridewise.runtime_bench.simulator.special_registers import SPECIAL_REGISTERS, BlockBatch
from stridewise.runtime_bench.simulator.syntax import PtxVariable

Argument = Array | int | float

_TRITONS_SHARED_MEMORY = ".b8 global_smem[]"
_MOST_THREADS = 1024
_LARGEST_BLOCK = (1024, 1024, 64)
_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_STATIC_SHARED_KIB = 48
_SHARED_KIB = {70: 96, 72: 96, 75: 64, 80: 163, 87: 163}
_SHARED_KIB |= dict.fromkeys((86, 88, 89, 120, 121), 99)
_SHARED_KIB |= dict.fromkeys((90, 100, 101, 103, 110), 227)

# A batch is large enough to amortize Python's cost per instruction, and still fits in the cache.
_BATCH_THREADS = 16384
_BATCH_BYTES = 4 << 20


def launch(
    ptx: str,
    name: str,
    grid: Sequence[int],
    block: Sequence[int],
    shared_bytes: int,
    arguments: Sequence[Argument],
    *,
    blocks: Sequence[int] | None = None,
    by_line: dict[int, Counters] | None = None,
    loop_limit: int = 1 << 21,
    fence_copies: bool | None = None,
    early: bool = False,
) -> Counters:
    """Simulate the kernel `name` and return its counters, or raise `SimulationError` at a fault.

    An argument is a contiguous array, which stands for device memory and is changed in place, or a
    number, which takes its parameter's type. `shared_bytes` is the dynamic shared memory. `blocks`
    runs only the blocks with those linear indices. The counters of each PTX line that ran are added
    to `by_line`. More than `loop_limit` loop iterations count as an endless loop.

    `fence_copies` says whether a wgmma needs a proxy fence after cp.async, as the PTX manual
    requires. By default it does, except in Triton's kernels: GPUs run those of Triton 3.6, which
    have none.

    `early` stands for programmatic dependent launch, under which the kernel before may still be
    running. A thread must then not touch global memory, or end, before its `griddepcontrol.wait`.
    """
    if fence_copies is None:
        fence_copies = _TRITONS_SHARED_MEMORY not in ptx
    program = load(ptx, name)
    grid, block, shared_bytes = _triple("grid", grid), _triple("block", block), int(shared_bytes)
    _check_limits(program, grid, block, shared_bytes)
    numbers = _block_numbers(grid, blocks)
    memories = _bind(program, arguments, shared_bytes, len(numbers), fence_copies)
    nothing = list(Counters().values())
    tallies = [nothing.copy() for _ in program.ops]
    held = memories.shared_end + memories.local_bytes * prod(block)
    most = max(1, min(_BATCH_THREADS // max(prod(block), 32), _BATCH_BYTES // held))
    with np.errstate(all="ignore"):
        for first in range(0, len(numbers), most):
            batch = BlockBatch(grid, block, shared_bytes, numbers[first : first + most], first)
            machine = Machine(batch, memories, program.registers, program.transient)
            for special, register in program.linked.specials.items():
                value = np.atleast_2d(SPECIAL_REGISTERS[special](batch))
                machine.registers[register.index] = value.astype(np.uint32)
            machine.is_early = machine.live if early else None
            Scheduler(program, machine, tallies, loop_limit).run()
            if machine.is_early is not None:
                raise program.kernel.header.error("a thread ends with no griddepcontrol.wait")
    if by_line is not None:
        for op, tally in zip(program.ops, tallies):
            if any(tally):
                line = op.statement.line
                by_line[line] = by_line.get(line, Counters()) + Counters(*tally)
    return Counters(*map(sum, zip(*tallies)))


def _triple(what: str, extents: Sequence[int]) -> tuple[int, ...]:
    if len(extents) != 3:
        raise InvalidValueError(f"{what} must have three extents, not {tuple(extents)}")
    return tuple(map(int, extents))


def _check_limits(
    program: PtxProgram, grid: tuple[int, ...], block: tuple[int, ...], shared_bytes: int
) -> None:
    refuse, directives = program.kernel.header.error, program.kernel.directives
    for what, extents, largest in (("grid", grid, _LARGEST_GRID), ("block", block, _LARGEST_BLOCK)):
        if not all(1 <= extent <= most for extent, most in zip(extents, largest)):
            raise refuse(f"the {what} {extents} is not within (1, 1, 1) and {largest}")
    most_threads = min(_MOST_THREADS, prod(directives.get("maxntid", (_MOST_THREADS,))))
    if prod(block) > most_threads:
        raise refuse(f"the block {block} has more than the {most_threads} threads allowed")
    if block != (required := (*directives.get("reqntid", block), 1, 1)[:3]):
        raise refuse(f"the block is {block}, but .reqntid asks for {required}")
    if prod(directives.get("reqnctapercluster", ())) > 1:
        raise refuse("clusters are not simulated")
    static = program.linked.static_shared_end - SHARED_START
    if static > _STATIC_SHARED_KIB * 1024:
        raise refuse(f"{static} bytes of static shared memory exceed {_STATIC_SHARED_KIB} KiB")
    allowed = 1024 * _SHARED_KIB.get(int(program.target[3:].rstrip("af")), _STATIC_SHARED_KIB)
    if not 0 <= shared_bytes <= allowed - static:
        raise refuse(
            f"{shared_bytes} bytes of dynamic shared memory and {static} of static do not fit "
            f"in the {allowed} that a block has on {program.target}"
        )


def _block_numbers(grid: tuple[int, ...], blocks: Sequence[int] | None) -> Array:
    if (count := prod(grid) if blocks is None else len(blocks)) > MOST_BLOCKS:
        raise SimulationError(f"{count} blocks are too many to simulate: run a sample with blocks=")
    if blocks is None:
        return np.arange(count)
    if len(set(blocks)) < count or not all(0 <= number < prod(grid) for number in blocks):
        raise InvalidValueError(f"blocks must be distinct numbers from 0 to {prod(grid) - 1}")
    return np.array(blocks, np.int64)


def _bind(
    program: PtxProgram, arguments: Sequence[Argument], shared: int, blocks: int, fence_copies: bool
) -> Memories:
    linked = program.linked
    if len(arguments) != len(linked.parameters):
        raise InvalidValueError(
            f"{program.kernel.name} takes {len(linked.parameters)} arguments, not {len(arguments)}"
        )
    arrays = {n: array for n, array in enumerate(arguments) if isinstance(array, np.ndarray)}
    for number, array in arrays.items():
        if not array.flags.forc or array.dtype.hasobject:
            raise InvalidValueError(f"argument {number} must be a contiguous array of numbers")
        if linked.parameters[number][0].size != 8:
            raise InvalidValueError(f"argument {number} is an array, but its parameter no pointer")
    stored_to = {n for n, (_, at) in enumerate(linked.parameters) if at in program.stored_through}
    regions, addresses = place(arrays, stored_to)
    passed = bytearray()
    for number, (parameter, address) in enumerate(linked.parameters):
        passed += bytes(address - PARAMETERS_START - len(passed))
        passed += _encode(number, addresses.get(number, arguments[number]), parameter)
    constants: list[Region] = []
    for variable, address in linked.variables:
        (constants if variable.space == "const" else regions).append(_variable(variable, address))
    return Memories(
        regions,
        constants,
        Region("the parameters", PARAMETERS_START, np.frombuffer(passed, np.uint8), []),
        History(blocks),
        program.smallest_store,
        linked.dynamic_shared_start + shared if shared else linked.static_shared_end,
        linked.local_bytes,
        fence_copies,
    )


def _encode(number: int, value: object, parameter: PtxVariable) -> bytes:
    value, size = value.item() if isinstance(value, np.generic) else value, parameter.size
    kind = parameter.type[0]
    if isinstance(value, int) and kind != "f" and -(1 << 8 * size - 1) <= value < 1 << 8 * size:
        return (value % (1 << 8 * size)).to_bytes(size, "little")
    # LLVM declares a float parameter as untyped bits.
    is_float = isinstance(value, float) or (isinstance(value, int) and kind == "f")
    if is_float and kind in "fb" and size in (2, 4, 8):
        return np.array(value, f"<f{size}").tobytes()
    raise InvalidValueError(f"argument {number} is {value!r}, which is no .{parameter.type}")


def _variable(variable: PtxVariable, address: int) -> Region:
    try:
        values: list[Literal] = [literal(text) for text in variable.initial]
        patterns = [value.bits(variable.type) % (1 << 64) for value in values]
    except Fault as fault:
        raise variable.statement.error(str(fault)) from None
    initial = np.array(patterns, np.uint64).astype(f"<u{int(variable.type[1:]) // 8}").tobytes()
    data = np.frombuffer(bytearray(initial.ljust(variable.size, b"\0")), np.uint8)
    is_global = variable.space == "global"
    writable = [(address, address + len(data))] if is_global else []
    return Region(variable.name, address, data, writable)

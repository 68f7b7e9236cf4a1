"""Loads a kernel: parses, links, decodes and analyses it once for any number of launches."""

from dataclasses import dataclass
from functools import lru_cache

from stridewise.errors import SimulationError
from stridewise.runtime_bench.simulator import (  # noqa: F401 (they register their instructions)
    atomic_ops,
    bit_ops,
    comparison_ops,
    control_ops,
    conversion_ops,
    copy_ops,
    float_ops,
    flow,
    integer_ops,
    memory_ops,
    mma_ops,
    move_ops,
    warp_ops,
    wgmma_ops,
)
from stridewise.runtime_bench.simulator.decoder import Decoded, decode
from stridewise.runtime_bench.simulator.lanes import GARBAGE, UNSIGNED, Array, uniform
from stridewise.runtime_bench.simulator.linker import Linked, link
from stridewise.runtime_bench.simulator.syntax import Function, parse
from stridewise.runtime_bench.simulator.versions import check_version


@dataclass(frozen=True)
class PtxProgram:
    """A decoded kernel, with the results of the analyses in `flow`."""

    target: str
    kernel: Function
    linked: Linked
    ops: list[Decoded]
    leaders: set[int]
    ranks: list[int]
    registers: list[Array]
    """Each register's value before it is written."""
    transient: list[bool]
    stored_through: set[int]
    smallest_store: int


_parse = lru_cache(maxsize=32)(parse)


@lru_cache(maxsize=64)
def load(ptx: str, name: str) -> PtxProgram:
    """Return the program for the kernel `name` in a PTX module, cached."""
    module = _parse(ptx)
    kernels = {n: function for n, function in module.functions.items() if function.is_kernel}
    if name not in kernels:
        raise SimulationError(f"the PTX has no kernel '{name}'. It has: {', '.join(kernels)}")
    linked = link(module, kernels[name])
    ops = [decode(instruction, module.target) for instruction in linked.instructions]
    check_version(module, linked.instructions)
    garbage = {bits: uniform(GARBAGE, bits) for bits in UNSIGNED}
    return PtxProgram(
        module.target,
        kernels[name],
        linked,
        ops,
        set(flow.leaders(ops)),
        flow.ranks(ops),
        [garbage[bits] for bits in linked.register_bits],
        flow.mark_transients(ops, len(linked.register_bits)),
        flow.parameters_stored_through(ops),
        min((op.stores[1] for op in ops if op.stores), default=16),
    )

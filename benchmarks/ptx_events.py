"""Simulates a sample of a launch's blocks, and tells its main loop from the rest."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

import stridewise as sw
from stridewise.core.artifact import Dispatch, plain_symbol
from stridewise.runtime_bench.devices.simulated.simulated_gpu import readable_bytes
from stridewise.simulator import Counters, launch

SECTOR_BYTES = 32
SAMPLED_BLOCKS = 16

_PRODUCT = re.compile(r"\s*(wgmma\.mma_async|mma\.sync)")
# ptxas removes these, which LLVM puts around the tied operands of inline assembly.
_REGISTER_MOVE = re.compile(r"\s*mov\.\w+\s+%\w+, %[a-z]+\d+;")


@dataclass(frozen=True)
class Events:
    """Instructions, bytes and sectors are scaled to the whole grid."""

    instructions: float
    used_bytes: float
    sectors: float
    loop_conflicts: int
    # Of one warp, between two barriers. None without matrix instructions.
    step_instructions: float | None


def count_events(
    ptx: str,
    name: str,
    grid: Sequence[int],
    block: Sequence[int],
    shared_bytes: int,
    parameters: Sequence[range | int],
) -> Events:
    """A range among the `parameters` stands for a buffer of that many zero bytes."""
    # Neighbours, so that every phase of a stride is among them.
    blocks = math.prod(grid)
    sample = range(blocks)[max(blocks - SAMPLED_BLOCKS, 0) // 2 :][:SAMPLED_BLOCKS]
    arguments = [np.zeros(len(p), np.uint8) if isinstance(p, range) else p for p in parameters]
    counted: dict[int, Counters] = {}
    sizes = grid, block, shared_bytes
    launch(ptx, name, *sizes, arguments, blocks=sample, by_line=counted)
    lines = dict(enumerate(ptx.splitlines(), 1))
    loop = {at: counted[at] for at in main_loop(lines) if at in counted}
    steps = sum(each.instructions for at, each in loop.items() if "bar.sync" in lines[at])
    issued = {
        at: c.instructions for at, c in counted.items() if not _REGISTER_MOVE.match(lines[at])
    }
    scale = blocks / len(sample)
    # Lanes that read the same bytes must not make up for another instruction's waste.
    used = sum(min(c.global_bytes, c.global_sectors * SECTOR_BYTES) for c in counted.values())
    return Events(
        sum(issued.values()) * scale,
        used * scale,
        sum(each.global_sectors for each in counted.values()) * scale,
        sum(each.bank_conflicts for each in loop.values()),
        sum(issued.get(at, 0) for at in loop) / steps if steps else None,
    )


def launches_of(kernel: sw.Kernel) -> Iterator[tuple[Dispatch, str, Callable[[], Events]]]:
    """Each launch of a call, with its PTX and a way to count its events, on zeros."""
    plan = kernel.artifact.manifest.plan
    described = {plain_symbol(each.name): each for each in kernel.dispatches}
    for step in plan.call:
        name, code = plain_symbol(step.kernel), plan.kernels[step.kernel]
        ptx = kernel.artifact.binary[code.start : code.stop].decode()
        rooms = (range(readable_bytes(plan.storages[n].nbytes)) for n in step.storages)
        sizes, values = (step.grid, code.block, code.shared_bytes), [*rooms, *step.constants]
        yield described[name], ptx, partial(count_events, ptx, name, *sizes, values)


def main_loop(lines: Mapping[int, str]) -> set[int]:
    """The lines on a way from a wait for copies to a product."""
    labels = {m[1]: at for at, text in lines.items() if (m := re.match(r"\s*(\S+):(\s|$)", text))}
    after, before = defaultdict(list), defaultdict(list)
    for at, text in lines.items():
        jump = re.match(r"\s*(@\S+\s+)?bra(?:\.uni)?\s+(\S+);", text)
        targets = [labels[jump[2]]] if jump else []
        # Beyond a store may lie the loop of another phase.
        if (not jump or jump[1]) and not re.search(r"\bret;|\bst\.global", text):
            targets.append(at + 1)
        for target in targets:
            after[at].append(target)
            before[target].append(at)
    waits = [at for at, text in lines.items() if "cp.async.wait_group" in text]
    products = [at for at, text in lines.items() if _PRODUCT.match(text)]
    return _reached(waits, after) & _reached(products, before)


def _reached(starts: Sequence[int], edges: Mapping[int, Sequence[int]]) -> set[int]:
    reached, waiting = set(starts), list(starts)
    while waiting:
        following = set(edges.get(waiting.pop(), ())) - reached
        reached |= following
        waiting += following
    return reached

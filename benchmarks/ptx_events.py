"""Simulates a sample of a launch's blocks, and tells its main loop from the rest."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stridewise.simulator import Counters, launch

SECTOR_BYTES = 32
SAMPLED_BLOCKS = 16

_PRODUCT = re.compile(r"\s*(wgmma\.mma_async|mma\.sync)")
# ptxas removes these, which LLVM puts around the tied operands of inline assembly.
_REGISTER_MOVE = re.compile(r"\s*mov\.\w+\s+%\w+, %[a-z]+\d+;")


@dataclass(frozen=True)
class Events:
    """Bytes and sectors are scaled to the whole grid."""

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
    issued = sum(c.instructions for at, c in loop.items() if not _REGISTER_MOVE.match(lines[at]))
    scale = blocks / len(sample)
    # Lanes that read the same bytes must not make up for another instruction's waste.
    used = sum(min(c.global_bytes, c.global_sectors * SECTOR_BYTES) for c in counted.values())
    return Events(
        used * scale,
        sum(each.global_sectors for each in counted.values()) * scale,
        sum(each.bank_conflicts for each in loop.values()),
        issued / steps if steps else None,
    )


def main_loop(lines: Mapping[int, str]) -> set[int]:
    """The lines on a way from a wait for copies to a product."""
    labels = {text.strip()[:-1]: at for at, text in lines.items() if text.rstrip().endswith(":")}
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

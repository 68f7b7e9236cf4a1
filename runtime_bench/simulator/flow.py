"""What the control flow and the data flow of a kernel tell before it runs."""

from collections import defaultdict
from collections.abc import Iterator

from stridewise.runtime_bench.simulator.decoder import Barrier, Decoded, Exit, Jump
from stridewise.runtime_bench.simulator.operands import Register


def leaders(ops: list[Decoded]) -> list[int]:
    """Where the basic blocks begin."""
    found = {0}
    for position, op in enumerate(ops):
        if isinstance(op.action, Jump):
            found.update(op.action.targets)
        if isinstance(op.action, Jump | Exit):
            found.add(position + 1)
    return sorted(found - {len(ops)})


def ranks(ops: list[Decoded]) -> list[int]:
    """An order in which a loop comes before what follows it, and both arms before their join.

    Threads that parted meet again if those of the lowest rank run first. The order of the text
    will not do, since LLVM moves unlikely blocks to the end.
    """
    starts = leaders(ops)
    ends = dict(zip(starts, [*starts[1:], len(ops)]))
    successors = {}
    for start, end in ends.items():
        last = ops[end - 1]
        falls = last.guard is not None or not isinstance(last.action, Jump | Exit)
        jumps = last.action.targets if isinstance(last.action, Jump) else ()
        successors[start] = [*jumps, *[end] * falls]
    rank = [0] * len(ops)
    order = _nested_order([0], set(starts), successors)
    for number, position in enumerate(p for start in order for p in range(start, ends[start])):
        rank[position] = number
    return rank


def _nested_order(roots: list[int], nodes: set[int], edges: dict[int, list[int]]) -> Iterator[int]:
    for head, *rest in reversed(_components(roots, nodes, edges)):
        yield head
        if rest:
            yield from _nested_order(edges[head], set(rest), edges)


def _components(roots: list[int], nodes: set[int], edges: dict[int, list[int]]) -> list[list[int]]:
    """Tarjan's strongly connected components: the last first, each beginning with its entry."""
    components: list[list[int]] = []
    stack: list[int] = []
    lowest: dict[int, int] = {}
    walk = [(-1, 0, iter(roots))]
    while walk:
        node, depth, following = walk[-1]
        child = next((n for n in following if n in nodes and n not in lowest), None)
        if child is not None:
            lowest[child] = len(stack)
            walk.append((child, len(stack), iter(edges[child])))
            stack.append(child)
            continue
        walk.pop()
        if node < 0:
            break
        lowest[node] = min([depth, *(lowest[n] for n in edges[node] if n in nodes)])
        if lowest[node] == depth:
            components.append(stack[depth:])
            lowest.update(dict.fromkeys(stack[depth:], len(nodes)))
            del stack[depth:]
    return components


def mark_transients(ops: list[Decoded], registers: int) -> list[bool]:
    """Finds the registers that live within a stretch that threads always run in one go.

    Other threads' values in them need not be kept, and dropping them early keeps the cache warm.
    """
    starts, stretch = set(leaders(ops)), 0
    home: dict[int, int] = {}
    last_use: dict[int, int] = {}
    transient = [True] * registers
    for position, op in enumerate(ops):
        stretch += position in starts or op.waits_for is not None or isinstance(op.action, Barrier)
        for index in op.reads + (op.writes if op.guard else []):
            transient[index] &= home.get(index) == stretch
            last_use[index] = position
        for index in op.writes:
            transient[index] &= home.setdefault(index, stretch) == stretch and not op.guard
            last_use[index] = position
    for index, position in last_use.items():
        if transient[index]:
            ops[position].last_reads += (index,)
    return transient


def parameters_stored_through(ops: list[Decoded]) -> set[int]:
    """The addresses of the parameters from which the address of some store is computed."""
    writers = defaultdict(list)
    for op in ops:
        for index in op.writes:
            writers[index].append(op)
    bases = [op.stores[0].base for op in ops if op.stores]
    pending = [base.index for base in bases if isinstance(base, Register)]
    seen, parameters = set(pending), set()
    while pending:
        for op in writers[pending.pop()]:
            if op.parameter is not None:
                parameters.add(op.parameter)
            elif not op.loads:
                pending += set(op.reads) - seen
                seen.update(op.reads)
    return parameters

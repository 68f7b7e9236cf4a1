"""Control-flow and data-flow analyses of a decoded kernel."""

from collections import defaultdict
from collections.abc import Iterator

from stridewise.runtime_bench.simulator.decoder import Barrier, Decoded, Exit, Jump
from stridewise.runtime_bench.simulator.operands import Register


def leaders(ops: list[Decoded]) -> list[int]:
    """Return the positions at which basic blocks begin."""
    found = {0}
    for position, op in enumerate(ops):
        if isinstance(op.action, Jump):
            found.update(op.action.targets)
        if isinstance(op.action, Jump | Exit):
            found.add(position + 1)
    return sorted(found - {len(ops)})


def ranks(ops: list[Decoded]) -> list[int]:
    """Return each instruction's rank in a weak topological order of the control-flow graph.

    A loop comes before what follows it, and both arms of a branch before their join. So diverged
    threads reconverge if those of the lowest rank run first. The order of the text will not do,
    since LLVM moves unlikely blocks to the end.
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
    """Yield the components in topological order, each as its entry and then its ordered rest."""
    for head, *rest in reversed(_components(roots, nodes, edges)):
        yield head
        if rest:
            yield from _nested_order(edges[head], set(rest), edges)


def _components(roots: list[int], nodes: set[int], edges: dict[int, list[int]]) -> list[list[int]]:
    """Return the strongly connected components, by Tarjan's algorithm.

    They come in reverse topological order, and each begins with its entry.
    """
    components: list[list[int]] = []
    stack: list[int] = []
    lowest: dict[int, int] = {}
    frames = [(-1, 0, iter(roots))]
    while frames:
        node, depth, following = frames[-1]
        child = next((n for n in following if n in nodes and n not in lowest), None)
        if child is not None:
            lowest[child] = len(stack)
            frames.append((child, len(stack), iter(edges[child])))
            stack.append(child)
            continue
        frames.pop()
        if node < 0:
            break
        lowest[node] = min([depth, *(lowest[n] for n in edges[node] if n in nodes)])
        if lowest[node] == depth:
            components.append(stack[depth:])
            lowest.update(dict.fromkeys(stack[depth:], len(nodes)))
            del stack[depth:]
    return components


def mark_transients(ops: list[Decoded], registers: int) -> list[bool]:
    """Return whether each register is transient, and set `last_reads` for those that are.

    A transient register is live only within a segment of code that threads run without
    interruption. Other threads' values in it need not be kept, and dropping it early keeps the
    cache warm.
    """
    starts, segment = set(leaders(ops)), 0
    home: dict[int, int] = {}
    last_use: dict[int, int] = {}
    transient = [True] * registers
    for position, op in enumerate(ops):
        segment += position in starts or op.waits_for is not None or isinstance(op.action, Barrier)
        for index in op.reads + (op.writes if op.guard else []):
            transient[index] &= home.get(index) == segment
            last_use[index] = position
        for index in op.writes:
            transient[index] &= home.setdefault(index, segment) == segment and not op.guard
            last_use[index] = position
    for index, position in last_use.items():
        if transient[index]:
            ops[position].last_reads += (index,)
    return transient


def parameters_stored_through(ops: list[Decoded]) -> set[int]:
    """Return the addresses of the parameters from which some global store's address derives."""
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

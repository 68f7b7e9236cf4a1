"""Reorders neighbouring maps so that they share loops and launches, as `maps/group.py` describes.

Maps on one grid share a loop if they have a tensor in common. Small maps share a launch, which
would otherwise cost more than they do. So do updates of state, as in an optimizer.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from iree.compiler import ir

from stridewise.core.sizes import is_static
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.terms import walk
from stridewise.passes.kernels.maps.group import Bound, MapGroup
from stridewise.passes.kernels.maps.op import MapOp
from stridewise.passes.kernels.maps.problem import Map, Strided, parts_of_put
from stridewise.passes.kernels.op import KERNEL_OPS
from stridewise.passes.transforms.lower_moves import changed_operand
from stridewise.passes.transforms.update_in_place import UPDATE

_MOST_ELEMENTS = 2**15


class _Access(NamedTuple):
    memory: ir.Value
    # It is None where the data decides the place.
    strided: Strided | None


class _Member(NamedTuple):
    op: ir.Operation
    problem: Map
    # One for each operand, and the last for the result.
    accesses: list[_Access]


@dataclass(eq=False)
class _Run:
    members: list[_Member]
    # The earlier runs that have to be complete before it.
    after: set["_Run"] = field(default_factory=set)
    # Whether a later run has to follow it, so that it cannot move down to join another.
    is_pinned: bool = False

    @property
    def is_small(self) -> bool:
        return _is_small(self.members[0].problem)

    @property
    def updates(self) -> bool:
        return any(UPDATE in member.op.attributes for member in self.members)

    def key(self, member: _Member, number: int) -> Hashable:
        """Return what is equal for the accesses that can go through one binding."""
        access = member.accesses[number]
        return id(self), (id(member), number) if access.strided is None else access

    @property
    def bindings(self) -> int:
        return len({self.key(each, n) for each in self.members for n in range(len(each.accesses))})


class SharedLaunch(NamedTuple):
    """Maps that launch together: their group, its operands, and the op for each of its results."""

    group: MapGroup
    # Each operand is named by an op and a position, since lowering replaces the values.
    uses: list[tuple[ir.Operation, int]]
    ops: list[ir.Operation]

    @property
    def operands(self) -> list[ir.Value]:
        """The tensors that the launch only reads, and then those that it updates."""
        return [op.operands[position] for op, position in self.uses]


def launch_groups(
    ops: Sequence[ir.Operation], computed: Set[ir.Value], most_bindings: int
) -> list[ir.Operation | SharedLaunch]:
    """Return the launches for kernel ops that are given in order, and put the ops in that order.

    Only maps in `computed` take part. Small ones that read nothing but arguments, such as a batch
    norm's scale and shift, go first of all.
    """
    members = {
        op.result: _member(op)
        for op in ops
        if torch_ir.name_of(op) == MapOp.name and op.result in computed
    }
    early = {result: member.op for result, member in members.items() if _is_early(member)}
    others = [op for op in ops if op.results[0] not in early]
    for op in early.values() if others else ():
        torch_ir.hoist([op.result], others[0])
    found: list[ir.Operation | SharedLaunch] = []
    in_order = [*early.values(), *others]
    for are_maps, stretch in itertools.groupby(in_order, lambda op: op.results[0] in members):
        if not are_maps:
            found += stretch
            continue
        own = [members[op.result] for op in stretch]
        launches = _packed(_runs(own, most_bindings), most_bindings)
        _reorder([each.op for runs in launches for run in runs for each in run.members])
        found += map(_launch, launches)
    return found


def _member(op: ir.Operation) -> _Member:
    problem = MapOp.read(op).problem()
    fetched = {term.number for term in walk([problem.term]) if term.op == "fetch"}
    reads = [
        _Access(_memory(op.operands[n]), None if n in fetched else problem.accesses[n])
        for n in range(len(problem.operands))
    ]
    is_shifted = parts_of_put(problem.term)[1] is not None
    written = _Access(_memory(op.result), None if is_shifted else problem.target)
    return _Member(op, problem, [*reads, written])


def _memory(value: ir.Value) -> ir.Value:
    """Return the tensor that first had this one's memory, before any views and updates in place."""
    while op := torch_ir.producer(value := torch_ir.without_views(value), *KERNEL_OPS):
        if (base := changed_operand(op)) is None:
            break
        value = op.operands[base]
    return value


def _is_small(problem: Map) -> bool:
    return is_static(elements := math.prod(problem.shape)) and elements <= _MOST_ELEMENTS


def _is_early(member: _Member) -> bool:
    given = (isinstance(torch_ir.without_views(v).owner, ir.Block) for v in member.op.operands)
    return _is_small(member.problem) and changed_operand(member.op) is None and all(given)


def _runs(members: Sequence[_Member], most_bindings: int) -> list[_Run]:
    """Join neighbouring maps into runs, each of which takes the place of its last map."""
    runs: dict[_Run, None] = {}
    users: defaultdict[ir.Value, dict[_Run, None]] = defaultdict(dict)
    for member in members:
        run = _Run([member])
        for other in {each: None for access in member.accesses for each in users[access.memory]}:
            if other not in runs:
                continue
            joined = _Run(other.members + run.members, other.after | run.after)
            if not other.is_pinned and _can_share(other, run) and joined.bindings <= most_bindings:
                run = joined
                del runs[other]
            elif _conflicts(other, run):
                other.is_pinned = True
                run.after.add(other)
        runs[run] = None
        for access in (access for each in run.members for access in each.accesses):
            users[access.memory][run] = None
    return list(runs)


def _conflicts(first: _Run, second: _Run) -> list[tuple[_Access, _Access]]:
    """Return each write of either run with each access of the other to the same tensor."""
    return [
        (writer.accesses[-1], access)
        for pair in itertools.product(first.members, second.members)
        for writer, other in (pair, pair[::-1])
        for access in other.accesses
        if access.memory == writer.accesses[-1].memory
    ]


def _can_share(first: _Run, second: _Run) -> bool:
    """Return whether two runs on one grid have a whole tensor in common, at the same places."""
    shape, runs = first.members[0].problem.shape, (first, second)
    written = [{each.accesses[-1].memory for each in run.members} for run in runs]
    if shape != second.members[0].problem.shape or written[0] & written[1]:
        return False
    if not all(write.strided and write == other for write, other in _conflicts(first, second)):
        return False
    own, theirs = ({access for each in run.members for access in each.accesses} for run in runs)
    return any(access.strided == Strided.dense(shape) for access in own & theirs)


def _packed(runs: Sequence[_Run], most_bindings: int) -> list[list[_Run]]:
    """Put each run in the first launch that has room, and comes after all that it needs."""
    launches: list[list[_Run]] = []
    room: list[int] = []
    place: dict[_Run, int] = {}
    for run in runs:
        first, needed = max((place[each] + 1 for each in run.after), default=0), run.bindings
        fitting = (n for n in range(first, len(launches)) if needed <= room[n])
        place[run] = next((n for n in fitting if _go_together(launches[n][0], run)), len(launches))
        if place[run] == len(launches):
            launches.append([])
            room.append(most_bindings)
        launches[place[run]].append(run)
        room[place[run]] -= needed
    return launches


def _go_together(first: _Run, second: _Run) -> bool:
    return (first.is_small and second.is_small) or (first.updates and second.updates)


def _reorder(ops: Sequence[ir.Operation]) -> None:
    """Put neighbouring kernel ops in this order. The views and constants between them follow."""
    for op, before in reversed(list(itertools.pairwise(ops))):
        torch_ir.hoist([op.result], before)


def _launch(runs: Sequence[_Run]) -> ir.Operation | SharedLaunch:
    every = [(run, member) for run in runs for member in run.members]
    if len(every) == 1:
        return every[0][1].op
    every.sort(key=lambda each: changed_operand(each[1].op) is None)
    written = {run.key(each, len(each.accesses) - 1): each.op for run, each in every}
    read = {
        key: (each.op, n)
        for run, each in every
        for n in range(len(each.accesses) - 1)
        if (key := run.key(each, n)) not in written
    }
    slots = {key: slot for slot, key in enumerate((*read, *written))}

    def bound(run: _Run, each: _Member) -> Bound:
        return Bound(
            each.problem, tuple(slots[run.key(each, n)] for n in range(len(each.accesses)))
        )

    group = MapGroup(tuple(tuple(bound(run, each) for each in run.members) for run in runs))
    updated = [(op, base) for op in written.values() if (base := changed_operand(op)) is not None]
    return SharedLaunch(group, [*read.values(), *updated], list(written.values()))

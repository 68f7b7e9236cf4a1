"""A lowered graph as launches on buffers: which run at load, and where each tensor lies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from iree.compiler import ir

from stridewise.passes.artifact import Block, Dispatch
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.index import round_up
from stridewise.passes.ir.launch import numbers_of
from stridewise.passes.ir.locations import origin_of
from stridewise.passes.ir.modules import children
from stridewise.passes.signatures.spec import dense
from stridewise.sizes import example, is_fixed

_ALIASES = (
    "aten.view",
    "flow.tensor.reshape",
    "torch_c.to_builtin_tensor",
    "torch_c.from_builtin_tensor",
)
_NUMBERS = ("constant.", "tensor.dim", "builtin.unrealized", torch_ir.LIST, torch_ir.SIZE)


@dataclass(eq=False)
class Storage:
    """The memory of a tensor, and of those that are made from it in place."""

    nbytes: int
    # Its place among the entry point's buffers, or its key among the weights.
    argument: int | None = None
    weight: str | None = None
    # How many launches have written it.
    version: int = 0

    @property
    def is_own(self) -> bool:
        return self.argument is None and self.weight is None


@dataclass(frozen=True, eq=False)
class Step:
    dispatch: Dispatch
    storages: Sequence[Storage]
    numbers: tuple[int, ...]

    @property
    def written(self) -> Sequence[Storage]:
        return self.storages[-self.dispatch.written :]


@dataclass
class Plan:
    """`arguments` are the inputs and then the results, but for those with no elements."""

    arguments: list[Storage] = field(default_factory=list)
    loading: list[Step] = field(default_factory=list)
    call: list[Step] = field(default_factory=list)


class _LeftToIreeError(Exception):
    """The graph holds something that is no launch of ours."""


def plan_of(graph: ir.Operation, kernels: Mapping[str, Dispatch]) -> Plan | ir.Operation:
    """Or else the op that only IREE can lower."""
    reader = _Reader(graph, kernels)
    for op in children(graph):
        try:
            reader.visit(op)
        except _LeftToIreeError:
            return op
    return reader.plan()


class _Reader:
    def __init__(self, graph: ir.Operation, kernels: Mapping[str, Dispatch]) -> None:
        self._kernels, self._steps, self._arguments = kernels, list[Step](), list[Storage]()
        self._held: dict[ir.Value, tuple[Storage, int]] = {}
        for value in torch_ir.body_of(graph).arguments:
            self._held[value] = (storage := Storage(_nbytes(value))), 0
            self._pass(storage)

    def _pass(self, storage: Storage) -> None:
        if storage.nbytes:
            storage.argument = len(self._arguments)
            self._arguments.append(storage)

    def _storage(self, value: ir.Value) -> Storage:
        storage, version = self._held.get(value, (None, 0))
        if storage is None or storage.version != version:
            raise _LeftToIreeError
        return storage

    def visit(self, op: ir.Operation) -> None:
        name = torch_ir.name_of(op)
        if name in _ALIASES:
            self._held[op.result] = (storage := self._storage(op.operands[0])), storage.version
        elif name == "flow.dispatch":
            self._launch(op)
        elif name == torch_ir.WEIGHT:
            key = torch_ir.constant_of(op.operands[0])
            self._held[op.result] = Storage(_nbytes(op.result), weight=key), 0
        elif name == "tensor.empty":
            self._held[op.result] = Storage(0), 0
        elif name == "func.return":
            for value in op.operands:
                storage = self._storage(value)
                if _nbytes(value) and not storage.is_own:
                    raise _LeftToIreeError
                storage.nbytes = _nbytes(value)
                self._pass(storage)
        elif not name.startswith((*_NUMBERS, torch_ir.FLOAT, "arith.constant")):
            raise _LeftToIreeError

    def _launch(self, op: ir.Operation) -> None:
        dispatch = self._kernels.get(op.attributes["entry_points"][0].value[-1])
        if not dispatch or (numbers := numbers_of(op)) is None:
            raise _LeftToIreeError
        tensors = (v for v in op.operands if isinstance(v.type, ir.RankedTensorType))
        storages = list(map(self._storage, tensors))
        storages += [Storage(0) for _ in dispatch.operands[len(storages) :]]
        path, source = origin_of(op.location)
        step = Step(replace(dispatch, module=path, source=source), storages, numbers)
        specs = dispatch.operands[-dispatch.written :]
        for value, storage, spec in zip(op.results, step.written, specs):
            if not storage.is_own or storages.count(storage) > 1:
                raise _LeftToIreeError
            storage.nbytes, storage.version = spec.nbytes, storage.version + 1
            self._held[value] = storage, storage.version
        self._steps.append(step)

    def plan(self) -> Plan:
        """What touches nothing that varies from call to call runs at load."""
        varying, call, count = set(self._arguments), set[Step](), -1
        while count != len(call):
            count = len(call)
            for step in self._steps:
                if not (is_fixed(*step.numbers) and varying.isdisjoint(step.storages)):
                    varying.update(step.written)
                    call.add(step)
        parts = ([step for step in self._steps if (step in call) == side] for side in (False, True))
        return Plan(self._arguments, *parts)


def _nbytes(value: ir.Value) -> int:
    return dense("", *torch_ir.type_of(value)).nbytes


def arrange(
    steps: Sequence[Step], storages: set[Storage], alignment: int
) -> tuple[dict[Storage, int], tuple[Block, ...]]:
    """A block for each, and one for the end. Those that are never live together share space.

    The largest are placed first, at the example's sizes. The order found holds at any others.
    """
    lives: dict[Storage, tuple[int, int]] = {}
    for at, step in enumerate(steps):
        for storage in filter(storages.__contains__, step.storages):
            lives[storage] = lives.get(storage, (at, at))[0], at
    rooms = {storage: round_up(storage.nbytes, alignment) for storage in lives}
    starts: dict[Storage, int] = {}
    rivals: dict[Storage, list[Storage]] = {storage: [] for storage in lives}
    for storage in sorted(lives, key=lambda each: -example(rooms[each])):
        (first, last), start = lives[storage], 0
        live = [other for other in starts if lives[other][0] <= last and first <= lives[other][1]]
        for other in sorted(live, key=starts.__getitem__):
            if starts[other] < start + example(rooms[storage]):
                start = max(start, starts[other] + example(rooms[other]))
        for other in live:
            low, high = (other, storage) if starts[other] < start else (storage, other)
            rivals[high].append(low)
        starts[storage] = start
    numbers = {each: n for n, each in enumerate(sorted(starts, key=starts.__getitem__))}
    below = [sorted(map(numbers.__getitem__, rivals[each])) for each in numbers]
    nearest = _nearest([*below, list(range(len(numbers)))])
    return numbers, tuple(map(Block, [*map(rooms.__getitem__, numbers), 0], nearest))


def _nearest(below: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    """Without those that lie below another of the same list."""
    reaches: list[int] = []
    nearest = []
    for own in below:
        reach, kept = 0, []
        for other in reversed(own):
            if not reach >> other & 1:
                reach |= reaches[other] | 1 << other
                kept.append(other)
        reaches.append(reach)
        nearest.append(tuple(kept))
    return nearest

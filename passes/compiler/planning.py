"""Reads a lowered graph as a launch plan: which launches run at load, and where tensors lie."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from iree.compiler import ir

from stridewise.core.artifact import Dispatch, Guard, Interface, phase_symbols
from stridewise.core.plan import LaunchPlan, Role, Step, Storage
from stridewise.core.sizes import example, is_static, largest, may_be_empty, symbols_in
from stridewise.core.spec import dense
from stridewise.errors import UnsupportedError
from stridewise.passes.compiler.arena import arrange
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.launch import numbers_of
from stridewise.passes.ir.locations import origin_of
from stridewise.passes.ir.modules import children

_ALIASES = (
    "aten.view",
    "flow.tensor.reshape",
    "torch_c.to_builtin_tensor",
    "torch_c.from_builtin_tensor",
)
_NUMBERS = ("constant.", "tensor.dim", "builtin.unrealized", torch_ir.LIST, torch_ir.SIZE)
# A stage costs the host some tens of microseconds, which is little beside writing this much.
_STAGES, _LEAST_STAGE_BYTES = 8, 2**23


@dataclass(eq=False)
class _Buffer:
    """A storage while the graph is being read."""

    nbytes: int
    is_argument: bool = False
    weight: str | None = None
    # How many launches have written it.
    version: int = 0

    @property
    def room(self) -> int:
        """Its bytes, but at least one if a call may leave it empty: drivers bind nothing less."""
        return largest(self.nbytes, 1) if may_be_empty(self.nbytes) else self.nbytes

    @property
    def is_own(self) -> bool:
        """Whether the program allocates it, so that it is neither an argument nor a weight."""
        return not self.is_argument and self.weight is None


@dataclass(frozen=True, eq=False)
class _Launch:
    dispatch: Dispatch
    buffers: Sequence[_Buffer]
    constants: tuple[int, ...]
    # Whether it changes a tensor that exists already.
    is_in_place: bool

    @property
    def written(self) -> Sequence[_Buffer]:
        return self.buffers[-self.dispatch.written :]


class _NotALaunchError(Exception):
    """The graph holds something that is no launch of ours."""


def planner_for(
    graph: ir.Operation, kernels: Mapping[str, Dispatch], interface: Interface
) -> Planner | ir.Operation:
    """Return a planner that has read the graph, or the first op that no kernel of ours handles."""
    planner = Planner(graph, kernels, interface)
    for op in children(graph):
        try:
            planner.visit(op)
        except _NotALaunchError:
            return op
    return planner


class Planner:
    """Collects a graph's launches and their buffers, and makes a launch plan of them."""

    def __init__(
        self, graph: ir.Operation, kernels: Mapping[str, Dispatch], interface: Interface
    ) -> None:
        self._kernels, self._launches, self._arguments = kernels, list[_Launch](), list[_Buffer]()
        self._held: dict[ir.Value, tuple[_Buffer, int]] = {}
        for value in torch_ir.body_of(graph).arguments:
            self._held[value] = (buffer := _Buffer(_nbytes(value))), 0
            self._add_argument(buffer)
        self._interface = interface
        self._updated = [self._arguments[at] for at in interface.updates]
        # The state is bound after the call's own tensors.
        self._state = self._arguments[len(interface.inputs) :] if interface.state else []
        del self._arguments[len(self._arguments) - len(self._state) :]

    @property
    def kernels(self) -> dict[str, Dispatch]:
        """Each kernel that is launched, by name."""
        return {launch.dispatch.name: launch.dispatch for launch in self._launches}

    @property
    def guards(self) -> Iterator[Guard]:
        """The guards that no launch is skipped for an empty grid while it has a tensor to fill."""
        for launch in (each for each in self._launches if not each.is_in_place):
            nbytes = sum(buffer.nbytes for buffer in launch.written)
            for size in filter(may_be_empty, launch.dispatch.grid):
                message = f"{launch.dispatch.origin} takes no empty tensor"
                yield Guard(largest(size - 1, -nbytes), message)

    def plan(self, alignment: int) -> tuple[LaunchPlan, list[Dispatch]]:
        """Return the plan, and a description of each launch of a call."""
        loading, call = self._split()
        phases = self._phases(call)
        call.sort(key=phases.__getitem__)
        arena = _Buffer(0)
        bound = (buffer for launch in self._launches for buffer in launch.buffers)
        numbers = {b: n for n, b in enumerate(dict.fromkeys((*self._arguments, arena, *bound)))}

        def step(launch: _Launch) -> Step:
            name, storages = launch.dispatch.name, tuple(numbers[b] for b in launch.buffers)
            margins = self._margins(launch, phases[launch]) if launch in phases else ()
            return Step(name, launch.dispatch.grid, storages, launch.constants, margins)

        steps = tuple(map(step, call))
        made = {numbers[b]: b.room for launch in call for b in launch.written if b.is_own}
        uses = (each.storages for each in steps)
        block_of, blocks = arrange(uses, made, alignment, [phases[each] for each in call])

        def role(buffer: _Buffer) -> Role:
            if not buffer.is_own:
                return "argument" if buffer.is_argument else "weight"
            if buffer is arena:
                return "arena"
            return "intermediate" if numbers[buffer] in made else "constant"

        storages = (Storage(role(b), b.room, b.weight, block_of.get(n)) for b, n in numbers.items())
        plan = LaunchPlan(tuple(storages), tuple(map(step, loading)), steps, blocks)
        is_plain = not (self._updated or any(each.margins for each in steps))
        if self._interface.donated and is_plain:
            plan = replace(plan, cuts=tuple(self._cuts(call)))
        return plan, [launch.dispatch for launch in call]

    def _cuts(self, call: Sequence[_Launch]) -> Iterator[int]:
        """Yield the launches that start a stage, so that each allocates a share of the results."""
        pending = set(self._arguments[len(self._interface.inputs) :])
        share = max(sum(example(each.nbytes) for each in pending) // _STAGES, _LEAST_STAGE_BYTES)
        allocated = 0
        for at, launch in enumerate(call):
            nbytes = sum(example(each.nbytes) for each in launch.written if each in pending)
            pending.difference_update(launch.written)
            if allocated and nbytes and allocated + nbytes > share:
                yield at
                allocated = 0
            allocated += nbytes

    def _split(self) -> list[list[_Launch]]:
        """Return the launches that run at load, which touch nothing that varies, and the rest."""
        varying, call, count = set(self._arguments), set[_Launch](), -1
        while count != len(call):
            count = len(call)
            for launch in self._launches:
                if not (is_static(*launch.constants) and varying.isdisjoint(launch.buffers)):
                    varying.update(launch.written)
                    call.add(launch)
        return [[each for each in self._launches if (each in call) == s] for s in (False, True)]

    def _phases(self, call: Sequence[_Launch]) -> dict[_Launch, int]:
        """Return each launch's phase: the first that has its sizes and its tensors.

        Count n is written in phase n, and any other of the caller's tensors in the last.
        """
        interface, phases = self._interface, dict[_Launch, int]()
        if not interface.counts:
            return dict.fromkeys(call, 0)
        counts = self._arguments[len(interface.inputs) + len(interface.outputs) :]
        due = dict.fromkeys(self._arguments, len(interface.counts))
        due |= {buffer: phase for phase, buffer in enumerate(counts[: len(interface.counts)])}
        known = {symbol: phase + 1 for phase, symbol in enumerate(interface.counted)}
        written, used = dict[_Buffer, int](), dict[_Buffer, int]()
        for launch in call:
            waits = [known.get(symbol, 0) for symbol in symbols_in(launch.constants)]
            waits += [written.get(buffer, 0) for buffer in launch.buffers]
            waits += [max(used.get(b, 0), due.get(b, 0)) for b in launch.written]
            phases[launch] = phase = max(waits)
            if any(phase > due.get(buffer, phase) for buffer in launch.written):
                raise UnsupportedError(
                    "a size that depends on the data is computed from state that the call updates, "
                    "or in one kernel with a tensor of that size"
                )
            written |= dict.fromkeys(launch.written, phase)
            used |= {buffer: max(phase, used.get(buffer, 0)) for buffer in launch.buffers}
        return phases

    def _margins(self, launch: _Launch, phase: int) -> tuple[int, ...]:
        """Return the sizes that are negative where a launch is not to run."""
        work = *launch.dispatch.grid, sum(buffer.nbytes for buffer in launch.written)
        margins = [size - 1 for size in work if may_be_empty(size)]
        if ends := phase_symbols(len(self._interface.counts)):
            margins += [phase - ends[0].size, ends[1].size - phase]
        return tuple(margins)

    def _add_argument(self, buffer: _Buffer) -> None:
        # An empty tensor keeps its place in the call, and nothing binds it.
        buffer = buffer if buffer.nbytes else _Buffer(0)
        buffer.is_argument = True
        self._arguments.append(buffer)

    def _buffer(self, value: ir.Value) -> _Buffer:
        """Return the buffer that holds a value, or raise if a later launch has overwritten it."""
        buffer, version = self._held.get(value, (None, 0))
        if buffer is None or buffer.version != version:
            raise _NotALaunchError
        return buffer

    def visit(self, op: ir.Operation) -> None:
        """Record the graph's next op, or raise `_NotALaunchError` if a plan cannot express it."""
        name = torch_ir.name_of(op)
        if name in _ALIASES:
            self._held[op.result] = (buffer := self._buffer(op.operands[0])), buffer.version
        elif name == "flow.dispatch":
            self._launch(op)
        elif name == torch_ir.WEIGHT:
            key = torch_ir.constant_of(op.operands[0])
            self._held[op.result] = _Buffer(_nbytes(op.result), weight=key), 0
        elif name == "tensor.empty":
            self._held[op.result] = _Buffer(0), 0
        elif name == "func.return":
            self._return(list(op.operands))
        elif not name.startswith((*_NUMBERS, torch_ir.FLOAT, "arith.constant")):
            raise _NotALaunchError

    def _return(self, values: list[ir.Value]) -> None:
        first = len(self._interface.results)
        new_values = slice(first, first + len(self._updated))
        if list(map(self._buffer, values[new_values])) != self._updated:
            raise _NotALaunchError
        del values[new_values]
        for value in values:
            buffer = self._buffer(value)
            if _nbytes(value) and not buffer.is_own:
                raise _NotALaunchError
            buffer.nbytes = _nbytes(value)
            self._add_argument(buffer)
        self._arguments += self._state

    def _launch(self, op: ir.Operation) -> None:
        dispatch = self._kernels.get(op.attributes["entry_points"][0].value[-1])
        if not (dispatch and dispatch.grid) or (constants := numbers_of(op)) is None:
            raise _NotALaunchError
        tensors = (v for v in op.operands if isinstance(v.type, ir.RankedTensorType))
        buffers = list(map(self._buffer, tensors))
        is_in_place = len(buffers) == len(dispatch.operands)
        buffers += [_Buffer(0) for _ in dispatch.operands[len(buffers) :]]
        path, source = origin_of(op.location)
        launch = _Launch(
            replace(dispatch, module=path, source=source), buffers, tuple(constants), is_in_place
        )
        specs = dispatch.operands[-dispatch.written :]
        for value, buffer, spec in zip(op.results, launch.written, specs):
            if not (buffer.is_own or buffer in self._updated) or buffers.count(buffer) > 1:
                raise _NotALaunchError
            buffer.nbytes, buffer.version = spec.nbytes, buffer.version + 1
            self._held[value] = buffer, buffer.version
        self._launches.append(launch)


def _nbytes(value: ir.Value) -> int:
    return dense("", *torch_ir.type_of(value)).nbytes

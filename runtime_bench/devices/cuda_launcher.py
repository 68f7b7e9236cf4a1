"""Runs a plan on the caller's stream, and never waits. Needs neither torch nor IREE."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Sequence
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, Protocol

from stridewise.passes.artifact import Varying
from stridewise.runtime_bench.devices.cuda_driver import Driver
from stridewise.runtime_bench.devices.cuda_plan import (
    Copy,
    Fill,
    Launch,
    Place,
    Plan,
    Step,
    call_at,
    places_of,
)

_NON_BLOCKING, _CAPTURE_RELAXED = 1, 2
_MOST_GRAPHS, _MOST_SIZES = 16, 64


class Allocation(Protocol):
    def data_ptr(self) -> int: ...


class Launcher:
    """Each argument of each step is made once. A call only rewrites the addresses that moved."""

    def __init__(
        self, driver: Driver, plan: Plan, allocate: Callable[[int], Allocation], stream: int
    ) -> None:
        self._driver, self._stream, self._popped = driver, c_void_p(stream), byref(c_void_p())
        self._push, self._pop = map(driver.function, ("cuCtxPushCurrent", "cuCtxPopCurrent"))
        self._cells: defaultdict[int, dict[int, c_uint64]] = defaultdict(dict)
        self._addresses: dict[int, int] = {}
        self._graphs: dict[tuple[int, ...], c_void_p | None] = {}
        self._plan, self._sizes = plan, tuple[int, ...]()
        # The cells, addresses and steps of each set of sizes that has come lately.
        self._by_sizes: dict[tuple[int, ...], tuple[Any, Any, Any]] = {}
        self._capturing: c_void_p | None = None
        memory = {number: allocate(nbytes) for number, nbytes in plan.regions.items()}
        driver.call("cuCtxPushCurrent", driver.context)
        try:
            loading, self._steps = (list(map(self._prepared, s)) for s in (plan.loading, plan.call))
            for number, allocation in memory.items():
                self._move(number, allocation.data_ptr())
            self._issue(loading)
            driver.call("cuStreamSynchronize", self._stream)
        finally:
            self._pop(self._popped)
        read = {place.region for step in plan.call for place in places_of(step)}
        self.constants = [allocation for number, allocation in memory.items() if number in read]

    def resize(self, varying: Varying, sizes: tuple[int, ...]) -> None:
        if sizes == self._sizes:
            return
        if not (found := self._by_sizes.pop(sizes, None)):
            own = {number: self._addresses[number] for number in self._plan.regions}
            self._cells, self._addresses = defaultdict(dict), {}
            steps = list(map(self._prepared, call_at(self._plan, varying, sizes)))
            for number, address in own.items():
                self._move(number, address)
            found = self._cells, self._addresses, steps
            if len(self._by_sizes) >= _MOST_SIZES:
                del self._by_sizes[next(iter(self._by_sizes))]
        self._cells, self._addresses, self._steps = self._by_sizes[sizes] = found
        self._sizes = sizes

    def __call__(self, addresses: Sequence[int], stream: int, as_graph: bool = False) -> None:
        """The tensors' addresses, and then the arena's."""
        for number, address in enumerate(addresses):
            if address != self._addresses.get(number):
                self._move(number, address)
        self._stream.value = stream
        # This thread may have another card's context, or none yet.
        self._push(self._driver.context)
        try:
            if as_graph and (graph := self._graph_for((*addresses, *self._sizes))):
                self._driver.call("cuGraphLaunch", graph, self._stream)
            else:
                self._issue(self._steps)
        finally:
            self._pop(self._popped)

    def close(self) -> None:
        while self._graphs:
            self._forget_a_graph()

    def _issue(self, steps: Sequence[tuple[Any, tuple[Any, ...], str]]) -> None:
        for function, args, subject in steps:
            if status := function(*args):
                raise self._driver.error(subject, status)

    def _move(self, region: int, address: int) -> None:
        self._addresses[region] = address
        for offset, cell in self._cells[region].items():
            cell.value = address + offset

    def _cell(self, place: Place) -> c_uint64:
        return self._cells[place.region].setdefault(place.offset, c_uint64())

    def _prepared(self, step: Step) -> tuple[Any, tuple[Any, ...], str]:
        args: tuple[Any, ...]
        if isinstance(step, Launch):
            values = [
                self._cell(p) if isinstance(p, Place) else c_uint32(p) for p in step.parameters
            ]
            # Through `cast`, the array keeps alive what it points to.
            pointers = (ctypes.cast(ctypes.pointer(value), c_void_p) for value in values)
            kernel = self._driver.kernel(step.ptx, step.name, step.shared_bytes)
            args = kernel, *step.grid, *step.block, step.shared_bytes, self._stream
            parameters = (c_void_p * len(values))(*pointers)
            return self._driver.function("cuLaunchKernel"), (*args, parameters, None), step.name
        if isinstance(step, Copy):
            name, args = "cuMemcpyAsync", (self._cell(step.source), c_size_t(step.nbytes))
        elif isinstance(step, Fill):
            name, args = (
                f"cuMemsetD{8 * step.width}Async",
                (c_uint32(step.value), c_size_t(step.count)),
            )
        else:
            name, args = "cuMemcpyHtoDAsync", (step.data, c_size_t(len(step.data)))
        return self._driver.function(name), (self._cell(step.to), *args, self._stream), name

    def _graph_for(self, addresses: tuple[int, ...]) -> c_void_p | None:
        """Once they have come twice. In a steady loop, torch's allocator repeats its addresses."""
        if addresses not in self._graphs:
            if len(self._graphs) >= _MOST_GRAPHS:
                self._forget_a_graph()
            self._graphs[addresses] = None
        elif not self._graphs[addresses]:
            self._graphs[addresses] = self._captured()
        return self._graphs[addresses]

    def _captured(self) -> c_void_p:
        """On a stream of its own, since the default one cannot be captured."""
        driver, wanted = self._driver, self._stream.value
        self._capturing = own = self._capturing or driver.made("cuStreamCreate", _NON_BLOCKING)
        driver.call("cuStreamBeginCapture", own, _CAPTURE_RELAXED)
        self._stream.value = own.value
        try:
            self._issue(self._steps)
        finally:
            self._stream.value = wanted
            driver.call("cuStreamEndCapture", own, byref(graph := c_void_p()))
        executable = driver.made("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        driver.call("cuGraphDestroy", graph)
        return executable

    def _forget_a_graph(self) -> None:
        if graph := self._graphs.pop(next(iter(self._graphs))):
            self._driver.call("cuGraphExecDestroy", graph)

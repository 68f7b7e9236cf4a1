"""Issues a launch plan on the caller's stream. A call never waits. Needs no torch."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p
from itertools import zip_longest
from typing import Any, Protocol

from stridewise.passes.artifact import Artifact, plain_symbol
from stridewise.passes.plan import CopyStep, KernelStep, Step, block_starts
from stridewise.passes.weights import Weights
from stridewise.runtime_bench.devices.cuda_driver import Driver
from stridewise.sizes import with_sizes

_NON_BLOCKING, _CAPTURE_RELAXED = 1, 2
_MOST_GRAPHS, _MOST_SIZES = 16, 64

# A function of the driver, its arguments, and what to call it if it fails.
_Command = tuple[Any, tuple[Any, ...], str]


class Allocation(Protocol):
    def data_ptr(self) -> int: ...


class _Commands:
    """Steps as calls of the driver. Each address is a cell, which `move` rewrites in place."""

    def __init__(self, launcher: "Launcher", steps: Sequence[Step], starts: Sequence[int]) -> None:
        self._launcher, self._starts = launcher, starts
        self._cells: defaultdict[int, dict[int, c_uint64]] = defaultdict(dict)
        self.addresses: dict[int, int] = {}
        self.commands = list(map(self._command, steps))
        # A cycle would keep the weights on the device until the collector runs.
        del self._launcher

    def move(self, storage: int, address: int) -> None:
        self.addresses[storage] = address
        for offset, cell in self._cells[storage].items():
            cell.value = address + offset

    def _cell(self, storage: int, offset: int) -> c_uint64:
        if (block := self._launcher.plan.storages[storage].block) is not None:
            storage, offset = self._launcher.arena, offset + self._starts[block]
        return self._cells[storage].setdefault(offset, c_uint64())

    def _command(self, step: Step) -> _Command:
        driver, stream = self._launcher.driver, self._launcher.stream
        cells = [
            self._cell(*each) for each in zip_longest(step.storages, step.offsets, fillvalue=0)
        ]
        args: tuple[Any, ...]
        if isinstance(step, KernelStep):
            name, code = "cuLaunchKernel", self._launcher.plan.kernels[step.kernel]
            values = [*cells, *map(c_uint32, step.constants)]
            # Through `cast`, the array keeps alive what it points to.
            pointers = (ctypes.cast(ctypes.pointer(value), c_void_p) for value in values)
            args = self._launcher.kernels[step.kernel], *step.grid, *code.block, code.shared_bytes
            parameters = (c_void_p * len(values))(*pointers)
            return driver.function(name), (*args, stream, parameters, None), step.kernel
        if isinstance(step, CopyStep):
            name, args = "cuMemcpyAsync", (c_size_t(step.nbytes),)
        else:
            name = f"cuMemsetD{8 * step.width}Async"
            args = c_uint32(step.pattern), c_size_t(step.count)
        return driver.function(name), (*cells, *args, stream), name


class Launcher:
    """A loaded plan. Each step's arguments are made once, and a call rewrites those that moved."""

    def __init__(
        self, driver: Driver, artifact: Artifact, allocate: Callable[[int], Allocation], stream: int
    ) -> None:
        """Load the kernels and the weights, run the plan's loading steps, and wait for them."""
        assert artifact.manifest.plan
        self.plan, self.driver, self.stream = artifact.manifest.plan, driver, c_void_p(stream)
        self.arena, self._popped = self.plan.arena, byref(c_void_p())
        self._push, self._pop = map(driver.function, ("cuCtxPushCurrent", "cuCtxPopCurrent"))
        self._graphs: dict[tuple[int, ...], c_void_p | None] = {}
        self._capturing: c_void_p | None = None
        # The commands for each set of sizes that has come lately.
        self._by_sizes: dict[tuple[int, ...], _Commands] = {}
        varying = artifact.manifest.varying
        self._symbols = [symbol.name for symbol in varying.interface.symbols] if varying else []
        with driver.current():
            self.kernels = {
                name: driver.kernel(
                    artifact.binary[code.start : code.stop], plain_symbol(name), code.shared_bytes
                )
                for name, code in self.plan.kernels.items()
            }
            self.resident = self._load(artifact.weights, allocate)
        self.resize(artifact.manifest.sizes)

    def _load(
        self, weights: Weights | None, allocate: Callable[[int], Allocation]
    ) -> Mapping[int, Allocation]:
        """Return what calls read. Any other storage lives from its first step to its last."""
        plan, stream, memory = self.plan, self.stream.value or 0, dict[int, Allocation]()
        last = {n: at for at, step in enumerate(plan.loading) for n in step.storages}
        last |= dict.fromkeys(plan.resident, len(plan.loading))

        def address_of(number: int) -> int:
            if number not in memory:
                memory[number] = allocate(plan.storages[number].nbytes)
                key, address = plan.storages[number].key, memory[number].data_ptr()
                for offset, source, nbytes in weights.chunks(key) if weights and key else ():
                    self.driver.upload(address + offset, source, nbytes, stream)
            return memory[number].data_ptr()

        for at, step in enumerate(plan.loading):
            once = _Commands(self, [step], ())
            for number in step.storages:
                once.move(number, address_of(number))
            self._issue(once.commands)
            # Not every allocator orders a free behind the stream's work.
            self.driver.synchronize(stream)
            for number in {n for n in step.storages if last[n] == at}:
                del memory[number]
        for number in plan.resident:
            address_of(number)
        self.driver.synchronize(stream)
        return memory

    def resize(self, sizes: tuple[int, ...]) -> None:
        """Set the dynamic sizes of the calls that follow."""
        if not (found := self._by_sizes.pop(sizes, None)):
            blocks, steps = self.plan.blocks, self.plan.call
            if sizes:
                blocks, steps = with_sizes((blocks, steps), dict(zip(self._symbols, sizes)))
            found = _Commands(self, steps, block_starts(blocks))
            for number, allocation in self.resident.items():
                found.move(number, allocation.data_ptr())
            if len(self._by_sizes) >= _MOST_SIZES:
                del self._by_sizes[next(iter(self._by_sizes))]
        self._call = self._by_sizes[sizes] = found
        self._sizes = sizes

    def __call__(self, addresses: Sequence[int], stream: int, as_graph: bool = False) -> None:
        """Queue one call. `addresses` are those of its tensors, and then the arena's."""
        call, known = self._call, self._call.addresses
        for number, address in enumerate(addresses):
            if address != known.get(number):
                call.move(number, address)
        self.stream.value = stream
        # As `Driver.current` does, without the microseconds of a context manager.
        self._push(self.driver.context)
        try:
            if as_graph and (graph := self._graph_for((*addresses, *self._sizes))):
                self.driver.call("cuGraphLaunch", graph, self.stream)
            else:
                self._issue(call.commands)
        finally:
            self._pop(self._popped)

    def close(self) -> None:
        while self._graphs:
            self._forget_a_graph()

    def _issue(self, commands: Sequence[_Command]) -> None:
        for function, args, subject in commands:
            if status := function(*args):
                raise self.driver.error(subject, status)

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
        driver, wanted = self.driver, self.stream.value
        self._capturing = own = self._capturing or driver.made("cuStreamCreate", _NON_BLOCKING)
        driver.call("cuStreamBeginCapture", own, _CAPTURE_RELAXED)
        self.stream.value = own.value
        try:
            self._issue(self._call.commands)
        finally:
            self.stream.value = wanted
            driver.call("cuStreamEndCapture", own, byref(graph := c_void_p()))
        executable = driver.made("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        driver.call("cuGraphDestroy", graph)
        return executable

    def _forget_a_graph(self) -> None:
        if graph := self._graphs.pop(next(iter(self._graphs))):
            self.driver.call("cuGraphExecDestroy", graph)

"""Issues a launch plan on the caller's stream. A call never waits. Needs no torch."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_uint32, c_uint64, c_void_p
from itertools import chain, compress
from typing import Any, Protocol

from stridewise.core.artifact import Artifact, plain_symbol
from stridewise.core.plan import ArenaBlock, Step, block_starts
from stridewise.core.sizes import evaluator, is_static
from stridewise.core.weights import Weights
from stridewise.runtime_bench.devices.cuda.nvtx import with_ranges
from stridewise.runtime_bench.devices.cuda_driver import (
    PROGRAMMATIC_STREAM_SERIALIZATION,
    Driver,
    LaunchAttribute,
    LaunchConfig,
)

_NON_BLOCKING, _CAPTURE_RELAXED = 1, 2
_MOST_GRAPHS = 16

_WAIT = b"griddepcontrol.wait"
_DEPENDENT = LaunchAttribute(PROGRAMMATIC_STREAM_SERIALIZATION, (c_uint64 * 8)(1))

# The arguments of `cuLaunchKernelEx` or of `cuLaunchKernel`, and the kernel's name.
_Command = tuple[tuple[Any, ...], str]


class Allocation(Protocol):
    """A block of device memory, such as a torch tensor."""

    def data_ptr(self) -> int:
        """Return the device address."""


class _Launches:
    """The prebuilt `cuLaunchKernel` arguments of some steps.

    Each address and dynamic size is a *cell*: a ctypes value that is rewritten in place.
    """

    def __init__(self, launcher: "Launcher", steps: Sequence[Step]) -> None:
        self._launcher, self._arena, plan = launcher, launcher.arena, launcher.plan
        # Each storage has one cell, under None. The arena has one for each of its blocks.
        self._cells: defaultdict[int, dict[int | None, c_uint64]] = defaultdict(dict)
        self._sizes: defaultdict[int, c_uint32] = defaultdict(c_uint32)
        self._starts: Sequence[int] = ()
        # For dependent launches, each step's configuration and the cells of its grid.
        self.configs: list[tuple[LaunchConfig, list[c_uint32]]] = []
        self.addresses: dict[int, int] = {}
        self.commands = self._all = list(map(self._command, steps))
        self._margins = [step.margins for step in steps]
        # A cycle would keep the weights on the device until the collector runs.
        del self._launcher
        self._below = [block.below for block in plan.blocks]
        self.dynamic = (
            *(block.nbytes for block in plan.blocks),
            *self._sizes,
            *chain(*self._margins),
        )

    def move(self, storage: int, address: int) -> None:
        self.addresses[storage] = address
        for block, cell in self._cells[storage].items():
            cell.value = address if block is None else address + self._starts[block]

    def resize(self, values: Sequence[int]) -> None:
        """Set the value of each of the sizes in `self.dynamic`."""
        self._starts = block_starts(map(ArenaBlock, values, self._below))
        self.addresses.pop(self._arena, None)
        for cell, value in zip(self._sizes.values(), values[len(self._below) :]):
            cell.value = value
        for config, grid in self.configs:
            config.grid[:] = grid
        if margins := values[len(self._below) + len(self._sizes) :]:
            left = iter(margins)
            runs = (min([next(left) for _ in own], default=0) >= 0 for own in self._margins)
            self.commands = list(compress(self._all, runs))

    def _cell(self, storage: int) -> c_uint64:
        block = self._launcher.plan.storages[storage].block
        return self._cells[storage if block is None else self._arena].setdefault(block, c_uint64())

    def _number(self, size: int) -> c_uint32:
        return c_uint32(size) if is_static(size) else self._sizes[size]

    def _command(self, step: Step) -> _Command:
        launcher, code = self._launcher, self._launcher.plan.kernels[step.kernel]
        values = [*map(self._cell, step.storages), *map(self._number, step.constants)]
        # Through `cast`, the array keeps alive what it points to.
        pointers = (ctypes.cast(ctypes.pointer(value), c_void_p) for value in values)
        grid, kernel = list(map(self._number, step.grid)), launcher.kernels[step.kernel]
        rest = (c_void_p * len(values))(*pointers), None
        if not launcher.overlaps:
            return (
                kernel,
                *grid,
                *code.block,
                code.shared_bytes,
                launcher.stream,
                *rest,
            ), step.kernel
        config = LaunchConfig(tuple(grid), tuple(code.block), code.shared_bytes, launcher.stream)
        # The first launch of a call may follow any work of the caller's.
        config.attributes, config.count = ctypes.pointer(_DEPENDENT), bool(self.configs)
        self.configs.append((config, grid))
        return (byref(config), kernel, *rest), step.kernel


class Launcher:
    """A loaded launch plan. Kernel arguments are built once, and a call rewrites what changed."""

    def __init__(
        self, driver: Driver, artifact: Artifact, allocate: Callable[[int], Allocation], stream: int
    ) -> None:
        """Load the kernels and the weights, run the plan's loading steps, and wait for them."""
        assert artifact.manifest.plan
        self.plan, self.driver, self.stream = artifact.manifest.plan, driver, c_void_p(stream)
        self.arena, self._popped = self.plan.arena, byref(c_void_p())
        self._push, self._pop = map(driver.function, ("cuCtxPushCurrent", "cuCtxPopCurrent"))
        self._graphs: dict[tuple[int, ...], c_void_p | None] = {}
        self._side_stream: c_void_p | None = None
        texts = {
            name: artifact.binary[code.start : code.stop]
            for name, code in self.plan.kernels.items()
        }
        # Whether each kernel waits for the one before it by itself, and so may be launched early.
        self.overlaps = len(self.plan.call) > 1 and all(_WAIT in text for text in texts.values())
        self._launch = driver.function("cuLaunchKernel" + "Ex" * self.overlaps)
        with driver.current():
            self.kernels = {
                name: driver.kernel(self._safe(texts[name]), plain_symbol(name), code.shared_bytes)
                for name, code in self.plan.kernels.items()
            }
            self.resident = self._load(artifact.weights, allocate)
        self._call = _Launches(self, self.plan.call)
        launches = zip(self._call.commands, artifact.manifest.dispatches)
        labels = {id(args[-2]): each.module or name for (args, name), each in launches}
        self._launch = with_ranges(self._launch, labels)
        for number, allocation in self.resident.items():
            self._call.move(number, allocation.data_ptr())
        dynamic = artifact.manifest.dynamic
        self._evaluate = evaluator(self._call.dynamic, dynamic.interface.symbols if dynamic else ())
        self._sizes = artifact.manifest.sizes
        self._call.resize(self._evaluate(self._sizes))

    def _safe(self, ptx: bytes) -> bytes:
        """Return PTX in which no load is declared read-only if launches overlap.

        The assembler may move such a load above the wait, where its data is not yet written.
        """
        return ptx.replace(b"ld.global.nc", b"ld.global") if self.overlaps else ptx

    def _load(
        self, weights: Weights | None, allocate: Callable[[int], Allocation]
    ) -> Mapping[int, Allocation]:
        """Upload the weights, run the loading steps, and return the storages that calls read.

        Any other storage lives only from its first step to its last.
        """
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
            once = _Launches(self, [step])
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
        if sizes != self._sizes:
            self._call.resize(self._evaluate(sizes))
            self._sizes = sizes

    def __call__(self, addresses: Sequence[int], stream: int, as_graph: bool = False) -> None:
        """Queue one call. `addresses` are those of its tensors, and then the arena's."""
        call, known = self._call, self._call.addresses
        for number, address in enumerate(addresses):
            if address != known.get(number):
                call.move(number, address)
        if stream != (self.stream.value or 0):
            self._use_stream(stream)
        # As `Driver.current` does, without the microseconds of a context manager.
        self._push(self.driver.context)
        try:
            if as_graph and (graph := self._graph_for((*addresses, *self._sizes))):
                self.driver.call("cuGraphLaunch", graph, self.stream)
            else:
                self._issue(call.commands)
        finally:
            self._pop(self._popped)

    def issue_some(self, steps: slice, addresses: Mapping[int, int], stream: int) -> None:
        """Queue some of a call's steps, given the addresses of the storages that they use."""
        for number, address in addresses.items() - self._call.addresses.items():
            self._call.move(number, address)
        if stream != (self.stream.value or 0):
            self._use_stream(stream)
        with self.driver.current():
            self._issue(self._call.commands[steps])

    def close(self) -> None:
        """Destroy the cached CUDA graphs."""
        while self._graphs:
            self._evict_oldest_graph()

    def _use_stream(self, stream: int | None) -> None:
        self.stream.value = stream
        for config, _ in self._call.configs:
            config.stream = stream

    def _issue(self, commands: Sequence[_Command]) -> None:
        launch = self._launch
        for args, subject in commands:
            if status := launch(*args):
                raise self.driver.error(subject, status)

    def _graph_for(self, addresses: tuple[int, ...]) -> c_void_p | None:
        """Return a CUDA graph for these addresses and sizes, or None the first time they occur.

        In a steady loop, torch's allocator repeats its addresses.
        """
        if addresses not in self._graphs:
            if len(self._graphs) >= _MOST_GRAPHS:
                self._evict_oldest_graph()
            self._graphs[addresses] = None
        elif not self._graphs[addresses]:
            self._graphs[addresses] = self._captured()
        return self._graphs[addresses]

    def _captured(self) -> c_void_p:
        """Capture a call as a graph, on a private stream: the default one cannot be captured."""
        driver, wanted = self.driver, self.stream.value
        self._side_stream = own = self._side_stream or driver.made("cuStreamCreate", _NON_BLOCKING)
        driver.call("cuStreamBeginCapture", own, _CAPTURE_RELAXED)
        self._use_stream(own.value)
        try:
            self._issue(self._call.commands)
        finally:
            self._use_stream(wanted)
            driver.call("cuStreamEndCapture", own, byref(graph := c_void_p()))
        executable = driver.made("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        driver.call("cuGraphDestroy", graph)
        return executable

    def _evict_oldest_graph(self) -> None:
        if graph := self._graphs.pop(next(iter(self._graphs))):
            self.driver.call("cuGraphExecDestroy", graph)

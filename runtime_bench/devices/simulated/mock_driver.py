"""Implements the CUDA driver functions that we and IREE call, as callbacks on a simulated GPU."""

import ctypes
import itertools
from collections import Counter, deque
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import partial
from typing import Any

from stridewise.errors import SimulationError
from stridewise.runtime_bench.devices.cuda_driver import (
    CAPABILITY_MAJOR,
    CAPABILITY_MINOR,
    MAX_DYNAMIC_SHARED_SIZE,
    MAX_SHARED_MEMORY_OPTIN,
    OUT_OF_MEMORY,
    PROGRAMMATIC_STREAM_SERIALIZATION,
    Driver,
    LaunchConfig,
)
from stridewise.runtime_bench.devices.simulated.simulated_gpu import (
    LoadedKernel,
    SimulatedGpu,
    host_bytes,
)

_SUCCESS, _UNKNOWN = 0, 999
_ERROR_NAMES = {OUT_OF_MEMORY: b"CUDA_ERROR_OUT_OF_MEMORY", _UNKNOWN: b"CUDA_ERROR_UNKNOWN"}
_MAX_BLOCK_DIM_X, _CONCURRENT_MANAGED_ACCESS = 2, 89
_BLOCK_LIMITS = (1024, 1024, 64)

_ADDRESS = _STREAM = c_uint64
_OUT = POINTER(c_uint64)
_CREATING = ("cuDevicePrimaryCtxRetain", "cuStreamCreate", "cuEventCreate")
_WITHOUT_EFFECT = (
    *("cuInit", "cuCtxSetCurrent", "cuDevicePrimaryCtxRelease", "cuMemPrefetchAsync"),
    *("cuStreamDestroy", "cuStreamWaitEvent", "cuDeviceGetUuid"),
    *("cuCtxPushCurrent", "cuCtxPopCurrent"),
    *("cuEventDestroy", "cuEventQuery", "cuEventRecord", "cuEventSynchronize"),
)

Work = Callable[[], None]


class MockDriver:
    """A mock of the CUDA driver.

    Work runs at once, unless its stream is being captured or came from `held_stream`.
    """

    def __init__(self, gpu: SimulatedGpu) -> None:
        self.gpu = gpu
        self.calls = Counter[str]()
        # The work that waits on each held stream, that each stream is capturing, and of each graph.
        self.held: dict[int, deque[Work]] = {}
        self.capturing: dict[int, list[Work]] = {}
        self._graphs: dict[int, list[Work]] = {}
        self._fault: BaseException | None = None
        self._handles = itertools.count(1)
        self._modules: dict[int, tuple[str, list[int]]] = {}
        self._functions: dict[int, LoadedKernel] = {}
        self._callbacks: dict[str, Any] = {}
        self._define_device()
        self._define_memory()
        self._define_kernels()
        self._define_graphs()
        self.look_up = self._address_of("cuGetProcAddress")

    def driver(self) -> Driver:
        """Return a `Driver` that calls this mock, and keeps it alive."""
        return Driver(self.look_up, 0, owner=self)

    def held_stream(self) -> int:
        """Return a new stream, whose work waits until it is synchronized."""
        self.held[stream := next(self._handles)] = deque()
        return stream

    def synchronize(self, *streams: int) -> None:
        """Run the work that waits on these streams, interleaved as it might be on a GPU."""
        queues = [self.held[stream] for stream in streams if stream in self.held]
        while queues := list(filter(None, queues)):
            for waiting in queues:
                self._do(waiting.popleft())

    def raise_any_fault(self) -> None:
        """Raise and clear the first exception that a callback or queued work ran into, if any."""
        fault, self._fault = self._fault, None
        if fault:
            raise fault

    def _define(self, name: str, action: Callable[..., object], *types: Any) -> None:
        """Define a driver function. `types` covers the leading parameters that `action` takes."""

        def call(*arguments: Any) -> int:
            self.calls[name] += 1
            try:
                action(*arguments)
            except BaseException as error:  # It cannot travel through C's frames, nor can Ctrl-C.
                self._fault = self._fault or error
                return OUT_OF_MEMORY if isinstance(error, MemoryError) else _UNKNOWN
            return _SUCCESS

        self._callbacks[name] = ctypes.CFUNCTYPE(c_int, *types)(call)

    def _define_queued(self, name: str, work: Callable[..., None], *types: Any) -> None:
        """Define a function whose last parameter, after those of `types`, is a stream."""

        def queue(*arguments: int) -> None:
            self._queue(arguments[-1], partial(work, *arguments[:-1]))

        self._define(name, queue, *types, _STREAM)

    def _queue(self, stream: int, work: Work) -> None:
        if (later := self.capturing.get(stream, self.held.get(stream))) is not None:
            later.append(work)
        else:
            self._do(work)

    def _do(self, work: Work) -> None:
        """Run queued work, or drop it if an earlier fault is pending.

        A fault is stored and hidden from IREE, whose queue would never work again.
        """
        try:
            if not self._fault:
                work()
        except BaseException as error:
            self._fault = error

    def _address_of(self, name: str) -> int:
        if name not in self._callbacks:
            self._define(name, partial(_refuse, name))
        return ctypes.cast(self._callbacks[name], c_void_p).value or 0

    def _define_getter(self, name: str, value: Callable[..., int], kind: Any, *types: Any) -> None:
        """Define a function that writes its result through its first parameter."""
        self._define(name, lambda out, *rest: _put(out, value(*rest)), POINTER(kind), *types)

    def _define_device(self) -> None:
        def look_up(name: bytes, out: Any) -> None:
            out[0] = self._address_of(name.decode())

        def describe(code: int, out: Any) -> None:
            out[0] = _ERROR_NAMES[code]

        self._define("cuGetProcAddress", look_up, c_char_p, _OUT)
        for name in "cuGetErrorName", "cuGetErrorString":
            self._define(name, describe, c_int, POINTER(c_char_p))
        for name in _WITHOUT_EFFECT:
            self._define(name, lambda: None)
        for name in _CREATING:
            self._define_getter(name, lambda: next(self._handles), c_uint64)
        self._define_getter("cuDeviceGetCount", lambda: 1, c_int)
        self._define_getter("cuDeviceGet", lambda: 0, c_int)
        self._define_getter("cuDeviceGetName", lambda: 0, ctypes.c_uint8)
        self._define_getter("cuDeviceGetAttribute", self._attribute, c_int, c_int)

    def _attribute(self, number: int) -> int:
        """Return a device attribute.

        It is 0 for features that this GPU lacks, like memory pools.
        """
        known, target = dict(enumerate(_BLOCK_LIMITS, _MAX_BLOCK_DIM_X)), self.gpu.target
        known[_CONCURRENT_MANAGED_ACCESS] = 1
        known[MAX_SHARED_MEMORY_OPTIN] = target.shared_memory_bytes
        known[CAPABILITY_MAJOR], known[CAPABILITY_MINOR] = divmod(int(target.arch[3:]), 10)
        return known.get(number, 0)

    def _define_memory(self) -> None:
        gpu, memory = self.gpu, self.gpu.memory

        def upload(to: int, source: int, nbytes: int, stream: int) -> None:
            # Pageable memory is read before the call returns. A graph reads it at each launch.
            data = host_bytes(source, nbytes)
            is_staged = stream in self.held and stream not in self.capturing
            self._queue(stream, partial(gpu.upload, to, data.copy() if is_staged else data))

        def download(to: int, source: int, nbytes: int) -> None:
            gpu.download(host_bytes(to, nbytes), source)

        for name in "cuMemAlloc", "cuMemAllocManaged", "cuMemHostAlloc":
            self._define_getter(name, memory.allocate, _ADDRESS, c_size_t)
        self._define("cuMemHostRegister", memory.register, _ADDRESS, c_size_t)
        for name in "cuMemFree", "cuMemFreeHost", "cuMemHostUnregister":
            self._define(name, memory.free, _ADDRESS)
        self._define_getter("cuMemHostGetDevicePointer", int, _ADDRESS, _ADDRESS)
        self._define("cuMemcpyHtoDAsync", upload, _ADDRESS, _ADDRESS, c_size_t, _STREAM)
        self._define_queued("cuMemcpyDtoHAsync", download, _ADDRESS, _ADDRESS, c_size_t)
        self._define_queued("cuMemcpyAsync", gpu.copy, _ADDRESS, _ADDRESS, c_size_t)
        for kind in ctypes.c_uint8, ctypes.c_uint16, ctypes.c_uint32:
            width = ctypes.sizeof(kind)
            name = f"cuMemsetD{8 * width}Async"
            self._define_queued(name, partial(gpu.fill, width), _ADDRESS, kind, c_size_t)

    def _define_kernels(self) -> None:
        self._define_getter("cuModuleLoadDataEx", self._load, c_uint64, c_char_p)
        self._define("cuModuleUnload", self._unload, c_uint64)
        self._define_getter("cuModuleGetFunction", self._function, c_uint64, c_uint64, c_char_p)
        self._define("cuFuncSetAttribute", self._set_attribute, c_uint64, c_int, c_int)
        self._define("cuLaunchKernel", self._launch, c_uint64, *[c_uint] * 7, _STREAM, _OUT)
        self._define(
            "cuLaunchKernelEx", self._launch_as_configured, POINTER(LaunchConfig), c_uint64, _OUT
        )
        self._define("cuStreamSynchronize", self.synchronize, _STREAM)

    def _define_graphs(self) -> None:
        def end(stream: int, out: Any) -> None:
            out[0] = next(self._handles)
            self._graphs[out[0]] = self.capturing.pop(stream)

        def instantiate(graph: int) -> int:
            self._graphs[handle := next(self._handles)] = self._graphs[graph]
            return handle

        def launch(graph: int, stream: int) -> None:
            for work in self._graphs[graph]:
                self._queue(stream, work)

        self._define("cuStreamBeginCapture", lambda s: self.capturing.update({s: []}), _STREAM)
        self._define("cuStreamEndCapture", end, _STREAM, _OUT)
        self._define_getter("cuGraphInstantiateWithFlags", instantiate, c_uint64, c_uint64)
        self._define("cuGraphLaunch", launch, c_uint64, _STREAM)
        for name in "cuGraphDestroy", "cuGraphExecDestroy":
            self._define(name, self._graphs.pop, c_uint64)

    def _load(self, image: bytes) -> int:
        self.gpu.check_module(ptx := image.decode())
        self._modules[handle := next(self._handles)] = ptx, []
        return handle

    def _unload(self, module: int) -> None:
        for handle in self._modules.pop(module)[1]:
            del self._functions[handle]

    def _function(self, module: int, name: bytes) -> int:
        ptx, own = self._modules[module]
        handle = next(self._handles)
        self._functions[handle] = self.gpu.function(ptx, name.decode())
        own.append(handle)
        return handle

    def _set_attribute(self, handle: int, attribute: int, value: int) -> None:
        if attribute != MAX_DYNAMIC_SHARED_SIZE:
            _refuse(f"function attribute {attribute}")
        self.gpu.allow_shared_memory(self._functions[handle], value)

    def _launch_as_configured(self, given: Any, handle: int, pointers: Any) -> None:
        config = given.contents
        attributes = {each.id: each.value[0] for each in config.attributes[: config.count]}
        is_early = bool(attributes.pop(PROGRAMMATIC_STREAM_SERIALIZATION, False))
        if attributes:
            _refuse(f"launch attribute {min(attributes)}")
        rest = config.shared_bytes, config.stream or 0, pointers
        self._launch(handle, *config.grid, *config.block, *rest, is_early=is_early)

    def _launch(self, handle: int, *rest: Any, is_early: bool = False) -> None:
        grid, block, (shared_bytes, stream, pointers) = rest[:3], rest[3:6], rest[6:]
        function = self._functions[handle]
        parameters = [
            (c_uint64 if bits == 64 else c_uint).from_address(pointers[position]).value
            for position, bits in enumerate(function.parameters)
        ]
        launch = partial(self.gpu.launch, function, grid, block, shared_bytes, parameters, is_early)
        self._queue(stream, launch)


def _put(out: Any, value: int) -> None:
    out[0] = value


def _refuse(what: str) -> None:
    raise SimulationError(f"the simulated GPU's driver has no {what}")

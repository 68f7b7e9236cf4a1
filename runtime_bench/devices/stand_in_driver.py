"""What we and IREE call of CUDA's driver, over a simulated card. Work is done at once."""

import ctypes
import itertools
from collections import Counter
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import partial
from typing import Any

from stridewise.errors import SimulationError
from stridewise.runtime_bench.devices.cuda_recording import Recorder
from stridewise.runtime_bench.devices.simulated_card import Card, Function

_SUCCESS, _OUT_OF_MEMORY, _UNKNOWN = 0, 2, 999
_ERROR_NAMES = {_OUT_OF_MEMORY: b"CUDA_ERROR_OUT_OF_MEMORY", _UNKNOWN: b"CUDA_ERROR_UNKNOWN"}
_MAX_BLOCK_DIM_X, _CONCURRENT_MANAGED_ACCESS, _MAX_SHARED_MEMORY_OPTIN = 2, 89, 97
_MAX_DYNAMIC_SHARED_SIZE = 8
_BLOCK_LIMITS = (1024, 1024, 64)

_ADDRESS, _OUT = c_uint64, POINTER(c_uint64)
_CREATING = ("cuDevicePrimaryCtxRetain", "cuStreamCreate", "cuEventCreate")
_WITHOUT_EFFECT = (
    *("cuInit", "cuCtxSetCurrent", "cuDevicePrimaryCtxRelease", "cuMemPrefetchAsync"),
    *("cuStreamDestroy", "cuStreamSynchronize", "cuStreamWaitEvent", "cuDeviceGetUuid"),
    *("cuCtxPushCurrent", "cuCtxPopCurrent"),
    *("cuEventDestroy", "cuEventQuery", "cuEventRecord", "cuEventSynchronize"),
)


class StandInDriver:
    def __init__(self, card: Card) -> None:
        self.card = card
        self.calls = Counter[str]()
        self.worker: Card | Recorder = card
        # The work that a stream is capturing, and that of each graph.
        self._captured: list[Callable[[], None]] | None = None
        self._graphs: dict[int, list[Callable[[], None]]] = {}
        self._fault: Exception | None = None
        self._handles = itertools.count(1)
        self._modules: dict[int, tuple[str, list[int]]] = {}
        self._functions: dict[int, Function] = {}
        self._callbacks: dict[str, Any] = {}
        self._define_device()
        self._define_memory()
        self._define_kernels()
        self._define_graphs()
        self.look_up = self._address_of("cuGetProcAddress")

    def raise_any_fault(self) -> None:
        fault, self._fault = self._fault, None
        if fault:
            raise fault

    def _define(self, name: str, action: Callable[..., object], *types: Any) -> None:
        """`types` are those of the leading parameters, as far as `action` needs them."""

        def call(*arguments: Any) -> int:
            self.calls[name] += 1
            try:
                action(*arguments)
            except Exception as error:  # It cannot travel through IREE's frames.
                self._fault = self._fault or error
                return _OUT_OF_MEMORY if isinstance(error, MemoryError) else _UNKNOWN
            return _SUCCESS

        self._callbacks[name] = ctypes.CFUNCTYPE(c_int, *types)(call)

    def _define_queued(self, name: str, work: Callable[..., Any], *types: Any) -> None:
        """`work` reads the arguments, and gives what is to be done."""
        self._define(name, lambda *arguments: self._queue(work(*arguments)), *types)

    def _queue(self, action: Callable[[], None]) -> None:
        """A fault is kept from IREE, whose queue would never work again. Later work is dropped."""
        try:
            if self._captured is not None:
                self._captured.append(action)
            elif not self._fault:
                action()
        except Exception as error:
            self._fault = error

    def _address_of(self, name: str) -> int:
        if name not in self._callbacks:
            self._define(name, partial(_refuse, name))
        return ctypes.cast(self._callbacks[name], c_void_p).value or 0

    def _define_giving(self, name: str, value: Callable[..., int], kind: Any, *types: Any) -> None:
        """For a function that writes its result through its first parameter."""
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
            self._define_giving(name, lambda: next(self._handles), c_uint64)
        self._define_giving("cuDeviceGetCount", lambda: 1, c_int)
        self._define_giving("cuDeviceGet", lambda: 0, c_int)
        self._define_giving("cuDeviceGetName", lambda: 0, ctypes.c_uint8)
        self._define_giving("cuDeviceGetAttribute", self._attribute, c_int, c_int)

    def _attribute(self, number: int) -> int:
        """Any other is a feature that this card lacks, such as memory pools."""
        known = dict(enumerate(_BLOCK_LIMITS, _MAX_BLOCK_DIM_X))
        known[_CONCURRENT_MANAGED_ACCESS] = 1
        known[_MAX_SHARED_MEMORY_OPTIN] = self.card.target.shared_memory_bytes
        return known.get(number, 0)

    def _define_memory(self) -> None:
        memory = self.card.memory

        def copy(*arguments: int) -> Callable[[], None]:
            return partial(self.worker.copy, *arguments)

        def upload(to: int, source: int, nbytes: int) -> Callable[[], None]:
            return partial(self.worker.upload, to, ctypes.string_at(source, nbytes))

        def fill(*arguments: int) -> Callable[[], None]:
            return partial(self.worker.fill, *arguments)

        self._define_giving("cuMemAlloc", memory.allocate, _ADDRESS, c_size_t)
        for name in "cuMemAllocManaged", "cuMemHostAlloc":
            self._define_giving(name, memory.allocate_shared, _ADDRESS, c_size_t)
        self._define("cuMemHostRegister", memory.register, _ADDRESS, c_size_t)
        for name in "cuMemFree", "cuMemFreeHost", "cuMemHostUnregister":
            self._define(name, memory.free, _ADDRESS)
        self._define_giving("cuMemHostGetDevicePointer", int, _ADDRESS, _ADDRESS)
        self._define_queued("cuMemcpyAsync", copy, _ADDRESS, _ADDRESS, c_size_t)
        self._define_queued("cuMemcpyHtoDAsync", upload, _ADDRESS, _ADDRESS, c_size_t)
        for kind in ctypes.c_uint8, ctypes.c_uint16, ctypes.c_uint32:
            width = ctypes.sizeof(kind)
            name = f"cuMemsetD{8 * width}Async"
            self._define_queued(name, partial(fill, width), _ADDRESS, kind, c_size_t)

    def _define_kernels(self) -> None:
        self._define_giving("cuModuleLoadDataEx", self._load, c_uint64, c_char_p)
        self._define("cuModuleUnload", self._unload, c_uint64)
        self._define_giving("cuModuleGetFunction", self._function, c_uint64, c_uint64, c_char_p)
        self._define("cuFuncSetAttribute", self._set_attribute, c_uint64, c_int, c_int)
        sizes = [c_uint] * 7
        self._define_queued("cuLaunchKernel", self._launch, c_uint64, *sizes, c_void_p, _OUT)

    def _define_graphs(self) -> None:
        def end(_: int, out: Any) -> None:
            out[0] = next(self._handles)
            self._graphs[out[0]], self._captured = self._captured or [], None

        def instantiate(graph: int) -> int:
            self._graphs[handle := next(self._handles)] = self._graphs[graph]
            return handle

        self._define("cuStreamBeginCapture", lambda: setattr(self, "_captured", []))
        self._define("cuStreamEndCapture", end, c_uint64, _OUT)
        self._define_giving("cuGraphInstantiateWithFlags", instantiate, c_uint64, c_uint64)
        self._define(
            "cuGraphLaunch", lambda graph: [*map(self._queue, self._graphs[graph])], c_uint64
        )
        for name in "cuGraphDestroy", "cuGraphExecDestroy":
            self._define(name, self._graphs.pop, c_uint64)

    def _load(self, image: bytes) -> int:
        self.card.check_module(ptx := image.decode())
        self._modules[handle := next(self._handles)] = ptx, []
        return handle

    def _unload(self, module: int) -> None:
        for handle in self._modules.pop(module)[1]:
            del self._functions[handle]

    def _function(self, module: int, name: bytes) -> int:
        ptx, own = self._modules[module]
        handle = next(self._handles)
        self._functions[handle] = self.card.function(ptx, name.decode())
        own.append(handle)
        return handle

    def _set_attribute(self, handle: int, attribute: int, value: int) -> None:
        if attribute != _MAX_DYNAMIC_SHARED_SIZE:
            _refuse(f"function attribute {attribute}")
        self.card.allow_shared_memory(self._functions[handle], value)

    def _launch(self, handle: int, *rest: Any) -> Callable[[], None]:
        grid, block, (shared_bytes, _, places) = rest[:3], rest[3:6], rest[6:]
        function = self._functions[handle]
        parameters = [
            (c_uint64 if bits == 64 else c_uint).from_address(places[position]).value
            for position, bits in enumerate(function.parameters)
        ]
        return partial(self.worker.launch, function, grid, block, shared_bytes, parameters)


def _put(out: Any, value: int) -> None:
    out[0] = value


def _refuse(what: str) -> None:
    raise SimulationError(f"the simulated card's driver has no {what}")

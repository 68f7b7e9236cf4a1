"""Runs IREE's runtime on the simulated GPU, for binaries that our launcher does not run.

IREE finds its driver by the name `libcuda.so`. So this takes a child process, where the mock can
neither hide a real driver nor be hidden by one. It needs no torch.
"""

import atexit
import ctypes
import itertools
import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import iree.runtime as rt
import numpy as np

from stridewise.core.artifact import ENTRY_POINT, Artifact, Manifest
from stridewise.errors import DeviceError, StridewiseError, TooLargeError
from stridewise.runtime_bench.devices import drivers
from stridewise.runtime_bench.devices.lifetime import keep_for_ever
from stridewise.runtime_bench.devices.session import Session
from stridewise.runtime_bench.devices.shim_library import load_shim
from stridewise.runtime_bench.devices.simulated import simulated_gpu
from stridewise.runtime_bench.devices.simulated.mock_driver import MockDriver
from stridewise.runtime_bench.devices.simulated.simulated_gpu import Bytes, SimulatedGpu
from stridewise.runtime_bench.profiles.counters import Counters
from stridewise.workers import Worker, WorkerLostError

_MANAGED = (
    int(rt.MemoryType.DEVICE_LOCAL) | int(rt.MemoryType.HOST_VISIBLE),
    int(rt.BufferUsage.DEFAULT) | int(rt.BufferUsage.MAPPING),
)
# IREE runs a module's initializer with the interpreter lock held, and would wait for ever for the
# launches that pack frozen weights. Under another name it is ours to call.
_INITIALIZER, _DEFERRED = "__init", "__late"


@dataclass(frozen=True)
class _Request:
    """One call, as it is sent to the child.

    `artifact` comes only with a session's first call, and `closed` lists the sessions that have
    ended.
    """

    session: int
    artifact: Artifact | None
    inputs: Sequence[bytes]
    output_bytes: Sequence[int]
    sizes: Sequence[int]
    state: Sequence[bytes]
    closed: Sequence[int] = ()


@dataclass(frozen=True)
class _Reply:
    # The updated inputs, the results and the state.
    written: Sequence[bytes]
    counters: Sequence[Counters | None]


class SimulatedIreeSession(Session):
    """A session that sends the bytes of host tensors to the child process."""

    _numbers = itertools.count()

    def __init__(self, artifact: Artifact) -> None:
        self._number, self._artifact = next(self._numbers), artifact.stripped()
        super().__init__(artifact.manifest, simulated_gpu.SIMULATED)
        self.counters = [None] * len(artifact.manifest.dispatches)

    def run(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        given = [ctypes.string_at(t.data_ptr(), t.nbytes) for t in inputs if t.numel()]
        wanted = [tensor for tensor in outputs if tensor.numel()]
        sizes, state = [t.nbytes for t in wanted], [each.array.tobytes() for each in self._state]
        updated = [inputs[at] for at in self.manifest.interface.updated if inputs[at].numel()]
        request = _Request(self._number, self._artifact, given, sizes, self.sizes, state)
        try:
            reply = _child.call(request)
        except (WorkerLostError, DeviceError) as error:
            raise DeviceError(
                f"{self.manifest.name} failed on {simulated_gpu.SIMULATED}: {error}"
            ) from None
        for tensor, result in zip((*updated, *wanted, *self._state), reply.written):
            ctypes.memmove(tensor.data_ptr(), result, len(result))
        self.counters = reply.counters

    def close(self) -> None:
        _child.closed.append(self._number)
        super().close()


class _Child:
    """The parent's handle on the one child that serves all sessions. A lost one is restarted."""

    def __init__(self) -> None:
        self.worker, self._lock = Worker(None), threading.Lock()
        self._loaded: set[int] = set()
        # A session may end in the collector, at any moment, so it only leaves a note.
        self.closed: deque[int] = deque()

    def call(self, request: _Request) -> _Reply:
        with self._lock:
            closed = [self.closed.popleft() for _ in range(len(self.closed))]
            self._loaded.difference_update(closed)
            artifact = None if request.session in self._loaded else request.artifact
            try:
                reply = self.worker.call(serve, replace(request, artifact=artifact, closed=closed))
            except BaseException:
                # After Ctrl-C its reply would be taken for the next call's.
                self.worker.stop()
                self._loaded.clear()
                raise
            if isinstance(reply, StridewiseError):
                raise reply
            self._loaded.add(request.session)
            return reply


def _leave_to_parent() -> None:
    global _child
    keep_for_ever(_child)
    _child = _Child()


_child = _Child()
os.register_at_fork(after_in_child=_leave_to_parent)
atexit.register(lambda: _child.worker.stop())


class _Server:
    """The child's side of the exchange. Its GPU takes the architecture of each binary it runs."""

    def __init__(self, first: Manifest) -> None:
        self._mock = MockDriver(SimulatedGpu(simulated_gpu.simulated_target(first.target)))
        load_shim("libcuda.so", "cuGetProcAddress", self._mock.look_up)
        self._device = drivers.open_device("cuda://0", keep_open=True).handle
        self._loaded: dict[int, tuple[Manifest, Any, Any]] = {}
        # Closing the device would wait for threads that need the interpreter.
        atexit.register(os._exit, 0)

    def serve(self, request: _Request) -> _Reply:
        for session in request.closed:
            self._loaded.pop(session, None)
        if artifact := request.artifact:
            with self._running(artifact.manifest):
                self._loaded[request.session] = artifact.manifest, *self._load(artifact)
        manifest, context, function = self._loaded[request.session]
        manifest = manifest.at(request.sizes) if manifest.dynamic else manifest
        # The buffers are new, so that no call finds the results of the one before.
        sizes = [*map(len, request.inputs), *request.output_bytes, *map(len, request.state)]
        sizes.append(max(manifest.arena_bytes, 1))
        with self._running(manifest) as gpu:
            rooms = list(map(simulated_gpu.readable_bytes, sizes))
            buffers = [self._device.allocator.allocate_buffer(*_MANAGED, room) for room in rooms]
            contents = list(map(_contents, buffers, rooms))
            given = [np.frombuffer(data, np.uint8) for data in request.inputs]
            state = [np.frombuffer(data, np.uint8) for data in request.state]
            for memory, data in *zip(contents, given), *zip(contents[-1 - len(state) :], state):
                memory[: data.size] = data
            arguments = drivers.call_arguments(buffers, request.sizes)
            context.invoke(function, arguments, rt.VmVariantList(len(buffers)))
        bound = [at for at, spec in enumerate(manifest.interface.inputs) if spec.nbytes]
        updated = [bound.index(at) for at in manifest.interface.updated if at in bound]
        given = [contents[n][: each.size] if n in updated else each for n, each in enumerate(given)]
        gpu.check_call(given, [(memory.ctypes.data, size) for memory, size in zip(contents, sizes)])
        found = [memory[:size].tobytes() for memory, size in zip(contents, sizes)]
        return _Reply(
            [*map(found.__getitem__, updated), *found[len(given) : -1]], gpu.counters_of(manifest)
        )

    @contextmanager
    def _running(self, manifest: Manifest) -> Iterator[SimulatedGpu]:
        self._mock.gpu.target = simulated_gpu.simulated_target(manifest.target)
        self._mock.gpu.begin_call(manifest)
        try:
            yield self._mock.gpu
        except (RuntimeError, ValueError, IndexError) as error:
            raise DeviceError(drivers.first_line(error)) from None
        finally:
            # It is the cause of whatever IREE went on to report.
            self._mock.raise_any_fault()

    def _load(self, artifact: Artifact) -> tuple[Any, Any]:
        renamed = artifact.binary.replace(_as_stored(_INITIALIZER), _as_stored(_DEFERRED))
        context, module = drivers.load(self._device, renamed, artifact.weights)
        if initializer := module.lookup_function(_DEFERRED):
            context.invoke(initializer, rt.VmVariantList(0), rt.VmVariantList(0))
        return context, module.lookup_function(ENTRY_POINT)


def _contents(buffer: Any, nbytes: int) -> Bytes:
    contents: Bytes = buffer.map().asarray((nbytes,), np.dtype("uint8"))
    return contents


def _as_stored(name: str) -> bytes:
    """Return a string as a flatbuffer holds it."""
    return len(name).to_bytes(4, "little") + name.encode() + b"\0"


_server: _Server | None = None


def serve(request: _Request) -> _Reply | StridewiseError:
    """Run one call, in the child."""
    global _server
    try:
        if not _server:
            assert request.artifact
            _server = _Server(request.artifact.manifest)
        return _server.serve(request)
    except MemoryError:
        return TooLargeError(simulated_gpu.OUT_OF_ROOM)
    except StridewiseError as error:
        return error.with_traceback(None)

"""IREE's CUDA driver over the stand-in, in a process of their own. It needs no torch.

There a binary is planned, for a real card too, and run on the simulated one.
"""

import atexit
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import iree.runtime as rt
import numpy as np

from stridewise.errors import DeviceError, SimulationError, StridewiseError, TooLargeError
from stridewise.passes.artifact import ENTRY_POINT, Manifest, plain_symbol
from stridewise.passes.targets import GpuTarget
from stridewise.passes.weights import Weights
from stridewise.runtime_bench.devices import drivers
from stridewise.runtime_bench.devices.cuda_driver import Driver
from stridewise.runtime_bench.devices.cuda_launcher import Launcher
from stridewise.runtime_bench.devices.cuda_plan import Plan
from stridewise.runtime_bench.devices.cuda_recording import Recorder
from stridewise.runtime_bench.devices.simulated_card import (
    POISON,
    Bytes,
    Card,
    Memory,
    readable_bytes,
)
from stridewise.runtime_bench.devices.stand_in_driver import StandInDriver
from stridewise.runtime_bench.devices.stand_in_library import load_stand_in
from stridewise.runtime_bench.profiles.counters import Counters

_MANAGED = (
    int(rt.MemoryType.DEVICE_LOCAL) | int(rt.MemoryType.HOST_VISIBLE),
    int(rt.BufferUsage.DEFAULT) | int(rt.BufferUsage.MAPPING),
)
# IREE runs a module's initializer with the interpreter lock held, and would wait for ever for the
# launches that pack frozen weights. Under another name it is ours to call.
_INITIALIZER, _DEFERRED = "__init", "__late"


@dataclass(frozen=True)
class Binary:
    module: bytes
    weights: Weights | None
    card: GpuTarget
    manifest: Manifest
    # The bytes of each tensor of a call, where a plan may stand for IREE's runtime.
    tensor_bytes: Sequence[int] | None


@dataclass(frozen=True)
class Request:
    """One call. `binary` comes with a session's first, and `closed` names those that have ended."""

    session: int
    binary: Binary | None
    closed: Sequence[int]
    inputs: Sequence[bytes]
    output_bytes: Sequence[int]
    sizes: Sequence[int]


@dataclass(frozen=True)
class Reply:
    outputs: Sequence[bytes]
    launches: Sequence[tuple[str, Counters]]


# Takes a call's buffers, their contents, and its sizes.
_Runner = Callable[[Sequence[Any], Sequence[Bytes], Sequence[int]], None]


class _Allocation:
    def __init__(self, memory: Memory, nbytes: int) -> None:
        self._address = memory.allocate(nbytes)
        weakref.finalize(self, memory.free, self._address)

    def data_ptr(self) -> int:
        return self._address


class _Host:
    def __init__(self, card: GpuTarget) -> None:
        self._driver = StandInDriver(Card(card))
        load_stand_in("libcuda.so", "cuGetProcAddress", self._driver.look_up)
        self._device = drivers.open_device("cuda://0", keep_open=True).handle
        self._loaded: dict[int, tuple[Binary, _Runner, int]] = {}
        # Closing the device would wait for threads that need the interpreter.
        atexit.register(os._exit, 0)

    def serve(self, request: Request) -> Reply:
        for session in request.closed:
            self._loaded.pop(session, None)
        if binary := request.binary:
            plan = self.plan(binary)
            with self._as_card_for(binary):
                runner = self._replaying(plan, binary) if plan else self._load(binary)
            self._loaded[request.session] = binary, runner, (plan or binary.manifest).arena_bytes
        binary, runner, arena_bytes = self._loaded[request.session]
        if binary.manifest.varying:
            binary = replace(binary, manifest=binary.manifest.at(request.sizes))
            arena_bytes = binary.manifest.arena_bytes
        with self._as_card_for(binary) as card:
            outputs = self._call(runner, request, arena_bytes)
        return Reply(outputs, card.launches)

    def plan(self, binary: Binary) -> Plan | None:
        if binary.tensor_bytes is None:
            return None
        sizes, allocator = (
            [*binary.tensor_bytes, max(binary.manifest.arena_bytes, 1)],
            self._device.allocator,
        )
        with self._as_card_for(binary) as card, ExitStack() as undo:
            undo.callback(setattr, card.memory, "poisons", True)
            undo.callback(setattr, self._driver, "worker", card)
            card.memory.poisons = False
            # Mapping them is the only way to learn their addresses.
            buffers = [allocator.allocate_buffer(*_MANAGED, size) for size in sizes if size]
            starts = (_contents(buffer, 1).ctypes.data for buffer in buffers)
            recorder = Recorder(card.memory, [next(starts) if size else None for size in sizes])
            self._driver.worker = recorder
            run = self._load(binary)
            run(buffers, (), binary.manifest.sizes)
            last_call = len(recorder.steps)
            run(buffers, (), binary.manifest.sizes)
        return recorder.plan(last_call, binary.manifest.arena_bytes)

    def _replaying(self, plan: Plan, binary: Binary) -> _Runner:
        allocate = partial(_Allocation, self._driver.card.memory)
        launcher = Launcher(Driver(self._driver.look_up, 0), plan, allocate, 0)

        def run(_: object, contents: Sequence[Bytes], sizes: Sequence[int]) -> None:
            if varying := binary.manifest.varying:
                launcher.resize(varying, tuple(sizes))
            starts = (memory.ctypes.data for memory in contents)
            launcher([next(starts) if size else 0 for size in (*(binary.tensor_bytes or ()), 1)], 0)

        return run

    @contextmanager
    def _as_card_for(self, binary: Binary) -> Iterator[Card]:
        card = self._driver.card
        card.target, card.extents, card.launches = binary.card, _extents(binary.manifest), []
        try:
            yield card
        except (RuntimeError, ValueError, IndexError) as error:
            raise DeviceError(drivers.first_line(error)) from None
        finally:
            # It is the cause of whatever IREE went on to report.
            self._driver.raise_any_fault()

    def _load(self, binary: Binary) -> _Runner:
        renamed = binary.module.replace(_as_stored(_INITIALIZER), _as_stored(_DEFERRED))
        context, module = drivers.load(self._device, renamed, binary.weights)
        if initializer := module.lookup_function(_DEFERRED):
            context.invoke(initializer, rt.VmVariantList(0), rt.VmVariantList(0))
        function = module.lookup_function(ENTRY_POINT)
        return lambda buffers, _, sizes: context.invoke(
            function, drivers.call_arguments(buffers, sizes), rt.VmVariantList(len(buffers))
        )

    def _call(self, runner: _Runner, request: Request, arena_bytes: int) -> list[bytes]:
        """Each call gets new buffers, so that none finds the results of the one before."""
        sizes = [*map(len, request.inputs), *request.output_bytes, max(arena_bytes, 1)]
        rooms = list(map(readable_bytes, sizes))
        buffers = [self._device.allocator.allocate_buffer(*_MANAGED, room) for room in rooms]
        contents = list(map(_contents, buffers, rooms))
        for memory, given in zip(contents, request.inputs):
            memory[: len(given)] = np.frombuffer(given, np.uint8)
        runner(buffers, contents, request.sizes)
        names = ", ".join(dict(self._driver.card.launches))
        if any((memory[size:] != POISON).any() for memory, size in zip(contents, sizes)):
            raise SimulationError(f"a tensor was written to past its end, by one of {names}")
        found = [memory[:size].tobytes() for memory, size in zip(contents, sizes)]
        for position, given in enumerate(request.inputs):
            if found[position] != given:
                raise SimulationError(f"input {position} was written to, by one of {names}")
        return found[len(request.inputs) : -1]


def _extents(manifest: Manifest) -> dict[str, list[int]]:
    """A kernel of ours binds its operands in order. IREE's own may bind them in any."""
    return {
        plain_symbol(dispatch.name): [
            *(readable_bytes(spec.nbytes) for spec in dispatch.operands[:-1]),
            dispatch.operands[-1].nbytes,
        ]
        for dispatch in manifest.dispatches
        if dispatch.operands and "_dispatch_" not in dispatch.name
    }


def _contents(buffer: Any, nbytes: int) -> Bytes:
    contents: Bytes = buffer.map().asarray((nbytes,), np.dtype("uint8"))
    return contents


def _as_stored(name: str) -> bytes:
    """A string in a flatbuffer."""
    return len(name).to_bytes(4, "little") + name.encode() + b"\0"


_host: _Host | None = None


def serve(request: Request | Binary) -> Reply | Plan | StridewiseError | None:
    """A binary by itself is only planned."""
    global _host
    try:
        if not _host:
            binary = request if isinstance(request, Binary) else request.binary
            assert binary
            _host = _Host(binary.card)
        return _host.plan(request) if isinstance(request, Binary) else _host.serve(request)
    except MemoryError:
        return TooLargeError("the simulated card ran out of host memory: use a smaller batch")
    except StridewiseError as error:
        return error.with_traceback(None)

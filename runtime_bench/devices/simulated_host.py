"""IREE's CUDA driver over the stand-in, in a process of their own. It needs no torch."""

import atexit
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import iree.runtime as rt
import numpy as np

from stridewise.errors import DeviceError, SimulationError, StridewiseError, TooLargeError
from stridewise.passes.artifact import ENTRY_POINT
from stridewise.passes.targets import GpuTarget
from stridewise.runtime_bench.devices import drivers
from stridewise.runtime_bench.devices.simulated_card import POISON, Bytes, Card, readable_bytes
from stridewise.runtime_bench.devices.stand_in_driver import StandInDriver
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
    card: GpuTarget
    arena_bytes: int
    extents: Mapping[str, Sequence[int]]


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


class _Host:
    def __init__(self, card: GpuTarget) -> None:
        self._driver = StandInDriver(Card(card))
        self._device = drivers.open_device("cuda://0", keep_open=True).handle
        self._loaded: dict[int, tuple[Binary, Any, Any]] = {}
        # Closing the device would wait for threads that need the interpreter.
        atexit.register(os._exit, 0)

    def serve(self, request: Request) -> Reply:
        for session in request.closed:
            self._loaded.pop(session, None)
        if binary := request.binary:
            with self._as_card_for(binary):
                self._loaded[request.session] = binary, *self._load(binary.module)
        binary, context, function = self._loaded[request.session]
        with self._as_card_for(binary) as card:
            outputs = self._call(context, function, request, binary.arena_bytes)
        return Reply(outputs, card.launches)

    @contextmanager
    def _as_card_for(self, binary: Binary) -> Iterator[Card]:
        card = self._driver.card
        card.target, card.extents, card.launches = binary.card, binary.extents, []
        try:
            yield card
        except (RuntimeError, ValueError, IndexError) as error:
            raise DeviceError(drivers.first_line(error)) from None
        finally:
            # It is the cause of whatever IREE went on to report.
            self._driver.raise_any_fault()

    def _load(self, binary: bytes) -> tuple[Any, Any]:
        instance = drivers.vm_instance()
        renamed = binary.replace(_as_stored(_INITIALIZER), _as_stored(_DEFERRED))
        module = rt.VmModule.copy_buffer(instance, renamed)
        context = rt.VmContext(instance, [rt.create_hal_module(instance, self._device), module])
        if initializer := module.lookup_function(_DEFERRED):
            context.invoke(initializer, rt.VmVariantList(0), rt.VmVariantList(0))
        return context, module.lookup_function(ENTRY_POINT)

    def _call(self, context: Any, function: Any, request: Request, arena_bytes: int) -> list[bytes]:
        """Each call gets new buffers, so that none finds the results of the one before."""
        sizes = [*map(len, request.inputs), *request.output_bytes, max(arena_bytes, 1)]
        rooms = list(map(readable_bytes, sizes))
        buffers = [self._device.allocator.allocate_buffer(*_MANAGED, room) for room in rooms]
        contents = list(map(_contents, buffers, rooms))
        for memory, given in zip(contents, request.inputs):
            memory[: len(given)] = np.frombuffer(given, np.uint8)
        arguments = drivers.call_arguments(buffers, request.sizes)
        context.invoke(function, arguments, rt.VmVariantList(len(buffers)))
        names = ", ".join(dict(self._driver.card.launches))
        if any((memory[size:] != POISON).any() for memory, size in zip(contents, sizes)):
            raise SimulationError(f"a tensor was written to past its end, by one of {names}")
        found = [memory[:size].tobytes() for memory, size in zip(contents, sizes)]
        for position, given in enumerate(request.inputs):
            if found[position] != given:
                raise SimulationError(f"input {position} was written to, by one of {names}")
        return found[len(request.inputs) : -1]


def _contents(buffer: Any, nbytes: int) -> Bytes:
    contents: Bytes = buffer.map().asarray((nbytes,), np.dtype("uint8"))
    return contents


def _as_stored(name: str) -> bytes:
    """A string in a flatbuffer."""
    return len(name).to_bytes(4, "little") + name.encode() + b"\0"


_host: _Host | None = None


def serve(request: Request) -> Reply | StridewiseError:
    global _host
    try:
        if not _host:
            assert request.binary
            _host = _Host(request.binary.card)
        return _host.serve(request)
    except MemoryError:
        return TooLargeError("the simulated card ran out of host memory: use a smaller batch")
    except StridewiseError as error:
        return error.with_traceback(None)

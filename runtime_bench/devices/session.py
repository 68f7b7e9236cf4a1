"""The base classes of sessions. A *session* is a compiled binary that is loaded on a device.

A session that works in host memory needs no torch. The *arena* is the one buffer that holds all of
a call's intermediate tensors.
"""

from __future__ import annotations

import functools
import threading
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import TYPE_CHECKING, Any, TypeVar

import iree.runtime as rt

from stridewise.core.artifact import ENTRY_POINT, Manifest
from stridewise.core.weights import Weights
from stridewise.errors import DeviceError, FileFormatError, OutOfRangeError, ZeroDivisorError
from stridewise.machine import require_memory
from stridewise.runtime_bench.devices import drivers
from stridewise.runtime_bench.devices.borrowing import borrow
from stridewise.runtime_bench.devices.host_memory import HostMemory
from stridewise.runtime_bench.devices.lifetime import open_sessions
from stridewise.runtime_bench.profiles.counters import Counters

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


class Session(ABC):
    """A loaded binary. It runs one call at a time, on tensors that already have its layouts."""

    # On a simulated device, the counters of each dispatch in the last call.
    counters: Sequence[Counters | None] = ()
    # There, each kernel's PTX by its symbol, with the counters of its first launch by each line.
    annotated: Mapping[str, str] | None = None
    # Whether calls that repeat may be launched as one graph, on a device that has them.
    uses_graphs = False
    # Whether a call only queues work on the caller's stream, so that a graph can capture it.
    is_capturable = False
    # Whether it takes and returns `DeviceTensor`s, as well as torch's own tensors.
    has_own_tensors = False
    # Whether it has `run_stage`.
    has_stages = False
    _abandoned = _closed = False

    def __init__(self, manifest: Manifest, uri: str) -> None:
        check_release(manifest.name, manifest.iree_version)
        self.manifest, self.uri = manifest, uri
        # With dynamic shapes, `resize` changes these between calls.
        self.sizes: Sequence[int] = manifest.sizes
        self.arena_bytes = manifest.arena_bytes
        self.lock = threading.RLock()
        # The device's memory for each tensor of `interface.state`, once `write_state` has run.
        self._state: list[Any] = []
        open_sessions.add(self)

    @functools.cached_property
    def torch_device(self) -> torch.device:
        """The torch device that the tensors passed to `run` must be on."""
        import torch

        return torch.device("cpu")

    @abstractmethod
    def run(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        """Compute `outputs`. The work may be asynchronous, but torch's next op sees the results."""

    def run_stage(self, number: int, tensors: Mapping[int, torch.Tensor]) -> None:
        """Run the next of the plan's stages on the tensors that it uses, by storage number."""
        raise NotImplementedError

    def write_state(self, values: Sequence[HostMemory]) -> None:
        """Set the tensors that the program keeps between calls. Their addresses never change."""
        with self.lock:
            self.require_open()
            self._state = self._state or [self._new_state(each.nbytes) for each in values]
            for storage, value in zip(self._state, values):
                self._transfer(storage, value, upload=True)

    def read_state(self) -> list[HostMemory]:
        """Return a copy of the tensors that the program keeps between calls."""
        values = [HostMemory.zeros(spec.nbytes) for spec in self.manifest.interface.state]
        with self.lock:
            self.require_open()
            for storage, value in zip(self._state, values):
                self._transfer(storage, value, upload=False)
        return values

    def _new_state(self, nbytes: int) -> Any:
        return HostMemory.zeros(nbytes)

    def _transfer(self, storage: Any, host: HostMemory, upload: bool) -> None:
        """Copy between the host and what `_new_state` returned, in order with the calls."""
        to, source = (storage, host) if upload else (host, storage)
        to.array[:] = source.array

    def resize(self, sizes: tuple[int, ...], arena_bytes: int) -> None:
        """Set the dynamic sizes of the calls that follow. The arena grows, and never shrinks."""
        self.sizes, self.arena_bytes = sizes, max(self.arena_bytes, arena_bytes)

    @property
    def resumes(self) -> bool:
        """Whether the next run starts at a later phase, and needs the arena as the last left it."""
        return bool(self.manifest.interface.counts and self.sizes[-2])

    def raise_if_failed(self, failed: Any) -> None:
        """Raise the error of the run-time check that a call failed, if any.

        `failed` is the last tensor of `manifest.written`. It holds the check's number from 1, or 0.
        """
        if number := failed.item():
            check = self.manifest.checks[number - 1]
            raise (OutOfRangeError if check.kind == "index" else ZeroDivisorError)(check.message)

    def reference_device(self) -> torch.device:
        """Return the device on which torch computes the reference results for this session."""
        return self.torch_device

    def poison(self) -> None:  # noqa: B027
        """Fill any storage of the session's own that results pass through with NaN."""

    def require_open(self) -> None:
        """Raise `DeviceError` if the session was closed, or abandoned after a fork."""
        if self._abandoned:
            raise drivers.lost_in_fork(self.uri)
        if self._closed:
            raise DeviceError("the runtime has shut down, because the interpreter is exiting")

    def abandon(self) -> None:
        """Mark the session as unusable. This is called in a forked child, where it cannot work."""
        self._abandoned, self.lock = True, threading.RLock()

    def close(self) -> None:
        """Release the session's resources."""
        self._closed, self._state = True, []

    def __del__(self) -> None:
        self.close()


class IreeSession(Session):
    """A session that runs in IREE's runtime, in this process.

    Unless a subclass says otherwise, it works directly in the memory of the caller's tensors.
    """

    def __init__(
        self, manifest: Manifest, uri: str, keep_device_open: bool = True, stream: int = 0
    ) -> None:
        super().__init__(manifest, uri)
        self._context: Any = None
        self._module: Any = None
        self._function: Any = None
        self._arena: Any = None
        self._arena_memory: object = None
        self._opened: drivers.OpenDevice | None = drivers.open_device(uri, keep_device_open, stream)
        self._device = self._opened.handle

    def _load(self, binary: bytes, weights: Weights | None, streamed: Sequence[str] = ()) -> None:
        try:
            self._context, self._module = drivers.load(self._device, binary, weights, streamed)
            self._function = self._module.lookup_function(ENTRY_POINT)
        except (RuntimeError, ValueError, IndexError) as error:
            reason = drivers.first_line(error)
            raise DeviceError(f"cannot load {self.manifest.name} on {self.uri}: {reason}") from None

    def resize(self, sizes: tuple[int, ...], arena_bytes: int) -> None:
        if arena_bytes > self.arena_bytes:
            self._make_arena(arena_bytes)
        super().resize(sizes, arena_bytes)

    def _make_arena(self, nbytes: int) -> None:
        self._arena_memory = memory = self._memory(max(nbytes, 1))
        self._arena = borrow(self._device, memory)

    def _memory(self, nbytes: int) -> Any:
        require_memory(nbytes, "the intermediates")
        return HostMemory.zeros(nbytes)

    def run(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        self._invoke(self._arguments_for((*inputs, *outputs)))

    def _arguments_for(self, tensors: Sequence[torch.Tensor]) -> Any:
        buffers = [self._borrowed(each) for each in (*tensors, *self._state) if each.numel()]
        return drivers.call_arguments([*buffers, self._arena], self.sizes)

    def _borrowed(self, tensor: torch.Tensor) -> Any:
        return borrow(self._device, tensor)

    def invoke(self, buffers: Sequence[Any]) -> None:
        """Run the binary on IREE buffers: those of the inputs, the results and the state."""
        self._invoke(drivers.call_arguments([*buffers, self._arena], self.sizes))

    def _invoke(self, arguments: Any, entry: str | None = None) -> None:
        function = self._module.lookup_function(entry) if entry else self._function
        try:
            self._context.invoke(function, arguments, rt.VmVariantList(len(arguments)))
        except (RuntimeError, ValueError, IndexError) as error:
            reason = drivers.first_line(error)
            raise DeviceError(f"{self.manifest.name} failed on {self.uri}: {reason}") from None

    def close(self) -> None:
        """Release the buffers before the device: one that outlives it crashes the process."""
        super().close()
        self._arena = self._function = self._module = self._context = None
        self._device = self._opened = self._arena_memory = None


def by_dispatch(dispatches: Sequence[str], launches: Sequence[tuple[str, T]]) -> list[list[T]]:
    """Group the samples of `launches`, which are (kernel name, sample) pairs, by dispatch.

    Layers may share a kernel, so the launches of one name go to its dispatches in rotation.
    """
    grouped: list[list[T]] = [[] for _ in dispatches]
    rotation: defaultdict[str, deque[list[T]]] = defaultdict(deque)
    for name, samples in zip(dispatches, grouped):
        rotation[name].append(samples)
    for name, sample in launches:
        if waiting := rotation[name]:
            waiting[0].append(sample)
            waiting.rotate(-1)
    return grouped


@functools.cache
def check_release(name: str, iree_version: str) -> None:
    """Raise unless the installed IREE runtime is of the release that compiled a program."""
    installed = metadata.version("iree-base-runtime")
    if iree_version.split(".")[:2] != installed.split(".")[:2]:
        raise FileFormatError(
            f"{name} was compiled with IREE {iree_version}, and the runtime here is {installed}. "
            "Rebuild it: stridewise compile OLD.swb --output NEW.swb"
        )

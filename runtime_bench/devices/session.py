"""A binary loaded on a device. One that works in the host's memory needs no torch."""

from __future__ import annotations

import functools
import threading
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Sequence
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
    """Runs one call at a time, on tensors that already have the binary's layouts."""

    # Of the last call, for each of its dispatches, on a device that counts.
    counters: Sequence[Counters | None] = ()
    # Whether calls that repeat may be launched as one graph, on a device that has them.
    uses_graphs = False
    # Whether a call only queues work on the caller's stream, so that a graph can capture it.
    is_capturable = False
    # Whether it has tensors of its own, beside torch's.
    has_own_tensors = False
    _abandoned = _closed = False

    def __init__(self, manifest: Manifest, uri: str) -> None:
        check_release(manifest.name, manifest.iree_version)
        self.manifest, self.uri = manifest, uri
        # A binary that serves many shapes may be given others between calls.
        self.sizes: Sequence[int] = manifest.sizes
        self.arena_bytes = manifest.arena_bytes
        self.lock = threading.RLock()
        open_sessions.add(self)

    @functools.cached_property
    def torch_device(self) -> torch.device:
        """Where the tensors that `run` takes must be."""
        import torch

        return torch.device("cpu")

    @abstractmethod
    def run(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        """Compute `outputs`, as far as whatever torch does next can tell."""

    def resize(self, sizes: tuple[int, ...], arena_bytes: int) -> None:
        """For the calls that follow. The arena keeps the most room that any has needed."""
        self.sizes, self.arena_bytes = sizes, max(self.arena_bytes, arena_bytes)

    def raise_if_failed(self, failed: Any) -> None:
        """`failed` is the last of `manifest.written`."""
        if number := int(failed):
            check = self.manifest.checks[number - 1]
            raise (OutOfRangeError if check.kind == "index" else ZeroDivisorError)(check.message)

    def reference_device(self) -> torch.device:
        """Where torch computes what its results are checked against."""
        return self.torch_device

    def poison(self) -> None:  # noqa: B027
        """Fill any storage of the session's own that results pass through with NaN."""

    def require_open(self) -> None:
        if self._abandoned:
            raise drivers.lost_in_fork(self.uri)
        if self._closed:
            raise DeviceError("the runtime has shut down, because the interpreter is exiting")

    def abandon(self) -> None:
        """In a forked child, where it cannot work."""
        self._abandoned, self.lock = True, threading.RLock()

    def close(self) -> None:
        self._closed = True

    def __del__(self) -> None:
        self.close()


class IreeSession(Session):
    """One whose device is open in this process. As it stands, it works in torch's memory."""

    def __init__(
        self, manifest: Manifest, uri: str, keep_device_open: bool = True, stream: int = 0
    ) -> None:
        super().__init__(manifest, uri)
        self._context: Any = None
        self._function: Any = None
        self._arena: Any = None
        self._arena_memory: object = None
        self._opened: drivers.OpenDevice | None = drivers.open_device(uri, keep_device_open, stream)
        self._device = self._opened.handle

    def _load(self, binary: bytes, weights: Weights | None, streamed: Sequence[str] = ()) -> None:
        try:
            self._context, module = drivers.load(self._device, binary, weights, streamed)
            self._function = module.lookup_function(ENTRY_POINT)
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
        self._invoke(self._lent((*inputs, *outputs)))

    def _lent(self, tensors: Sequence[torch.Tensor]) -> Any:
        buffers = [self._borrowed(each) for each in tensors if each.numel()]
        return drivers.call_arguments([*buffers, self._arena], self.sizes)

    def _borrowed(self, tensor: torch.Tensor) -> Any:
        return borrow(self._device, tensor)

    def invoke(self, buffers: Sequence[Any]) -> None:
        self._invoke(drivers.call_arguments([*buffers, self._arena], self.sizes))

    def _invoke(self, arguments: Any) -> None:
        try:
            self._context.invoke(self._function, arguments, rt.VmVariantList(len(arguments)))
        except (RuntimeError, ValueError, IndexError) as error:
            reason = drivers.first_line(error)
            raise DeviceError(f"{self.manifest.name} failed on {self.uri}: {reason}") from None

    def close(self) -> None:
        """Buffers go first: one that outlives its device crashes the process."""
        super().close()
        self._arena = self._function = self._context = None
        self._device = self._opened = self._arena_memory = None


def by_dispatch(dispatches: Sequence[str], launches: Sequence[tuple[str, T]]) -> list[list[T]]:
    """Deal out launches, in order, to the dispatches of their name: layers may share a kernel."""
    dealt: list[list[T]] = [[] for _ in dispatches]
    turns: defaultdict[str, deque[list[T]]] = defaultdict(deque)
    for name, samples in zip(dispatches, dealt):
        turns[name].append(samples)
    for name, sample in launches:
        if waiting := turns[name]:
            waiting[0].append(sample)
            waiting.rotate(-1)
    return dealt


@functools.cache
def check_release(name: str, iree_version: str) -> None:
    installed = metadata.version("iree-base-runtime")
    if iree_version.split(".")[:2] != installed.split(".")[:2]:
        raise FileFormatError(
            f"{name} was compiled with IREE {iree_version}, and the runtime here is {installed}. "
            "Rebuild it: stridewise compile OLD.swb --output NEW.swb"
        )

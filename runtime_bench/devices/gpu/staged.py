"""Runs programs on GPUs that torch cannot allocate on.

Host tensors are copied through *staging* buffers, which both the host and the GPU can reach.
"""

from __future__ import annotations

import ctypes
import itertools
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import iree.runtime as rt
import numpy as np

from stridewise.core.artifact import Artifact
from stridewise.core.spec import TensorSpec
from stridewise.errors import DeviceError, TooLargeError
from stridewise.runtime_bench.devices import drivers
from stridewise.runtime_bench.devices.gpu.session import Gpu, GpuSession

if TYPE_CHECKING:
    import torch

    from stridewise.runtime_bench.devices.clock import Call
    from stridewise.runtime_bench.devices.device_tensor import DeviceTensor

# IREE maps only whole pages.
_PAGE_BYTES = 4096
# All ones is a NaN in every floating-point type.
_NAN_BYTE = 0xFF

_ON_DEVICE = int(rt.MemoryType.DEVICE_LOCAL), int(rt.BufferUsage.DEFAULT)
_ON_HOST = (
    int(rt.MemoryType.HOST_LOCAL) | int(rt.MemoryType.DEVICE_VISIBLE),
    int(rt.BufferUsage.TRANSFER) | int(rt.BufferUsage.MAPPING),
)
_compare = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


class _Buffers(list[Any]):
    """A list of buffers that supports weak references, so that closing reaches those in use."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, buffers: Sequence[Any], device: drivers.OpenDevice | None) -> None:
        super().__init__(buffers)
        self._device = device

    def close(self) -> None:
        self.clear()
        self._device = None

    # The collector clears weak references first, and then frees a cycle in any order.
    __del__ = close


class StagedSession(GpuSession):
    """A GPU session with a device buffer and a staging buffer for each non-empty tensor."""

    has_own_tensors = True

    def __init__(self, artifact: Artifact, gpu: Gpu) -> None:
        manifest = artifact.manifest
        self._held: weakref.WeakSet[_Buffers] = weakref.WeakSet()
        for spec in (*manifest.interface.inputs, *manifest.written):
            _check_size(repr(spec.name), spec.nbytes, gpu)
        super().__init__(manifest, gpu)
        self.artifact = artifact
        self._load(artifact.binary, artifact.weights)
        self._make_arena(manifest.arena_bytes)
        inputs, outputs = manifest.interface.inputs, manifest.written
        self._sizes: list[int] = []
        # The indices whose device buffer holds the same bytes as their staging buffer.
        self._uploaded: set[int] = set()
        self._fit([spec.nbytes for spec in inputs], [spec.nbytes for spec in outputs])

    def _make_arena(self, nbytes: int) -> None:
        _check_size("the intermediates", nbytes, self.gpu)
        self._arena = self._allocate(_ON_DEVICE, [nbytes])[0]

    def _fit(self, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        """Allocate buffers for tensors of these byte sizes, unless the last call's pages match."""
        earlier, self._sizes = self._sizes, [size for size in (*inputs, *outputs) if size]
        self._first_output = sum(map(bool, inputs))
        if earlier != self._sizes:
            self._uploaded.clear()
        if earlier and list(map(_pages, earlier)) == list(map(_pages, self._sizes)):
            return
        try:
            self._allocate_tensors()
        except TooLargeError:
            self._sizes = []
            raise

    def _allocate_tensors(self) -> None:
        _check_size("a tensor", max(self._sizes, default=0), self.gpu)
        self._buffers = self._allocate(_ON_DEVICE, self._sizes)
        self._staging = self._allocate(_ON_HOST, self._sizes)
        self._mappings = self._hold([buffer.map() for buffer in self._staging])
        self._addresses = list(map(_address, self._mappings))

    def run(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        if self.sizes:
            self._fit([tensor.nbytes for tensor in inputs], [tensor.nbytes for tensor in outputs])
        tensors = [tensor for tensor in (*inputs, *outputs) if tensor.numel()]
        for index, tensor in enumerate(tensors[: self._first_output]):
            if not _is_on_device(tensor) and not self._is_uploaded(index, tensor):
                self._upload([tensor], self._buffers[index:], index)
                self._uploaded.add(index)
        pairs = zip(tensors, self._buffers)
        self.invoke([t.buffers[0] if _is_on_device(t) else own for t, own in pairs])
        self._download(outputs)
        for at in self.manifest.interface.updated:
            if inputs[at].numel():
                self._download([inputs[at]], sum(each.numel() > 0 for each in inputs[:at]))

    def invoke(self, buffers: Sequence[Any]) -> None:
        super().invoke([*buffers, *(held[0] for held in self._state)])

    def _new_state(self, nbytes: int) -> _Buffers:
        _check_size("a tensor of state", nbytes, self.gpu)
        return self._allocate(_ON_DEVICE, [nbytes])

    def _transfer(self, storage: Any, host: Any, upload: bool) -> None:
        staging, mapped = self._stage(host.nbytes)
        if upload:
            ctypes.memmove(_address(mapped), host.data_ptr(), host.nbytes)
            self._copy(staging, storage[0])
        else:
            self._copy(storage[0], staging)
            ctypes.memmove(host.data_ptr(), _address(mapped), host.nbytes)

    def _is_uploaded(self, index: int, tensor: torch.Tensor) -> bool:
        """Return whether the device buffer already holds this tensor's data.

        The bytes are compared, since torch's version counter misses some writes, such as through
        `data`.
        """
        same = (self._addresses[index], tensor.data_ptr(), self._sizes[index])
        return index in self._uploaded and not _compare(*same)

    def holds(self, tensor: torch.Tensor) -> bool:
        """Return whether a tensor is a `DeviceTensor` on this session's device."""
        return _is_on_device(tensor) and tensor.owner._opened is self._opened

    def empty(self, spec: TensorSpec) -> torch.Tensor:
        """Allocate an uninitialized `DeviceTensor`."""
        from stridewise.runtime_bench.devices.device_tensor import DeviceTensor

        with self.lock:
            self.require_open()
            return DeviceTensor(spec, self._allocate(_ON_DEVICE, [spec.nbytes]), self)

    def upload(self, spec: TensorSpec, tensor: torch.Tensor) -> torch.Tensor:
        """Copy a host tensor that has the layout of `spec` to a new `DeviceTensor`."""
        made = self.empty(spec)
        assert _is_on_device(made)
        self._transfer(made.buffers, tensor, upload=True)
        return made

    def fetch(self, source: DeviceTensor, to: torch.Tensor) -> None:
        """Copy a `DeviceTensor` into a host tensor of the same layout."""
        self._transfer(source.buffers, to, upload=False)

    def _stage(self, nbytes: int) -> tuple[Any, Any]:
        self.require_open()
        (staging,) = self._allocate(_ON_HOST, [nbytes])[:]
        return staging, staging.map()

    def reference_device(self) -> torch.device:
        """Return torch's GPU if it has one: a GPU-sized case takes a CPU minutes in float64.

        With a software driver it is always the CPU.
        """
        import torch

        borrows = not self.gpu.software and torch.cuda.is_available()
        return torch.device("cuda") if borrows else self.torch_device

    def move(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        """Make the transfers of a call without running it, so that they can be timed."""
        self._upload(inputs, self._buffers)
        self._download(outputs)

    def poison(self) -> None:
        with self.lock:
            for index in range(self._first_output, len(self._sizes)):
                ctypes.memset(self._addresses[index], _NAN_BYTE, self._sizes[index])
                self._copy(self._staging[index], self._buffers[index])

    def resident(self, position: int, tensor: torch.Tensor) -> _Buffers:
        """Upload input number `position` to a buffer of its own. An empty tensor gets none."""
        buffers = self._allocate(_ON_DEVICE, [tensor.nbytes] * bool(tensor.nbytes))
        index = sum(spec.nbytes > 0 for spec in self.manifest.interface.inputs[:position])
        self._upload([tensor], buffers, index)
        return buffers

    def call_on(self, residents: Sequence[_Buffers]) -> Call:
        """Return a call that runs on resident inputs, and leaves its results on the device."""
        buffers = self._hold([*itertools.chain(*residents), *self._buffers[self._first_output :]])
        return lambda: self.invoke(buffers)

    def close(self) -> None:
        for held in list(self._held):
            held.close()
        super().close()

    def _hold(self, objects: Sequence[Any]) -> _Buffers:
        held = _Buffers(objects, self._opened)
        self._held.add(held)
        return held

    def _allocate(self, kind: tuple[int, int], sizes: Sequence[int]) -> _Buffers:
        pages = list(map(_pages, sizes))
        try:
            allocator = self._device.allocator
            return self._hold([allocator.allocate_buffer(*kind, n * _PAGE_BYTES) for n in pages])
        except (RuntimeError, ValueError, MemoryError) as error:
            raise TooLargeError(
                f"cannot allocate {sum(sizes):,} bytes on {self.gpu.name}: "
                f"{drivers.first_line(error)}"
            ) from None

    def _upload(
        self, inputs: Sequence[torch.Tensor], buffers: Sequence[Any], first: int = 0
    ) -> None:
        for index, tensor in enumerate((t for t in inputs if t.numel()), first):
            self._uploaded.discard(index)
            ctypes.memmove(self._addresses[index], tensor.data_ptr(), self._sizes[index])
            self._copy(self._staging[index], buffers[index - first])

    def _download(self, tensors: Sequence[torch.Tensor], first: int | None = None) -> None:
        first = self._first_output if first is None else first
        for index, tensor in enumerate((t for t in tensors if t.numel()), first):
            if not _is_on_device(tensor):
                self._copy(self._buffers[index], self._staging[index])
                ctypes.memmove(tensor.data_ptr(), self._addresses[index], self._sizes[index])

    def _copy(self, source: Any, destination: Any) -> None:
        try:
            done = self._device.create_semaphore(0)
            self._device.queue_copy(source, destination, [], [(done, 1)])
            done.wait(1)
        except (RuntimeError, ValueError) as error:
            raise DeviceError(f"a copy failed on {self.uri}: {drivers.first_line(error)}") from None


def _is_on_device(tensor: object) -> TypeGuard[DeviceTensor]:
    """Return whether this is a `DeviceTensor`, without importing that class, which needs torch."""
    return hasattr(tensor, "buffers")


def _address(mapped: Any) -> int:
    return int(mapped.asarray((1,), np.dtype("uint8")).ctypes.data)


def _pages(nbytes: int) -> int:
    return max(-(-nbytes // _PAGE_BYTES), 1)


def _check_size(what: str, nbytes: int, gpu: Gpu) -> None:
    """Raise if a buffer is too large: a kernel would silently read zeros and drop its writes."""
    limit = gpu.target.buffer_bytes
    if limit and nbytes > limit:
        raise TooLargeError(
            f"{what} would take {nbytes / 2**20:,.1f} MiB, but a buffer on {gpu.name} holds "
            f"at most {limit / 2**20:,.0f} MiB: use a smaller batch"
        )

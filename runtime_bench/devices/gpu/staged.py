"""GPUs on which torch has no tensors. The host's pass through buffers that both can reach."""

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
    """A list that can be referred to weakly, so that closing reaches those that calls hold."""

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
        # The slots whose buffer on the device holds what their staging buffer does.
        self._current: set[int] = set()
        self._fit([spec.nbytes for spec in inputs], [spec.nbytes for spec in outputs])

    def _make_arena(self, nbytes: int) -> None:
        _check_size("the intermediates", nbytes, self.gpu)
        self._arena = self._allocate(_ON_DEVICE, [nbytes])[0]

    def _fit(self, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        """Allocates for tensors of these many bytes, unless the last call's take the same pages."""
        earlier, self._sizes = self._sizes, [size for size in (*inputs, *outputs) if size]
        self._first_output = sum(map(bool, inputs))
        if earlier != self._sizes:
            self._current.clear()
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
        for slot, tensor in enumerate(tensors[: self._first_output]):
            if not _is_on_device(tensor) and not self._is_there(slot, tensor):
                self._upload([tensor], self._buffers[slot:], slot)
                self._current.add(slot)
        pairs = zip(tensors, self._buffers)
        self.invoke([t.buffers[0] if _is_on_device(t) else own for t, own in pairs])
        self._download(outputs)

    def _is_there(self, slot: int, tensor: torch.Tensor) -> bool:
        """By its bytes, since torch does not count every change, such as one through `data`."""
        same = (self._addresses[slot], tensor.data_ptr(), self._sizes[slot])
        return slot in self._current and not _compare(*same)

    def holds(self, tensor: torch.Tensor) -> bool:
        return _is_on_device(tensor) and tensor.owner._opened is self._opened

    def empty(self, spec: TensorSpec) -> torch.Tensor:
        from stridewise.runtime_bench.devices.device_tensor import DeviceTensor

        with self.lock:
            self.require_open()
            return DeviceTensor(spec, self._allocate(_ON_DEVICE, [spec.nbytes]), self)

    def upload(self, spec: TensorSpec, tensor: torch.Tensor) -> torch.Tensor:
        made, (staging, mapped) = self.empty(spec), self._stage(spec.nbytes)
        assert _is_on_device(made)
        ctypes.memmove(_address(mapped), tensor.data_ptr(), spec.nbytes)
        self._copy(staging, made.buffers[0])
        return made

    def fetch(self, source: DeviceTensor, to: torch.Tensor) -> None:
        staging, mapped = self._stage(to.nbytes)
        self._copy(source.buffers[0], staging)
        ctypes.memmove(to.data_ptr(), _address(mapped), to.nbytes)

    def _stage(self, nbytes: int) -> tuple[Any, Any]:
        self.require_open()
        (staging,) = self._allocate(_ON_HOST, [nbytes])[:]
        return staging, staging.map()

    def reference_device(self) -> torch.device:
        """What fills a GPU would take a CPU minutes in float64, so it borrows torch's GPU."""
        import torch

        borrows = not self.gpu.software and torch.cuda.is_available()
        return torch.device("cuda") if borrows else self.torch_device

    def move(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        self._upload(inputs, self._buffers)
        self._download(outputs)

    def poison(self) -> None:
        with self.lock:
            for slot in range(self._first_output, len(self._sizes)):
                ctypes.memset(self._addresses[slot], _NAN_BYTE, self._sizes[slot])
                self._copy(self._staging[slot], self._buffers[slot])

    def resident(self, position: int, tensor: torch.Tensor) -> _Buffers:
        """An empty tensor has no buffer."""
        buffers = self._allocate(_ON_DEVICE, [tensor.nbytes] * bool(tensor.nbytes))
        slot = sum(spec.nbytes > 0 for spec in self.manifest.interface.inputs[:position])
        self._upload([tensor], buffers, slot)
        return buffers

    def call_on(self, residents: Sequence[_Buffers]) -> Call:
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
        for slot, tensor in enumerate((t for t in inputs if t.numel()), first):
            self._current.discard(slot)
            ctypes.memmove(self._addresses[slot], tensor.data_ptr(), self._sizes[slot])
            self._copy(self._staging[slot], buffers[slot - first])

    def _download(self, outputs: Sequence[torch.Tensor]) -> None:
        for slot, tensor in enumerate((t for t in outputs if t.numel()), self._first_output):
            if not _is_on_device(tensor):
                self._copy(self._buffers[slot], self._staging[slot])
                ctypes.memmove(tensor.data_ptr(), self._addresses[slot], self._sizes[slot])

    def _copy(self, source: Any, destination: Any) -> None:
        try:
            done = self._device.create_semaphore(0)
            self._device.queue_copy(source, destination, [], [(done, 1)])
            done.wait(1)
        except (RuntimeError, ValueError) as error:
            raise DeviceError(f"a copy failed on {self.uri}: {drivers.first_line(error)}") from None


def _is_on_device(tensor: object) -> TypeGuard[DeviceTensor]:
    """Without importing that class, which needs torch."""
    return hasattr(tensor, "buffers")


def _address(mapped: Any) -> int:
    return int(mapped.asarray((1,), np.dtype("uint8")).ctypes.data)


def _pages(nbytes: int) -> int:
    return max(-(-nbytes // _PAGE_BYTES), 1)


def _check_size(what: str, nbytes: int, gpu: Gpu) -> None:
    """Past the limit a kernel would read zeros and drop its writes, without an error."""
    limit = gpu.target.buffer_bytes
    if limit and nbytes > limit:
        raise TooLargeError(
            f"{what} would take {nbytes / 2**20:,.1f} MiB, but a buffer on {gpu.name} holds "
            f"at most {limit / 2**20:,.0f} MiB: use a smaller batch"
        )

"""Runs and times programs through IREE's Vulkan driver."""

import ctypes
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from stridewise.core.targets import GpuTarget
from stridewise.errors import DeviceError
from stridewise.runtime_bench.devices.clock import Clock
from stridewise.runtime_bench.devices.gpu.session import Gpu
from stridewise.runtime_bench.devices.gpu.staged_device import StagedClock, StagedDevice
from stridewise.runtime_bench.devices.hal.vulkan_devices import vulkan_gpu, vulkan_mismatch
from stridewise.runtime_bench.devices.hal.vulkan_trace import trace_launches


class VulkanDevice(StagedDevice):
    """A Vulkan GPU, or a software driver that emulates one."""

    schemes, backend = ("vulkan",), "vulkan"

    def find(self) -> Gpu:
        return vulkan_gpu(self.uri)

    def mismatch(self, wanted: GpuTarget, present: GpuTarget) -> str | None:
        return vulkan_mismatch(wanted, present)

    def clock(self, session: Any) -> Clock[Any]:
        return VulkanClock(session)


class VulkanClock(StagedClock):
    """Times kernels by running the binary under IREE's profiling tools."""

    def time_kernels(self, inputs: Sequence[torch.Tensor], calls: int) -> list[list[float]]:
        session, manifest = self.session, self.manifest
        contents = [ctypes.string_at(t.data_ptr(), t.nbytes) for t in inputs if t.numel()]
        sizes = [*(s.nbytes for s in manifest.written if s.nbytes), manifest.arena_bytes]
        try:
            launches = trace_launches(
                session.artifact, session.uri, contents, sizes, session.sizes, calls
            )
        except DeviceError as error:
            # Not every device has timestamps, and the time of the whole call still stands.
            warnings.warn(f"kernels cannot be timed on {session.gpu.name}: {error}", stacklevel=1)
            launches = []
        return self._by_dispatch(launches, calls)

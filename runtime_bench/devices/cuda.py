"""NVIDIA's cards."""

import sys
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from stridewise.passes.artifact import Artifact, Manifest
from stridewise.passes.backends.cuda.known_faults import known_fault
from stridewise.passes.backends.cuda.targets import cuda_target, nearest_cuda_architecture, runs_on
from stridewise.passes.targets import GpuTarget
from stridewise.runtime_bench.devices.cuda_driver import Driver, installed_look_up
from stridewise.runtime_bench.devices.cuda_session import Streams, StreamSession
from stridewise.runtime_bench.devices.gpu_session import Gpu
from stridewise.runtime_bench.devices.session import Session, check_release
from stridewise.runtime_bench.devices.stand_in_process import binary_of, connection
from stridewise.runtime_bench.devices.torch_gpu import TorchGpuDevice, TorchGpuSession


@cache
def _driver(index: int) -> Driver:
    return Driver(installed_look_up(), index)


class CudaDevice(TorchGpuDevice):
    schemes, backend = ("cuda",), "cuda"

    def is_in_torch(self) -> bool:
        return bool(torch.version.cuda)

    def target_of(self, card: Any) -> GpuTarget:
        return cuda_target(nearest_cuda_architecture(10 * card.major + card.minor))

    def mismatch(self, wanted: GpuTarget, present: GpuTarget) -> str | None:
        return None if runs_on(wanted, present.arch) else f"is {present.arch}"

    def session_on(self, artifact: Artifact, gpu: Gpu) -> Session:
        check_release(artifact.manifest.name, artifact.manifest.iree_version)
        if sys.platform != "linux" or not (plan := connection().plan(binary_of(artifact))):
            return TorchGpuSession(artifact, gpu)
        place = gpu.torch_device
        streams = Streams(
            partial(torch._C._cuda_getCurrentRawStream, place.index),
            torch.cuda.is_current_stream_capturing,
            lambda tensor: tensor.record_stream(torch.cuda.current_stream(place)),
        )
        return StreamSession(artifact.manifest, gpu, plan, _driver(place.index), streams)

    def known_fault(self, manifest: Manifest) -> str | None:
        return known_fault(manifest)

    def today(self, target: GpuTarget) -> GpuTarget:
        """An earlier release knew neither a card's TF32 nor its own PTX."""
        return replace(
            cuda_target(target.arch), processors=target.processors, device_name=target.device_name
        )

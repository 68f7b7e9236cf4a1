"""The device, session and clock for GPUs that work directly in torch's memory.

These are NVIDIA's and AMD's. torch calls both "cuda", and numbers them alike.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, cast

import torch

from stridewise.core.artifact import Artifact
from stridewise.core.targets import GpuTarget
from stridewise.errors import DeviceError, StridewiseError
from stridewise.formats.upgrades import refusal
from stridewise.passes.signatures.tensors import empty
from stridewise.runtime_bench.devices import drivers
from stridewise.runtime_bench.devices.clock import Call, Clock
from stridewise.runtime_bench.devices.gpu.device import GpuClock, GpuDevice
from stridewise.runtime_bench.devices.gpu.session import Gpu, GpuSession
from stridewise.runtime_bench.devices.gpu.torch_trace import device_microseconds, trace_device
from stridewise.runtime_bench.devices.host_memory import HostMemory
from stridewise.runtime_bench.devices.session import Session
from stridewise.runtime_bench.devices.streams import Streams, TorchStreams
from stridewise.runtime_bench.devices.torch_switches import fair_torch

NOT_CAPTURABLE = (
    "this call goes through IREE's runtime, which a CUDA graph cannot capture. For a CUDA bundle "
    "from an earlier release, rebuild it: stridewise compile OLD.swb --target cuda --output NEW.swb"
)


class TorchGpuDevice(GpuDevice):
    """A GPU that is found through torch.cuda."""

    @abstractmethod
    def is_in_torch(self) -> bool:
        """Return whether torch was built for this kind of GPU."""

    @abstractmethod
    def target_of(self, properties: Any) -> GpuTarget:
        """Return the target for a GPU, given torch's device properties."""

    def find(self) -> Gpu:
        """Return the GPU that the URI names, or torch's current one if the URI has no path."""
        driver = self.schemes[0]
        if not self.is_in_torch() or not torch.cuda.is_available():
            why = "finds none" if self.is_in_torch() else "was built without support for one"
            raise DeviceError(f"there is no {driver} device: torch {torch.__version__} {why}")
        index = _index(driver, self.uri)
        properties = torch.cuda.get_device_properties(index)
        try:
            target = self.target_of(properties)
        except StridewiseError as error:
            raise DeviceError(f"{properties.name} is not supported: {error}") from None
        shared = getattr(properties, "shared_memory_per_block_optin", 0)
        target = replace(
            target,
            processors=properties.multi_processor_count,
            shared_memory_bytes=shared or target.shared_memory_bytes,
            device_name=properties.name,
        )
        place = torch.device("cuda", index)
        return Gpu(f"{driver}://{index}", properties.name, target, properties.L2_cache_size, place)

    def open(self, artifact: Artifact) -> Session:
        if fault := artifact.manifest.fault:
            raise refusal(artifact.manifest.name, fault)
        return self.session_on(artifact, self.gpu_for(artifact.manifest.target))

    @abstractmethod
    def session_on(self, artifact: Artifact, gpu: Gpu) -> Session:
        """Load a program on a GPU that is known to match its target."""

    def clock(self, session: Any) -> Clock[Any]:
        return TorchGpuClock(session)

    def streams(self, session: Any) -> Streams:
        return TorchStreams(session.torch_device)

    def torch_device(self) -> torch.device:
        return cast(torch.device, self.find().torch_device)


def uri_of(place: torch.device) -> str:
    """Return the URI of the device that works in place on tensors of this torch device."""
    driver = "hip" if torch.version.hip else "cuda"
    return f"{driver}://{place.index or 0}" if place.type == "cuda" else "cpu"


def _index(driver: str, uri: str) -> int:
    path = uri.partition("://")[2]
    if not path:
        return torch.cuda.current_device()
    if path.isdecimal():
        paths = [str(index) for index in range(torch.cuda.device_count())]
    else:
        paths = [d["path"] for d in drivers.open_driver(driver).query_available_devices()]
    if path not in paths:
        raise DeviceError(f"there is no device {uri}: `stridewise devices` lists those here")
    return paths.index(path)


class TorchGpuSession(GpuSession):
    """Runs on torch's GPU tensors through IREE's runtime, and returns when results are ready.

    It works on `stream`, or else on one of its own. If torch is on another stream, a call first
    waits for that one.
    """

    def __init__(self, artifact: Artifact, gpu: Gpu, stream: int = 0) -> None:
        self.gpu, self._stream = gpu, 0
        with self._after_torch():
            super().__init__(artifact.manifest, gpu, stream)
            self._load(artifact.binary, artifact.weights)
            self._make_arena(artifact.manifest.arena_bytes)
            # Work on this stream may still be using the memory that torch has just handed out.
            torch.cuda.current_stream().synchronize()
        self._stream = stream

    @contextmanager
    def _after_torch(self) -> Iterator[None]:
        """Wait for torch's stream, unless it is ours.

        Waiting also makes the device's context current on this thread, as IREE needs.
        """
        with torch.cuda.device(self.gpu.torch_device.index):
            if torch.cuda.is_current_stream_capturing():
                raise DeviceError(NOT_CAPTURABLE)
            if not self._stream or torch.cuda.current_stream().cuda_stream != self._stream:
                torch.cuda.current_stream().synchronize()
            yield

    def _memory(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.torch_device)

    def _new_state(self, nbytes: int) -> torch.Tensor:
        return self._memory(nbytes)

    def _transfer(self, storage: Any, host: HostMemory, upload: bool) -> None:
        to, source = (storage, torch.from_numpy(host.array))[:: 1 if upload else -1]
        to.copy_(source)

    def run(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        with self._after_torch():
            super().run(inputs, outputs)


class TorchGpuClock(GpuClock[Session]):
    """Times calls on torch's GPU tensors, and kernels with torch.profiler."""

    device_timer = staticmethod(device_microseconds)

    def resident(self, position: int, tensor: torch.Tensor) -> torch.Tensor:
        spec = self.manifest.interface.inputs[position]
        return empty(spec, self.session.torch_device).copy_(tensor.detach())

    def call_on(self, residents: Sequence[Any]) -> Call:
        return self._waited_for(super().call_on(residents))

    def peer_call(self, bind: Callable[..., Call], inputs: Sequence[torch.Tensor]) -> Call:
        return self.rotating(
            lambda: self._waited_for(bind(*(tensor.detach().clone() for tensor in inputs)))
        )

    def _waited_for(self, call: Call) -> Call:
        stream = torch.cuda.current_stream(self.session.torch_device)
        if self._streams:
            # cuDNN's search and Inductor's compile have to be over before a capture.
            call()
            call = self._streams.capture(call)
        return lambda: [step() for step in (call, stream.synchronize)]

    def fair_to_torch(self) -> AbstractContextManager[None]:
        return fair_torch(self.manifest.options)

    def needs_pause(self, on_torchs_threads: bool) -> bool:
        """Return False, since a pause would let the GPU lower its clocks."""
        return False

    def transfer(self, inputs: Sequence[torch.Tensor]) -> Call:
        there = [(self.resident(at, tensor), tensor.cpu()) for at, tensor in enumerate(inputs)]
        copies = [*there, *zip(map(empty, self.manifest.written), self._outputs)]

        def call() -> None:
            for destination, source in copies:
                destination.copy_(source)
            torch.cuda.synchronize(self.session.torch_device)

        return call

    def time_kernels(self, inputs: Sequence[torch.Tensor], calls: int) -> list[list[float]]:
        launches = trace_device(self.rotating(lambda: self.bind(inputs)), calls)
        return self._by_dispatch(launches, calls)

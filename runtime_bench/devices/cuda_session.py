"""A CUDA binary as one more op on torch's current stream."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from stridewise.errors import DeviceError
from stridewise.passes.artifact import Manifest
from stridewise.runtime_bench.devices.cuda_driver import Driver
from stridewise.runtime_bench.devices.cuda_launcher import Launcher
from stridewise.runtime_bench.devices.cuda_plan import Plan
from stridewise.runtime_bench.devices.gpu_session import Gpu, check_resources
from stridewise.runtime_bench.devices.session import Session

# torch's limit for the text of an assertion on the device.
_LONGEST_MESSAGE = 250


@dataclass(frozen=True)
class Streams:
    """What it needs of torch.cuda."""

    current: Callable[[], int]
    is_capturing: Callable[[], bool]
    # Keeps a tensor's memory, once freed, until the current stream is done with it.
    lend: Callable[[torch.Tensor], None]


class StreamSession(Session):
    """The arena comes from torch's allocator in each call, which is what makes streams safe."""

    def __init__(
        self, manifest: Manifest, gpu: Gpu, plan: Plan, driver: Driver, streams: Streams
    ) -> None:
        check_resources(manifest, gpu)
        self.gpu, self.torch_device, self._streams = gpu, gpu.torch_device, streams
        self._arena_bytes, self._known_streams = plan.arena_bytes, {streams.current()}
        messages = dict.fromkeys(check.message for check in manifest.checks)
        self._failure = "; or ".join(messages)[:_LONGEST_MESSAGE]
        try:
            self._launcher = Launcher(driver, plan, self._allocate, streams.current())
        except DeviceError as error:
            raise DeviceError(f"cannot load {manifest.name} on {gpu.uri}: {error}") from None
        super().__init__(manifest, gpu.uri)

    def _allocate(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.torch_device)

    def resize(self, sizes: tuple[int, ...], arena_bytes: int) -> None:
        assert self.manifest.varying
        self._launcher.resize(self.manifest.varying, sizes)
        self.sizes, self._arena_bytes = sizes, arena_bytes

    def run(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        tensors = [*inputs, *outputs]
        if self._arena_bytes:
            tensors.append(self._allocate(self._arena_bytes))
        if (stream := self._streams.current()) not in self._known_streams:
            self._known_streams.add(stream)
            for constant in self._launcher.constants:
                assert isinstance(constant, torch.Tensor)
                self._streams.lend(constant)
        as_graph = self.uses_graphs and not self._streams.is_capturing()
        self._launcher([tensor.data_ptr() for tensor in tensors], stream, as_graph)

    def raise_if_failed(self, failed: torch.Tensor) -> None:
        """As torch's own kernels do: the card asserts, and the next wait for it raises."""
        torch._assert_async(failed.logical_not(), self._failure)

    def close(self) -> None:
        if launcher := vars(self).pop("_launcher", None):
            launcher.close()
        super().close()

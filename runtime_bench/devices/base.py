"""The interface that every kind of device implements."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from stridewise.core.artifact import Artifact
from stridewise.core.targets import GpuTarget
from stridewise.errors import DeviceError
from stridewise.runtime_bench.devices import drivers
from stridewise.runtime_bench.devices.clock import Clock
from stridewise.runtime_bench.devices.session import Session
from stridewise.runtime_bench.devices.streams import Streams


@dataclass(frozen=True)
class DeviceInfo:
    """One line of `stridewise devices`: a device's name, or the reason that its driver has none."""

    uri: str
    name: str | None
    problem: str | None = None


class Device(ABC):
    """The device that a URI names. It need not be present on this machine."""

    # Its URI schemes, the usual one first, and the backend whose binaries it runs.
    schemes: ClassVar[tuple[str, ...]]
    backend: ClassVar[str]
    # A simulated device verifies kernels and counts their work, but never times them.
    simulated: ClassVar[bool] = False
    # Whether it is the processor that Python runs on.
    is_host: ClassVar[bool] = False

    def __init__(self, uri: str) -> None:
        self.uri = uri

    @abstractmethod
    def name_for(self, target: Any) -> str:
        """Return the name of the hardware that would run binaries for `target`.

        Raises `DeviceError` if the device is absent, or cannot run the target.
        """

    @abstractmethod
    def open(self, artifact: Artifact) -> Session:
        """Load a compiled program on this device."""

    def clock(self, session: Any) -> Clock[Any]:
        """Return a clock that times one of this device's sessions."""
        return Clock(session)

    def own_target(self) -> GpuTarget | None:
        """Return the target that describes this GPU, or None if a name alone gives the target.

        Raises `DeviceError` if the device is absent.
        """
        return None

    def is_emulated(self) -> bool:
        """Return whether software emulates the device. If so, it is only used when asked for."""
        return self.simulated

    def has_streams(self) -> bool:
        """Return whether our calls queue on the caller's stream, and can be captured in a graph."""
        return False

    def streams(self, session: Any) -> Streams | None:
        """Return the device's side streams and graph capture, or None if it has neither."""
        return None

    def torch_device(self) -> torch.device:
        """Return the torch device that a session's tensors must be on."""
        return torch.device("cpu")

    def threads(self) -> int | None:
        """Return the number of host threads that kernels use, if their speed depends on it."""
        return None

    def timing_method(self, effort: str) -> str:
        """Describe how calls are timed, for a profile. `effort` describes the sampling."""
        return effort

    def listed(self) -> list[DeviceInfo]:
        """List the devices that the driver finds, or one entry that says why there are none."""
        try:
            found = drivers.open_driver(self.uri).query_available_devices()
        except (DeviceError, RuntimeError) as error:
            reason = drivers.first_line(error).rpartition("is unavailable: ")[2]
            return [DeviceInfo(self.uri, None, reason)]
        listed = [DeviceInfo(f"{self.uri}://{each['path']}", each["name"]) for each in found]
        return listed or [DeviceInfo(self.uri, None, "the driver found no device")]

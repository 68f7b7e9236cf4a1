"""All that the runtime knows of one kind of device."""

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
    """A line of `stridewise devices`: a device's name, or why its driver has none."""

    uri: str
    name: str | None
    problem: str | None = None


class Device(ABC):
    """What a URI names. It need not be present."""

    # What its URIs begin with, the usual one first, and the backend whose binaries it runs.
    schemes: ClassVar[tuple[str, ...]]
    backend: ClassVar[str]
    # Such a device verifies and counts, and never times.
    simulated: ClassVar[bool] = False
    # Whether it is the processor that Python runs on.
    is_host: ClassVar[bool] = False

    def __init__(self, uri: str) -> None:
        self.uri = uri

    @abstractmethod
    def name_for(self, target: Any) -> str:
        """Raises `DeviceError` if it is absent, or cannot run the target."""

    @abstractmethod
    def open(self, artifact: Artifact) -> Session: ...

    def clock(self, session: Any) -> Clock[Any]:
        return Clock(session)

    def own_target(self) -> GpuTarget | None:
        """Where the backend cannot tell it from a name alone. Raises if the device is absent."""
        return None

    def is_emulated(self) -> bool:
        """Then only a user who asks for it gets it."""
        return self.simulated

    def has_streams(self) -> bool:
        """Return whether our calls queue on the caller's stream, and can be captured in a graph."""
        return False

    def streams(self, session: Any) -> Streams | None:
        """Return the means to make streams and graphs here, if there are any."""
        return None

    def torch_device(self) -> torch.device:
        """Return where the tensors that its sessions take have to be."""
        return torch.device("cpu")

    def threads(self) -> int | None:
        """Where its speed depends on how many it is given."""
        return None

    def timing_method(self, effort: str) -> str:
        return effort

    def listed(self) -> list[DeviceInfo]:
        try:
            found = drivers.open_driver(self.uri).query_available_devices()
        except (DeviceError, RuntimeError) as error:
            reason = drivers.first_line(error).rpartition("is unavailable: ")[2]
            return [DeviceInfo(self.uri, None, reason)]
        listed = [DeviceInfo(f"{self.uri}://{each['path']}", each["name"]) for each in found]
        return listed or [DeviceInfo(self.uri, None, "the driver found no device")]

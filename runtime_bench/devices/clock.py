"""Timing a session. None of this is in the path of a call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

import torch

from stridewise.passes.signatures.tensors import empty
from stridewise.runtime_bench.devices.session import Session
from stridewise.runtime_bench.devices.streams import Streams

Call = Callable[[], object]
S = TypeVar("S", bound=Session)


class Clock(Generic[S]):
    """As it stands, for a device that works in the host's memory and cannot time a launch."""

    # Whether torch runs there too. Its time on the CPU must not pass for another device's.
    runs_torch = True
    # Of one loop in a kernel.
    most_turns = 2**30
    # Gives a call's microseconds by the device's own clock.
    device_timer: Callable[[Call], float] | None = None

    def __init__(self, session: S) -> None:
        self.session, self.manifest = session, session.manifest
        self._streams: Streams | None = None

    def resident(self, position: int, tensor: torch.Tensor) -> Any:
        """One input, where it stays between calls."""
        return tensor

    def call_on(self, residents: Sequence[Any]) -> Call:
        """It waits for completion."""
        return partial(self.session.run, residents, self._outputs)

    def bind(self, inputs: Sequence[torch.Tensor]) -> Call:
        return self.call_on([self.resident(*each) for each in enumerate(inputs)])

    def timed_call(self, run: Callable[..., object], inputs: Sequence[torch.Tensor]) -> Call:
        """`run` is the call as a user makes it."""
        return lambda: run(inputs)

    def peer_call(self, bind: Callable[..., Call], inputs: Sequence[torch.Tensor]) -> Call:
        """torch's, on the same terms as `timed_call`."""
        return bind(*inputs)

    def peer_device(self) -> torch.device:
        """Return the fastest place here for torch to run what this device runs."""
        return self.session.torch_device

    @contextmanager
    def replaying(self, streams: Streams | None) -> Iterator[None]:
        """Within it, a timed call is bound as a graph that `streams` captures, if there are any."""
        self._streams = streams
        try:
            yield
        finally:
            self._streams = None

    def fair_to_torch(self) -> AbstractContextManager[None]:
        return nullcontext()

    def needs_pause(self, on_torchs_threads: bool) -> bool:
        """Whether its threads have to fall asleep before a peer's start."""
        return True

    def transfer(self, inputs: Sequence[torch.Tensor]) -> Call | None:
        """A call that only moves arguments from the host, and results back."""
        return None

    @contextmanager
    def watching(self, calls: int) -> Iterator[list[list[float]]]:
        """Afterwards the list is as from `time_kernels`, unless watching would slow the calls."""
        yield []

    def time_kernels(self, inputs: Sequence[torch.Tensor], calls: int) -> list[list[float]]:
        """Microseconds for each dispatch over some calls; none where it cannot be timed."""
        return [[] for _ in self.manifest.dispatches]

    def is_one_launch(self) -> bool:
        """Whether a call's time stands for that of its only kernel."""
        return False

    @cached_property
    def _outputs(self) -> list[torch.Tensor]:
        """Shared by bound calls, as torch's allocator would give them all the same block."""
        return [empty(spec, self.session.torch_device) for spec in self.manifest.written]

"""The interface for timing a session. None of it runs during an ordinary call.

A *bound call* is a function of no arguments that runs a program once and waits for it. A *peer* is
another implementation, such as eager torch, that ours is timed against.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from stridewise.core.spec import bindable
from stridewise.passes.signatures.tensors import empty
from stridewise.runtime_bench.devices.session import Session
from stridewise.runtime_bench.devices.streams import Streams

Call = Callable[[], object]
S = TypeVar("S", bound=Session)


class Stamp(NamedTuple):
    """A launch, with its start by `time.monotonic`."""

    name: str
    start_us: float
    length_us: float


class Clock(Generic[S]):
    """Makes the bound calls that benchmarks time.

    This base class suits a device that works in host memory and cannot time single launches.
    """

    # Whether torch runs on this device too. Its time on the CPU must not pass for another device's.
    runs_torch = True
    # The most iterations that one loop in a kernel may run.
    most_iterations = 2**30
    # If set, it returns a call's microseconds by the device's own clock.
    device_timer: Callable[[Call], float] | None = None

    def __init__(self, session: S) -> None:
        self.session, self.manifest = session, session.manifest
        self._streams: Streams | None = None

    def resident(self, position: int, tensor: torch.Tensor) -> Any:
        """Return input number `position` in the memory where it stays between timed calls."""
        return tensor

    def call_on(self, residents: Sequence[Any]) -> Call:
        """Return a call that runs the session on resident inputs and waits for completion."""
        return partial(self.session.run, residents, self._outputs)

    def bind(self, inputs: Sequence[torch.Tensor]) -> Call:
        """Make `inputs` resident, and return a call that runs the session on them."""
        if self.manifest.interface.counts:
            # The manifest has the counts for these inputs, so all phases can run at once.
            self.session.resize(
                self.manifest.sizes, max(self.manifest.arena_bytes, self.session.arena_bytes)
            )
        return self.call_on([self.resident(*each) for each in enumerate(inputs)])

    def timed_call(self, run: Callable[..., object], inputs: Sequence[torch.Tensor]) -> Call:
        """Return the call to time for our program. `run` is the call as a user makes it."""
        return lambda: run(inputs)

    def peer_call(self, bind: Callable[..., Call], inputs: Sequence[torch.Tensor]) -> Call:
        """Return the call to time for a torch peer, on the same terms as `timed_call`."""
        return bind(*inputs)

    def peer_device(self) -> torch.device:
        """Return the fastest torch device here for running what this device runs."""
        return self.session.torch_device

    @contextmanager
    def replaying(self, streams: Streams | None) -> Iterator[None]:
        """Capture calls that are bound in this context as graphs, unless `streams` is None."""
        self._streams = streams
        try:
            yield
        finally:
            self._streams = None

    def fair_to_torch(self) -> AbstractContextManager[None]:
        """Return a context that sets torch's options for a fair comparison."""
        return nullcontext()

    def needs_pause(self, on_torchs_threads: bool) -> bool:
        """Return whether to let our threads fall asleep before a peer is timed.

        `on_torchs_threads` says whether every peer runs on torch's thread pool.
        """
        return True

    def transfer(self, inputs: Sequence[torch.Tensor]) -> Call | None:
        """Return a call that only copies inputs in and results out, or None if none are copied."""
        return None

    @contextmanager
    def watching(self, calls: int) -> Iterator[list[list[float]]]:
        """Time the launches of up to `calls` calls that are made in this context.

        On exit, the yielded list holds what `time_kernels` would return. It stays empty if watching
        would slow the calls.
        """
        yield []

    @contextmanager
    def recording(self) -> Iterator[list[Stamp]]:
        """Yield a list that on exit has the launches in this context, if the host's clock can."""
        yield []

    def time_kernels(self, inputs: Sequence[torch.Tensor], calls: int) -> list[list[float]]:
        """Run `calls` calls, and return the microseconds of each dispatch's launches.

        The list of a dispatch that cannot be timed is empty.
        """
        return [[] for _ in self.manifest.dispatches]

    def is_one_launch(self) -> bool:
        """Return whether a call's time can be reported as that of its only kernel."""
        return False

    @cached_property
    def _outputs(self) -> list[torch.Tensor]:
        """The results that all bound calls share, as torch's allocator would reuse one block."""
        specs, general = self.manifest.written, (self.manifest.dynamic or self.manifest).interface
        bound = (bindable(s) if own.elements else s for own, s in zip(general.outputs, specs))
        return [
            empty(s, self.session.torch_device) for s in (*bound, *specs[len(general.outputs) :])
        ]

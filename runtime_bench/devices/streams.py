"""Side streams and graph capture, for measuring and checking the devices that have them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

# This is tens of milliseconds, longer than the host takes to queue the work that follows.
_DELAY_CYCLES = 10**8


class Streams(ABC):
    """The operations on streams and graphs that checks and benchmarks use."""

    @abstractmethod
    def delayed(self) -> AbstractContextManager[None]:
        """Make a new stream current. Its work starts late, so work on a wrong stream shows."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for every stream."""

    @abstractmethod
    def capture(self, call: Callable[[], object]) -> Callable[[], None]:
        """Capture a call that has been warmed up, and return what replays the graph."""


class TorchStreams(Streams):
    """The streams and graphs of torch.cuda, which also serves ROCm."""

    def __init__(self, place: torch.device) -> None:
        self._place = place

    @contextmanager
    def delayed(self) -> Iterator[None]:
        stream = torch.cuda.Stream(self._place)
        stream.wait_stream(torch.cuda.current_stream(self._place))
        with torch.cuda.stream(stream):
            torch.cuda._sleep(_DELAY_CYCLES)
            yield

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._place)

    def capture(self, call: Callable[[], object]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream(self._place)
        with torch.cuda.device(self._place.index), torch.cuda.graph(graph, stream=stream):
            results = call()

        def replay(held: object = (call, results)) -> None:
            """Replay the graph. It has only addresses, so `held` keeps their tensors alive."""
            graph.replay()

        return replay

"""Side streams and graph capture, for measuring and checking the devices that have them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from ctypes import byref, c_uint64, c_void_p

import torch

from stridewise.runtime_bench.devices.simulated_session import SimulatedSession

# Tens of milliseconds: longer than the host takes to queue the work that follows.
_DELAY_CYCLES = 10**8


class Streams(ABC):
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
    """Those of torch.cuda, which also serves ROCm."""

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
            """A graph has only addresses, so this keeps the tensors behind them alive."""
            graph.replay()

        return replay


class SimulatedStreams(Streams):
    """Those of a session's mock driver. Delayed streams take turns, a step at a time."""

    def __init__(self, session: SimulatedSession) -> None:
        self._session = session

    @contextmanager
    def delayed(self) -> Iterator[None]:
        self._session.stream = self._session.mock.held_stream()
        try:
            yield
        finally:
            self._session.stream = 0

    def synchronize(self) -> None:
        with self._session.reporting(self._session.manifest.name):
            self._session.mock.synchronize(*self._session.mock.held)

    def capture(self, call: Callable[[], object]) -> Callable[[], None]:
        driver = self._session.driver
        with self.delayed():
            driver.call("cuStreamBeginCapture", stream := c_void_p(self._session.stream), 0)
            try:
                call()
            finally:
                driver.call("cuStreamEndCapture", stream, byref(graph := c_void_p()))
        executable = driver.made("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        return lambda: driver.call("cuGraphLaunch", executable, stream)

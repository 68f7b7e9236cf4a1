"""What a kernel offers whether it takes torch's tensors or numpy's arrays. Needs no torch."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

from stridewise.core.artifact import Artifact, Dispatch
from stridewise.core.spec import TensorInfo
from stridewise.forks import keep_to_one_thread_if_forked, released_by_fork
from stridewise.runtime_bench.devices.host_memory import HostMemory
from stridewise.runtime_bench.devices.session import Session
from stridewise.runtime_bench.devices.state import initial_state
from stridewise.runtime_bench.runtime.phases import PhasedCalls

_opening = released_by_fork(threading.Lock())


class LoadedProgram(ABC):
    """A compiled program, with the session that runs it and holds its state."""

    def __init__(self, artifact: Artifact, device: str | None) -> None:
        self.artifact, self._uri = artifact, device
        self._session: Session | None = None
        self._phased = PhasedCalls.needed_for(artifact.manifest)
        # What the state is to start from, if not from the values that it was compiled with.
        self._first_state: Sequence[HostMemory] = ()

    @abstractmethod
    def _open(self) -> Session:
        """Load the binary on the device."""

    @property
    def session(self) -> Session:
        """The loaded binary.

        It loads on first use, so a kernel for an absent device can be saved.
        """
        keep_to_one_thread_if_forked()
        if self._session is None:
            with _opening:
                if self._session is None:
                    session = self._open()
                    session.write_state(self._first_state or initial_state(self.artifact))
                    self._session, self._first_state = session, ()
        return self._session

    @property
    def name(self) -> str:
        """The name of the compiled program."""
        return self.artifact.manifest.name

    @property
    def target(self) -> str:
        """The name of the target that the program was compiled for."""
        return self.artifact.manifest.target.name

    @property
    def dispatches(self) -> list[Dispatch]:
        """The launches of one call, in order."""
        return list(self.artifact.manifest.dispatches)

    @property
    def inputs(self) -> list[TensorInfo]:
        """The `name`, `shape`, `dtype` and `layout` of each tensor that a call takes."""
        manifest = self.artifact.manifest
        return list(map(TensorInfo.of, (manifest.dynamic or manifest).interface.inputs))

    @property
    def outputs(self) -> list[TensorInfo]:
        """The `name`, `shape`, `dtype` and `layout` of each tensor that a call returns."""
        manifest = self.artifact.manifest
        return list(map(TensorInfo.of, (manifest.dynamic or manifest).interface.outputs))

    def reset(self) -> None:
        """Put the state back to the values that it was compiled with."""
        self._first_state = ()
        if self._session:
            self._session.write_state(initial_state(self.artifact))

    def __getstate__(self) -> list[Any]:
        has_run = self._session and self.artifact.manifest.interface.state
        values = self.session.read_state() if has_run else self._first_state
        return [each.array for each in values]

    def __setstate__(self, arrays: list[Any]) -> None:
        self._first_state = list(map(HostMemory, arrays))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the program and its state, but no module, whose class the reader may not have."""
        return type(self), (self.artifact, self._uri), self.__getstate__()

    def __deepcopy__(self, memo: object) -> Self:
        """Return a kernel with the same artifact and weights, and a copy of the state."""
        twin = self._fresh()
        twin.__setstate__(self.__getstate__())
        return twin

    def _fresh(self) -> Self:
        return type(self)(self.artifact, self._uri)

    def __repr__(self) -> str:
        return f"<Kernel {self.name} for {self.target}>"

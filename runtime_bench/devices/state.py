"""The values of a program's state, in host memory. Needs no torch."""

import numpy as np

from stridewise.core.artifact import Artifact
from stridewise.errors import FileFormatError
from stridewise.runtime_bench.devices.host_memory import HostMemory


def initial_state(artifact: Artifact) -> list[HostMemory]:
    """Return the values that the state was compiled with, mapped from the weights' archive."""
    specs, weights = artifact.manifest.interface.state, artifact.weights
    if not specs:
        return []
    places = [weights.places.get(spec.name) if weights else None for spec in specs]
    if not weights or any(not at or at.stop - at.start != s.nbytes for at, s in zip(places, specs)):
        raise FileFormatError(f"{artifact.manifest.name} lacks the initial values of its state")
    memory = np.frombuffer(weights.mapped(), np.uint8)
    return [HostMemory(memory[at]) for at in places]

"""Shows which kernels torch.compile runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from stridewise.runtime_bench.runtime.kernel import Kernel


@dataclass(frozen=True, eq=False)
class KernelCall:
    """`kernel.name` is "forward" or "backward"."""

    kernel: Kernel
    args: tuple[torch.Tensor, ...]


# For the whole process, since autograd may run a backward pass on a thread of its own.
_recordings: dict[int, list[KernelCall]] = {}


@contextmanager
def recorded_calls() -> Iterator[list[KernelCall]]:
    """A list of the calls made inside the block, each fit for `sw.profile(kernel, args)`."""
    calls: list[KernelCall] = []
    _recordings[id(calls)] = calls
    try:
        yield calls
    finally:
        del _recordings[id(calls)]


def record(kernel: Kernel, args: Sequence[torch.Tensor], sizes: Sequence[int]) -> None:
    for calls in list(_recordings.values()):
        sized = kernel.at(sizes) if sizes else kernel
        calls.append(KernelCall(sized, tuple(tensor.detach() for tensor in args)))

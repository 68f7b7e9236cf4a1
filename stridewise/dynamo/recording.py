"""Records which kernels torch.compile runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch

from stridewise.runtime_bench.runtime.kernel import Kernel
from stridewise.runtime_bench.runtime.parts import Compiled, Part, listening


@dataclass(frozen=True, eq=False)
class KernelCall:
    """One call of a compiled segment. `kernel.name` is "forward" or "backward"."""

    kernel: Kernel
    args: tuple[torch.Tensor, ...]


@contextmanager
def recorded_calls() -> Iterator[list[KernelCall]]:
    """Yield a list that collects the block's kernel calls, each fit for `sw.profile`."""
    calls: list[KernelCall] = []

    def note(part: Part, args: Sequence[torch.Tensor]) -> nullcontext[None]:
        if isinstance(part, Compiled):
            calls.append(KernelCall(part.sized, tuple(tensor.detach() for tensor in args)))
        return nullcontext()

    with listening(note):
        yield calls

"""The parts that torch.compile's graphs are run in, for whoever listens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from stridewise.core.artifact import Dispatch, Glossary
from stridewise.runtime_bench.runtime.kernel import Kernel


@dataclass(frozen=True, eq=False)
class Compiled:
    kernel: Kernel
    sizes: Sequence[int]
    # The same ops, as torch computes them.
    in_torch: Callable[..., Sequence[torch.Tensor]]

    @cached_property
    def sized(self) -> Kernel:
        """With this call's sizes as its example."""
        return self.kernel.at(self.sizes) if self.sizes else self.kernel


@dataclass(frozen=True, eq=False)
class LeftToTorch:
    phase: str
    dispatch: Dispatch
    glossary: Glossary


Part = Compiled | LeftToTorch
# The part runs inside what it returns.
Listener = Callable[[Part, Sequence[Any]], AbstractContextManager[object]]

# For the whole process, since autograd may run a backward pass on a thread of its own.
_listeners: list[Listener] = []


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def announced(part: Part, function: Callable[..., Any]) -> Callable[..., Any]:
    def run_part(*args: Any, **kwargs: Any) -> Any:
        if not _listeners:
            return function(*args, **kwargs)
        with ExitStack() as stack:
            for listener in list(_listeners):
                stack.enter_context(listener(part, args))
            return function(*args, **kwargs)

    return run_part

"""Lets profilers and checkers observe a torch.compile graph as it runs.

A graph runs as a sequence of *parts*: segments that we compiled, and ops that are left to torch.
"""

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
    """A segment of a graph that runs as one of our kernels, with its dynamic sizes."""

    kernel: Kernel
    sizes: Sequence[int]
    # The same ops, as torch computes them.
    in_torch: Callable[..., Sequence[torch.Tensor]]

    @cached_property
    def sized(self) -> Kernel:
        """The kernel, with this part's sizes as its example."""
        return self.kernel.at(self.sizes) if self.sizes else self.kernel


@dataclass(frozen=True, eq=False)
class LeftToTorch:
    """An op of a graph that torch runs, described as a dispatch for profiles."""

    phase: str
    dispatch: Dispatch
    glossary: Glossary


Part = Compiled | LeftToTorch
# A listener takes a part and its arguments, and returns a context for the part to run in.
Listener = Callable[[Part, Sequence[Any]], AbstractContextManager[object]]

# These are process-wide, since autograd may run a backward pass on a thread of its own.
_listeners: list[Listener] = []


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Call `listener` for each part that runs within this context, on any thread."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def announced(part: Part, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a part's function so that it runs inside the context of every listener.

    A segment takes its arguments in one list.
    """

    def run_part(*args: Any, **kwargs: Any) -> Any:
        if not _listeners:
            return function(*args, **kwargs)
        given = tuple(args[0]) if isinstance(part, Compiled) else args
        with ExitStack() as stack:
            for listener in list(_listeners):
                stack.enter_context(listener(part, given))
            return function(*args, **kwargs)

    return run_part

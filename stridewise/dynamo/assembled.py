"""A graph as one Python function over compiled segments and torch's ops, and how that is run.

The function takes a list of *parts*, and a list of the graph's arguments. A part is a dynamic
size, an op that is left to torch, or a segment. None holds a weight, so the cache can store them.

Arguments are handed on in lists that the callee empties, so that nothing keeps a saved activation
alive after its last use.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from stridewise.core.artifact import Artifact, Guard
from stridewise.core.sizes import symbols_in, with_sizes
from stridewise.dynamo.fallback import report_failure
from stridewise.dynamo.settings import BackendSettings
from stridewise.errors import InvalidValueError
from stridewise.passes.frontend.graphs import archive_of
from stridewise.runtime_bench.runtime.arguments import Fitted
from stridewise.runtime_bench.runtime.kernel import Kernel
from stridewise.runtime_bench.runtime.parts import Compiled, LeftToTorch, announced

Values = Mapping[str, int]


@dataclass(frozen=True)
class TorchOp:
    """An op that is left to torch, with its row in a profile."""

    row: LeftToTorch
    # The op itself, or its name in `torch.ops`.
    op: Any


@dataclass(frozen=True)
class SegmentCall:
    """A compiled segment. An entry of the cache holds its artifact apart."""

    artifact: Artifact | None
    # The strides that torch traced for each result.
    strides: tuple[tuple[int, ...], ...]
    # The position among the graph's arguments of each frozen weight, by its key.
    weights: Mapping[str, int]
    # A module or a `Script` of the same ops. It takes the list `sizes`, the inputs and the weights.
    in_torch: Any
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class Assembled:
    """A graph's function and its parts, with all that a call has to check."""

    # A module or a `Script`.
    function: Any
    parts: tuple[int | TorchOp | SegmentCall, ...]
    # The reason for each warning of a fallback, by its subject.
    fallbacks: Mapping[str, str]
    # These come on top of the guards that torch.compile checks.
    guards: tuple[Guard, ...] = ()

    @property
    def symbols(self) -> set[str]:
        """The names of the dynamic sizes that a call has to give."""
        sizes: list[object] = [self.guards]
        for part in self.parts:
            if isinstance(part, SegmentCall) and part.artifact:
                own = part.artifact.manifest.dynamic_dims
                sizes += part.strides, part.sizes, [symbol.size for symbol in own]
            elif not isinstance(part, TorchOp):
                sizes.append(part)
        return {symbol.name for symbol in symbols_in(sizes)}

    def load(
        self, settings: BackendSettings, home: torch.device, args: Sequence[Any]
    ) -> Callable[[Values], Callable[..., Any]]:
        """Freeze the weights among `args`, and return a function from sizes to the graph's call.

        That function raises `InvalidValueError` for sizes that a kernel cannot take.
        """
        parts = [_loaded(part, settings, home, args) for part in self.parts]

        def at(values: Values) -> Callable[..., Any]:
            for guard in (each for each in self.guards if with_sizes(each.margin, values) < 0):
                raise InvalidValueError(guard.message)
            return partial(self.function.forward, [part(values) for part in parts])

        return at


def _loaded(
    part: int | TorchOp | SegmentCall,
    settings: BackendSettings,
    home: torch.device,
    args: Sequence[Any],
) -> Callable[[Values], Any]:
    if isinstance(part, TorchOp):
        op = attrgetter(part.op)(torch.ops) if isinstance(part.op, str) else part.op
        return lambda _: announced(part.row, op)
    if not isinstance(part, SegmentCall):
        return partial(with_sizes, part)
    assert part.artifact
    tensors = {key: args[at] for key, at in part.weights.items()}
    artifact = replace(part.artifact, weights=archive_of(tensors))
    kernel = Kernel(artifact, settings.device_for(home))
    if settings.graphs:
        kernel.session.uses_graphs = True
    weights = list(map(weakref.ref, tensors.values()))
    return partial(_caller, kernel, part, weights, home, settings.strict)


def _caller(
    kernel: Kernel,
    part: SegmentCall,
    weights: Sequence[Callable[[], Any]],
    home: torch.device,
    strict: bool,
    values: Values,
) -> Callable[..., Any]:
    """Return a function that runs a segment's kernel at these sizes, or torch if that fails.

    Its results are on the home device, and have the strides that torch traced.
    """
    dynamic = kernel.artifact.manifest.dynamic
    sizes = tuple(values[symbol.name] for symbol in dynamic.interface.symbols) if dynamic else ()
    fitted: Fitted = kernel.sizer.at(sizes) if kernel.sizer else kernel.fitted_to(())
    restrided = []
    for position, (strides, own) in enumerate(
        zip(with_sizes(part.strides, values), fitted.outputs)
    ):
        if strides != own.strides:
            # Strides on axes of size 1 are never used, so changing only those takes no copy.
            in_place = all(n == 1 or a == b for n, a, b in zip(own.shape, strides, own.strides))
            restrided.append((position, strides, in_place))

    def in_torch(*args: torch.Tensor) -> Any:
        frozen = (weight() for weight in weights)
        return part.in_torch.forward(with_sizes(part.sizes, values), *args, *frozen)

    def run_segment(args: list[torch.Tensor]) -> Any:
        try:
            results = kernel.consume(args, fitted)
        except Exception as error:
            if len(args) < len(fitted.inputs):
                raise
            report_failure(f"a part of the {kernel.name} graph", error, strict)
            return in_torch(*args)
        if results and results[0].device != home:
            results = [result.to(home) for result in results]
        for position, strides, in_place in restrided:
            result = results[position]
            if in_place:
                result.as_strided_(result.shape, strides)
            else:
                results[position] = result.new_empty_strided(result.shape, strides).copy_(result)
        return results

    return announced(Compiled(kernel, sizes, in_torch), run_segment)

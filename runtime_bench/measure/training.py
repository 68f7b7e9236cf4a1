"""A model's training step: forward, and backward from random gradients of its results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

from stridewise.core.artifact import Options
from stridewise.core.targets import Target
from stridewise.errors import InvalidValueError, StridewiseError
from stridewise.passes.compiler.pipeline import chosen_passes
from stridewise.passes.frontend.examples import Example
from stridewise.passes.frontend.trees import tensors_in
from stridewise.runtime_bench.devices.registry import device_for
from stridewise.runtime_bench.devices.torch_switches import fair_torch
from stridewise.runtime_bench.measure.steps import ProfiledStep


@contextmanager
def training_step(
    example: Example,
    target: Target,
    device: str | None,
    options: Options,
    with_inductor: bool = False,
) -> Iterator[ProfiledStep]:
    """Compile a model's forward and backward passes, and yield them as a step to profile.

    The step has no loss and no optimizer, so the weights stay as they are.
    """
    place = device_for(target, device).torch_device()
    module = example.module.to(place)
    # An exported program keeps the mode that it was exported in.
    with suppress(NotImplementedError):
        module.train()
    args, kwargs = pytree.tree_map_only(
        torch.Tensor,
        lambda given: given.detach().to(place).requires_grad_(given.requires_grad),
        (tuple(example.args), dict(example.kwargs)),
    )
    leaves = [t for t in (*module.parameters(), *tensors_in((args, kwargs))) if t.requires_grad]
    # Variants of a model share their code, and after a few Dynamo would quietly run it eagerly.
    torch.compiler.reset()
    settings = _backend_options(target, device, options)
    ours = torch.compile(module, backend="stridewise", dynamic=False, options=settings)

    @cache
    def gradient(position: int, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        generator = torch.Generator().manual_seed(position)
        return torch.randn(shape, generator=generator).to(place, dtype)

    def step(compiled: Callable[..., Any]) -> None:
        for leaf in leaves:
            leaf.grad = None
        if not (results := [t for t in tensors_in(compiled(*args, **kwargs)) if t.requires_grad]):
            raise InvalidValueError(f"no result of {example.name} has a gradient to compute")
        gradients = [gradient(at, t.shape, t.dtype) for at, t in enumerate(results)]
        torch.autograd.backward(results, gradients)

    with fair_torch(options), torch.enable_grad():
        try:
            rival = partial(step, torch.compile(module, dynamic=False)) if with_inductor else None
            ready = ProfiledStep(example.name, partial(step, ours), rival)
        except StridewiseError:
            raise
        except Exception as error:  # It runs the user's code, which may raise anything.
            raise InvalidValueError(f"{example.name} fails in training: {error}") from error
        yield ready


def _backend_options(target: Target, device: str | None, options: Options) -> dict[str, Any]:
    passes = None if options == options.without_passes() else list(chosen_passes(options))
    name = target.backend if target.device_name else target.name
    return {"target": name, "device": device, "winograd": options.winograd, "passes": passes}

"""A module as it was when it was exported: what its kernel is verified and timed against."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from stridewise.errors import UnsupportedError
from stridewise.passes.export.trees import tensors_in


def copy_of(
    module: torch.nn.Module, stand_in: Callable[[torch.Tensor], torch.Tensor | None]
) -> torch.nn.Module:
    """Its parameters and buffers are copied too, but for those that have a `stand_in`."""
    memo = {}
    for tensor in (*module.parameters(), *module.buffers()):
        if (other := stand_in(tensor)) is not None:
            wraps = isinstance(tensor, torch.nn.Parameter) and other is not tensor
            memo[id(tensor)] = torch.nn.Parameter(other, tensor.requires_grad) if wraps else other
    with warnings.catch_warnings():
        # torch warns about its own use of a deprecated pytree class.
        warnings.simplefilter("ignore", FutureWarning)
        return copy.deepcopy(module, memo)


class Model:
    """Like a signature, it takes and gives flat tensors."""

    def __init__(
        self, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._flat = _Flat(module, (tuple(args), dict(kwargs)))
        self._examples = tuple(t.detach().clone() for t in tensors_in((tuple(args), dict(kwargs))))

    def sample_args(self) -> tuple[torch.Tensor, ...]:
        return self._examples

    def module(self) -> torch.nn.Module:
        return self._flat

    def baseline(self, *args: torch.Tensor) -> Callable[[], object]:
        module = self._flat.to(args[0].device) if args else self._flat
        return lambda: module(*args)

    def reference(self, *args: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The results in float64, on the CPU."""
        named = (*self._flat.named_parameters(), *self._flat.named_buffers())
        state = {name: _widened(tensor.detach().cpu()) for name, tensor in named}
        on_host = [arg.detach().cpu() for arg in args]
        return in_float64(
            lambda *wide: torch.func.functional_call(self._flat, state, wide), on_host
        )


def in_float64(
    function: Callable[..., Sequence[torch.Tensor]], args: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    wide = tuple(map(_widened, args))
    try:
        with torch.no_grad(), _InFloat64():  # type: ignore[no-untyped-call]
            return tuple(function(*wide))
    except Exception as error:  # It runs the user's code, which may raise anything.
        raise UnsupportedError(f"torch cannot run the model in float64: {error}") from error


class _Flat(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, example: Any) -> None:
        super().__init__()
        self.inner = module
        leaves, self.tree = pytree.tree_flatten(example)
        self.positions = [n for n, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        self.leaves = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        leaves = list(self.leaves)
        for position, tensor in zip(self.positions, tensors):
            leaves[position] = tensor
        args, kwargs = pytree.tree_unflatten(leaves, self.tree)
        results = pytree.tree_leaves(self.inner(*args, **kwargs))
        return [result for result in results if isinstance(result, torch.Tensor)]


class _InFloat64(TorchDispatchMode):
    """Also widens what `.double()` misses: plain attributes, casts, and tensors made on the way."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map(_widened, (args, kwargs or {}))
        return pytree.tree_map(_widened, func(*args, **kwargs))


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.double()
    return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value

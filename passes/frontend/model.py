"""A module as it was when it was exported: what its kernel is verified and timed against."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from stridewise.errors import UnsupportedError
from stridewise.passes.frontend.preserving import Snapshot
from stridewise.passes.frontend.replicas import alias_of, replica_of
from stridewise.passes.frontend.trees import tensors_in


class Model:
    """Like a signature, it takes and gives flat tensors."""

    def __init__(
        self,
        module: torch.nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        archived: Callable[[torch.Tensor], torch.Tensor | None],
    ) -> None:
        """`archived` gives a weight's frozen values, so that training on changes nothing here."""
        # Each tensor that lies in the archive, with an empty one in its layout, and its device.
        self._moved: list[tuple[torch.Tensor, torch.Tensor, torch.device]] = []

        def frozen(tensor: torch.Tensor) -> torch.Tensor:
            if (values := archived(tensor)) is None:
                return alias_of(tensor)
            twin = alias_of(tensor, values)
            self._moved.append((twin, torch.empty_like(tensor, device="meta"), tensor.device))
            return twin

        self._flat = _Flat(replica_of(module, frozen), (tuple(args), dict(kwargs)))
        self._examples = tuple(t.detach().clone() for t in tensors_in((tuple(args), dict(kwargs))))

    def sample_args(self) -> tuple[torch.Tensor, ...]:
        return self._examples

    def module(self) -> torch.nn.Module:
        """Return it as eager would run it. Only now do weights take their device and layout."""
        while self._moved:
            tensor, like, device = self._moved.pop()
            if (tensor.stride(), tensor.device) != (like.stride(), device):
                tensor.data = torch.empty_like(like, device=device).copy_(tensor.detach())
        return self._flat

    def baseline(self, *args: torch.Tensor) -> Callable[[], object]:
        module = self.module().to(args[0].device) if args else self.module()
        return lambda: module(*args)

    def reference(self, *args: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The results in float64, on the CPU."""
        wide = replica_of(self._flat, lambda t: alias_of(t, _widened(t.detach().cpu())))
        return in_float64(wide, [arg.detach().cpu() for arg in args])


def in_float64(
    function: Callable[..., Sequence[torch.Tensor]], args: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    wide = tuple(map(_widened, args))
    try:
        # A table that it caches would otherwise stay in float64.
        with Snapshot(function).restored(), torch.no_grad(), _InFloat64():  # type: ignore[no-untyped-call]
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

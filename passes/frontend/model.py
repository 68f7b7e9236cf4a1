"""Keeps a module as it was at export, so that its kernel can be verified and timed against it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

from stridewise.errors import UnsupportedError
from stridewise.passes.frontend.preserving import Snapshot
from stridewise.passes.frontend.quantizing import quantized_rewrites
from stridewise.passes.frontend.replicas import alias_of, replica_of
from stridewise.passes.frontend.trees import tensors_in


class Model:
    """A frozen replica of a module, with its example arguments.

    Like a signature, it takes and returns a flat list of tensors.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        archived: Callable[[torch.Tensor], torch.Tensor | None],
        has_state: bool = False,
    ) -> None:
        """Replicate the module, with each weight replaced by the frozen values from `archived`.

        Further training of the user's module then changes nothing here. With `has_state`, it is a
        `Stateless` wrapper, and each call is as the first after a reset.
        """
        # Each tensor that is backed by the archive, a meta tensor with its layout, and its device.
        self._moved: list[tuple[torch.Tensor, torch.Tensor, torch.device]] = []

        def frozen(tensor: torch.Tensor) -> torch.Tensor:
            if (values := archived(tensor)) is None:
                return alias_of(tensor)
            twin = alias_of(tensor, values)
            self._moved.append((twin, torch.empty_like(tensor, device="meta"), tensor.device))
            return twin

        example = tuple(args), dict(kwargs)
        self._flat = _Flat(replica_of(module, frozen), example, has_state)
        self.has_state = has_state
        self._examples = tuple(t.detach().clone() for t in tensors_in(example))

    def sample_args(self) -> tuple[torch.Tensor, ...]:
        """Return the tensors among the example arguments."""
        return self._examples

    def rounding_noise(self, *args: torch.Tensor) -> float:
        """Return how far the results move if a small error precedes each rounding.

        A quantized model is that far from any other way of computing it: a value on the edge of a
        step goes either way, and later layers spread that.
        """
        with _Dithering() as mode:  # type: ignore[no-untyped-call]
            moved = self.reference(*args)
        pairs = zip(moved, self.reference(*args)) if mode.has_rounded else ()
        return max(
            (float((a - b).norm() / b.norm()) for a, b in pairs if b.is_floating_point()), default=0
        )

    def module(self) -> torch.nn.Module:
        """Return the module as eager would run it. Only now do weights take device and layout."""
        while self._moved:
            tensor, like, device = self._moved.pop()
            if (tensor.stride(), tensor.device) != (like.stride(), device):
                tensor.data = torch.empty_like(like, device=device).copy_(tensor.detach())
        return self._flat

    def baseline(self, *args: torch.Tensor) -> Callable[[], object]:
        """Return a function that runs the module eagerly on `args`, on their device."""
        module = self.module().to(args[0].device) if args else self.module()
        return lambda: module(*args)

    def reference(self, *args: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return the results for `args`, computed in float64 on the CPU."""
        if any(map(is_traceable_wrapper_subclass, self._flat.parameters())):
            # torchao's weights refuse float64, so eager itself is the reference.
            with torch.no_grad():
                return tuple(_widened(each.cpu()) for each in self.baseline(*args)())  # type: ignore[attr-defined]
        wide = replica_of(self._flat, lambda t: alias_of(t, _widened(t.detach().cpu())))
        return in_float64(wide, [arg.detach().cpu() for arg in args])


def in_float64(
    function: Callable[..., Sequence[torch.Tensor]], args: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    """Call a function with all its floating-point work in float64, and restore its state."""
    wide = tuple(map(_widened, args))
    try:
        # A table that the function caches would otherwise stay in float64.
        with Snapshot(function).restored(), torch.no_grad(), _InFloat64():  # type: ignore[no-untyped-call]
            return tuple(function(*wide))
    except Exception as error:  # It runs the user's code, which may raise anything.
        raise UnsupportedError(f"torch cannot run the model in float64: {error}") from error


class _Flat(torch.nn.Module):
    """Wraps a module so that it takes and returns only the tensors of its nested values."""

    def __init__(self, module: torch.nn.Module, example: Any, has_state: bool) -> None:
        super().__init__()
        self.inner, self.has_state = module, has_state
        leaves, self.tree = pytree.tree_flatten(example)
        self.positions = [n for n, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        self.leaves = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        leaves = list(self.leaves)
        for position, tensor in zip(self.positions, tensors):
            leaves[position] = tensor
        args, kwargs = pytree.tree_unflatten(leaves, self.tree)
        returned = self.inner(*args, **kwargs)
        results = pytree.tree_leaves(returned[0] if self.has_state else returned)
        return [result for result in results if isinstance(result, torch.Tensor)]


class _InFloat64(TorchDispatchMode):
    """A dispatch mode that widens every floating-point operand and result to float64.

    It catches what `.double()` misses: plain attributes, casts, and tensors made on the way.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map(_widened, (args, kwargs or {}))
        if func.namespace == "quantized_decomposed" and (own := quantized_rewrites().get(func)):
            with self:  # PT2E's own ops refuse float64.
                return own(*args, **kwargs)
        return pytree.tree_map(_widened, func(*args, **kwargs))


class _Dithering(TorchDispatchMode):
    """A dispatch mode that moves the edges of `round` by a fiftieth of a step."""

    has_rounded = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.round.default and args[0].is_floating_point():
            self.has_rounded, args = True, [args[0] + 0.02]
        return func(*args, **(kwargs or {}))


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.double()
    # Rounding to fp8 is part of what a model computes.
    is_float = isinstance(value, torch.dtype) and value.is_floating_point and value.itemsize > 1
    return torch.float64 if is_float else value

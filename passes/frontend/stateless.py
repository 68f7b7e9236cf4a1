"""Wraps a module that changes tensors as one that returns their new values, which can be traced."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch.utils import _pytree as pytree

from stridewise.core.aliasing import Footprint
from stridewise.errors import UnsupportedError
from stridewise.passes.frontend.boundary import Traced
from stridewise.passes.frontend.preserving import Snapshot
from stridewise.passes.frontend.updates import Updates
from stridewise.passes.frontend.watching import SHARED_STATE, Refusal

_INNER = "inner"


class Stateless(torch.nn.Module):
    """A module whose call changes nothing, and always starts from the same state.

    It calls the user's module on copies of all that the call changes. It returns the results, and a
    list of those copies' new values: the arguments', and then the state's.
    """

    def __init__(self, module: torch.nn.Module, updates: Updates) -> None:
        super().__init__()
        self.add_module(_INNER, module)
        self.arguments = updates.arguments
        # A tracer may replace a module's own tensors, so those are also known by name.
        numbers = {id(tensor): n for n, tensor in enumerate(updates.state)}
        named = *module.named_parameters(), *module.named_buffers()
        self._named = {name: numbers[id(tensor)] for name, tensor in named if id(tensor) in numbers}
        # A replica has twins in the list, and shares any objects that hold the originals.
        self._tensors, self._originals = list(updates.state), _Opaque(updates.state)
        self.names = [f"state{n}" for n in numbers.values()]
        for name, tensor in zip(self.names, updates.state):
            self.register_buffer(name, tensor.detach().clone(memory_format=torch.contiguous_format))

    @classmethod
    def of(cls, module: torch.nn.Module, updates: Updates) -> "Stateless":
        """Return the wrapper, with the signature of the module's own `forward`."""

        def forward(self: Stateless, /, *args: Any, **kwargs: Any) -> Any:
            return self.call(args, kwargs)

        own = inspect.Parameter("stridewise_self", inspect.Parameter.POSITIONAL_ONLY)
        parameters = own, *inspect.signature(module.forward).parameters.values()
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return type(type(module).__name__, (cls,), {"forward": forward})(module, updates)  # type: ignore[no-any-return]

    def call(self, args: Any, kwargs: Any) -> tuple[Any, list[torch.Tensor]]:
        """Return the module's results, and the new values of what it changes."""
        module = self.get_submodule(_INNER)
        leaves, tree = pytree.tree_flatten((args, kwargs))
        places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        for at in map(places.__getitem__, self.arguments):
            leaves[at] = leaves[at].clone()
        numbers = {id(tensor): n for n, tensor in enumerate(self._originals.items)}
        numbers |= {id(tensor): n for n, tensor in enumerate(self._tensors)}
        numbers |= {id(attrgetter(name)(module)): n for name, n in self._named.items()}
        slots = [
            (numbers[id(s.tensor)], s) for s in Snapshot(module).slots() if id(s.tensor) in numbers
        ]
        # Only what comes from a factory is functionalized by the fast tracer.
        initial = list(map(self.get_buffer, self.names))
        state = [torch.empty(t.shape, dtype=t.dtype, device=t.device).copy_(t) for t in initial]
        try:
            for n, slot in slots:
                slot.set(state[n])
            args, kwargs = pytree.tree_unflatten(leaves, tree)
            results = module(*args, **kwargs)
            new: dict[int, Any] = {}
            for n, slot in slots:
                if new.setdefault(n, slot.get()) is not slot.get():
                    raise Refusal(SHARED_STATE)
        finally:
            for _, slot in slots:
                slot.set(slot.tensor)
        return results, [
            *(leaves[places[n]] for n in self.arguments),
            *(new[n] for n in range(len(state))),
        ]

    def with_state(self, traced: Traced, state: Sequence[torch.Tensor]) -> Traced:
        """Return this module's trace as that of the user's, with its state no longer frozen."""
        nodes = {id(tensor): node for node, tensor in traced.frozen.items()}
        own = {nodes[id(tensor)]: tensor for tensor in map(self.get_buffer, self.names)}
        frozen = {node: tensor for node, tensor in traced.frozen.items() if node not in own}
        _check_apart(state, [tensor for node, tensor in frozen.items() if node.users])
        for node in traced.graph.nodes:
            stack = (node.meta.get("nn_module_stack") or {}).items()
            inner = ((key, path, kind) for key, (path, kind) in stack if path)
            node.meta["nn_module_stack"] = {
                key: (path.removeprefix(_INNER).removeprefix("."), kind)
                for key, path, kind in inner
            }
        trees = traced.trees[0], traced.trees[1].child(0)
        return replace(traced, frozen=frozen, trees=trees, updated=tuple(self.arguments), state=own)


class _Opaque:
    """Tensors that no tracer, replica or snapshot is to find."""

    __slots__ = ("items",)

    def __init__(self, items: Sequence[torch.Tensor]) -> None:
        self.items = items


def _check_apart(state: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]) -> None:
    """Raise if a tensor of state shares memory with another, or with one that is frozen."""
    for at, tensor in enumerate(state):
        storage = tensor.untyped_storage().data_ptr()
        for other in *state[:at], *weights:
            is_near = (
                other.layout == torch.strided and other.untyped_storage().data_ptr() == storage
            )
            if is_near and Footprint.of(tensor).overlaps(Footprint.of(other)):
                raise UnsupportedError(SHARED_STATE)

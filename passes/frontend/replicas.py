"""Copies the structure of a user's module without copying the data of its tensors."""

import copy
import types
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch

M = TypeVar("M", bound=torch.nn.Module)


def alias_of(tensor: torch.Tensor, values: torch.Tensor | None = None) -> torch.Tensor:
    """Return a new tensor or parameter like `tensor`, over its own memory or that of `values`."""
    values = tensor.detach() if values is None else values
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return torch.nn.Parameter(values, tensor.requires_grad) if is_parameter else values


def replica_of(module: M, replace: Callable[[torch.Tensor], torch.Tensor] = alias_of) -> M:
    """Return a module whose attributes can be set, and which can be moved, apart from `module`.

    Submodules and the containers that they hold are new, and each tensor is replaced once. Any
    other object is shared, so it need not be one that can be copied.
    """
    made: dict[int, Any] = {}

    def twin(value: Any) -> Any:
        if id(value) in made:
            return made[id(value)]
        new: Any
        if isinstance(value, torch.Tensor):
            made[id(value)] = value if torch.nn.parameter.is_lazy(value) else replace(value)
        elif isinstance(value, torch.nn.Module):
            made[id(value)] = new = object.__new__(type(value))
            vars(new).update({name: twin(item) for name, item in vars(value).items()})
        elif isinstance(value, dict | list | set) and type(value).__module__ in _PLAIN:
            made[id(value)] = new = copy.copy(value)
            for key in () if isinstance(value, set) else _keys(value):
                new[key] = twin(new[key])
        elif type(value) is tuple:
            return tuple(map(twin, value))
        elif isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, twin(value.__self__))
        elif type(value) is partial:
            keywords = {name: twin(item) for name, item in value.keywords.items()}
            return partial(twin(value.func), *twin(value.args), **keywords)
        return made.get(id(value), value)

    replica: M = twin(module)
    return replica


_PLAIN = ("builtins", "collections")


def _keys(container: dict[Any, Any] | list[Any]) -> list[Any]:
    return list(container if isinstance(container, dict) else range(len(container)))

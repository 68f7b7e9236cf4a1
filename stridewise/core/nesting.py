"""How the tensors of a call nest, as JSON that needs neither torch nor the classes that held them.

A node is "tensor", {"value": constant}, or {"kind", "keys", "children"}.
"""

import json
import sys
from collections import namedtuple
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stridewise.core.artifact import Manifest
from stridewise.errors import InvalidValueError

TENSOR, _NAMED = "tensor", "named"
SEED_WORDS = 2
_MISSING = object()


class Fields(dict[str, Any]):
    """A substitute for a result's class that is not imported. It reads by name, key or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: str | int) -> Any:
        return list(self.values())[key] if isinstance(key, int) else super().__getitem__(key)


class Results(tuple[Any, ...]):
    """A tuple of results that also reads by name: as an attribute, or as a key."""

    names: Sequence[str] = ()

    def __getattr__(self, name: str) -> Any:
        if name not in self.names:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return dict(zip(self.names, self))[key]
        return super().__getitem__(key)


def named_tree(names: Sequence[str], is_seeded: bool = False) -> str:
    """Return the nesting of tensors that go by position or by name, as a file's do.

    With `is_seeded` the last is a seed, which is drawn for a call that leaves it out.
    """
    root = {"kind": _NAMED, "keys": names, "children": [TENSOR] * len(names), "seeded": is_seeded}
    return json.dumps({"root": root})


def _seed_like(given: Sequence[Any]) -> Any:
    """Return a new seed, from torch's generator for torch's tensors, and otherwise from numpy's."""
    if (given and isinstance(given[0], np.ndarray)) or not (torch := sys.modules.get("torch")):
        return np.random.randint(-(2**31), 2**31, SEED_WORDS, np.int32)
    return torch.randint(-(2**31), 2**31, [SEED_WORDS], dtype=torch.int32)


class Nesting:
    """Converts between a nested value and the flat list of its tensors, as a pytree spec does."""

    def __init__(self, text: str) -> None:
        self._root = json.loads(text)["root"]

    def nest(self, tensors: Sequence[Any]) -> Any:
        """Return the nested value that has these tensors as its leaves."""
        return _nest(self._root, iter(tensors))

    def flatten_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Return the arguments that stand where the example had tensors.

        All other arguments must equal the example's.
        """
        if self._root["kind"] == _NAMED:
            names = self._root["keys"]
            if self._root["seeded"] and len(args) < len(names) and names[-1] not in kwargs:
                kwargs = {**kwargs, names[-1]: _seed_like([*args, *kwargs.values()])}
            if len(args) > len(names) or kwargs.keys() != set(names[len(args) :]):
                raise InvalidValueError("each goes once, by position or by name")
            return [*args, *map(kwargs.get, names[len(args) :])]
        positional, keywords = self._root["children"]
        if not (kwargs or keywords["children"]) and positional["children"] == [TENSOR] * len(args):
            return list(args)
        return [*_flatten(positional, args, "args"), *_flatten(keywords, kwargs, "kwargs")]


def flat_arguments(
    manifest: Manifest, nesting: Nesting | None, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Sequence[Any]:
    """Return a call's tensor arguments in order, or raise if they do not nest as compiled."""
    specs = manifest.interface.inputs
    try:
        if nesting:
            return nesting.flatten_call(args, kwargs)
        if kwargs or len(args) != len(specs):
            raise InvalidValueError(f"args must have {len(specs)} items, and kwargs none")
    except InvalidValueError as error:
        expected = ", ".join(spec.name for spec in specs)
        keywords = f" and the keywords {', '.join(kwargs)}" if kwargs else ""
        raise InvalidValueError(
            f"{manifest.name} takes the tensors ({expected}), passed as when it was compiled; "
            f"got {len(args)} positional{keywords}: {error}"
        ) from None
    return args


def _nest(node: Any, tensors: Iterator[Any]) -> Any:
    if node == TENSOR:
        return next(tensors)
    if "value" in node:
        return node["value"]
    kind, keys = node["kind"], node["keys"]
    children = [_nest(child, tensors) for child in node["children"]]
    if keys is None:
        return children if kind == "list" else tuple(children)
    if kind == _NAMED:
        (results := Results(children)).names = keys
        return results
    if kind == "namedtuple":
        return namedtuple("Result", keys)(*children)
    return (dict if kind == "dict" else Fields)(zip(keys, children))


def _flatten(node: Any, value: Any, path: str) -> Iterator[Any]:
    if node == TENSOR:
        yield value
        return
    if "value" in node:
        if hasattr(value, "__dlpack__") or value != node["value"]:
            got = "a tensor" if hasattr(value, "__dlpack__") else repr(value)
            raise InvalidValueError(f"{path} was compiled as {node['value']!r}, but is {got}")
        return
    keys, children = node["keys"], node["children"]
    if keys is None or isinstance(value, tuple):
        keys = range(len(children))
        items = list(value) if isinstance(value, tuple | list) else [_MISSING]
        wanted = f"{len(children)} items"
    else:
        fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        items = [fields.get(key, _MISSING) for key in keys]
        if fields is value and len(fields) != len(keys):
            items = [_MISSING]
        wanted = f"the keys {keys}"
    if len(items) != len(children) or any(item is _MISSING for item in items):
        raise InvalidValueError(f"{path} must have {wanted}")
    for key, child, item in zip(keys, children, items):
        yield from _flatten(child, item, f"{path}[{key!r}]")

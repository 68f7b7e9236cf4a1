"""How the tensors of a call nest, as JSON that needs none of the classes that held them.

A node is "tensor", {"value": constant}, or {"kind", "keys", "children"}.
"""

import json
from collections import namedtuple
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.utils import _pytree as pytree

from stridewise.errors import InvalidValueError, UnsupportedError

_TENSOR = "tensor"
_KINDS: dict[Any, str] = {tuple: "tuple", list: "list", dict: "dict", namedtuple: "namedtuple"}
_MISSING = object()


class Fields(dict[str, Any]):
    """Stands in for a result's class that is not imported. It reads by name, key or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: str | int) -> Any:
        return list(self.values())[key] if isinstance(key, int) else super().__getitem__(key)


def describe_tree(spec: pytree.TreeSpec, leaves: Sequence[Any]) -> str:
    described = {"root": _describe(spec, iter(leaves))}
    with suppress(NotImplementedError, TypeError):
        described["torch"] = pytree.treespec_dumps(spec)
    try:
        return json.dumps(described)
    except TypeError as error:
        raise UnsupportedError(
            f"arguments, results and their keys must be tensors, numbers, strings or None: {error}"
        ) from None


def _describe(spec: pytree.TreeSpec, leaves: Iterator[Any]) -> Any:
    if spec.is_leaf():
        leaf = next(leaves)
        return _TENSOR if isinstance(leaf, torch.Tensor) else {"value": leaf}
    children = [_describe(spec.child(index), leaves) for index in range(spec.num_children)]
    keys = getattr(spec.context, "_fields", spec.context)
    if isinstance(keys, list) and keys and isinstance(keys[0], list):
        keys = keys[0]  # A dataclass lists its fields, and then those that are None.
    if not isinstance(keys, list | tuple) or len(keys) != len(children):
        keys = None
    kind = _KINDS.get(spec.type, "tuple" if keys is None else "fields")
    return {"kind": kind, "keys": keys, "children": children}


class Tree:
    """Goes between a nested value and its tensors."""

    def __init__(self, text: str) -> None:
        described = json.loads(text)
        self._root, self._exact = described["root"], None
        # torch knows a class only once the library that defines it is imported.
        with suppress(KeyError, NotImplementedError, ImportError):
            self._exact = pytree.treespec_loads(described["torch"])

    def nest(self, tensors: Sequence[torch.Tensor]) -> Any:
        if self._root == _TENSOR:
            return tensors[0]
        if self._exact is not None:
            return pytree.tree_unflatten(list(_leaves(self._root, iter(tensors))), self._exact)
        return _nest(self._root, iter(tensors))

    def flatten_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """What stands where the example had tensors. All else must equal the example."""
        positional, keywords = self._root["children"]
        if not (kwargs or keywords["children"]) and positional["children"] == [_TENSOR] * len(args):
            return list(args)
        return [*_flatten(positional, args, "args"), *_flatten(keywords, kwargs, "kwargs")]


def _leaves(node: Any, tensors: Iterator[torch.Tensor]) -> Iterator[Any]:
    if node == _TENSOR or "value" in node:
        yield _nest(node, tensors)
    else:
        for child in node["children"]:
            yield from _leaves(child, tensors)


def _nest(node: Any, tensors: Iterator[torch.Tensor]) -> Any:
    if node == _TENSOR:
        return next(tensors)
    if "value" in node:
        return node["value"]
    kind, keys = node["kind"], node["keys"]
    children = [_nest(child, tensors) for child in node["children"]]
    if keys is None:
        return children if kind == "list" else tuple(children)
    if kind == "namedtuple":
        return namedtuple("Result", keys)(*children)
    return (dict if kind == "dict" else Fields)(zip(keys, children))


def _flatten(node: Any, value: Any, path: str) -> Iterator[Any]:
    if node == _TENSOR:
        yield value
        return
    if "value" in node:
        if isinstance(value, torch.Tensor) or value != node["value"]:
            got = "a tensor" if isinstance(value, torch.Tensor) else repr(value)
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


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors of a nested value, in order."""
    tensors = []
    for leaf in pytree.tree_leaves(value):
        if isinstance(leaf, Fields):
            tensors += tensors_in(list(leaf.values()))
        elif isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
    return tensors

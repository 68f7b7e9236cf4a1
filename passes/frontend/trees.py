"""Converts between torch's pytree specs and our own description of how a call's tensors nest."""

import json
from collections import namedtuple
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.utils import _pytree as pytree

from stridewise.core.nesting import TENSOR, Fields, Nesting, Results
from stridewise.errors import UnsupportedError

_KINDS: dict[Any, str] = {tuple: "tuple", list: "list", dict: "dict", namedtuple: "namedtuple"}


def describe_tree(spec: pytree.TreeSpec, leaves: Sequence[Any]) -> str:
    """Return a pytree's structure as JSON, including the leaves that are not tensors."""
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
        return TENSOR if isinstance(leaf, torch.Tensor) else {"value": leaf}
    children = [_describe(spec.child(index), leaves) for index in range(spec.num_children)]
    keys = getattr(spec.context, "_fields", spec.context)
    if isinstance(keys, list) and keys and isinstance(keys[0], list):
        keys = keys[0]  # A dataclass lists its fields, and then those that are None.
    if not isinstance(keys, list | tuple) or len(keys) != len(children):
        keys = None
    kind = _KINDS.get(spec.type, "tuple" if keys is None else "fields")
    return {"kind": kind, "keys": keys, "children": children}


class Tree(Nesting):
    """A nesting that rebuilds results in their original classes, where torch knows those."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._exact = None
        # torch knows a class only once the library that defines it is imported.
        with suppress(KeyError, NotImplementedError, ImportError):
            self._exact = pytree.treespec_loads(json.loads(text)["torch"])

    def nest(self, tensors: Sequence[torch.Tensor]) -> Any:
        if self._root == TENSOR:
            return tensors[0]
        if self._exact is not None:
            return pytree.tree_unflatten(list(_leaves(self._root, iter(tensors))), self._exact)
        return super().nest(tensors)


def _leaves(node: Any, tensors: Iterator[torch.Tensor]) -> Iterator[Any]:
    if node == TENSOR or "value" in node:
        yield next(tensors) if node == TENSOR else node["value"]
    else:
        for child in node["children"]:
            yield from _leaves(child, tensors)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Return the tensors of a nested value, in order."""
    tensors = []
    for leaf in pytree.tree_leaves(value):
        if isinstance(leaf, Fields):
            tensors += tensors_in(list(leaf.values()))
        elif isinstance(leaf, Results):
            tensors += leaf
        elif isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
    return tensors

"""Derives variants of a model: another batch size, dtype or layout, or one submodule alone."""

import re
from collections.abc import Callable
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from stridewise.core.layout import LOGICAL_ORDER, parse_layout
from stridewise.core.permutation import Permutation
from stridewise.errors import InvalidValueError
from stridewise.passes.frontend.examples import Example
from stridewise.passes.frontend.replicas import replica_of
from stridewise.passes.frontend.trees import tensors_in
from stridewise.passes.signatures import fields
from stridewise.passes.signatures.tensors import dtype_name


def with_batch(example: Example, batch: int) -> Example:
    """Return the example at another batch size, by repeating or dropping samples.

    The batch is the first tensor's first axis, and any other first axis of the same length.
    """
    if not (tensors := [t for t in tensors_in((example.args, example.kwargs)) if t.dim()]):
        raise InvalidValueError(f"{example.name} takes no tensor that could have a batch")
    old = len(tensors[0])

    def repeated(tensor: Tensor) -> Tensor:
        if tensor.shape[:1] != (old,):
            return tensor
        return _stored(tensor[torch.arange(batch) % old], Permutation.of(tensor))

    return _changed(example, f"batch {batch}", repeated, example.module)


def with_dtype(example: Example, name: str) -> Example:
    """Return the example with its floating-point arguments and weights cast to another dtype."""
    dtype = fields.float_dtype(name)

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return _changed(example, dtype_name(dtype).short, cast, replica_of(example.module).to(dtype))


def with_layout(example: Example, name: str) -> Example:
    """Return the example with its images and filters in another layout.

    The images are its floating-point arguments of the highest rank.
    """
    tensors = tensors_in((example.args, example.kwargs))
    rank = max((t.dim() for t in tensors if t.is_floating_point()), default=0)
    if rank not in LOGICAL_ORDER:
        raise InvalidValueError(f"{example.name} takes no image of 3 to 5 axes to give a layout")
    order = parse_layout(re.sub("D?HW", LOGICAL_ORDER[rank][2:], name.upper()), rank, "--layouts")

    def laid_out(tensor: Tensor) -> Tensor:
        is_image = tensor.dim() == rank and tensor.is_floating_point()
        return _stored(tensor, order) if is_image else tensor

    module = replica_of(example.module)
    # Filters change layout as under `module.to(memory_format=...)`, which is how eager is run.
    if rank > 3 and order in (Permutation.identity(rank), Permutation.channels_last(rank)):
        for parameter in module.parameters():
            parameter.data = laid_out(parameter.data)
    return _changed(example, name.upper(), laid_out, module)


def taken_out(example: Example, path: str) -> Example:
    """Return the submodule at `path`, with the arguments of its first call in the model.

    Floating-point arguments require gradients, as they would inside the model.
    """
    modules, calls = dict(example.module.named_modules()), list[Any]()
    if path not in modules:
        hint = "".join(f"; did you mean {near}?" for near in get_close_matches(path, modules, 1))
        raise InvalidValueError(f"{example.name} has no module {path!r}{hint}")

    def leaf(tensor: Tensor) -> Tensor:
        return tensor.clone().requires_grad_(tensor.is_floating_point())

    def note(_: object, *given: Any) -> None:
        calls.append(calls[0] if calls else pytree.tree_map_only(Tensor, leaf, given))

    with modules[path].register_forward_pre_hook(note, with_kwargs=True), torch.no_grad():
        try:
            example.module(*example.args, **example.kwargs)
        except Exception as error:  # It runs the user's code, which may raise anything.
            raise InvalidValueError(f"{example.name} fails on its examples: {error}") from error
    if not calls:
        raise InvalidValueError(f"{example.name} never calls its module {path} by itself")
    return Example(f"{example.name} {path}", modules[path], *calls[0])


def _stored(tensor: Tensor, order: Permutation) -> Tensor:
    strides = order.strides(tensor.shape)
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor)


def _changed(
    example: Example, label: str, change: Callable[[Tensor], Tensor], module: torch.nn.Module
) -> Example:
    """Return the example with another module, and with `change` applied to each tensor argument."""
    args, kwargs = pytree.tree_map_only(
        Tensor,
        lambda tensor: change(tensor.detach()).requires_grad_(tensor.requires_grad),
        (tuple(example.args), dict(example.kwargs)),
    )
    return replace(example, name=f"{example.name} {label}", module=module, args=args, kwargs=kwargs)

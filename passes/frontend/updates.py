"""Finds the tensors that a module's call changes, by running it once on fake tensors."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from stridewise.errors import UnsupportedError
from stridewise.passes.frontend.fast_tracer import as_when_exporting
from stridewise.passes.frontend.preserving import Snapshot
from stridewise.passes.frontend.trees import tensors_in
from stridewise.passes.frontend.watching import SHARED_STATE, Watch


class Updates(NamedTuple):
    """What a call changes: its arguments, by position among the tensors, and the module's own."""

    arguments: Sequence[int]
    # Each tensor that the module updates in place, or replaces and reads again in the next call.
    state: Sequence[torch.Tensor]


def find_updates(module: torch.nn.Module, example: Any, snapshot: Snapshot) -> Updates | None:
    """Return what a call on the example changes, or None if it is nothing, or cannot be found."""
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    seen, slots = _Accesses(), (before := Snapshot(module)).slots()
    with snapshot.restored():
        try:
            fakes = {id(slot.tensor): mode.from_tensor(slot.tensor.detach()) for slot in slots}
            for slot in slots:
                slot.set(fakes[id(slot.tensor)])
            with mode, as_when_exporting():
                args, kwargs = pytree.tree_map_only(torch.Tensor, torch.empty_like, example)
                given = tensors_in((args, kwargs))
                with Watch().over(module), seen:
                    module(*args, **kwargs)
        except Exception:  # It runs the user's code, and the real trace has the better message.
            return None
        state: dict[int, torch.Tensor] = {}
        holders: defaultdict[int, dict[int, bool]] = defaultdict(dict)
        for slot in slots:
            old, new = fakes[id(slot.tensor)], slot.get()
            is_replaced = new is not old and _storage(old) in seen.read and _is_like(new, old)
            if old.numel() and (is_replaced or _storage(old) in seen.written):
                state[id(slot.tensor)] = slot.tensor
                holders[_storage(new if is_replaced else old)][id(old)] = is_replaced
        arguments = [n for n, tensor in enumerate(given) if _storage(tensor) in seen.written]
        if not (state or arguments):
            return None
        if (name := before.changed_number()) is not None:
            raise UnsupportedError(
                f"the module changes the Python number {name!r} in each call, which a kernel would "
                "freeze: keep it in a tensor, or pass it as one"
            )
        is_shared = any(len(own) > 1 and any(own.values()) for own in holders.values())
        if is_shared and not seen.written.isdisjoint(map(_storage, fakes.values())):
            raise UnsupportedError(SHARED_STATE)
    return Updates(arguments, list(state.values()))


def _storage(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def _is_like(new: object, old: torch.Tensor) -> bool:
    return isinstance(new, torch.Tensor) and (new.shape, new.dtype) == (old.shape, old.dtype)


class _Accesses(TorchDispatchMode):
    """A dispatch mode that notes which storages its ops take, and which they write to."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # Holding each tensor keeps its storage's address from being used again.
        self.read: dict[int, torch.Tensor] = {}
        self.written: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        declared = op._schema.arguments
        given = dict(zip((each.name for each in declared), args)) | (kwargs or {})
        written = [each.name for each in declared if each.alias_info and each.alias_info.is_write]
        if "batch_norm" in op.name() and given.get("training"):
            # These ops do not declare it.
            written += "running_mean", "running_var"
        self.read |= {_storage(tensor): tensor for tensor in tensors_in(given)}
        self.written |= set(map(_storage, tensors_in([given.get(name) for name in written])))
        return op(*args, **(kwargs or {}))

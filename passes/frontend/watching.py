"""Watches a module's call under either tracer, for side effects that a kernel could not repeat."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from stridewise.errors import UnsupportedError
from stridewise.passes.frontend.allowed import has_data, name_of
from stridewise.passes.frontend.eager_equivalents import EAGER_EQUIVALENTS
from stridewise.passes.frontend.preserving import Snapshot

CHANGES_STATE = (
    "the module changes a tensor in a way that a kernel cannot repeat: update it in place or "
    'assign one of the same shape, or use torch.compile(backend="stridewise")'
)
SHARED_STATE = (
    "the module updates a tensor that it also reaches under another name or through a stored view: "
    "keep one reference to it, and take views in forward"
)
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}


class Watch(TorchFunctionMode):
    """A torch function mode that refuses a module which writes to the user's own tensors.

    With `repeated`, the module is first called on other arguments, so the trace is of a second
    call.
    """

    def __init__(self, repeated: bool = False) -> None:
        super().__init__()
        self._repeated = repeated
        # The stack of the module's active calls. While it is empty, only the tracer is running.
        self._calls: list[tuple[Snapshot, Snapshot] | None] = []
        # Why the trace is wrong, if it succeeds only because the user's code catches an error.
        self._refusal = ""
        self._is_in_torch = False
        # Whether the call has left a tensor where the next one may find it.
        self.keeps_tensors = False
        # Whether it has changed any other Python state of the user's.
        self.changes_objects = False

    @contextmanager
    def over(self, module: torch.nn.Module) -> Iterator[None]:
        """Watch the calls that are made to `module` inside the block."""

        def before(_: object, args: Any, kwargs: Any) -> None:
            given = *args, *kwargs.values()
            self._calls.append(None if self._calls else (Snapshot(module), Snapshot(*given)))
            if self._repeated and len(self._calls) == 1:
                other = pytree.tree_map_only(torch.Tensor, torch.empty_like, (args, kwargs))
                module(*other[0], **other[1])

        def after(_: object, __: object, results: object) -> None:
            if self._calls and (snapshots := self._calls.pop()):
                self.keeps_tensors |= snapshots[0].has_new_tensors()
                self.changes_objects |= snapshots[0].has_changed()
                # A KV cache is passed in and returned, and so is not lost.
                if results is not None and snapshots[1].has_new_tensors_beyond(results):
                    raise Refusal(CHANGES_STATE)

        hooks = torch.nn.Module.register_forward_pre_hook, torch.nn.Module.register_forward_hook
        with ExitStack() as undo, self:
            self._refusal = ""
            undo.callback(self._calls.clear)
            undo.enter_context(hooks[0](module, before, prepend=True, with_kwargs=True))
            undo.enter_context(hooks[1](module, after, always_call=True))
            yield

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if not self._calls:
            return func(*args, **kwargs)
        if name == "data":
            return args[0].detach()
        if name == "data=" and args[0] is args[1]:  # As in a `.to()` that has nothing to do.
            return None
        # torch.export would make these changes to the user's own tensors.
        if name == "data=" or any(map(has_data, _written_by(name, args, kwargs))):
            self._refusal = CHANGES_STATE
            raise Refusal(CHANGES_STATE)
        equivalent: Callable[..., Any] = EAGER_EQUIVALENTS.get(func, func)
        self._is_in_torch = True
        try:
            return equivalent(*args, **kwargs)
        except Exception:
            self._note_failure(name)
            raise
        finally:
            self._is_in_torch = False

    @contextmanager
    def over_export(self, module: torch.nn.Module) -> Iterator[None]:
        """Watch `module` under torch.export, and refuse it if it catches a tracing error.

        There a tensor's value may become a symbol, on which only a later branch fails.
        """
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        make = ShapeEnv._make_data_dependent_error

        def noting(*args: Any, **kwargs: Any) -> Any:
            if self._calls and not self._is_in_torch:
                self._note_failure("a branch on a tensor's value")
            return make(*args, **kwargs)

        with mock.patch.object(ShapeEnv, "_make_data_dependent_error", noting), self.over(module):
            yield
        if self._refusal:
            raise UnsupportedError(self._refusal)

    def _note_failure(self, subject: str) -> None:
        self._refusal = (
            f"the module catches an error from {subject}, which may arise only because a trace has "
            'no data: use torch.compile(backend="stridewise")'
        )


class Refusal(BaseException):
    """Raised to abort a trace.

    It is a `BaseException`, so that the user's `except Exception` does not take it for a failed op.
    """


@contextmanager
def refusing() -> Iterator[None]:
    """Turn a `Refusal` from inside the block into an `UnsupportedError`."""
    try:
        yield
    except Refusal as refusal:
        raise UnsupportedError(str(refusal)) from None


def _written_by(name: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Return the operands that a call writes to, in place or through `out=`."""
    is_method = name.endswith("_") and not name.endswith(("__", "_grad_"))
    in_place = is_method or name in _IN_PLACE or kwargs.get("inplace")
    first = [*args, *kwargs.values()][:1] if in_place else []
    return pytree.tree_leaves([first, kwargs.get("out")])

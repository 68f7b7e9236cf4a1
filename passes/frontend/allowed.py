"""Limits what a module may ask of a tensor under the fast tracer.

A module may run ops, which the tracer sees, and read tensor metadata. Anything else, such as
`.numpy()` or `.data_ptr()`, may reach for data that a fake tensor does not have.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._mode_utils import no_dispatch

T = TypeVar("T")

_BINARY = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift"
_OTHERS = "eq ne lt le gt ge neg pos abs invert getitem setitem len iter reversed hash"
_OPERATORS = {f"__{side}{name}__" for name in _BINARY.split() for side in ("", "r", "i")}
_OPERATORS |= {f"__{name}__" for name in _OTHERS.split()}
_METHODS = """
    shape ndim ndimension nelement dtype device layout itemsize requires_grad is_cpu is_cuda is_meta
    is_mps is_nested is_sparse is_quantized is_mkldnn T mT data type float double half bfloat16 long
    int short char byte bool new _set_grad_enabled data= grad grad_fn is_leaf
"""
# These build a tensor from Python data, and read any tensor inside it without dispatching an op.
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
# ATen has ops by these names too, but the methods bypass the dispatcher.
_PAST_THE_DISPATCHER = {"item", "set_", "set_data", "resize_", "is_set_to", "backward", "format"}
_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__"}
_LIBRARIES = ("torch.nn.functional", "torch.functional", "torch._C._nn", "torch._C._linalg")


class NotRecorded(BaseException):
    """Raised when the fast tracer gives up, which hands the module to torch.export.

    It is a `BaseException`, so that the user's `except Exception` does not catch it.
    """


@contextmanager
def failing_in_torch() -> Iterator[None]:
    """Turn any exception in the block into `NotRecorded`.

    The user's code and torch's may raise anything. torch.export then succeeds, or says why not.
    """
    try:
        yield
    except Exception as error:
        raise NotRecorded(repr(error)) from error


class OnlyAllowed(TorchFunctionMode):
    """A torch function mode that raises `NotRecorded` for any call that the tracer cannot see."""

    def __init__(self) -> None:
        super().__init__()
        # Failures are remembered because a bare `except` in the user's code catches even
        # `NotRecorded`, and the trace would then follow a path that eager never takes.
        self.has_failed = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        try:
            kwargs = kwargs or {}
            # Weights are frozen, so reading their values at trace time is safe.
            if name_of(func) in _READS and has_data(args[0]):
                with no_dispatch():
                    return func(*args, **kwargs)
            if not _is_allowed(func, args, kwargs):
                raise NotRecorded(f"it uses {name_of(func)}")
            return without_pointers(func(*args, **kwargs))
        except BaseException:
            self.has_failed = True
            raise


def name_of(function: Any) -> str:
    """Return `add_` for that method or op, and `data` or `data=` for that attribute's accessors."""
    name: str = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return f"{getattr(function.__self__, '__name__', '')}{'=' * (name == '__set__')}"
    return name.partition(".")[0]


def _is_allowed(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    name, is_of_a_library = name_of(function), getattr(function, "__module__", "") in _LIBRARIES
    return (is_of_a_library or _is_listed(name)) and not _hides_a_tensor(name, args, kwargs)


@functools.cache
def _is_listed(name: str) -> bool:
    if name in _OPERATORS or name in _FROM_DATA or name in _METHODS.split():
        return True
    is_op = isinstance(getattr(torch.ops.aten, name, None), torch._ops.OpOverloadPacket)
    return is_op and name not in _PAST_THE_DISPATCHER


def _hides_a_tensor(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether the call reads a tensor from inside a list or tuple, without any op."""
    given = [*args, *kwargs.values()]
    if name in ("__getitem__", "__setitem__"):
        given = [*args[1], *args[2:]] if isinstance(args[1], tuple) else given
    elif name not in _FROM_DATA:
        return False
    nested = pytree.tree_leaves([each for each in given if isinstance(each, list | tuple)])
    return any(isinstance(leaf, torch.Tensor) for leaf in nested)


def without_pointers(value: T) -> T:
    """Make traced tensors raise in C++ that asks for their data, as `to_dlpack` does."""
    for each in value if isinstance(value, tuple | list) else [value]:
        if isinstance(each, torch.Tensor) and torch._is_functional_tensor(each):
            torch._C._set_throw_on_mutable_data_ptr(each)
    return value


def has_data(value: object) -> bool:
    """Return whether `value` is one of the user's real tensors, and not a tracer's."""
    if not isinstance(value, torch.Tensor) or torch._is_functional_tensor(value):
        return False
    return not torch._C._dispatch_keys(value).has(torch._C.DispatchKey.Python)

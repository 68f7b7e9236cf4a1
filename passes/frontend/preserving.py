"""Restores the Python state that tracing has changed.

Tracing runs the user's code on fake tensors. Code that keeps one, in an attribute, a closure, a
global or a cache, would leave the user's eager model broken. So a `Snapshot` walks the objects that
the model can reach, and takes a shallow copy of each *holder*: a container, a closure cell, a
class, an object's slots or the globals that a function names.
"""

import functools
import sys
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

# These packages are not searched. Their functions and classes keep no tensors, and most of their
# objects are live resources, such as files and locks.
_CLOSED = {*sys.stdlib_module_names, "torch", "numpy", "sympy", "stridewise"} - {"__main__"}
_OPEN_CLASSES = ("torch.", "types", "argparse", "collections", "functools", "weakref")
_ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device))
_SEQUENCES = (list, set, deque)
_CALLED = (types.FunctionType, torch.nn.Module)
_ABSENT = object()
# A larger array is data, such as a mapped file, and would be too costly to copy.
_MOST_ARRAY_BYTES = 2**20


class _Held(NamedTuple):
    holder: Any
    contents: dict[Any, Any]
    # A library may have done what cannot be undone, such as importing a package.
    is_a_librarys: bool


class Snapshot:
    """The state that is reachable from `roots`, and from the variables that their code names."""

    def __init__(self, *roots: object) -> None:
        self._held: list[_Held] = []
        self._tensors: list[tuple[torch.Tensor, bool]] = []
        self._caches: list[tuple[Any, int]] = []
        self._arrays: list[tuple[Any, Any]] = []
        # The address ranges of the numpy arrays whose elements were restored.
        self.rewritten: list[range] = []
        # Holding each object keeps its `id` from being used again.
        seen: dict[int, object] = {}
        waiting = deque((root, False) for root in roots)
        while waiting:
            value, is_a_librarys = waiting.popleft()
            if type(value) in _ATOMS or id(value) in seen:
                continue
            seen[id(value)] = value
            is_a_librarys = is_a_librarys or _is_installed(value)
            inner = ((each, is_a_librarys) for each in self._visit(value, is_a_librarys))
            # The user's objects are visited first, so that none is mistaken for a library's.
            (waiting.extend if is_a_librarys else waiting.extendleft)(list(inner))

    def _visit(self, value: Any, is_a_librarys: bool) -> Iterator[object]:
        """Record the state of one object, and yield the objects that it refers to."""

        def keep(holder: Any) -> Iterable[object]:
            self._held.append(_Held(holder, contents := _contents(holder), is_a_librarys))
            return contents.values()

        kind = type(value)
        if issubclass(kind, types.FunctionType):
            yield from (*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__)
            if _is_searched(value):
                yield from chain(*map(keep, _named_globals(value)))
        elif issubclass(kind, type):
            if _is_searched(value):
                yield from (*keep(value), *value.__bases__)
            return
        elif issubclass(kind, (dict, types.CellType, *_SEQUENCES)):
            yield from keep(value)
        elif issubclass(kind, tuple | frozenset):
            yield from value
        elif issubclass(kind, torch.Tensor):
            self._tensors.append((value, value.requires_grad))
        elif kind is np.ndarray and value.flags.writeable and value.nbytes <= _MOST_ARRAY_BYTES:
            self._arrays.append((value, value.copy()))
        elif issubclass(kind, threading.local):
            yield vars(value)
        elif kind is types.MethodType:
            yield from (value.__func__, value.__self__)
        elif kind in (staticmethod, classmethod, property):
            yield value.fget if kind is property else value.__func__
        elif kind is functools.partial:
            yield from (value.func, value.args, value.keywords)
        elif kind is functools._lru_cache_wrapper:
            self._caches.append((value, value.cache_info().misses))
        if _package_of(kind) not in _CLOSED:
            yield from (kind, *keep(_Slots(value)))
        elif not (kind.__module__.startswith(_OPEN_CLASSES) or issubclass(kind, _CALLED)):
            return
        with suppress(AttributeError):
            yield object.__getattribute__(value, "__dict__")

    def slots(self) -> list["Slot"]:
        """Return each place that held a tensor at the snapshot, and can be given another."""
        return [
            Slot(held.holder, key, value)
            for held in self._held
            if not isinstance(held.holder, set)
            for key, value in held.contents.items()
            if issubclass(type(value), torch.Tensor)
        ]

    def changed_number(self) -> object:
        """Return the key of an int or a float that has changed since the snapshot, or None."""
        for held in filter(_differs, self._held):
            now = _contents(held.holder)
            for key, value in held.contents.items():
                if (
                    type(value) in (int, float)
                    and type(now.get(key)) in (int, float)
                    and now[key] != value
                ):
                    return getattr(key, "__name__", key)
        return None

    def has_changed(self) -> bool:
        """Return whether anything of the user's now holds something else."""
        return any(_differs(held) for held in self._held if not held.is_a_librarys)

    def has_new_tensors(self) -> bool:
        """Return whether anything now holds a tensor that it did not hold at the snapshot."""
        return any(map(_new_tensors, self._held)) or any(map(_has_grown, self._caches))

    def has_new_tensors_beyond(self, others: object) -> bool:
        """Return whether anything now holds a new tensor that is not reachable from `others`."""
        known = {id(tensor) for tensor, _ in Snapshot(others)._tensors}
        known |= {id(tensor) for tensor, _ in self._tensors}
        return any(id(tensor) not in known for tensor in chain(*map(_new_tensors, self._held)))

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Restore the recorded state when the block ends, even if it raises."""
        try:
            yield
        finally:
            self._restore()

    def _restore(self) -> None:
        for held in self._held:
            if _differs(held) and (not held.is_a_librarys or _new_tensors(held)):
                _put_back(held.holder, held.contents)
        for tensor, requires_grad in self._tensors:
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)
        for array, before in self._arrays:
            if array.shape == before.shape and array.tobytes() != before.tobytes():
                array[...] = before
                self.rewritten.append(range(array.ctypes.data, array.ctypes.data + array.nbytes))
        for cache, _ in filter(_has_grown, self._caches):
            cache.cache_clear()
        self._caches = [(cache, cache.cache_info().misses) for cache, _ in self._caches]
        torch.clear_autocast_cache()


class Slot(NamedTuple):
    """A place that holds a tensor, such as a module's buffer or an object's attribute."""

    holder: Any
    key: Any
    tensor: torch.Tensor

    def get(self) -> object:
        """Return what it holds now."""
        return _contents(self.holder).get(self.key)

    def set(self, value: object) -> None:
        """Make it hold `value`, without running any of its owner's code."""
        _put_back(self.holder, _contents(self.holder) | {self.key: value})


class _Variables(NamedTuple):
    """The globals that a function names, which are the only ones that it can change."""

    scope: dict[str, Any]
    names: set[str]


class _Slots:
    """The attributes of an object that has `__slots__`."""

    def __init__(self, owner: Any) -> None:
        kind: Any = type(owner)
        self.owner, self.members = owner, _members_of(kind)


@functools.lru_cache(maxsize=1024)
def _members_of(kind: type) -> list[Any]:
    own = (vars(base).values() for base in kind.__mro__ if "__slots__" in vars(base))
    return [each for each in chain(*own) if isinstance(each, types.MemberDescriptorType)]


def _package_of(value: Any) -> str:
    is_function = isinstance(value, types.FunctionType)
    name = value.__globals__.get("__name__") if is_function else value.__module__
    return str(name).partition(".")[0]


def _is_installed(value: object) -> bool:
    if not issubclass(type(value), types.FunctionType | type):
        return False
    module = sys.modules.get(_package_of(value))
    return "-packages" in str(getattr(module, "__file__", ""))


def _is_searched(code: object) -> bool:
    """Return whether the globals of a function, or the attributes of a class, may hold tensors.

    Those of an installed package do only if it uses torch. Its objects are searched in any case.
    """
    package = _package_of(code)
    is_idle = _is_installed(code) and package not in _users_of_torch(len(sys.modules))
    return package not in _CLOSED and not is_idle


@functools.lru_cache(maxsize=1)
def _users_of_torch(loaded: int) -> set[str]:
    """Return the packages that have a module with `torch` among its globals."""
    modules = ((name, getattr(each, "__dict__", ())) for name, each in list(sys.modules.items()))
    return {name.partition(".")[0] for name, scope in modules if "torch" in scope}


def _named_globals(function: Any) -> Iterator[_Variables]:
    """Yield the globals that a function names, in its own module and in any that it names."""
    codes, names = [function.__code__], set[str]()
    for code in codes:
        names.update(code.co_names)
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    scopes = [function.__globals__]
    for scope in scopes:
        named = [scope[name] for name in names & scope.keys()]
        yield _Variables(scope, names)
        for module in (each for each in named if issubclass(type(each), types.ModuleType)):
            inner = object.__getattribute__(module, "__dict__")
            is_open = str(inner.get("__name__")).partition(".")[0] not in _CLOSED
            if is_open and not any(inner is each for each in scopes):
                scopes.append(inner)


def _contents(holder: Any) -> dict[Any, Any]:
    """Return a shallow copy of a holder's contents, as a dict.

    A subclass's own methods are bypassed, since they may compute or raise.
    """
    if isinstance(holder, dict):
        return dict(_base_of(holder).items(holder))
    if isinstance(holder, _SEQUENCES):
        items = _base_of(holder).__iter__(holder)
        is_set = isinstance(holder, set)
        return {id(each): each for each in items} if is_set else dict(enumerate(items))
    if isinstance(holder, _Variables):
        return {name: holder.scope[name] for name in holder.names if name in holder.scope}
    if isinstance(holder, type):
        return dict(vars(holder))
    found = {}
    for member, owner in _places_of(holder):
        with suppress(AttributeError, ValueError):
            found[member] = member.__get__(owner)
    return found


def _places_of(holder: Any) -> list[tuple[Any, object]]:
    if isinstance(holder, _Slots):
        return [(member, holder.owner) for member in holder.members]
    return [(vars(types.CellType)["cell_contents"], holder)]


def _base_of(holder: object) -> Any:
    return next(base for base in (OrderedDict, dict, *_SEQUENCES) if isinstance(holder, base))


def _differs(held: _Held) -> bool:
    now = _contents(held.holder)
    return [*now] != [*held.contents] or any(now[k] is not v for k, v in held.contents.items())


def _new_tensors(held: _Held) -> list[torch.Tensor]:
    now = _contents(held.holder).items()
    new = [value for key, value in now if held.contents.get(key, _ABSENT) is not value]
    return [tensor for tensor, _ in Snapshot(*new)._tensors] if new else []


def _has_grown(cache: tuple[Any, int]) -> bool:
    return bool(cache[0].cache_info().misses != cache[1])


def _put_back(holder: Any, contents: dict[Any, Any]) -> None:
    now = _contents(holder)
    # Importing a submodule makes it a variable of its package, and happens only once.
    added = [k for k in now if k not in contents and not isinstance(now[k], types.ModuleType)]
    changed = {k: v for k, v in contents.items() if now.get(k, _ABSENT) is not v}
    if isinstance(holder, _SEQUENCES):
        (base := _base_of(holder)).clear(holder)
        getattr(base, "update" if base is set else "extend")(holder, contents.values())
    elif isinstance(holder, dict):
        base = _base_of(holder)
        is_reordered = [k for k in now if k in contents] != [*contents]
        for key in now if is_reordered else added:
            base.__delitem__(holder, key)
        for key, value in (contents if is_reordered else changed).items():
            base.__setitem__(holder, key, value)
    elif isinstance(holder, _Variables):
        for key in added:
            del holder.scope[key]
        holder.scope.update(changed)
    elif isinstance(holder, type):
        for key in added:
            type.__delattr__(holder, key)
        for key, value in changed.items():
            type.__setattr__(holder, key, value)
    else:
        for member, owner in _places_of(holder):
            if member in added:
                member.__delete__(owner)
            elif member in changed:
                member.__set__(owner, changed[member])

"""Converts frozen dataclasses to JSON and back, and checks types on the way in."""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from stridewise.core.sizes import Size, read_size

T = TypeVar("T")

_SCALARS = (str, int, float)


def to_json(value: Any) -> Any:
    """Return plain lists and dicts for a tree of dataclasses, tuples and mappings.

    An object whose class has a `parse` method is stored as text.
    """
    if value is None or isinstance(value, _SCALARS):
        return value
    if isinstance(value, Size):
        return {"size": repr(value)}
    if hasattr(value, "parse"):
        return repr(value)
    if dataclasses.is_dataclass(value):
        fields = _fields(type(value))
        return {key: to_json(getattr(value, name)) for key, (name, _) in fields.items()}
    if isinstance(value, Mapping):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [to_json(item) for item in value]
    return value


def from_json(kind: type[T], data: object) -> T:
    """Rebuild a `kind`, or raise TypeError. Fields that a file lacks take their defaults."""
    return typing.cast(T, _convert(kind, data))


def _read_fields(kind: Any) -> dict[str, tuple[str, Any]]:
    """Return the name and the type of each field, by its key in files.

    That is its name too, unless the field has been renamed and its metadata has the old `key`.
    """
    hints = typing.get_type_hints(kind)
    return {
        f.metadata.get("key", f.name): (f.name, hints[f.name]) for f in dataclasses.fields(kind)
    }


_fields: Callable[[Any], dict[str, tuple[str, Any]]] = functools.cache(_read_fields)


def _convert(kind: Any, data: Any) -> Any:
    if type(data) is kind:
        return data
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any or (origin is typing.Literal and data in arguments):
        return data
    if origin in (types.UnionType, typing.Union):
        for option in arguments:
            try:
                return _convert(option, data)
            except TypeError:
                continue
    elif kind is int and isinstance(data, dict) and isinstance(data.get("size"), str):
        return read_size(data["size"])
    elif hasattr(kind, "parse") and isinstance(data, str):
        return kind.parse(data)
    elif origin is tuple and isinstance(data, list | tuple):
        return tuple(_convert(arguments[0], item) for item in data)
    elif origin is Mapping and isinstance(data, dict):
        return {key: _convert(arguments[1], item) for key, item in data.items()}
    elif origin is None and isinstance(data, dict) and dataclasses.is_dataclass(kind):
        given = ((key, *field) for key, field in _fields(kind).items() if key in data)
        values = {name: _convert(wanted, data[key]) for key, name, wanted in given}
        return kind(**values)  # type: ignore[operator]
    elif origin is None and isinstance(data, int | float if kind is float else kind):
        return data
    raise TypeError(f"expected {getattr(kind, '__name__', kind)}, found {type(data).__name__}")

"""Carries each op's module path and source line through the compiler, in its location."""

import functools
import linecache
import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

import torch
from iree.compiler import ir

from stridewise.core.artifact import Glossary
from stridewise.passes.ir.modules import descendants
from stridewise.scripts import short_path

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_LOCATION = re.compile(r'"([^"@]*)@([^"]+)":(\d+)')
_ABSOLUTE = re.compile(r'"([^"@]*@)?(/[^"]*)":(\d+)')
_TORCH = str(Path(torch.__file__).parent)
_PACKAGE = str(Path(__file__).parents[2])
# Each op of a traced module passes through this file, so its frames are never the user's.
_ONNX = "stridewise/passes/frontend/onnx/"
_WATCHING = str(Path(__file__).parents[1] / "frontend" / "watching.py")
_ESCAPE = re.compile(rb"\\(\\|[0-9A-F]{2})")
_LONGEST_LINE = 200


def label_nodes(graph: torch.fx.Graph) -> Glossary:
    """Cut each stack trace to the user's innermost frame, named `module path@file`.

    The importer makes its locations from these traces and has no hook for anything else.
    """
    classes, places = dict[str, str](), set[tuple[str, str]]()
    for node in graph.nodes:
        modules = list((node.meta.get("nn_module_stack") or {}).values())
        classes |= {path: name for path, kind in modules if (name := _class_name(kind))}
        frames = _FRAME.findall(node.meta.get("stack_trace") or "")
        frames = [frame for frame in frames if frame[0] != _WATCHING]
        frames = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
        # Dynamo keeps no trace inside torch's own containers, such as a bare nn.Sequential.
        if not frames and modules and isinstance(kind := modules[-1][1], type):
            code = getattr(getattr(kind, "forward", None), "__code__", None)
            frames = [(code.co_filename, str(code.co_firstlineno))] if code else []
        if frames and "@" not in frames[-1][0]:
            file, line = frames[-1]
            if file.startswith(_PACKAGE):
                file = "stridewise" + file.removeprefix(_PACKAGE)
            else:
                places.add((file, line))
            path = modules[-1][0] if modules else ""
            node.meta["stack_trace"] = f'File "{path}@{file}", line {line},'
    lines = {
        f"{short_path(file)}:{line}": linecache.getline(file, int(line)).strip()[:_LONGEST_LINE]
        for file, line in sorted(places)
    }
    return Glossary(classes, lines)


def _class_name(kind: object) -> str | None:
    """Return a module's class name, or None for a bare container or a private class.

    Tracers give either the class or its full name.
    """
    name = str(getattr(kind, "__name__", kind)).rpartition(".")[2]
    return None if name in ("None", "Module") or name.startswith("_") else name


def shorten_paths(module: ir.Operation) -> None:
    """Shorten the absolute paths in all locations, so that stored IR hides where it was built."""

    @functools.cache
    def shortened(text: str) -> ir.Location | None:
        if not (found := _ABSOLUTE.search(text)):
            return None
        name = _unescaped(found[1] or "") + short_path(_unescaped(found[2]))
        return ir.Location.file(name, int(found[3]), 0, module.context)

    for op in (module, *descendants(module)):
        if (location := shortened(str(op.location))) is not None:
            op.location = location
        for argument in (a for region in op.regions for block in region for a in block.arguments):
            if (location := shortened(str(argument.location))) is not None:
                argument.set_location(location)


def origin_of(location: ir.Location) -> tuple[str | None, str | None]:
    """Return the module path and the `file:line` that `label_nodes` recorded, or None for each."""
    path, source = _recorded(location)
    # An ONNX node has no line of the user's.
    return path, None if (source or "").startswith(_ONNX) else source


def _recorded(location: ir.Location) -> tuple[str | None, str | None]:
    found = _LOCATION.search(str(location))
    if not found:
        return None, None
    return _unescaped(found[1]) or None, f"{_unescaped(found[2])}:{found[3]}"


def _unescaped(text: str) -> str:
    """Undo MLIR's escapes, which print a non-ASCII byte as a backslash and two hex digits."""
    raw = _ESCAPE.sub(lambda m: m[1] if len(m[1]) == 1 else bytes([int(m[1], 16)]), text.encode())
    return raw.decode(errors="replace")


def shared_location(locations: Sequence[ir.Location]) -> ir.Location:
    """Return the location for an op that replaces several.

    It has the first one's line, and the innermost module that holds them all.
    """
    paths, sources = zip(*map(_recorded, locations))
    if not sources[0]:
        return locations[0]
    levels = zip(*((path or "").split(".") for path in paths))
    shared = ".".join(names[0] for names in takewhile(lambda each: len({*each}) == 1, levels))
    file, _, line = sources[0].rpartition(":")
    return ir.Location.file(f"{shared}@{file}", int(line), 0)


def place_of(name: str, location: ir.Location) -> str:
    """Return an op's name with its source line, if that is known, for a message."""
    return " at ".join(filter(None, (name, origin_of(location)[1])))

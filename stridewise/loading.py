"""Opens a bundle, with or without torch."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, cast

from stridewise.errors import InvalidValueError
from stridewise.formats.bundle import read_artifact, read_index
from stridewise.formats.upgrades import refusal
from stridewise.runtime_bench.devices.session import check_release

if TYPE_CHECKING:
    from stridewise.runtime_bench.runtime.kernel import Kernel


def load(
    path: str | os.PathLike[str], *, device: str | None = None, case: str | None = None
) -> Kernel:
    """Open a bundle. `case` names the one to take, if it has several.

    A case with a kernel that is known to be wrong is rebuilt, which needs the compiler.
    Where torch cannot be imported, the kernel takes numpy arrays, and can only be called.
    """
    entries = read_index(Path(path))
    names = [entry.name for entry in entries]
    if case is None and len(names) == 1:
        case = names[0]
    if case not in names:
        problem = f"has {len(names)} cases" if case is None else f"has no case {case!r}"
        choices = ", ".join(map(repr, names))
        raise InvalidValueError(f"{path} {problem}: pass case= one of {choices}")
    number = names.index(case)
    check_release(str(path), entries[number].iree_version)
    if not _has_torch():
        return cast("Kernel", _for_arrays(Path(path), number, device))
    from stridewise.runtime_bench.devices.registry import check_if_present
    from stridewise.runtime_bench.measure.bundled import sound_artifact
    from stridewise.runtime_bench.runtime.kernel import Kernel

    artifact = sound_artifact(Path(path), number, entries[number], device)
    check_if_present(artifact.manifest.target, device)
    return Kernel(artifact, device)


def _for_arrays(path: Path, number: int, device: str | None) -> object:
    """Load a bundle's case as a kernel on numpy arrays, for a process without torch."""
    from stridewise.runtime_bench.runtime.array_kernel import ArrayKernel

    artifact = read_artifact(path, number)
    if fault := artifact.manifest.fault:
        raise refusal(str(path), fault, shlex.quote(str(path)))
    return ArrayKernel(artifact, device)


def _has_torch() -> bool:
    try:
        import torch  # noqa: F401
    except ImportError:
        return False
    return True

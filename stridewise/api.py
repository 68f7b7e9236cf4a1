"""The functions of the Python API. Only those that compile import the compiler."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from stridewise.errors import InvalidValueError, UnsupportedError
from stridewise.passes.archive import case_names, read_artifact
from stridewise.passes.artifact import Options
from stridewise.passes.signatures.signature import Signature
from stridewise.runtime_bench.runtime.kernel import Kernel
from stridewise.runtime_bench.runtime.opening import present_gpu

if TYPE_CHECKING:
    from stridewise.passes.export.program import Program
    from stridewise.runtime_bench.profiles.profile import Profile

Source: TypeAlias = "Signature | torch.nn.Module | Program"


def export(
    source: Source, args: Sequence[Any] | None = None, kwargs: Mapping[str, Any] | None = None
) -> Program:
    """Trace a signature, or a module on example arguments whose strides give the layouts."""
    _require_compiler()
    from stridewise.passes.export.exporter import export_module, export_signature
    from stridewise.passes.export.program import Program

    if isinstance(source, torch.nn.Module):
        if args is None and kwargs is None:
            raise InvalidValueError("a module needs example arguments, such as (images,)")
        return export_module(source, () if args is None else args, kwargs or {})
    if not isinstance(source, Signature | Program):
        raise InvalidValueError(
            f"expected a signature, a torch.nn.Module or a program, got {type(source).__name__}"
        )
    if args is not None or kwargs is not None:
        raise InvalidValueError(
            f"{source.name} fixes its own shapes, and takes no example arguments"
        )
    return export_signature(source) if isinstance(source, Signature) else source


def compile(
    source: Source,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    target: str = "cpu",
    device: str | None = None,
    winograd: bool = True,
) -> Kernel:
    """Compile what `export` takes, or fetch it from the cache. A module's weights are frozen.

    `winograd=False` keeps to direct kernels, in which a NaN reaches only the outputs that read it.
    """
    _require_compiler()
    from stridewise.passes.compiler.driver import compile_program
    from stridewise.passes.compiler.targets import resolve_target

    resolved = resolve_target(target, present_gpu(target, device))
    program = export(source, args, kwargs)
    return Kernel(compile_program(program, resolved, Options(winograd=winograd)), device)


def load(
    path: str | os.PathLike[str], *, device: str | None = None, case: str | None = None
) -> Kernel:
    """Open a bundle. `case` names the one to take, if it has several."""
    names = case_names(Path(path))
    if case is None and len(names) == 1:
        case = names[0]
    if case not in names:
        problem = f"has {len(names)} cases" if case is None else f"has no case {case!r}"
        raise InvalidValueError(
            f"{path} {problem}: pass case= one of {', '.join(map(repr, names))}"
        )
    return Kernel(read_artifact(Path(path), names.index(case)), device)


def profile(
    kernel: Kernel, args: Sequence[Any] | None = None, kwargs: Mapping[str, Any] | None = None
) -> Profile:
    """Time a kernel and each of its launches, on these arguments or on random ones.

    A kernel that came from a signature is also verified, and timed beside torch.
    """
    from stridewise.runtime_bench.measure.profiling import profile_kernel

    if not isinstance(kernel, Kernel):
        raise InvalidValueError(
            f"profile takes what compile or load returns, got {type(kernel).__name__}"
        )
    return profile_kernel(kernel, args, kwargs)


def _require_compiler() -> None:
    try:
        import iree.compiler  # noqa: F401
    except ImportError:
        raise UnsupportedError(
            "compiling needs the package iree-base-compiler; without it, only bundles run"
        ) from None

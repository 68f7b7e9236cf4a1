"""The functions of the Python API. Only those that compile import the compiler."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from stridewise.errors import InvalidValueError
from stridewise.passes.archive import read_index
from stridewise.passes.compiler.presence import require_compiler
from stridewise.passes.signatures.signature import Signature
from stridewise.runtime_bench.devices.registry import check_if_present, find_target
from stridewise.runtime_bench.devices.session import check_release
from stridewise.runtime_bench.runtime.kernel import Kernel
from stridewise.runtime_bench.runtime.precision import chosen_options, on_target

if TYPE_CHECKING:
    from stridewise.passes.export.program import Program
    from stridewise.passes.transforms.base import Pass
    from stridewise.runtime_bench.profiles.profile import Profile

Source: TypeAlias = "Signature | torch.nn.Module | Program"


def export(
    source: Source,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> Program:
    """Trace a signature, or a module on example arguments whose strides give the layouts.

    `dynamic_shapes` says which of a module's sizes may change, as for `torch.export.export`.
    """
    require_compiler()
    from stridewise.passes.export.exporter import export_module, export_signature
    from stridewise.passes.export.program import Program

    if isinstance(source, torch.nn.Module):
        if args is None and kwargs is None:
            raise InvalidValueError("a module needs example arguments, such as (images,)")
        return export_module(source, () if args is None else args, kwargs or {}, dynamic_shapes)
    if not isinstance(source, Signature | Program):
        raise InvalidValueError(
            f"expected a signature, a torch.nn.Module or a program, got {type(source).__name__}"
        )
    if args is not None or kwargs is not None or dynamic_shapes is not None:
        raise InvalidValueError(
            f"{source.name} fixes its own shapes, and takes no example arguments or dynamic_shapes"
        )
    return export_signature(source) if isinstance(source, Signature) else source


def compile(
    source: Source,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    target: str | None = None,
    device: str | None = None,
    winograd: bool = True,
    tf32: bool = False,
    passes: Sequence[Pass | str] | None = None,
    dynamic_shapes: Any = None,
) -> Kernel:
    """Compile what `export` takes, or fetch it from the cache. A module's weights are frozen.

    The default target is the one that `device` runs, or else the CPU.
    `winograd=False` keeps to plain sums, which round a little less.
    `tf32=True` lets f32 convolutions and matrix products use TF32, on targets that have it.
    `passes` run in place of `default_passes()`. One may be a name, of ours or of MLIR's.
    """
    resolved = find_target(target, device)
    from stridewise.passes.compiler.sources import compile_source

    options = on_target(chosen_options(winograd, tf32, passes), resolved)
    if isinstance(source, Signature) and args is None and kwargs is None and dynamic_shapes is None:
        return Kernel(compile_source(source, resolved, options), device)
    program = export(source, args, kwargs, dynamic_shapes=dynamic_shapes)
    return Kernel(compile_source(program, resolved, options), device, program.model)


def tune(
    source: Source,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    target: str | None = None,
    device: str | None = None,
    winograd: bool = True,
    budget: float | None = None,
    tf32: bool = False,
    passes: Sequence[Pass | str] | None = None,
    dynamic_shapes: Any = None,
) -> Kernel:
    """Search each kernel's schedules on the device, store the winners, and `compile` with them.

    `budget` is in seconds, for all kernels together. By default each distinct one gets 30.
    """
    resolved = find_target(target, device)
    from stridewise.runtime_bench.tuning.programs import tune_program

    program = export(source, args, kwargs, dynamic_shapes=dynamic_shapes)
    options = on_target(chosen_options(winograd, tf32, passes), resolved)
    tune_program(program, resolved, options, device, budget)
    return compile(
        program, target=target, device=device, winograd=winograd, tf32=tf32, passes=options.passes
    )


def load(
    path: str | os.PathLike[str], *, device: str | None = None, case: str | None = None
) -> Kernel:
    """Open a bundle. `case` names the one to take, if it has several.

    A case with a kernel that is known to be wrong is rebuilt, which needs the compiler.
    """
    entries = read_index(Path(path))
    names = [entry.name for entry in entries]
    if case is None and len(names) == 1:
        case = names[0]
    if case not in names:
        problem = f"has {len(names)} cases" if case is None else f"has no case {case!r}"
        raise InvalidValueError(
            f"{path} {problem}: pass case= one of {', '.join(map(repr, names))}"
        )
    number = names.index(case)
    check_release(str(path), entries[number].iree_version)
    from stridewise.runtime_bench.measure.bundled import sound_artifact

    artifact = sound_artifact(Path(path), number, entries[number], device)
    check_if_present(artifact.manifest.target, device)
    return Kernel(artifact, device)


def profile(
    kernel: Kernel, args: Sequence[Any] | None = None, kwargs: Mapping[str, Any] | None = None
) -> Profile:
    """Verify a kernel, and time it and each of its launches, beside torch.

    The default arguments are a module's examples, or random ones. A module that was loaded from a
    bundle is verified on the inputs stored there, and has no torch to be timed beside. On the
    simulated card nothing is timed, and each launch has counters.
    """
    from stridewise.runtime_bench.measure.profiling import profile_kernel

    if not isinstance(kernel, Kernel):
        raise InvalidValueError(
            f"profile takes what compile or load returns, got {type(kernel).__name__}"
        )
    return profile_kernel(kernel, args, kwargs)

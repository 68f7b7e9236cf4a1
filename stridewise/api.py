"""The functions of the Python API. Only those that compile import the compiler."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from stridewise.errors import InvalidValueError
from stridewise.passes.compiler.presence import require_compiler
from stridewise.passes.signatures.signature import Signature
from stridewise.runtime_bench.devices.registry import find_target
from stridewise.runtime_bench.runtime.kernel import Kernel
from stridewise.runtime_bench.runtime.precision import chosen_options, on_target

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from stridewise.passes.frontend.program import Program
    from stridewise.passes.transforms.base import Pass
    from stridewise.runtime_bench.profiles.profile import Profile

Source: TypeAlias = (
    "Signature | Callable[..., Any] | ExportedProgram | Program | str | os.PathLike[str]"
)


def export(
    source: Source,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> Program:
    """Trace a signature, or a module or function on examples whose strides give the layouts.

    It also takes an `ExportedProgram`, and the path of a `.pt2`, `.mlir` or `.onnx`.
    `dynamic_shapes` says which of a module's sizes are dynamic, as for `torch.export.export`.
    """
    require_compiler()
    from stridewise.passes.frontend.sources import program_of

    return program_of(source, args, kwargs, dynamic_shapes)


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
    `winograd=False` rules out Winograd convolutions, which round a little more.
    `tf32=True` lets f32 convolutions and matmuls use TF32, on targets that have it.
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


def profile(
    kernel: Kernel | Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Profile:
    """Verify a kernel, and time it and each of its launches, beside torch.

    The default arguments are a module's examples, or random ones. A module that was loaded from a
    bundle is verified on the inputs stored there, and has no torch to be timed beside. On the
    simulated GPU nothing is timed, and each launch has counters.

    It also takes any function that runs `torch.compile(backend="stridewise")` code, such as a
    training step. That is called many times, with whatever effects it has.
    """
    from stridewise.runtime_bench.measure.profiling import profile_kernel
    from stridewise.runtime_bench.measure.steps import profile_step

    if isinstance(kernel, Kernel):
        return profile_kernel(kernel, args, kwargs)
    if not callable(kernel):
        raise InvalidValueError(
            "profile takes what compile or load returns, or a function; "
            f"got {type(kernel).__name__}"
        )
    name = getattr(kernel, "__name__", type(getattr(kernel, "_orig_mod", kernel)).__name__)
    return profile_step(name, lambda: kernel(*(args or ()), **(kwargs or {})))

"""Where f32 products may round their factors to TF32: in our kernels, and in torch's."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch

from stridewise.passes.artifact import Artifact, Options
from stridewise.passes.targets import GpuTarget, Target

_backends: Any = torch.backends


def has_tf32(target: Target) -> bool:
    return isinstance(target, GpuTarget) and "tfloat32" in target.matrix_types


def allows_tf32(options: Options) -> bool:
    return options.tf32_convs or options.tf32_matmuls


def uses_tf32(artifact: Artifact) -> bool:
    """Not every kernel that may does. A CUDA binary holds its PTX as text."""
    return artifact.manifest.target.backend == "cuda" and b".tf32.tf32" in artifact.binary


def chosen_options(winograd: bool, tf32: bool) -> Options:
    return Options(winograd=winograd, tf32_convs=tf32, tf32_matmuls=tf32)


def on_target(options: Options, target: Target) -> Options:
    """Asking for TF32 where there is none changes nothing, not even a cache key."""
    return options if has_tf32(target) else replace(options, tf32_convs=False, tf32_matmuls=False)


def keeping_tf32(options: Options, earlier: Options) -> Options:
    """For a rebuild, which allows what the first build did."""
    return replace(
        options,
        tf32_convs=options.tf32_convs or earlier.tf32_convs,
        tf32_matmuls=options.tf32_matmuls or earlier.tf32_matmuls,
    )


def torchs_switches() -> tuple[bool, bool]:
    """For convolutions and for matrix products.

    `allow_tf32` sets these too, and reading it raises once a program has set only these.
    """
    return (
        _backends.cudnn.conv.fp32_precision == "tf32",
        _backends.cuda.matmul.fp32_precision == "tf32",
    )


@contextmanager
def torch_switched_like(options: Options) -> Iterator[None]:
    cudnn, matmul = _backends.cudnn, _backends.cuda.matmul
    convs, matmuls = torchs_switches()
    with ExitStack() as undo:
        if convs != options.tf32_convs:
            _switch(undo, cudnn, [cudnn.conv, cudnn.rnn], options.tf32_convs)
        if matmuls != options.tf32_matmuls:
            # The old flag cannot tell "medium" from "high".
            with suppress(RuntimeError):
                if torch.get_float32_matmul_precision() == "medium":
                    undo.callback(torch.set_float32_matmul_precision, "medium")
            _switch(undo, matmul, [matmul], options.tf32_matmuls)
        yield


def _switch(undo: ExitStack, old: Any, new: list[Any], allowed: bool) -> None:
    """Both kinds of switch move together, unless the program has already set them apart."""
    for each in new:
        undo.callback(_restore, each, each.fp32_precision)
    with suppress(RuntimeError):
        undo.callback(setattr, old, "allow_tf32", old.allow_tf32)
        old.allow_tf32 = allowed
    for each in new:
        each.fp32_precision = "tf32" if allowed else "ieee"


def _restore(switch: Any, precision: str) -> None:
    """One that followed a more general switch goes on following it."""
    switch.fp32_precision = "none"
    if switch.fp32_precision != precision:
        switch.fp32_precision = precision

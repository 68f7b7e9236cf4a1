"""Builds compile options, and decides where f32 GEMMs may round their operands to TF32."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from stridewise.core.artifact import Artifact, Options
from stridewise.core.targets import TF32, Target
from stridewise.errors import InvalidValueError


def has_tf32(target: Target) -> bool:
    """Return whether the target's matrix units support TF32."""
    return TF32 in target.matrix_types


def allows_tf32(options: Options) -> bool:
    """Return whether the options allow TF32 in convolutions or in matmuls."""
    return options.tf32_convs or options.tf32_matmuls


def uses_tf32(artifact: Artifact) -> bool:
    """Return whether a binary has TF32 instructions. Not every kernel that may use them does.

    A CUDA binary holds its PTX as text, so this searches it.
    """
    return allows_tf32(artifact.manifest.options) and b".tf32.tf32" in artifact.binary


def chosen_options(
    winograd: bool, tf32: bool, passes: Iterable[Any] | None = None, plugins: Iterable[Path] = ()
) -> Options:
    """Build `Options` from a user's arguments. `passes` may be a comma-separated string."""
    if isinstance(passes, str):
        passes = re.findall(r"(?:[^,\s{]|\{[^}]*\})+", passes)
    if not isinstance(passes, Iterable | None):
        raise InvalidValueError(f"passes must be a list, got {passes!r}")
    files, steps = tuple(map(os.path.abspath, plugins)), None if passes is None else tuple(passes)
    return Options(winograd, tf32_convs=tf32, tf32_matmuls=tf32, passes=steps, plugins=files)


def on_target(options: Options, target: Target) -> Options:
    """Turn TF32 off if the target lacks it, so that asking for it changes not even a cache key."""
    return options if has_tf32(target) else replace(options, tf32_convs=False, tf32_matmuls=False)


def keeping_tf32(options: Options, earlier: Options) -> Options:
    """Return the options for a rebuild, which allow TF32 wherever the `earlier` build did."""
    return replace(
        options,
        tf32_convs=options.tf32_convs or earlier.tf32_convs,
        tf32_matmuls=options.tf32_matmuls or earlier.tf32_matmuls,
    )

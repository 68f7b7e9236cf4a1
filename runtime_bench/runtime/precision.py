"""Where f32 products may round their factors to TF32."""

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
    return TF32 in target.matrix_types


def allows_tf32(options: Options) -> bool:
    return options.tf32_convs or options.tf32_matmuls


def uses_tf32(artifact: Artifact) -> bool:
    """Not every kernel that may does. A CUDA binary holds its PTX as text."""
    return allows_tf32(artifact.manifest.options) and b".tf32.tf32" in artifact.binary


def chosen_options(
    winograd: bool, tf32: bool, passes: Iterable[Any] | None = None, plugins: Iterable[Path] = ()
) -> Options:
    """A string of `passes` has their names, with commas."""
    if isinstance(passes, str):
        passes = re.findall(r"(?:[^,\s{]|\{[^}]*\})+", passes)
    if not isinstance(passes, Iterable | None):
        raise InvalidValueError(f"passes must be a list, got {passes!r}")
    files, steps = tuple(map(os.path.abspath, plugins)), None if passes is None else tuple(passes)
    return Options(winograd, tf32_convs=tf32, tf32_matmuls=tf32, passes=steps, plugins=files)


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

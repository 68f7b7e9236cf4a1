"""Compiled programs on disk, keyed on everything that went into them."""

import functools
import hashlib
import json
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

from stridewise.errors import StridewiseError
from stridewise.passes.archive import read_artifact, write_archive
from stridewise.passes.artifact import Artifact
from stridewise.serialization import to_json


def cache_folder() -> Path:
    chosen = os.environ.get("STRIDEWISE_CACHE_DIR")
    return Path(chosen) if chosen else platformdirs.user_cache_path("stridewise")


@functools.cache
def generator_version() -> str:
    """A digest of the code that turns programs into binaries, so that no edit is missed."""
    digest = hashlib.sha256()
    root = Path(__file__).resolve().parents[1]
    for path in sorted([*root.rglob("*.py"), *root.rglob("*.mlir")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def cache_key(content: bytes, *settings: object) -> str:
    digest = hashlib.sha256(json.dumps(to_json((generator_version(), *settings))).encode())
    digest.update(content)
    return digest.hexdigest()


def cached(key: str, build: Callable[[], Artifact]) -> Artifact:
    """The stored artifact, or a new one if it is missing or damaged."""
    path = cache_folder() / "binaries" / f"{key}.swb"
    with suppress(StridewiseError):
        return read_artifact(path, 0)
    artifact = build()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_archive(path, [artifact])
    except OSError as error:
        warnings.warn(f"cannot write to the cache in {path.parent}: {error.strerror}", stacklevel=1)
    return artifact

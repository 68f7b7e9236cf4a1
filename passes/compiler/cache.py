"""Compiled programs on disk, keyed on everything that went into them."""

import functools
import hashlib
import json
import os
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

from stridewise.errors import InvalidValueError, StridewiseError
from stridewise.passes.archive import read_artifact, write_archive
from stridewise.passes.artifact import Artifact
from stridewise.serialization import to_json

_BINARIES = "binaries"
_OURS = re.compile(r"\.?[0-9a-f]{64}\.swb(\.\w+\.tmp)?")
_LIMIT_VARIABLE, _USUAL_LIMIT = "STRIDEWISE_CACHE_SIZE", "4G"
_TRIMS_IN_A_FILLING = 100


class Entry(NamedTuple):
    used: float
    nbytes: int
    path: str


def cache_folder() -> Path:
    chosen = os.environ.get("STRIDEWISE_CACHE_DIR")
    return Path(chosen) if chosen else platformdirs.user_cache_path("stridewise")


@functools.cache
def source_digest() -> str:
    """Of all the code in `passes`, so that no edit is missed."""
    digest, root = hashlib.sha256(), Path(__file__).resolve().parents[1]
    for path in sorted([*root.rglob("*.py"), *root.rglob("*.mlir")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def cache_key(content: bytes, *settings: object) -> str:
    digest = hashlib.sha256(json.dumps(to_json((source_digest(), *settings))).encode())
    digest.update(content)
    return digest.hexdigest()


def cached(
    key: str,
    build: Callable[[], Artifact],
    is_current: Callable[[Artifact], bool] = lambda artifact: True,
) -> Artifact:
    """The stored artifact, or a new one if it is missing, damaged or out of date."""
    path, limit = cache_folder() / _BINARIES / f"{key}.swb", size_limit()
    with suppress(StridewiseError):
        if is_current(artifact := read_artifact(path, 0)):
            with suppress(OSError):
                os.utime(path)
            return artifact
    artifact = build()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_archive(path, [artifact])
        # Listing a full cache takes longer than a compile. A key is as good as a random number.
        if int(key, 16) % (limit // _TRIMS_IN_A_FILLING + 1) < path.stat().st_size:
            trim(limit)
    except OSError as error:
        warnings.warn(f"cannot write to the cache in {path.parent}: {error.strerror}", stacklevel=1)
    return artifact


def binaries() -> list[Entry]:
    """The least recently used first, and with them any drafts that a killed writer left."""
    entries = []
    with (
        suppress(FileNotFoundError, NotADirectoryError),
        os.scandir(cache_folder() / _BINARIES) as files,
    ):
        for file in filter(lambda file: _OURS.fullmatch(file.name), files):
            with suppress(FileNotFoundError):
                entries.append(Entry(file.stat().st_mtime, file.stat().st_size, file.path))
    return sorted(entries)


def trim(limit: int) -> int:
    """Returns the bytes that it removed."""
    entries, removed = binaries(), 0
    excess = sum(entry.nbytes for entry in entries) - limit
    for entry in entries:
        if removed >= excess:
            break
        Path(entry.path).unlink(missing_ok=True)
        removed += entry.nbytes
    return removed


def size_limit() -> int:
    return parse_size(_LIMIT_VARIABLE, os.environ.get(_LIMIT_VARIABLE, _USUAL_LIMIT))


def parse_size(name: str, text: str) -> int:
    if not (found := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([KMGT]?)I?B?", text.strip().upper())):
        raise InvalidValueError(f"{name} must be a size such as 500M or 4G, got {text!r}")
    return int(float(found[1]) * 1024 ** ["", *"KMGT"].index(found[2]))

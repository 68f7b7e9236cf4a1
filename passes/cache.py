"""The on-disk cache of compiled programs and their kernels, keyed on all that went into them.

Whole programs are stored as bundles. Anything smaller is a *piece*, stored as compressed JSON: a
kernel, a default schedule or an op's results.
"""

import functools
import gzip
import hashlib
import json
import os
import re
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import platformdirs

from stridewise.core import sizes
from stridewise.core.artifact import Artifact
from stridewise.core.serialization import from_json, to_json
from stridewise.errors import InvalidValueError, StridewiseError
from stridewise.files import replacing
from stridewise.formats.bundle import read_artifact, write_archive

T = TypeVar("T")
_BINARIES, _PIECES = "binaries", "pieces"
_OURS = re.compile(r"\.?[0-9a-f]{64}\.sw[bk](\.\w+\.tmp)?")
_LIMIT_VARIABLE, _USUAL_LIMIT = "STRIDEWISE_CACHE_SIZE", "4G"
_TRIMS_IN_A_FILLING = 100


class CachedFile(NamedTuple):
    """A file in the cache, with the time of its last use."""

    used: float
    nbytes: int
    path: str


def cache_folder() -> Path:
    """Return the cache's folder: `STRIDEWISE_CACHE_DIR`, or else the platform's usual one."""
    chosen = os.environ.get("STRIDEWISE_CACHE_DIR")
    return Path(chosen) if chosen else platformdirs.user_cache_path("stridewise")


@functools.cache
def source_digest() -> str:
    """Return a digest of all the source that a binary depends on, so that no edit is missed."""
    digest = hashlib.sha256()
    core = Path(sizes.__file__).parent
    for root in Path(__file__).resolve().parent, core, core.with_name("dynamo"):
        for path in sorted([*root.rglob("*.py"), *root.rglob("*.mlir")]):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def cache_key(content: bytes, *settings: object) -> str:
    """Return a digest of `content`, the settings and our own source code."""
    digest = hashlib.sha256(json.dumps(to_json((source_digest(), *settings))).encode())
    digest.update(content)
    return digest.hexdigest()


def cached(
    key: str,
    build: Callable[[], Artifact],
    is_current: Callable[[Artifact], bool] = lambda artifact: True,
) -> Artifact:
    """Return the stored artifact, or build and store one if it is missing, damaged or stale."""
    size_limit()  # A bad setting is refused before the compile, and not after it.
    if not ((artifact := find_artifact(key)) and is_current(artifact)):
        keep_artifact(key, artifact := build())
    return artifact


def find_artifact(key: str) -> Artifact | None:
    """Return the artifact that is stored under `key`, or None if it is missing or damaged."""
    with suppress(StridewiseError):
        artifact = read_artifact(path := cache_folder() / _BINARIES / f"{key}.swb", 0)
        with suppress(OSError):
            os.utime(path)
        return artifact
    return None


def keep_artifact(key: str, artifact: Artifact) -> None:
    """Store an artifact under `key`. If the cache cannot be written, it only warns."""
    with _writing(path := cache_folder() / _BINARIES / f"{key}.swb", size_limit()):
        write_archive(path, [artifact])


def find_piece(key: str, kind: type[T]) -> T | None:
    """Return the piece that is stored under `key`, or None if it is missing or damaged."""
    path = cache_folder() / _PIECES / f"{key}.swk"
    with suppress(OSError, EOFError, zlib.error, TypeError, ValueError):
        piece = from_json(kind, json.loads(gzip.decompress(path.read_bytes())))
        with suppress(OSError):
            os.utime(path)
        return piece
    return None


def keep_piece(key: str, piece: object) -> None:
    """Store a piece under `key`. If the cache cannot be written, it only warns."""
    path = cache_folder() / _PIECES / f"{key}.swk"
    with _writing(path, size_limit()), replacing(path) as draft:
        draft.write_bytes(gzip.compress(json.dumps(to_json(piece)).encode(), compresslevel=1))


@contextmanager
def _writing(path: Path, limit: int) -> Iterator[None]:
    """Wrap the write of a cache file: make its folder, warn of failure, and sometimes trim."""
    try:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
        yield
        # Listing a full cache takes longer than a compile, so only some writes trim it. The key
        # serves as a random number, and a larger file is more likely to be picked.
        if int(path.stem, 16) % (limit // _TRIMS_IN_A_FILLING + 1) < path.stat().st_size:
            trim(limit)
    except OSError as error:
        message = f"cannot write to the cache in {cache_folder()}: {error.strerror}"
        warnings.warn(message, stacklevel=1)


def binaries() -> list[CachedFile]:
    """Return the cache's files, least recently used first, with any drafts of killed writers."""
    entries = []
    for folder in cache_folder() / _BINARIES, cache_folder() / _PIECES:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as files:
            for file in filter(lambda file: _OURS.fullmatch(file.name), files):
                with suppress(FileNotFoundError):
                    entries.append(CachedFile(file.stat().st_mtime, file.stat().st_size, file.path))
    return sorted(entries)


def trim(limit: int) -> int:
    """Remove the least recently used files down to `limit` bytes, and return the bytes removed."""
    entries, removed = binaries(), 0
    excess = sum(entry.nbytes for entry in entries) - limit
    for entry in entries:
        if removed >= excess:
            break
        Path(entry.path).unlink(missing_ok=True)
        removed += entry.nbytes
    return removed


def size_limit() -> int:
    """Return the most bytes that the cache may hold, which `STRIDEWISE_CACHE_SIZE` sets."""
    return parse_size(_LIMIT_VARIABLE, os.environ.get(_LIMIT_VARIABLE, _USUAL_LIMIT))


def parse_size(name: str, text: str) -> int:
    """Return the bytes in a size such as 500M or 4G. An error names the setting `name`."""
    if not (found := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([KMGT]?)I?B?", text.strip().upper())):
        raise InvalidValueError(f"{name} must be a size such as 500M or 4G, got {text!r}")
    return int(float(found[1]) * 1024 ** ["", *"KMGT"].index(found[2]))

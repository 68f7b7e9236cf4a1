"""Compiled programs and each of their kernels, on disk, keyed on all that went into them."""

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
    used: float
    nbytes: int
    path: str


def cache_folder() -> Path:
    chosen = os.environ.get("STRIDEWISE_CACHE_DIR")
    return Path(chosen) if chosen else platformdirs.user_cache_path("stridewise")


@functools.cache
def source_digest() -> str:
    """Return a digest of all the source that a binary depends on, so that no edit is missed."""
    digest = hashlib.sha256()
    for root in (Path(__file__).resolve().parent, Path(sizes.__file__).parent):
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
    with _writing(path, limit):
        write_archive(path, [artifact])
    return artifact


def find_piece(key: str, kind: type[T]) -> T | None:
    """A kernel, a schedule or an op's results; None if it is missing or damaged."""
    path = cache_folder() / _PIECES / f"{key}.swk"
    with suppress(OSError, EOFError, zlib.error, TypeError, ValueError):
        piece = from_json(kind, json.loads(gzip.decompress(path.read_bytes())))
        with suppress(OSError):
            os.utime(path)
        return piece
    return None


def keep_piece(key: str, piece: object) -> None:
    path = cache_folder() / _PIECES / f"{key}.swk"
    with _writing(path, size_limit()), replacing(path) as draft:
        draft.write_bytes(gzip.compress(json.dumps(to_json(piece)).encode(), compresslevel=1))


@contextmanager
def _writing(path: Path, limit: int) -> Iterator[None]:
    try:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
        yield
        # Listing a full cache takes longer than a compile. A key is as good as a random number.
        if int(path.stem, 16) % (limit // _TRIMS_IN_A_FILLING + 1) < path.stat().st_size:
            trim(limit)
    except OSError as error:
        warnings.warn(
            f"cannot write to the cache in {cache_folder()}: {error.strerror}", stacklevel=1
        )


def binaries() -> list[CachedFile]:
    """The least recently used first, and with them any drafts that a killed writer left."""
    entries = []
    for folder in _BINARIES, _PIECES:
        with (
            suppress(FileNotFoundError, NotADirectoryError),
            os.scandir(cache_folder() / folder) as files,
        ):
            for file in filter(lambda file: _OURS.fullmatch(file.name), files):
                with suppress(FileNotFoundError):
                    entries.append(CachedFile(file.stat().st_mtime, file.stat().st_size, file.path))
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

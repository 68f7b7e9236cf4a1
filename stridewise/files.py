"""Writes files so that a reader never sees half of one, and two runs never share one."""

import fcntl
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from stridewise.errors import InvalidValueError


class Kind(NamedTuple):
    """A kind of file that we write, and a pattern for its first bytes."""

    name: str
    start: bytes


BUNDLE = Kind("bundle", rb"PK\x03\x04.{26}index\.json")
MODULE = Kind("module of IREE's", rb"PK\x03\x04.{26}module\.fb|.{8}IREE")
PROFILE = Kind("profile", rb"SQLite format 3\x00.{52}SWPF")


def check_writable(path: Path, kind: Kind | None = None) -> None:
    """Raise if `path` could not be written, so that a command fails before long work.

    With a `kind`, a file that already exists has to be of that kind, or empty.
    """
    check_folder(path)
    if kind and path.exists() and path.stat().st_size:
        check_readable(path)
        with path.open("rb") as file:
            if not re.match(kind.start, file.read(128), re.DOTALL):
                raise InvalidValueError(
                    f"{path} is not a {kind.name}, so it is not replaced: choose another name"
                )
    for lock in _locks_of(path):
        with suppress(OSError), lock.open("rb") as file:
            _take(file.fileno(), fcntl.LOCK_SH, path)


def check_folder(path: Path) -> None:
    """Raise unless `path` is a regular file, or a new one, in a folder that can be written.

    Unlike `check_writable` it tests no lock, so the caller may itself be the `sole_writer`.
    """
    if path.is_dir():
        raise InvalidValueError(f"cannot write {path}: it is a folder")
    if path.exists() and not path.is_file():
        raise InvalidValueError(f"cannot write {path}: it is not a regular file")
    if not path.parent.is_dir():
        raise InvalidValueError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise InvalidValueError(f"cannot write {path}: its folder is read-only")


def files_named_by(words: Iterable[str | Path]) -> Iterator[Path]:
    """Yield the existing files that a command's arguments name, also as `file.py:factory`."""
    for word in map(str, words):
        yield from (Path(n) for n in {word, word.rpartition(":")[0]} if os.path.isfile(n))


def check_not_among(path: Path, inputs: Iterable[str | Path]) -> None:
    """Raise if the output `path` is one of the command's own input files."""
    if path.exists() and any(map(path.samefile, files_named_by(inputs))):
        raise InvalidValueError(f"{path} is this command's own input: choose another --output")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft's path, and move the draft over `path` if the block succeeds."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Refuse every other run that would write `path` during the block. Readers are not affected.

    The lock is on a file beside it, since `path` gets replaced and SQLite has its own locks there.
    It ends with its process, so the file that a killed run leaves blocks nobody.
    """
    check_folder(path)
    with ExitStack() as stack:
        try:
            for lock in _locks_of(path):
                stack.enter_context(_holding(lock, path))
        except OSError as error:
            raise InvalidValueError(f"cannot write {path}: {error.strerror}") from None
        yield


def _locks_of(path: Path) -> list[Path]:
    """Return the lock files that guard `path`.

    A symlink has two: resuming writes through it, and starting afresh replaces the link itself.
    """
    names = {path.parent.resolve() / path.name, Path(os.path.realpath(path))}
    return [p.with_name(f".{p.name}.lock") for p in sorted(names) if os.access(p.parent, os.W_OK)]


@contextmanager
def _holding(lock: Path, path: Path) -> Iterator[None]:
    """Hold an exclusive lock on the file `lock` during the block, and then remove that file."""
    while True:
        # NFS locks only what is open for writing, which another user's leftover may not allow.
        mode = os.O_RDONLY if lock.exists() and not os.access(lock, os.W_OK) else os.O_RDWR
        descriptor = os.open(lock, mode | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            _take(descriptor, fcntl.LOCK_EX, path)
            # If the last holder removed the file after we opened it, the lock is void: try again.
            if _is_at(descriptor, lock):
                try:
                    yield
                finally:
                    with suppress(OSError):
                        lock.unlink()
                return
        finally:
            os.close(descriptor)


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _take(descriptor: int, kind: int, path: Path) -> None:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InvalidValueError(
            f"another run is writing {path}: wait for it to end, or choose another --output"
        ) from None


def check_readable(path: Path) -> None:
    """Raise an error that gives the reason if `path` cannot be opened for reading."""
    try:
        path.open("rb").close()
    except OSError as error:
        raise InvalidValueError(f"cannot read {path}: {error.strerror}") from None

"""Writing files so that a reader never sees half of one."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stridewise.errors import InvalidValueError


def check_writable(path: Path) -> None:
    """Fail before long work, rather than after it, if its result could not be saved."""
    if path.is_dir():
        raise InvalidValueError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise InvalidValueError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise InvalidValueError(f"cannot write {path}: its folder is read-only")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft's path, and move the draft over `path` if the block succeeds."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_readable(path: Path) -> None:
    try:
        path.open("rb").close()
    except OSError as error:
        raise InvalidValueError(f"cannot read {path}: {error.strerror}") from None

"""The tuning file in the user's cache, which every compile reads. Needs no compiler."""

import os
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from stridewise.errors import StridewiseError
from stridewise.formats.tuning_file import DamagedError, TuningFile
from stridewise.formats.tunings import Key, Tuning
from stridewise.passes.cache import cache_folder

T = TypeVar("T")


def own_path() -> Path:
    """Return the path of the tuning file in the user's cache."""
    return cache_folder() / "tuning.swt"


def with_own_file(use: Callable[[TuningFile], T]) -> T:
    """Return what `use` makes of the user's tuning file.

    If the file proves damaged, it is set aside and `use` gets a new one.
    """
    path = own_path()
    identity = _inode(path)
    try:
        return use(TuningFile(path))
    except DamagedError as error:
        aside = path.with_name(f"{path.name}.damaged-{time.time_ns()}")
        try:
            # Another process may have set it aside already, and begun a new one.
            if _inode(path) == identity:
                path.rename(aside)
                warnings.warn(f"{error}. It is kept as {aside}", stacklevel=1)
        except FileNotFoundError:
            pass
        except OSError:
            raise error from None
    return use(TuningFile(path))


def stored_tuning(key: Key, device: str) -> Tuning | None:
    """Return the user's tuning for this key and device, or None.

    Whatever is wrong with the file only gives a warning, and compiling goes on untuned.
    """
    try:
        return with_own_file(lambda file: file.find(key, device))
    except (StridewiseError, OSError) as error:
        warnings.warn(f"tuned schedules are not used: {error}", stacklevel=1)
        return None


def _inode(path: Path) -> int | None:
    with suppress(OSError):
        return os.stat(path).st_ino
    return None

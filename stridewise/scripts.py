"""Runs users' Python files, such as models and plugins, and reports their errors."""

import re
import sys
import traceback
import types
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from stridewise.errors import InvalidValueError
from stridewise.files import check_readable


def import_script(path: Path) -> types.ModuleType:
    """Run a Python file as a module, and return that module.

    It is always compiled from source: cached bytecode would hide an edit made within a second.
    """
    file = path.resolve()
    script = types.ModuleType(f"_stridewise_script_{path.stem}")
    script.__file__, sys.modules[script.__name__] = str(file), script
    # As when Python runs it, the file may import its neighbours.
    if str(file.parent) not in sys.path:
        sys.path.insert(0, str(file.parent))
    exec(compile(file.read_bytes(), file, "exec"), vars(script))
    return script


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Report any exception in the block as an error in the user's script at `path`.

    What the block prints goes to standard error, since standard output is for results.
    """
    check_readable(path)
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:  # It is the user's code, which may raise anything.
        raise InvalidValueError(located(error, str(path))) from error


def short_path(file: str) -> str:
    """Return a path relative to site-packages or the current folder, or else the file's name."""
    path, here = Path(file), Path.cwd()
    if installed := re.search(r".*/(?:site|dist)-packages/(.+)", file):
        return installed[1]
    if not path.is_absolute():
        return file
    inside = path.is_relative_to(here) and here != here.parent
    return str(path.relative_to(here)) if inside else path.name


def located(error: BaseException, path: str) -> str:
    """Return an error's message, led by `path` and the last line there that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    file = Path(path).resolve()
    lines = [f":{at.lineno}" for at in frames if Path(at.filename).resolve() == file]
    return f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}"

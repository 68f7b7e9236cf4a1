"""Users' Python files: models and plugins."""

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
    """From its source: Python's bytecode would hide an edit that was made within a second."""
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
    """For running a script. What it prints goes to standard error, since output is for results."""
    check_readable(path)
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:  # It is the user's code, which may raise anything.
        raise InvalidValueError(located(error, str(path))) from error


def short_path(file: str) -> str:
    """From its package or from the current folder, or else its name alone."""
    path, here = Path(file), Path.cwd()
    if installed := re.search(r".*/(?:site|dist)-packages/(.+)", file):
        return installed[1]
    if not path.is_absolute():
        return file
    inside = path.is_relative_to(here) and here != here.parent
    return str(path.relative_to(here)) if inside else path.name


def located(error: BaseException, path: str) -> str:
    """With the last line of that file that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [
        f":{at.lineno}" for at in frames if Path(at.filename).resolve() == Path(path).resolve()
    ]
    return f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}"

"""The table of profiles to choose from."""

from dataclasses import dataclass
from pathlib import Path

from textual.content import Content

from stridewise.errors import StridewiseError
from stridewise.runtime_bench.profiles.reader import ProfileReader
from stridewise.runtime_bench.profiles.results import Environment
from stridewise.tui.cells import plain
from stridewise.tui.open_profile import SAMPLE
from stridewise.tui.tables.model import TableSpec, text_column
from stridewise.tui.themes import BAD, MUTED


@dataclass(frozen=True)
class FileRow:
    """A profile or a bundle on offer. `fault` says why a profile cannot be read."""

    path: Path
    environment: Environment | None = None
    fault: str | None = None

    @property
    def title(self) -> str:
        """The name to show for the file."""
        return "sample (bundled)" if self.path == SAMPLE else self.path.name

    @property
    def started(self) -> str:
        """The start of the run to the minute, or an empty text if it is unknown."""
        return self.environment.started[:16].replace("T", " ") if self.environment else ""


def file_rows(folder: Path) -> list[FileRow]:
    """Return the folder's profiles, the latest run first, then its bundles and the sample."""
    # Vim gives its hidden swap files the same suffix.
    rows = [_read(path) for path in sorted(folder.glob("[!.]*.swp"))]
    rows += map(FileRow, sorted(folder.glob("*.swb")))
    return [*sorted(rows, key=lambda row: row.started, reverse=True), _read(SAMPLE)]


def _read(path: Path) -> FileRow:
    try:
        return FileRow(path, ProfileReader(path).environment)
    except StridewiseError as error:
        return FileRow(path, fault=str(error).removeprefix(f"{path} "))


def _note(row: FileRow) -> Content | None:
    if row.fault:
        return plain(row.fault, BAD)
    return None if row.environment else plain("a bundle: compiled, not run", MUTED)


FILE_TABLE: TableSpec[FileRow] = TableSpec(
    [
        text_column("profile", lambda f: f.title),
        text_column("started", lambda f: f.started, MUTED),
        text_column("device", lambda f: f.environment.device if f.environment else None),
        text_column("target", lambda f: f.environment.target if f.environment else None, MUTED),
    ],
    key=lambda f: f.path,
    words=lambda f: f.title,
    note=_note,
)

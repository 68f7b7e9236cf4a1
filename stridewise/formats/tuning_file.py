"""The tuning file, as docs/formats.md describes it. Files of format 1 must open for ever."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from stridewise.core.serialization import from_json, to_json
from stridewise.databases import connect, is_cut_short
from stridewise.errors import FileFormatError, InvalidValueError, StridewiseError
from stridewise.formats.tunings import Key, Tuning
from stridewise.formats.upgrades import SOURCE_DIGESTS, schedule_version_of

APPLICATION_ID = int.from_bytes(b"SWTN")
FORMAT_VERSION = 1

_KEY_COLUMNS = "problem, machine, generator, device"
_SCHEMA = (
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
    "CREATE TABLE tunings (problem TEXT NOT NULL, machine TEXT NOT NULL, generator TEXT NOT NULL, "
    "device TEXT NOT NULL, measured REAL NOT NULL, json TEXT NOT NULL, "
    f"PRIMARY KEY ({_KEY_COLUMNS}))",
)
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")


class DamagedError(FileFormatError):
    """A tuning file is corrupt, as opposed to a sound one of a later format."""


class TuningFile:
    """A SQLite database of tunings.

    It holds no connection between calls, so any number of processes may share one.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def find(self, key: Key, device: str) -> Tuning | None:
        """Return the newest tuning for this key on `device`, or on any if `device` is empty."""
        condition = "WHERE problem = ? AND machine = ? AND ? IN (device, '')"
        found = self._select(condition, key.problem, key.machine, device)
        wanted = _upgraded_key(key)
        return next((tuning for tuning in found if tuning.key == wanted), None)

    def all(self) -> list[Tuning]:
        """Return every tuning in the file, the newest first."""
        return self._select("")

    def add(self, tunings: Iterable[Tuning]) -> int:
        """Store all the tunings or none, and return how many were newer than what the file had."""
        with self._writing() as database:
            return _insert(database, map(_upgraded, tunings))

    def remove(self, tunings: Iterable[Tuning]) -> int:
        """Delete these tunings, and return how many were found.

        One that has been measured again meanwhile stays.
        """
        rows = [(*_values(t.key), t.device, t.measured) for t in tunings]
        with self._writing() as database:
            query = f"DELETE FROM tunings WHERE ({_KEY_COLUMNS}, measured) = (?, ?, ?, ?, ?)"
            return database.executemany(query, rows).rowcount

    def _select(self, condition: str, *values: str) -> list[Tuning]:
        if not self.path.exists():
            return []
        # Read-write, since undoing a commit that was cut short is a write.
        with self._connected("rw") as database:
            database.execute("BEGIN")
            if not self._has_schema(database):
                return []
            return self._read(database, condition, *values)

    def _read(self, database: sqlite3.Connection, condition: str, *values: str) -> list[Tuning]:
        query = f"SELECT json FROM tunings {condition} ORDER BY measured DESC"
        rows = database.execute(query, values).fetchall()
        try:
            return [_upgraded(_sound(from_json(Tuning, json.loads(text)))) for (text,) in rows]
        except (TypeError, ValueError) as error:
            raise DamagedError(f"{self.path} is damaged: {error}") from None

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._connected("rwc") as database, database:
            database.execute("BEGIN IMMEDIATE")
            for statement in () if self._has_schema(database) else _SCHEMA:
                database.execute(statement)
            # Rows are matched by key from here on, so those of earlier releases get today's.
            is_old = f"WHERE generator IN ({', '.join('?' * len(SOURCE_DIGESTS))})"
            _insert(database, self._read(database, is_old, *SOURCE_DIGESTS))
            database.execute(f"DELETE FROM tunings {is_old}", SOURCE_DIGESTS)
            yield database

    @contextmanager
    def _connected(self, mode: str) -> Iterator[sqlite3.Connection]:
        try:
            with closing(connect(self.path, mode)) as database:
                yield database
        except (sqlite3.Error, UnicodeDecodeError) as error:
            if getattr(error, "sqlite_errorname", _DAMAGE[0]).startswith(_DAMAGE):
                raise DamagedError(f"{self.path} is damaged: {error}") from None
            raise StridewiseError(f"cannot use {self.path}: {error}") from None

    def _has_schema(self, database: sqlite3.Connection) -> bool:
        """Return whether the table exists yet. Raise if the file is damaged, foreign or too new."""
        [(application,)] = database.execute("PRAGMA application_id")
        [(version,)] = database.execute("PRAGMA user_version")
        [(tables,)] = database.execute("SELECT count(*) FROM sqlite_master")
        [(page_bytes,)] = database.execute("PRAGMA page_size")
        if is_cut_short(self.path, page_bytes):
            raise DamagedError(f"{self.path} is damaged: it is cut short")
        if not (application or tables):
            return False
        if application != APPLICATION_ID:
            raise DamagedError(f"{self.path} is not a tuning file")
        if version > FORMAT_VERSION:
            raise FileFormatError(
                f"{self.path} is a tuning file of the newer format {version}: upgrade stridewise"
            )
        return True


def read_tunings(path: Path) -> list[Tuning]:
    """Return the tunings in a file that a user names, which must exist and not be empty."""
    if not path.is_file() or not path.stat().st_size:
        raise InvalidValueError(f"there is no tuning file {path}")
    return TuningFile(path).all()


def _upgraded_key(key: Key) -> Key:
    return replace(key, generator=schedule_version_of(key.generator, key.machine))


def _upgraded(tuning: Tuning) -> Tuning:
    return replace(tuning, key=_upgraded_key(tuning.key))


def _insert(database: sqlite3.Connection, tunings: Iterable[Tuning]) -> int:
    return database.executemany(
        f"INSERT INTO tunings VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT ({_KEY_COLUMNS}) DO "
        "UPDATE SET measured = excluded.measured, json = excluded.json "
        "WHERE excluded.measured > measured",
        [(*_values(t.key), t.device, t.measured, json.dumps(to_json(t))) for t in tunings],
    ).rowcount


def _values(key: Key) -> tuple[str, str, str]:
    return key.problem, key.machine, key.generator


def _sound(tuning: Tuning) -> Tuning:
    if not (tuning.median_us > 0 and tuning.default_us > 0 and 0 <= tuning.measured < 2**37):
        raise ValueError("a result has an impossible time")
    return tuning

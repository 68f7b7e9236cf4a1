"""Writes a profile, whole or a case at a time. `reader.py` reads it back."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Self

from stridewise.core.serialization import to_json
from stridewise.databases import connect
from stridewise.errors import StridewiseError
from stridewise.files import check_folder, replacing
from stridewise.runtime_bench.profiles import schema
from stridewise.runtime_bench.profiles.reader import ProfileReader
from stridewise.runtime_bench.profiles.results import CaseCode, CaseResult, Environment
from stridewise.runtime_bench.profiles.summary import summarize


class ProfileWriter:
    """Adds cases to a `.swp` file, committing each so that a killed run keeps what it finished."""

    def __init__(self, path: Path, environment: Environment, workload_id: str) -> None:
        """Open an existing profile. Callers should use `create` or `resume`."""
        self.path = path
        self.environment = environment
        self.workload_id = workload_id
        with _reporting_failure(path):
            self._database = connect(path, "rw")
            self._database.execute("PRAGMA synchronous = NORMAL")

    @classmethod
    def create(
        cls, path: str | os.PathLike[str], environment: Environment, workload_id: str = ""
    ) -> Self:
        """Start a profile with no cases, in place of any file at `path`."""
        write_profile(Path(path), environment, workload_id, cases=(), code={}, extras={})
        return cls(Path(path), environment, workload_id)

    @classmethod
    def resume(cls, path: str | os.PathLike[str]) -> Self:
        """Open a profile to add more cases to it.

        The caller checks that its workload and environment still apply.
        """
        reader = ProfileReader(path)
        check_folder(reader.path)
        return cls(reader.path, reader.environment, reader.workload_id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the database. Every case that was added is already committed."""
        self._database.close()

    def add(self, case: CaseResult, code: CaseCode | None = None) -> None:
        """Commit a case. It replaces any earlier case with the same key, and that one's code."""
        with _reporting_failure(self.path), _transaction(self._database):
            _put_case(self._database, case, code)

    def set_extra(self, name: str, value: Any) -> None:
        """Keep a JSON value or a dataclass that belongs to the whole run, such as device probes."""
        with _reporting_failure(self.path), _transaction(self._database):
            _put_metadata(self._database, schema.EXTRA + name, value)


def write_profile(
    path: Path,
    environment: Environment,
    workload_id: str,
    cases: Iterable[CaseResult],
    code: Mapping[str, CaseCode],
    extras: Mapping[str, Any],
) -> None:
    """Write a whole profile, or leave what is at `path` as it was."""
    check_folder(path)
    with _reporting_failure(path), replacing(path) as draft:
        with closing(connect(draft, "rwc")) as database:
            database.executescript(f"BEGIN; {schema.SCHEMA} COMMIT;")
            with _transaction(database):
                _put_metadata(database, schema.ENVIRONMENT, environment)
                _put_metadata(database, schema.WORKLOAD_ID, workload_id)
                for name, value in extras.items():
                    _put_metadata(database, schema.EXTRA + name, value)
                for case in cases:
                    _put_case(database, case, code.get(case.key))
        # SQLite would play the journal of a killed run into the new file.
        path.with_name(f"{path.name}-journal").unlink(missing_ok=True)


@contextmanager
def _reporting_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise StridewiseError(f"cannot write {path}: {error}") from error


@contextmanager
def _transaction(database: sqlite3.Connection) -> Iterator[None]:
    with database:
        database.execute("BEGIN IMMEDIATE")
        yield


def _put_metadata(database: sqlite3.Connection, name: str, value: Any) -> None:
    database.execute("REPLACE INTO metadata VALUES (?, ?)", (name, json.dumps(to_json(value))))


def _put_case(database: sqlite3.Connection, case: CaseResult, code: CaseCode | None) -> None:
    [(revision,)] = database.execute("SELECT coalesce(max(revision), 0) + 1 FROM cases")
    summary = [schema.storable(v) if isinstance(v, str) else v for v in summarize(case, revision)]
    position = database.execute(
        f"REPLACE INTO cases (position, {schema.SUMMARY_COLUMNS}) "
        f"VALUES ((SELECT position FROM cases WHERE key = ?){', ?' * len(summary)})",
        (schema.storable(case.key), *summary),
    ).lastrowid
    packed_code = code and schema.pack_code(code, lambda text: _put_text(database, text))
    database.execute(
        "REPLACE INTO details (position, result, code) VALUES (?, ?, ?)",
        (position, schema.pack(to_json(case)), packed_code),
    )


def _put_text(database: sqlite3.Connection, text: str) -> str:
    """Store a text unless it is already there, and return its digest."""
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
    if not database.execute("SELECT 1 FROM texts WHERE digest = ?", (digest,)).fetchone():
        database.execute("INSERT INTO texts VALUES (?, ?)", (digest, schema.pack(text)))
    return digest

"""Reads a profile, whole or a case at a time, even while it is being written."""

import functools
import json
import os
import shutil
import sqlite3
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from stridewise.core.serialization import from_json
from stridewise.databases import connect, is_cut_short
from stridewise.errors import FileFormatError, InvalidValueError
from stridewise.runtime_bench.profiles import schema
from stridewise.runtime_bench.profiles.results import CaseCode, CaseResult, Environment
from stridewise.runtime_bench.profiles.summary import CaseSummary

_CASES_AND_DETAILS = "cases LEFT JOIN details USING (position)"
_CASES_IN_A_BATCH = 500


class ProfileReader:
    """Reads parts of a `.swp` file on demand.

    It holds no connection or lock between calls, so it needs no closing and serves any thread.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._recovered: dict[int, Path] = {}
        schema.check_header(self.path)
        with schema.reporting_damage(self.path):
            [(page_bytes,)] = self._query("PRAGMA page_size")
            if is_cut_short(self.path, page_bytes):
                raise FileFormatError(f"{self.path} is damaged: it is cut short")
            metadata = self._metadata()
            self.environment = from_json(Environment, metadata[schema.ENVIRONMENT])
            self.workload_id = from_json(str, metadata[schema.WORKLOAD_ID])

    def extras(self) -> dict[str, Any]:
        """Return the values that `ProfileWriter.set_extra` stored, by name."""
        with schema.reporting_damage(self.path):
            return {
                name.removeprefix(schema.EXTRA): value
                for name, value in self._metadata().items()
                if name.startswith(schema.EXTRA)
            }

    def summaries(self, since: int = 0) -> list[CaseSummary]:
        """Return the cases written after revision `since`, in the order of their first addition.

        To follow a run, pass the highest revision seen so far, and replace rows by their key.
        """
        # A plain scan is quicker for the whole table, and the index for a few new rows.
        newer = "INDEXED BY cases_by_revision" if since else "NOT INDEXED"
        with schema.reporting_damage(self.path):
            present = {name for _, name, *_ in self._query("PRAGMA table_info(cases)")}
            columns = ", ".join(
                "NULL" if name in schema.OPTIONAL_COLUMNS - present else name
                for name in schema.SUMMARY_COLUMNS.split(", ")
            )
            query = f"SELECT {columns} FROM cases {newer} WHERE revision > ?"
            return list(map(CaseSummary._make, self._query(f"{query} ORDER BY position", since)))

    def case(self, key: str) -> CaseResult:
        """Return the full result of one case, with its samples."""
        with schema.reporting_damage(self.path):
            return schema.unpack_case(self._detail("result", key))

    def cases(self) -> Iterator[CaseResult]:
        """Yield every case in order, reading in batches so that a writer never waits long."""
        query = (
            f"SELECT position, result FROM {_CASES_AND_DETAILS} WHERE position > ? "
            f"ORDER BY position LIMIT {_CASES_IN_A_BATCH}"
        )
        last = 0
        with schema.reporting_damage(self.path):
            while rows := self._query(query, last):
                if rows[-1][0] <= last:
                    raise FileFormatError(f"{self.path} is damaged: its cases are out of order")
                last = rows[-1][0]
                yield from (schema.unpack_case(result) for _, result in rows)

    def code(self, key: str) -> CaseCode | None:
        """Return the IR and the assembly of one case, or None if none were stored."""
        with schema.reporting_damage(self.path):
            blob = self._detail("code", key)
            return None if blob is None else schema.unpack_code(blob, self._text)

    def all_code(self) -> dict[str, CaseCode]:
        """Return the code of each case that has any, by key. Equal texts share their memory."""
        text_of = functools.cache(self._text)
        with schema.reporting_damage(self.path):
            rows = self._query(f"SELECT key, code FROM {_CASES_AND_DETAILS} WHERE code NOT NULL")
            return {key: schema.unpack_code(blob, text_of) for key, blob in rows}

    def _metadata(self) -> dict[str, Any]:
        rows = self._query("SELECT name, json FROM metadata")
        return {name: json.loads(value) for name, value in rows}

    def _detail(self, column: str, key: str) -> Any:
        query = f"SELECT {column} FROM {_CASES_AND_DETAILS} WHERE key = ?"
        if rows := self._query(query, schema.storable(key)):
            return rows[0][0]
        raise InvalidValueError(f"{self.path} has no case with the key {key!r}")

    def _text(self, digest: str) -> str:
        [(body,)] = self._query("SELECT body FROM texts WHERE digest = ?", digest)
        return from_json(str, schema.unpack(body))

    def _query(self, query: str, *values: object) -> list[Any]:
        try:
            with closing(connect(self.path, "ro")) as database:
                return database.execute(query, values).fetchall()
        except sqlite3.OperationalError as error:
            if getattr(error, "sqlite_errorname", None) != "SQLITE_READONLY_ROLLBACK":
                schema.check_header(self.path)  # Says so if the file has gone.
                raise
        with closing(connect(self._private_copy(), "rw")) as database:
            return database.execute(query, values).fetchall()

    def _private_copy(self) -> Path:
        """Return a temporary copy of a profile whose writer died during a commit.

        Rolling that commit back is a write, which a reader must not do to the original.
        """
        journal = schema.journal_of(self.path)
        crash = journal.stat().st_mtime_ns
        if crash not in self._recovered:
            folder = tempfile.mkdtemp(prefix="stridewise-")
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            copy = Path(folder, "profile.swp")
            shutil.copyfile(journal, schema.journal_of(copy))
            shutil.copyfile(self.path, copy)
            self._recovered[crash] = copy
        return self._recovered[crash]

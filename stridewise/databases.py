"""SQLite helpers that profiles and tuning files share."""

import sqlite3
from pathlib import Path

# How long a reader and a writer wait for each other. Either holds its lock only briefly.
_LOCK_SECONDS = 60


def connect(path: Path, mode: str) -> sqlite3.Connection:
    """Open a database in mode "ro", "rw" or "rwc". Transactions are left to the caller."""
    uri = f"{path.resolve().as_uri()}?mode={mode}"
    return sqlite3.connect(uri, timeout=_LOCK_SECONDS, isolation_level=None, uri=True)


def is_cut_short(path: Path, page_bytes: int) -> bool:
    """Return whether a database file ends in the middle of a page.

    SQLite notices missing pages, but takes the missing part of a last page for zeros.
    """
    return path.stat().st_size % page_bytes > 0

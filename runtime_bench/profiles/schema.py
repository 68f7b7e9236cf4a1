"""The SQLite schema and the encodings of a profile, as docs/formats.md describes them.

Every later release must still open files of format 1.
"""

import json
import sqlite3
import stat
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from stridewise.core.artifact import Listing, Stage
from stridewise.core.serialization import from_json, to_json
from stridewise.errors import FileFormatError, InvalidValueError, StridewiseError
from stridewise.runtime_bench.profiles.results import CaseCode, CaseResult, Timing

APPLICATION_ID = int.from_bytes(b"SWPF")
FORMAT_VERSION = 1

# The journal is SQLite's default and not a write-ahead log, which would keep committed cases in a
# second file, make readers create a third, and fail on network file systems.
SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE metadata (name TEXT PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE cases (
    position INTEGER PRIMARY KEY,
    revision INTEGER NOT NULL,
    key TEXT NOT NULL UNIQUE,
    name TEXT NOT NULL,
    op TEXT NOT NULL,
    status TEXT NOT NULL,
    reason TEXT,
    calls INTEGER NOT NULL,
    error REAL,
    median_us REAL,
    p90_us REAL,
    gflops REAL,
    gbps REAL,
    speed_against_torch REAL,
    copy_share REAL,
    shapes TEXT NOT NULL,
    layouts TEXT NOT NULL,
    device TEXT,
    roofline REAL
);
CREATE UNIQUE INDEX cases_by_revision ON cases (revision);
CREATE TABLE details (position INTEGER PRIMARY KEY, result BLOB NOT NULL, code BLOB);
CREATE TABLE texts (digest TEXT PRIMARY KEY, body BLOB NOT NULL);
"""

# In the order of CaseSummary's fields.
SUMMARY_COLUMNS = (
    "revision, key, name, op, status, reason, calls, error, median_us, p90_us, gflops, gbps, "
    "speed_against_torch, copy_share, shapes, layouts, device, roofline"
)
OPTIONAL_COLUMNS = {"roofline"}

# Names in the metadata table. Extras are under EXTRA followed by their own name.
ENVIRONMENT = "environment"
WORKLOAD_ID = "workload_id"
EXTRA = "extra."

_SQLITE_MAGIC = b"SQLite format 3\0"
_HEADER_BYTES = 100


def journal_of(path: Path) -> Path:
    """Return the path of a database's rollback journal, following symbolic links."""
    target = path.resolve()
    return target.with_name(f"{target.name}-journal")


def check_header(path: Path) -> None:
    """Raise unless a file's header is that of a profile in a format that we can read.

    Other files must be refused before SQLite sees them: it would write beside some, even to read.
    """
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise InvalidValueError(f"cannot read {path}: it is not a file")
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
    except FileNotFoundError:
        raise InvalidValueError(f"there is no profile {path}") from None
    except OSError as error:
        raise InvalidValueError(f"cannot read {path}: {error.strerror}") from None
    if not header:
        raise FileFormatError(f"{path} is empty, and not a profile")
    if header.startswith(_SQLITE_MAGIC) and len(header) < _HEADER_BYTES:
        raise FileFormatError(f"{path} is damaged: it is cut short")
    if not header.startswith(_SQLITE_MAGIC) or int.from_bytes(header[68:72]) != APPLICATION_ID:
        raise FileFormatError(
            f"{path} is not a stridewise profile: `stridewise run --output` writes one"
        )
    version = int.from_bytes(header[60:64])
    if version > FORMAT_VERSION:
        raise FileFormatError(
            f"{path} is a profile of the newer format {version}, and this release reads up to "
            f"format {FORMAT_VERSION}: upgrade stridewise"
        )
    if version < 1:
        raise FileFormatError(f"{path} is damaged: it has no format version")


@contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    """Turn whatever bad bytes cause, in SQLite or in decoding, into one error."""
    try:
        yield
    except StridewiseError:
        raise
    except (sqlite3.Error, zlib.error, ValueError, TypeError, LookupError, AttributeError) as error:
        if getattr(error, "sqlite_errorname", None) == "SQLITE_BUSY":
            raise StridewiseError(f"cannot read {path}: another process keeps it locked") from error
        raise FileFormatError(f"{path} is damaged: {error}") from error


def storable(text: str) -> str:
    """Return text with its lone surrogates escaped.

    Undecodable file names leave those in a string, and SQLite refuses them.
    """
    return text.encode(errors="backslashreplace").decode()


def pack(document: Any) -> bytes:
    """Encode a document as zlib-compressed JSON."""
    return zlib.compress(json.dumps(document, separators=(",", ":")).encode())


def unpack(blob: bytes) -> Any:
    """Decode a document from zlib-compressed JSON."""
    return json.loads(zlib.decompress(blob))


def unpack_case(blob: bytes) -> CaseResult:
    """Decode a case's full result from its stored blob."""
    # Samples bypass from_json, which is twenty times slower on long lists of numbers.
    document = unpack(blob)
    timings = {way: _timing(timing) for way, timing in document.pop("timings").items()}
    kernel_timings = [kernel.pop("timing") for kernel in document["kernels"]]
    case = from_json(CaseResult, document)
    kernels = tuple(
        replace(kernel, timing=timing and _timing(timing))
        for kernel, timing in zip(case.kernels, kernel_timings)
    )
    return replace(case, timings=timings, kernels=kernels)


def _timing(document: Any) -> Timing:
    return Timing(tuple(tuple(map(float, samples)) for samples in document["rounds"]))


def pack_code(code: CaseCode, digest_of: Callable[[str], str]) -> bytes:
    """Encode a case's code, with each text replaced by its digest so that it is stored once."""
    return pack(to_json(_with_texts(code, digest_of)))


def unpack_code(blob: bytes, text_of: Callable[[str], str]) -> CaseCode:
    """Decode a case's code, looking up the text of each digest with `text_of`."""
    return _with_texts(from_json(CaseCode, unpack(blob)), text_of)


def _with_texts(code: CaseCode, swap: Callable[[str], str]) -> CaseCode:
    stages = tuple(Stage(stage.name, swap(stage.ir)) for stage in code.stages)
    listings = {
        name: Listing(listing.ir and swap(listing.ir), listing.assembly and swap(listing.assembly))
        for name, listing in code.listings.items()
    }
    return CaseCode(stages, listings)

"""Artifacts in a zip file: the format of bundles and of cache entries.

The index and each case's source and weights must stay readable by every later release, because
they are all that rebuilding needs. Add fields with defaults, and never rename one.
"""

import json
import os
import threading
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stridewise.core.artifact import Artifact, Blob, Interface, Manifest
from stridewise.core.serialization import from_json, to_json
from stridewise.core.weights import Weights
from stridewise.errors import FileFormatError, InvalidValueError, TooLargeError
from stridewise.files import replacing
from stridewise.formats.upgrades import upgraded

FORMAT = "stridewise-bundle"
FORMAT_VERSION = 3
SUFFIX, MODULE_SUFFIX = ".swb", ".vmfb"

_INDEX, _MANIFEST, _BINARY, _SOURCE = "index.json", "manifest.json", "module.vmfb", "source.mlirbc"
_REFERENCE, _WEIGHTS = "reference.bin", "weights.irpa"
_CANDIDATES = "candidates"
# Weights do not compress, and inflating them would dominate a load.
_LARGEST_DEFLATED = 4 * 2**20


@dataclass(frozen=True)
class Entry:
    """One of a bundle's cases, or compiled programs, as the index lists it. Names are unique."""

    name: str
    target: str
    iree_version: str
    interface: Interface
    signature: Mapping[str, Any] | None = None
    # How often the workload held it, and what the workload called it.
    count: int = 1
    label: str | None = None
    # Whether it holds only what a call needs.
    stripped: bool = False


@dataclass(frozen=True)
class Member:
    """A case to be written, with its count and label from the workload."""

    artifact: Artifact
    count: int = 1
    label: str | None = None


def write_archive(
    path: Path,
    cases: Sequence[Artifact | Member],
    candidate_index: Sequence[object] = (),
    candidates: Sequence[Artifact] = (),
) -> list[Entry]:
    """Write a bundle, and return the entries of its index.

    The write is atomic: `path` holds either what it held before or the whole archive.

    Candidates for tuning are numbered on from the cases.
    """
    members = [case if isinstance(case, Member) else Member(case) for case in cases]
    names = unique_names([member.artifact.manifest.name for member in members])
    entries = [_entry(name, member) for name, member in zip(names, members)]
    with (
        replacing(path) as draft,
        zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        index = {"format": FORMAT, "version": FORMAT_VERSION, "cases": to_json(entries)}
        archive.writestr(_INDEX, json.dumps(index | {_CANDIDATES: to_json(candidate_index)}))
        named = [(name, member.artifact) for name, member in zip(names, members)]
        named += [(candidate.manifest.name, candidate) for candidate in candidates]
        for number, (name, artifact) in enumerate(named):
            manifest = replace(artifact.manifest, name=name)
            archive.writestr(f"{number}/{_MANIFEST}", json.dumps(to_json(manifest)))
            blobs = {
                _BINARY: artifact.binary,
                _SOURCE: artifact.source,
                _REFERENCE: artifact.reference,
            }
            for part, stored in blobs.items():
                if stored is None:
                    continue
                blob = contents(stored)
                method = zipfile.ZIP_STORED if len(blob) > _LARGEST_DEFLATED else None
                archive.writestr(f"{number}/{part}", blob, method)
            if artifact.weights:
                member = zipfile.ZipInfo(f"{number}/{_WEIGHTS}")
                with archive.open(member, "w", force_zip64=True) as stream:
                    artifact.weights.write(stream)
    return entries


def unique_names(names: Sequence[str]) -> list[str]:
    """Return the names made distinct: one that repeats gets " #2", " #3" and so on."""
    taken: dict[str, None] = {}
    for name in names:
        candidate, number = name, 1
        while candidate in taken:
            number += 1
            candidate = f"{name} #{number}"
        taken[candidate] = None
    return list(taken)


def _entry(name: str, member: Member) -> Entry:
    manifest = member.artifact.manifest
    interface = (manifest.dynamic or manifest).interface
    built = (manifest.target.name, manifest.iree_version, interface, manifest.signature)
    return Entry(name, *built, member.count, member.label, member.artifact.is_stripped)


def is_bundle(path: Path) -> bool:
    """Return whether a file is a bundle, by its suffix or else by its contents.

    The suffix comes first, so that a damaged bundle is reported as one.
    """
    if path.suffix.lower() == SUFFIX:
        return True
    try:
        if not path.is_file():
            return False
        with zipfile.ZipFile(path) as archive:
            return _INDEX in archive.namelist()
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return False


def read_index(path: Path) -> list[Entry]:
    """Return the entry of each case in a bundle, without reading the cases themselves."""
    with _opened(path) as (_, index):
        entries = list(from_json(tuple[Entry, ...], index["cases"]))
        if not entries or any(entry.count < 1 for entry in entries):
            raise ValueError("its list of cases is not valid")
        return entries


def read_candidate_index(path: Path) -> object:
    """Return the JSON that lists a bundle's candidates for tuning. It may be an empty list."""
    with _opened(path) as (_, index):
        return index.get(_CANDIDATES, [])


def read_source(path: Path, number: int) -> bytes:
    """Return the MLIR bytecode that the case with this number was built from."""
    with _opened(path) as (archive, _):
        return archive.read(f"{number}/{_SOURCE}")


def read_manifests(path: Path) -> list[Manifest]:
    """Return the manifest of each case, upgraded to the current format."""
    with _opened(path) as (archive, index):
        return [_manifest(archive, index, number) for number in range(len(index["cases"]))]


def _manifest(archive: zipfile.ZipFile, index: Mapping[str, Any], number: int) -> Manifest:
    stored = from_json(Manifest, json.loads(archive.read(f"{number}/{_MANIFEST}")))
    return upgraded(stored, index["version"])


def read_artifact(path: Path, number: int) -> Artifact:
    """Return the case with this number. A large source or reference is read on demand."""
    with _opened(path) as (archive, index):
        manifest = _manifest(archive, index, number)

        def blob(part: str) -> Blob:
            name = f"{number}/{part}"
            large = archive.getinfo(name).file_size > _LARGEST_DEFLATED
            return _Unread(path, archive, name) if large else archive.read(name)

        reference = blob(_REFERENCE) if f"{number}/{_REFERENCE}" in archive.namelist() else None
        binary = archive.read(f"{number}/{_BINARY}")
        return Artifact(manifest, binary, blob(_SOURCE), reference, _weights(archive, number))


def read_weights(path: Path, number: int) -> Weights | None:
    """Return the weights of the case with this number, or None if it has none."""
    with _opened(path) as (archive, _):
        return _weights(archive, number)


def _weights(archive: zipfile.ZipFile, number: int) -> Weights | None:
    """Return a copy of a case's weights, since a mapping would change with the bundle's file."""
    if (name := f"{number}/{_WEIGHTS}") not in archive.namelist():
        return None
    with archive.open(name) as stream:
        return Weights.read(stream)


def read_reference(path: Path, number: int) -> bytes | None:
    """Return the reference data that a case is verified against, or None if it has none."""
    with _opened(path) as (archive, _):
        name = f"{number}/{_REFERENCE}"
        return archive.read(name) if name in archive.namelist() else None


def contents(blob: Blob) -> bytes:
    """Return a blob's bytes, and read them now if that was deferred."""
    return blob() if callable(blob) else blob


class _Unread:
    """A large member of a bundle that is read when it is called.

    It keeps the file open, so the bundle may be replaced or deleted.
    """

    def __init__(self, path: Path, archive: zipfile.ZipFile, name: str) -> None:
        assert archive.fp
        self._path, self._name, self._lock = path, name, threading.Lock()
        self._checksum = archive.getinfo(name).CRC
        self._descriptor = os.dup(archive.fp.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def __call__(self) -> bytes:
        with (
            self._lock,
            _reporting_damage(self._path),
            open(self._descriptor, "rb", closefd=False) as stream,
            zipfile.ZipFile(stream) as archive,
        ):
            if self._checksum != archive.getinfo(self._name).CRC:
                raise ValueError("it was overwritten after it was loaded")
            return archive.read(self._name)

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (self(),)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[zipfile.ZipFile, dict[str, Any]]]:
    """Yield a bundle's archive and its index. Each member's checksum is checked as it is read."""
    try:
        stream = path.open("rb")
    except OSError as error:
        raise InvalidValueError(f"cannot read {path}: {error.strerror}") from None
    with _reporting_damage(path), stream, zipfile.ZipFile(stream) as archive:
        index = json.loads(archive.read(_INDEX))
        if index["format"] != FORMAT:
            raise FileFormatError(f"{path} is not a stridewise bundle")
        if index["version"] > FORMAT_VERSION:
            raise FileFormatError(
                f"{path} is a bundle of format {index['version']}, and this release reads "
                f"up to format {FORMAT_VERSION}: upgrade stridewise"
            )
        yield archive, index


@contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    """Report whatever reading a damaged bundle may raise as a `FileFormatError`."""
    try:
        yield
    except (FileFormatError, TooLargeError):
        raise
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        LookupError,
        OSError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise FileFormatError(f"{path} is damaged or is not a bundle: {error}") from None

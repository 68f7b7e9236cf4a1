"""Artifacts in a zip file: the format of bundles and of cache entries."""

import json
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stridewise.errors import FileFormatError, InvalidValueError
from stridewise.files import replacing
from stridewise.passes.artifact import Artifact, Manifest
from stridewise.serialization import from_json, to_json

FORMAT = "stridewise-bundle"
FORMAT_VERSION = 1

_INDEX = "index.json"
# Weights do not compress, and inflating them would dominate a load.
_LARGEST_DEFLATED = 2**20


def write_archive(path: Path, artifacts: Sequence[Artifact]) -> None:
    """Write atomically: `path` holds either what it held before or the whole archive."""
    names = [artifact.manifest.name for artifact in artifacts]
    with replacing(path) as draft, zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:
        index = {"format": FORMAT, "version": FORMAT_VERSION, "cases": names}
        archive.writestr(_INDEX, json.dumps(index, indent=1))
        for number, artifact in enumerate(artifacts):
            archive.writestr(f"{number}/manifest.json", json.dumps(to_json(artifact.manifest)))
            for name, blob in ("module.vmfb", artifact.binary), ("source.mlirbc", artifact.source):
                method = zipfile.ZIP_STORED if len(blob) > _LARGEST_DEFLATED else None
                archive.writestr(f"{number}/{name}", blob, method)


def case_names(path: Path) -> list[str]:
    with _opened(path) as (_, index):
        return list(from_json(tuple[str, ...], index["cases"]))


def read_artifact(path: Path, number: int) -> Artifact:
    with _opened(path) as (archive, _):
        manifest = from_json(Manifest, json.loads(archive.read(f"{number}/manifest.json")))
        blobs = (archive.read(f"{number}/{name}") for name in ("module.vmfb", "source.mlirbc"))
        return Artifact(manifest, *blobs)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[zipfile.ZipFile, dict[str, Any]]]:
    """The archive and its index. Each member's checksum is checked as it is read."""
    try:
        stream = path.open("rb")
    except OSError as error:
        raise InvalidValueError(f"cannot read {path}: {error.strerror}") from None
    try:
        with stream, zipfile.ZipFile(stream) as archive:
            index = json.loads(archive.read(_INDEX))
            if index["format"] != FORMAT:
                raise FileFormatError(f"{path} is not a stridewise bundle")
            if index["version"] != FORMAT_VERSION:
                raise FileFormatError(
                    f"{path} is a bundle of format {index['version']}, and this release reads "
                    f"format {FORMAT_VERSION}: upgrade stridewise"
                )
            yield archive, index
    except FileFormatError:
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

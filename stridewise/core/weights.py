"""A program's frozen weights, as an IREE parameter archive. Needs no compiler."""

import ctypes
import io
import mmap
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import IO, Any, Self

from stridewise.errors import TooLargeError

SCOPE = "model"
_CHUNK_BYTES = 2**24


class Weights:
    """An IREE parameter archive in a temporary file.

    The file has no name, so nothing can change it, and none is left behind.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    @classmethod
    def of(cls, buffers: Mapping[str, Any]) -> Self:
        """Write an archive. A buffer that has to be copied first is given as a function.

        Those copies pass through a file one by one, so that memory never holds them all.
        """
        import iree.runtime as rt

        index = rt.ParameterIndex()
        with (
            _needing_room(),
            tempfile.TemporaryDirectory(prefix="stridewise-") as folder,
            open(f"{folder}/copies", "w+b") as copies,
        ):
            handle = rt.FileHandle.wrap_fd(copies.fileno())
            for key, buffer in buffers.items():
                if callable(buffer):
                    start = copies.tell()
                    index.add_from_file_handle(key, handle, copies.write(buffer()), start)
                else:
                    index.add_buffer(key, buffer)
            copies.flush()
            index.create_archive_file(path := f"{folder}/weights.irpa")
            return cls(open(path, "rb"))

    @classmethod
    def read(cls, stream: IO[bytes]) -> Self:
        """Copy an archive from a stream into a temporary file of its own."""
        with _needing_room():
            file = tempfile.TemporaryFile()  # noqa: SIM115
            shutil.copyfileobj(stream, file)
            file.flush()
        return cls(file)

    def mapped(self) -> mmap.mmap:
        """Return a copy-on-write mapping of the archive, whose pages are read when touched."""
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)

    @cached_property
    def places(self) -> dict[str, slice]:
        """The byte range of each weight in the file, by key."""
        import iree.runtime as rt

        index = rt.ParameterIndex()
        index.load_from_file_handle(rt.FileHandle.wrap_memory(self.mapped()), "irpa")
        starts = ((key, entry.file_storage[1], entry.length) for key, entry in index.items())
        return {key: slice(start, start + length) for key, start, length in starts}

    def provider(self, streamed: Collection[str] = ()) -> Any:
        """Return a parameter provider for IREE's runtime.

        The `streamed` weights are read rather than mapped, so that they leave memory again.
        """
        import iree.runtime as rt

        index, memory = rt.ParameterIndex(), rt.FileHandle.wrap_memory(self.mapped())
        file = rt.FileHandle.wrap_fd(self._file.fileno()) if streamed else None
        for key, place in self.places.items():
            source = file if key in streamed else memory
            index.add_from_file_handle(key, source, place.stop - place.start, place.start)
        return index.create_provider(SCOPE)

    def chunks(self, key: str) -> Iterator[tuple[int, int, int]]:
        """Yield a weight in pieces: each one's offset in the weight, its address and its size.

        A piece is unmapped when the next is asked for, so that little of the file is resident.
        """
        place, descriptor = self.places[key], self._file.fileno()
        for start in range(place.start, place.stop, _CHUNK_BYTES):
            skipped = start % mmap.ALLOCATIONGRANULARITY
            nbytes = min(_CHUNK_BYTES, place.stop - start)
            with mmap.mmap(
                descriptor, skipped + nbytes, access=mmap.ACCESS_COPY, offset=start - skipped
            ) as memory:
                address = ctypes.addressof(ctypes.c_char.from_buffer(memory, skipped))
                yield start - place.start, address, nbytes

    def write(self, stream: IO[bytes]) -> None:
        """Copy the whole archive to a stream."""
        offset = 0
        while chunk := os.pread(self._file.fileno(), _CHUNK_BYTES, offset):
            offset += stream.write(chunk)

    def __del__(self) -> None:
        self._file.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return self.read, (io.BytesIO(self.mapped()),)


@contextmanager
def _needing_room() -> Iterator[None]:
    """Report a failure to write a temporary file as a `TooLargeError`."""
    try:
        yield
    except (OSError, RuntimeError, IndexError) as error:
        raise TooLargeError(
            f"cannot write the weights to {tempfile.gettempdir()}: {error}. TMPDIR names that."
        ) from None

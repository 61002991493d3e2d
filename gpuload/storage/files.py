"""Versions of files. None is held open for longer than one call."""

import contextlib
import io
import itertools
import os
import sys
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpuload.common.options import parse_bytes
from gpuload.errors import FallbackWarning, ReadError
from gpuload.runtime.lru import Lru

if sys.platform == "linux":
    import resource

# File times tick coarsely (2 s on FAT), so a file this young may change without its stamp changing.
SETTLING_NS = 2_000_000_000
_VIEW_BUFFER_BYTES = (8 << 10, 256 << 10)  # local, remote
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)

T = TypeVar("T")
# Parsed indexes and tables, by file version.
TABLES = Lru(parse_bytes(os.environ.get("GPULOAD_INDEX_CACHE", "512MiB"), "GPULOAD_INDEX_CACHE"))
INDEX_CACHE = TABLES


class FileChangedError(ReadError):
    """A file was replaced between planning and reading. Planning again may succeed."""


class File:
    """One version of a file. A read gives that version's bytes, or raises `FileChangedError`."""

    __slots__ = ("name", "size")
    remote = False

    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size

    @property
    def version(self) -> Hashable | None:
        """Differs after any change of the file. None where a change could go unnoticed."""
        return None

    def read_ranges(self, rows: Iterable[Sequence[int]], buffer: memoryview) -> None:
        """Copy each (file number, offset, position in `buffer`, size). The first is ignored."""
        raise NotImplementedError

    def announce(self, rows: Iterable[Sequence[int]]) -> None:
        """Say that these ranges will be read soon, so that storage can fetch many at once."""

    def read(self, offset: int, nbytes: int) -> np.ndarray:
        if offset < 0 or nbytes < 0 or offset + nbytes > self.size:
            raise ReadError(f"{self.name} is damaged: it ends at byte {self.size}, too early")
        buffer = np.empty(nbytes, np.uint8)
        self.read_ranges([(0, offset, 0, nbytes)], buffer.data)
        return buffer

    def bytes_at(self, offset: int, nbytes: int) -> np.ndarray:
        """Like `read`, but the result may be the file's own memory, and must not be changed."""
        return self.read(offset, nbytes)

    def peek(self, offset: int, nbytes: int) -> bytes:
        """At most `nbytes` of a header."""
        return self.read(offset, min(nbytes, self.size - offset)).tobytes()

    def view(self) -> io.BufferedReader:
        """A Python file object, for parsers that want one."""
        return io.BufferedReader(_View(self), _VIEW_BUFFER_BYTES[self.remote])

    def changed(self) -> FileChangedError:
        return FileChangedError(f"{self.name} changed while it was being read")

    def parsed(self, parse: Callable[..., tuple[T, int]], *arguments: Hashable) -> T:
        """The first result of `parse(self, *arguments)`, cached. The second is its size."""
        version = self.version
        key = (version, parse, arguments)
        value = version and TABLES.get(key)
        if value is None:
            value, nbytes = parse(self, *arguments)
            if version is not None:
                TABLES.put(key, value, nbytes)
        return value  # type: ignore[return-value]


class Extent(NamedTuple):
    """A run of bytes with a name of its own: a whole file, a member of an archive, or a chunk."""

    file: File
    offset: int
    nbytes: int
    name: str

    def read(self) -> np.ndarray:
        return self.file.read(self.offset, self.nbytes)

    def peek(self, nbytes: int) -> bytes:
        return self.file.peek(self.offset, min(nbytes, self.nbytes))


def damaged(name: str, fault: Exception | str) -> ReadError:
    return ReadError(f"{name} is damaged: {fault}")


def extents_in(
    files: Iterable[File], offsets: np.ndarray, sizes: np.ndarray, names: Iterable[str]
) -> list[Extent | None]:
    """Many extents, with no Python call for each. A negative size gives None."""
    rows = zip(files, offsets.tolist(), sizes.tolist(), names, strict=False)
    extents: Iterable[Any] = map(tuple.__new__, itertools.repeat(Extent), rows)
    return [each if each[2] >= 0 else None for each in extents]


class Stamp(NamedTuple):
    """What tells one version of a local file from another. Each number fits in an int64."""

    size: int
    inode: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        changed = max(status.st_ctime_ns, status.st_mtime_ns * (os.name == "nt"))
        return cls(status.st_size, _signed(status.st_ino), _signed(status.st_mtime_ns), changed)


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


class LocalFile(File):
    __slots__ = ("stamp",)

    def __init__(self, path: str, stamp: Stamp) -> None:
        self.name, self.size, self.stamp = path, stamp.size, stamp

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        slots = state[1]
        self.name, self.size = slots["name"], slots["size"]
        # The first release pickled the stamp in two parts.
        self.stamp = slots.get("stamp") or Stamp(
            *map(_signed, (*slots["_stamp"], slots["_changed_ns"]))
        )

    @property
    def version(self) -> Hashable | None:
        settled = time.time_ns() - self.stamp.changed_ns > SETTLING_NS
        return (self.name, *self.stamp) if settled else None

    def announce(self, rows: Iterable[Sequence[int]]) -> None:
        with contextlib.suppress(OSError), io.FileIO(self.name) as file:  # the read will report it
            for _, offset, _, nbytes in rows:
                os.posix_fadvise(file.fileno(), offset, nbytes, os.POSIX_FADV_WILLNEED)

    def verify(self, descriptor: int) -> None:
        """Raise unless the open file is still this version."""
        if Stamp.of(os.fstat(descriptor))[:3] != self.stamp[:3]:
            raise self.changed()

    def read_ranges(self, rows: Iterable[Sequence[int]], buffer: memoryview) -> None:
        try:
            descriptor = os.open(self.name, _OPEN_FLAGS)
            try:
                for _, offset, position, nbytes in rows:
                    rest = buffer[position : position + nbytes]
                    while (count := _read_at(descriptor, (rest,), offset)) < len(rest):
                        if count == 0:
                            raise OSError(0, f"it ends at byte {offset}, before its stated size")
                        rest, offset = rest[count:], offset + count
            finally:
                try:
                    self.verify(descriptor)
                finally:
                    os.close(descriptor)
        except ReadError:
            raise
        except FileNotFoundError:
            raise self.changed() from None
        except OSError as error:
            raise ReadError(f"{self.name} cannot be read: {error.strerror}") from error


def blocks_from_disk() -> int:
    """How much the calling thread has read that was not in the page cache. Only Linux tells."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock if sys.platform == "linux" else 0


def seek_and_read(descriptor: int, buffers: Sequence[memoryview], offset: int) -> int:
    """Stands in for `os.preadv` on Windows. No other thread has the descriptor."""
    warnings.warn(  # Python shows it once
        "this system has no os.preadv, so each range takes a seek and a read, which is slower",
        FallbackWarning,
        stacklevel=1,
    )
    with io.FileIO(descriptor, closefd=False) as file:
        file.seek(offset)
        return file.readinto(buffers[0]) or 0


_read_at: Callable[..., int] = getattr(os, "preadv", seek_and_read)


class _View(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0
        self.name = file.name

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError(f"{self.name} has no byte {position}")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = max(min(len(buffer), self._file.size - self._position), 0)
        if count:
            self._file.read_ranges([(0, self._position, 0, count)], memoryview(buffer).cast("B"))
        self._position += count
        return count

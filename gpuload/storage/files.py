"""A `File` is one version of a file, and an `Extent` a byte range in it. None stays open."""

import contextlib
import io
import itertools
import os
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpuload.common.options import parse_bytes
from gpuload.errors import FallbackWarning, ReadError
from gpuload.runtime.lru import Lru

# File times tick coarsely (2 s on FAT), so a file this young may change without its stamp changing.
SETTLING_NS = 2_000_000_000
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_CACHE_VARIABLE = "GPULOAD_INDEX_CACHE"
# Parsed headers, directories and chunk indexes, by file version.
INDEX_CACHE = Lru(parse_bytes(os.environ.get(_CACHE_VARIABLE, "512MiB"), _CACHE_VARIABLE))

T = TypeVar("T")
# Each is (file number, offset in the file, position in a buffer, size). A `File` ignores the first.
Ranges = Iterable[Sequence[int]]


class FileChangedError(ReadError):
    """A file was replaced between planning and reading. Planning again may succeed."""


def damaged(name: str, fault: Exception | str) -> ReadError:
    return ReadError(f"{name} is damaged: {fault}")


@contextlib.contextmanager
def as_damage(name: str, *kinds: type[Exception], unless: Any = ImportError) -> Iterator[None]:
    """Report these errors of another library's parser as damage to the file `name`."""
    try:
        yield
    except (ReadError, unless):
        raise
    except kinds as fault:
        raise damaged(name, f"{type(fault).__name__}: {fault}".removesuffix(": ")) from fault


class File:
    """One version of a file. A read gives that version's bytes, or raises `FileChangedError`."""

    __slots__ = ("name", "size")
    remote = False

    def __init__(self, name: str, size: int) -> None:
        self.name = name
        self.size = size

    @property
    def version(self) -> Hashable | None:
        """Differs after any change of the file. None where a change could go unnoticed."""
        return None

    def read_ranges(self, rows: Ranges, buffer: memoryview) -> None:
        raise NotImplementedError

    def read(self, offset: int, nbytes: int) -> np.ndarray:
        if offset < 0 or nbytes < 0 or offset + nbytes > self.size:
            raise damaged(self.name, f"it ends at byte {self.size}, too early")
        buffer = np.empty(nbytes, np.uint8)
        self.read_ranges([(0, offset, 0, nbytes)], buffer.data)
        return buffer

    def bytes_at(self, offset: int, nbytes: int) -> np.ndarray:
        """Like `read`, but the result may be the file's own memory, and must not be changed."""
        return self.read(offset, nbytes)

    def peek(self, offset: int, nbytes: int) -> bytes:
        """Read a header: `nbytes`, or fewer if the file ends first."""
        return self.read(offset, min(nbytes, self.size - offset)).tobytes()

    def view(self) -> io.BufferedReader:
        """A Python file object, for parsers that want one."""
        return io.BufferedReader(_View(self), buffer_size=256 << 10 if self.remote else 8 << 10)

    def changed(self) -> FileChangedError:
        return FileChangedError(f"{self.name} changed while it was being read")

    def parsed(self, parse: Callable[..., tuple[T, int]], *arguments: Hashable) -> T:
        """Cache `parse(self, *arguments)`, which returns a value and the bytes that it takes."""
        version = self.version
        key = (version, parse, arguments)
        value = version and INDEX_CACHE.get(key)
        if value is None:
            value, nbytes = parse(self, *arguments)
            if version is not None:
                INDEX_CACHE.put(key, value, nbytes)
        return value  # type: ignore[return-value]

    def forget(self, parse: Callable[..., Any], *arguments: Hashable) -> None:
        """Drop what `parsed` has cached, because it also depends on a file that has changed."""
        INDEX_CACHE.discard((self.version, parse, arguments))


class Extent(NamedTuple):
    """A byte range with a name of its own: a whole file, a member of an archive, or a chunk."""

    file: File
    offset: int
    nbytes: int
    name: str

    def read(self) -> np.ndarray:
        return self.file.read(self.offset, self.nbytes)

    def peek(self, nbytes: int) -> bytes:
        return self.file.peek(self.offset, min(nbytes, self.nbytes))


def extents_in(
    files: Iterable[File], offsets: np.ndarray, sizes: np.ndarray, names: Iterable[str]
) -> list[Extent | None]:
    """Make many extents, with no Python call for each. A negative size gives None."""
    rows = zip(files, offsets.tolist(), sizes.tolist(), names, strict=False)
    extents: Iterable[Any] = map(tuple.__new__, itertools.repeat(Extent), rows)
    return [each if each.nbytes >= 0 else None for each in extents]


class Stamp(NamedTuple):
    """What tells one version of a local file from another. Each number fits in an int64."""

    size: int
    inode: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        # On Windows, ctime is the time of creation.
        changed = max(status.st_ctime_ns, status.st_mtime_ns if os.name == "nt" else 0)
        return cls(status.st_size, _signed(status.st_ino), _signed(status.st_mtime_ns), changed)


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


class LocalFile(File):
    __slots__ = ("stamp",)

    def __init__(self, path: str, stamp: Stamp) -> None:
        self.name = path
        self.size, self.stamp = stamp.size, stamp

    @property
    def version(self) -> Hashable | None:
        settled = time.time_ns() - self.stamp.changed_ns > SETTLING_NS
        return (self.name, *self.stamp) if settled else None

    def verify(self, descriptor: int) -> None:
        """Raise unless the open file still has this size, inode and time of modification."""
        if Stamp.of(os.fstat(descriptor))[:3] != self.stamp[:3]:
            raise self.changed()

    def read_ranges(self, rows: Ranges, buffer: memoryview) -> None:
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
                    self.verify(descriptor)  # a change outranks the error that it caused
                finally:
                    os.close(descriptor)
        except ReadError:
            raise
        except FileNotFoundError:
            raise self.changed() from None
        except OSError as error:
            raise ReadError(f"{self.name} cannot be read: {error.strerror}") from error


def seek_and_read(descriptor: int, buffers: Sequence[memoryview], offset: int) -> int:
    """Stands in for `os.preadv` on Windows. No other thread has the descriptor."""
    message = "this system has no os.preadv, so each range takes a seek and a read, which is slower"
    warnings.warn(message, FallbackWarning, stacklevel=1)  # Python shows it once
    with io.FileIO(descriptor, closefd=False) as file:
        file.seek(offset)
        return file.readinto(buffers[0]) or 0


_read_at: Callable[..., int] = getattr(os, "preadv", seek_and_read)


class _View(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self.name = file.name
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    seekable = readable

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

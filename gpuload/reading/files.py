"""Local files, opened read-only and only for as long as one job needs them."""

import contextlib
import os
import stat
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpuload.errors import ReadError
from gpuload.formats.array import Array

# File times tick coarsely (2 s on FAT), so a file this young may change without its stamp changing.
_SETTLING_NS = 2_000_000_000


class FileChangedError(ReadError):
    """A file was replaced between planning and reading. Planning again may succeed."""


class File(NamedTuple):
    """One version of a file."""

    path: str
    size: int
    inode: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, path: str, status: os.stat_result) -> "File":
        return cls(path, status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)

    @property
    def settled(self) -> bool:
        """Whether any later change is sure to give another `File`."""
        return time.time_ns() - self.changed_ns > _SETTLING_NS

    def verify(self, descriptor: int) -> None:
        """Raise unless the open file is still this version."""
        if File.of(self.path, os.fstat(descriptor))[:4] != self[:4]:
            raise self.changed()

    def changed(self) -> FileChangedError:
        return FileChangedError(f"{self.path} changed while it was being read")


def find(array: Array, path: str) -> File | None:
    """The file as it is now, or None if it is absent and that means the fill value."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        array.check_absent(path)
        return None
    except OSError as error:
        raise ReadError(f"{path} cannot be read: {error.strerror}") from error
    if not stat.S_ISREG(status.st_mode):
        raise ReadError(f"{path} should hold a chunk, but is not a regular file")
    if status.st_size == 0:
        raise ReadError(f"{path} is empty")
    return File.of(path, status)


@contextlib.contextmanager
def opened(file: File) -> Iterator[int]:
    """A descriptor. Leaving the block proves that what was read came from this version."""
    try:
        descriptor = os.open(file.path, os.O_RDONLY)
        try:
            yield descriptor
        finally:
            try:
                file.verify(descriptor)
            finally:
                os.close(descriptor)
    except ReadError:
        raise
    except FileNotFoundError:
        raise file.changed() from None
    except OSError as error:
        raise ReadError(f"{file.path} cannot be read: {error.strerror}") from error


def read_into(descriptor: int, buffer: memoryview, offset: int) -> None:
    """Fill `buffer`, however many calls that takes."""
    while (count := os.preadv(descriptor, (buffer,), offset)) < len(buffer):
        if count == 0:
            raise OSError(0, f"it ends at byte {offset}, before its stated size")
        buffer, offset = buffer[count:], offset + count


def read_bytes(descriptor: int, offset: int, nbytes: int) -> np.ndarray:
    buffer = np.empty(nbytes, np.uint8)
    read_into(descriptor, buffer.data, offset)
    return buffer

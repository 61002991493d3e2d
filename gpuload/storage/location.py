"""Paths of files and folders, wherever they lie."""

import os
import stat
from typing import NamedTuple

from gpuload.errors import ReadError
from gpuload.storage.files import Extent, LocalFile, Stamp


class Hint(NamedTuple):
    """What the caller will read first, so that one request can both find a file and bring that."""

    nbytes: int | None = None  # None is the whole file
    from_end: bool = False


class Location:
    """A place that may hold a file, a folder or nothing. Locations can be pickled.

    Attributes:
        name: How messages call it. It holds no credentials.
    """

    name: str
    remote = False

    def child(self, key: str) -> "Location":
        """`key` is trusted to be relative and normal. Names from users or files go through `/`."""
        raise NotImplementedError

    def parent(self) -> "Location | None":
        raise NotImplementedError

    def find(self, hint: Hint = Hint()) -> Extent | None:  # noqa: B008
        """The file as it is now, or None if there is none."""
        raise NotImplementedError

    def children(self) -> list[str] | None:
        """The names in this folder, or None if it cannot be listed."""
        raise NotImplementedError

    def pinned(self) -> "Location":
        """The same place, for many look-ups at one moment."""
        return self

    def check_absent(self) -> None:
        """After `find` gave None, raise `ReadError` if that is through damage."""

    def local_path(self) -> str | None:
        """The local file in which the bytes from `find` lie as they are, if there is one."""
        return None

    def __truediv__(self, key: object) -> "Location":
        text = str(key)
        parts = [part for part in text.split("/") if part not in ("", ".")]
        escapes = ".." in text.replace("\\", "/").split("/") or os.path.splitdrive(text)[0]
        if escapes or not parts or text.startswith(("/", "\\")) or "://" in text or "\0" in text:
            raise ReadError(f"the name {text!r} does not lead to a place inside {self.name}")
        return self.child("/".join(parts))

    def __repr__(self) -> str:
        return self.name


class LocalPath(Location):
    """The path is absolute, so that a later change of directory cannot matter."""

    def __init__(self, path: str) -> None:
        self.name = path

    def child(self, key: str) -> "LocalPath":
        return LocalPath(f"{self.name}/{key}")

    def parent(self) -> "LocalPath | None":
        above = os.path.dirname(self.name)
        return None if above == self.name else LocalPath(above)

    def find(self, hint: Hint = Hint()) -> Extent | None:  # noqa: B008
        path = self.name
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise ReadError(f"{path} cannot be read: {error.strerror}") from error
        if not stat.S_ISREG(status.st_mode):
            raise ReadError(f"{path} should be a regular file, but is not")
        return Extent(LocalFile(path, Stamp.of(status)), 0, status.st_size, path)

    def children(self) -> list[str] | None:
        try:
            return sorted(os.listdir(self.name))
        except OSError:
            return None

    def check_absent(self) -> None:
        path = self.name
        while not os.path.lexists(path):
            path = os.path.dirname(path)
        if not os.path.exists(path):
            raise ReadError(f"{path} is a link to {os.readlink(path)}, which does not exist")
        if path != self.name and not os.path.isdir(path):
            raise ReadError(f"{path} should be a folder, but is not")

    def local_path(self) -> str:
        return self.name

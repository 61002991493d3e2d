"""A `Location` is the path of a file or folder: on disk, in a zip archive or on a server."""

import os
import stat
from typing import NamedTuple

from gpuload.errors import ReadError
from gpuload.storage.files import Extent, LocalFile, Stamp

NAMES_SHOWN = 8  # in a message that lists what a folder or file holds
UNFINISHED = ".{}.unfinished"  # a file that lies beside a path while `gl.stitch` replaces it


class Hint(NamedTuple):
    """What the caller will read first, so that one request can both find a file and fetch that."""

    nbytes: int | None = None  # None is the whole file
    from_end: bool = False


WHOLE_FILE = Hint()


def unfinished(name: str) -> FileNotFoundError:
    return FileNotFoundError(
        f"{name} is unfinished: gl.stitch is moving it into place, or was killed while it did. "
        f"Run that again, or give it up by deleting {UNFINISHED.format(os.path.basename(name))}"
    )


class Location:
    """A path that may lead to a file, a folder or nothing. Locations can be pickled."""

    name: str  # for messages; it holds no credentials
    remote = False

    def child(self, key: str) -> "Location":
        """`key` is trusted to be relative and normal. Names from users or files go through `/`."""
        raise NotImplementedError

    def parent(self) -> "Location | None":
        raise NotImplementedError

    def find(self, hint: Hint = WHOLE_FILE) -> Extent | None:
        """The file's current version, or None if there is no file."""
        raise NotImplementedError

    def find_again(self, hint: Hint = WHOLE_FILE) -> Extent:
        """Like `find`, for a file that must be there because an open array lies in it."""
        if (extent := self.find(hint)) is None:
            raise ReadError(f"{self.name} does not exist, or was removed or renamed")
        return extent

    def children(self) -> list[str] | None:
        """The names in this folder, or None if it cannot be listed."""
        raise NotImplementedError

    def pinned(self) -> "Location":
        """The same path, for many look-ups at one moment: an archive is checked only once."""
        return self

    def check_absent(self) -> None:
        """After `find` gave None, raise `ReadError` if the cause is damage, like a broken link."""

    def local_path(self) -> str | None:
        """The local file that holds the bytes from `find` uncompressed, if there is one."""
        return None

    def not_found(self) -> FileNotFoundError:
        """The error for a wrong path. It lists what the nearest folder above does hold."""
        absent, folder = self, self.parent()
        while folder is not None and not (names := folder.children()):
            absent, folder = folder, folder.parent()
        if folder is None or not names:
            return FileNotFoundError(f"{self.name} does not exist")
        if UNFINISHED.format(os.path.basename(absent.name)) in names:
            return unfinished(absent.name)
        names = [name for name in names if not name.startswith(".")]
        if len(names) > NAMES_SHOWN:
            names[NAMES_SHOWN:] = ["..."]
        held = ", ".join(names) or "nothing"
        return FileNotFoundError(f"{self.name} does not exist; {folder.name} holds {held}")

    def __truediv__(self, key: object) -> "Location":
        """Like `child`, but refuses a name that would lead out of this folder."""
        text = str(key)
        parts = [part for part in text.split("/") if part not in ("", ".")]
        climbs = ".." in text.replace("\\", "/").split("/")
        absolute = text.startswith(("/", "\\")) or "://" in text or os.path.splitdrive(text)[0]
        if climbs or absolute or not parts or "\0" in text:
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

    def find(self, hint: Hint = WHOLE_FILE) -> Extent | None:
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

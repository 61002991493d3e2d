"""Members of zip archives. One that is stored uncompressed is read in place, by range."""

import collections
import contextlib
import lzma
import struct
import threading
import zipfile
import zlib
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from gpuload.errors import ReadError
from gpuload.storage.files import Extent, File, Ranges, as_damage, damaged
from gpuload.storage.limits import MAX_CHUNK_BYTES
from gpuload.storage.location import WHOLE_FILE, Hint, Location

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the signature, and the lengths of two fields
_DIRECTORY_HINT = Hint(64 << 10, from_end=True)
_BYTES_PER_MEMBER = 300  # in the parsed directory
_STEP_BYTES = 4 << 20
# Checking a larger remote member's CRC would mean downloading it for the sake of a few ranges.
_REMOTE_CHECK_BYTES = 64 << 20
_FAULTS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError, struct.error)


class _Member(NamedTuple):
    header: int  # the offset of its local header
    method: int
    stored_nbytes: int
    nbytes: int
    crc: int
    encrypted: bool


class _Directory(NamedTuple):
    members: dict[str, _Member]
    compressed: bool  # whether any member is
    folders: dict[str, list[str]]  # the names in each; it is filled when one is first listed


class ZipPath(Location):
    def __init__(
        self, archive: Location, inner: str = "", pin: tuple[File, _Directory] | None = None
    ) -> None:
        self.name = f"{archive.name}/{inner}" if inner else archive.name
        self.remote = archive.remote
        self.archive = archive
        self._inner = inner
        self._pin = pin

    def child(self, key: str) -> "ZipPath":
        return ZipPath(self.archive, f"{self._inner}/{key}" if self._inner else key, self._pin)

    def parent(self) -> "ZipPath | None":
        return ZipPath(self.archive, self._inner.rpartition("/")[0]) if self._inner else None

    def pinned(self) -> "ZipPath":
        return ZipPath(self.archive, self._inner, self._opened())

    def _opened(self) -> tuple[File, _Directory]:
        if self._pin is not None:
            return self._pin
        file = self.archive.find_again(_DIRECTORY_HINT).file
        return file, file.parsed(_read_directory)

    def find(self, hint: Hint = WHOLE_FILE) -> Extent | None:
        file, directory = self._opened()
        member = directory.members.get(self._inner)
        if member is None:
            return None
        if member.encrypted:
            raise ReadError(f"{self.name} is encrypted: unpack the archive first")
        if member.method == zipfile.ZIP_STORED:
            offset = file.parsed(_checked_offset, member, self.name)
            return Extent(file, offset, member.nbytes, self.name)
        if member.nbytes > MAX_CHUNK_BYTES:
            raise ReadError(
                f"{self.name} is compressed and larger than the limit of {MAX_CHUNK_BYTES >> 30} "
                "GiB: unpack the archive first"
            )
        return Extent(_Inflated(file, member, self.name), 0, member.nbytes, self.name)

    def exists(self) -> bool:
        """Whether it is a member. Unlike `find`, this reads none of its bytes."""
        _, directory = self._opened()
        return self._inner in directory.members

    def children(self) -> list[str] | None:
        _, directory = self._opened()
        if not directory.folders:
            directory.folders.update(_folders(directory.members))
        return list(directory.folders.get(self._inner, ()))

    def local_path(self) -> str | None:
        _, directory = self._opened()
        return None if directory.compressed else self.archive.local_path()


def _folders(paths: Iterable[str]) -> dict[str, list[str]]:
    found: dict[str, set[str]] = collections.defaultdict(set)
    for path in paths:
        while path:
            path, _, name = path.rpartition("/")
            found[path].add(name)
    return {folder: sorted(names - {"", "__MACOSX"}) for folder, names in found.items()}


@contextlib.contextmanager
def _zip_errors(name: str) -> Iterator[None]:
    try:
        with as_damage(name, *_FAULTS, OSError, OverflowError):
            yield
    except NotImplementedError as error:
        raise ReadError(f"{name} cannot be read ({error}): unpack the archive first") from error


def _read_directory(file: File) -> tuple[_Directory, int]:
    with _zip_errors(file.name), zipfile.ZipFile(file.view()) as archive:
        listed = [info for info in archive.infolist() if not info.filename.endswith("/")]
    members = {}
    for info in listed:  # of two members with one name the later counts: so zarr overwrites
        name = info.filename.replace("\\", "/").removeprefix("./").lstrip("/")
        sizes = info.compress_size, info.file_size
        encrypted = bool(info.flag_bits & 1)
        members[name] = _Member(info.header_offset, info.compress_type, *sizes, info.CRC, encrypted)
    compressed = any(member.method != zipfile.ZIP_STORED for member in members.values())
    return _Directory(members, compressed, {}), _BYTES_PER_MEMBER * len(members)


@contextlib.contextmanager
def _stream(file: File, member: _Member, name: str) -> Iterator[tuple[zipfile.ZipExtFile, int]]:
    """A member's content, whose CRC is verified at its end, and the offset of its stored bytes."""
    with _zip_errors(name):
        view = file.view()
        view.seek(member.header)
        signature, *lengths = _LOCAL_HEADER.unpack(view.read(_LOCAL_HEADER.size))
        offset = view.seek(sum(lengths), 1)
        if signature != b"PK\3\4" or offset + member.stored_nbytes > file.size:
            raise damaged(name, "the archive's directory does not point at it")
        info = zipfile.ZipInfo(name)
        _, info.compress_type, info.compress_size, info.file_size, info.CRC, _ = member
        yield zipfile.ZipExtFile(view, "r", info), offset


def _checked_offset(file: File, member: _Member, name: str) -> tuple[int, int]:
    with _stream(file, member, name) as (stream, offset):
        if member.nbytes != member.stored_nbytes:
            raise damaged(name, "its two sizes in the archive's directory differ")
        if not (file.remote and member.nbytes > _REMOTE_CHECK_BYTES):
            while stream.read(_STEP_BYTES):  # to the end, where the CRC is verified
                pass
    return offset, 0


class _Inflated(File):
    """A compressed member. It is inflated whole at the first read, and kept for one batch."""

    __slots__ = ("_archive", "_data", "_lock", "_member")

    def __init__(self, archive: File, member: _Member, name: str) -> None:
        super().__init__(name, member.nbytes)
        self._archive = archive
        self._member = member
        self._data: memoryview | None = None
        self._lock = threading.Lock()

    @property
    def version(self) -> Hashable | None:
        version = self._archive.version
        return version and (version, self._member)

    def peek(self, offset: int, nbytes: int) -> bytes:
        with _stream(self._archive, self._member, self.name) as (stream, _):
            return stream.read(offset + nbytes)[offset:]

    def read_ranges(self, rows: Ranges, buffer: memoryview) -> None:
        with self._lock:
            if self._data is None:
                self._data = self._inflate()
        for _, offset, position, nbytes in rows:
            buffer[position : position + nbytes] = self._data[offset : offset + nbytes]

    def _inflate(self) -> memoryview:
        data = bytearray()  # it grows as bytes come, since the stated size may be false
        with _stream(self._archive, self._member, self.name) as (stream, _):
            while more := stream.read(_STEP_BYTES):
                data += more
            if len(data) != self.size:
                raise damaged(self.name, f"it inflates to {len(data)} bytes instead of {self.size}")
        return memoryview(data)

"""Remote chunks that are kept on a local disk, as they are stored.

Each chunk is a file, an *entry*, whose name is a hash of the remote file's identity and of the
chunk's place in it. So a rewritten file has other entries, and an entry never changes.

1. Under the folder's lock, an entry is made at the chunk's size, and counted in the ledger.
2. The chunk is written into it.
3. A crc32c is appended, which finishes it. Each process verifies that before its first use.

An entry's ctime tells when it was last made or verified.
"""

import contextlib
import hashlib
import os
import re
import struct
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import google_crc32c

from gpuload.errors import FallbackWarning, ReadError
from gpuload.runtime import threads
from gpuload.runtime.private import others_can_write
from gpuload.storage.files import INDEX_CACHE, Extent, LocalFile, Stamp
from gpuload.storage.remote import RemoteFile, download_all, map_requests

_ENTRY_NAME = re.compile(r"[0-9a-f]{40}\.chunk")
_CRC = struct.Struct("<I")
_LEDGER = struct.Struct("<qq")  # the bytes in use, and their complement, which shows damage
_SLACK_BYTES = 4096  # at most what a file system adds to a file
_PATIENCE_SECONDS = 10  # with a writer that makes no progress, and may have been killed
_STEP_BYTES = 16 << 20  # of a chunk that is in memory at once


class DiskCache:
    """Once it is full, it deletes only entries that nobody has used since it was made.

    Under a shuffle, that gives more hits than deleting the least recently used would.

    Attributes:
        folder: Its own, within the one that was given.
    """

    def __init__(self, folder: str, budget: int) -> None:
        self.folder = os.path.join(folder, f"gpuload-chunks-{os.getuid()}")
        self.budget = budget
        self._made_ns = time.time_ns()
        self._unused: list[str] | None = None  # the oldest last; listed when room is first short
        with self._locked():
            in_use = self._make_room(self._in_use(), 0)  # the last run may have had more
            with self._writing():
                self._record(in_use)

    @property
    def nbytes(self) -> int:
        with self._locked():
            return self._in_use()

    def clear(self) -> None:
        with self._locked():
            self._record(None)
            for path, _ in self._entries():
                _remove(path)

    def keep(self, extents: Sequence[Extent]) -> tuple[list[Extent | None], int]:
        """Where these remote chunks lie in the folder, once any that it lacks are downloaded.

        Returns:
            An extent for each, and how many were there already. None stands for a chunk that cannot
            be kept, or does not fit.
        """
        paths = list(map(self._path, extents))
        wanted = {path: extent for path, extent in zip(paths, extents, strict=True) if path}
        found = threads.map_lookups(lambda item: self._look_up(*item), list(wanted.items()))
        entries = {path: entry for path, entry in zip(wanted, found, strict=True) if entry}
        hits = len(entries)
        if missing := {path: wanted[path] for path in wanted if path not in entries}:
            entries |= self._add(missing)
            for path in missing.keys() - entries.keys():  # another reader may be adding it
                _wait_for_writer(path, wanted[path].nbytes)
                if entry := self._look_up(path, wanted[path]):
                    entries[path] = entry
                    hits += 1
        return [entries.get(path or "") for path in paths], hits

    def _add(self, wanted: dict[str, Extent]) -> dict[str, Extent]:
        added = {}
        unfinished: set[str] = set()

        def fill(path: str) -> None:
            with self._writing():
                added[path] = entry = _write(path, wanted[path])
                INDEX_CACHE.put(self._verified(entry), True, 0)
                unfinished.remove(path)

        try:
            with self._writing():
                unfinished.update(self._reserve(wanted))
            small = [wanted[path] for path in unfinished if wanted[path].nbytes <= _STEP_BYTES]
            download_all(extent[:3] for extent in small)  # neighbours share a request
            map_requests(fill, list(unfinished))
        finally:
            for path in list(unfinished):
                _remove(path)
        return added

    def _path(self, extent: Extent) -> str | None:
        """None if the chunk cannot be kept. A size of 1 stands for bytes that are not located."""
        file = extent.file
        if not (isinstance(file, RemoteFile) and extent.nbytes > 1 and file.version):
            return None
        described = f"{file.identity} {extent.offset} {extent.nbytes}".encode(errors="replace")
        return f"{self.folder}/{hashlib.sha256(described).hexdigest()[:40]}.chunk"

    def _look_up(self, path: str, extent: Extent) -> Extent | None:
        try:
            status = os.stat(path)
            entry = _entry(path, status, extent)
            if status.st_size in (
                0,
                extent.nbytes,
            ):  # it is being written, or its writer was killed
                if not self._is_unused(status):
                    return None
            elif INDEX_CACHE.get(self._verified(entry)) or _is_intact(path, extent.nbytes):
                if self._is_unused(status):
                    os.utime(path, ns=(time.time_ns(), status.st_mtime_ns))
                INDEX_CACHE.put(self._verified(entry), True, 0)
                return entry
        except FileNotFoundError:
            return None
        except OSError:
            pass
        _remove(path)
        return None

    def _verified(self, entry: Extent) -> tuple[object, ...]:
        return self._made_ns, entry.file.version

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """A fault of the disk costs only speed."""
        try:
            yield
        except ReadError:
            raise
        except FileNotFoundError:  # another process has deleted the entry
            pass
        except OSError as error:
            message = f"{self.folder} takes no more chunks, so they are downloaded each time"
            warnings.warn(f"{message}: {error.strerror}", FallbackWarning, stacklevel=1)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        from filelock import FileLock  # slow to import

        os.makedirs(self.folder, mode=0o700, exist_ok=True)
        if others_can_write(self.folder):
            raise PermissionError(f"other users can write to {self.folder}: pass another folder=")
        with FileLock(f"{self.folder}/lock").acquire(poll_interval=0.002):
            yield

    def _reserve(self, wanted: dict[str, Extent]) -> Iterator[str]:
        """Make the entries that fit and are not there yet, and yield their paths."""
        with self._locked():
            in_use = self._in_use()
            self._record(None)  # so that after a kill in here, the entries are counted again
            for path, extent in wanted.items():
                needed = extent.nbytes + _CRC.size + _SLACK_BYTES
                if needed > self.budget or os.path.exists(path):
                    continue
                in_use = self._make_room(in_use, needed)
                if in_use + needed <= self.budget:
                    with open(path, "xb") as file:
                        yield path
                        file.truncate(extent.nbytes)
                    in_use += needed
            self._record(in_use)

    def _make_room(self, in_use: int, needed: int) -> int:
        """Delete unused entries until `needed` bytes are free. Returns the bytes then in use."""
        if in_use + needed > self.budget and self._unused is None:
            entries = sorted(self._entries(), key=lambda entry: -entry[1].st_ctime_ns)
            self._unused = [path for path, status in entries if self._is_unused(status)]
            in_use = _total(entries)  # the ledger also counts entries that were discarded
        while in_use + needed > self.budget and self._unused:
            with contextlib.suppress(FileNotFoundError):
                if self._is_unused(status := os.stat(path := self._unused.pop())):
                    os.remove(path)
                    in_use -= status.st_size + _SLACK_BYTES
        return in_use

    def _is_unused(self, status: os.stat_result) -> bool:
        return status.st_ctime_ns < self._made_ns

    def _entries(self) -> Iterator[tuple[str, os.stat_result]]:
        for name in filter(_ENTRY_NAME.fullmatch, os.listdir(self.folder)):
            with contextlib.suppress(FileNotFoundError):
                yield (path := f"{self.folder}/{name}"), os.stat(path)

    def _in_use(self) -> int:
        with contextlib.suppress(FileNotFoundError, struct.error):
            nbytes, complement = _LEDGER.unpack(Path(self.folder, "ledger").read_bytes())
            if nbytes == ~complement:
                return nbytes
        return _total(self._entries())

    def _record(self, in_use: int | None) -> None:
        """None marks the ledger as out of date. Writing it in place needs no free space."""
        descriptor = os.open(f"{self.folder}/ledger", os.O_WRONLY | os.O_CREAT, 0o600)
        with open(descriptor, "wb") as file:
            file.write(_LEDGER.pack(0, 0) if in_use is None else _LEDGER.pack(in_use, ~in_use))
            file.truncate()


def _total(entries: Iterable[tuple[str, os.stat_result]]) -> int:
    return sum(status.st_size + _SLACK_BYTES for _, status in entries)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(path)


def _entry(path: str, status: os.stat_result, chunk: Extent) -> Extent:
    """It has a version from the start, since its name fixes its bytes."""
    return Extent(LocalFile(path, Stamp.of(status)._replace(changed_ns=0)), 0, *chunk[2:])


def _first_crc(path: str) -> int:
    """The checksum covers the name too, so that one entry cannot pass for another."""
    return google_crc32c.value(os.path.basename(path).encode())


def _write(path: str, chunk: Extent) -> Extent:
    assert isinstance(chunk.file, RemoteFile)
    crc = _first_crc(path)
    end = chunk.offset + chunk.nbytes
    with open(path, "r+b") as file:
        for offset in range(chunk.offset, end, _STEP_BYTES):
            nbytes = min(end - offset, _STEP_BYTES)
            source = chunk.file if chunk.nbytes <= _STEP_BYTES else chunk.file.emptied()
            download_all([(source, offset, nbytes)])
            file.write(data := source.bytes_at(offset, nbytes).tobytes())
            crc = google_crc32c.extend(crc, data)
        file.write(_CRC.pack(crc))
        file.flush()
        return _entry(path, os.fstat(file.fileno()), chunk)


def _wait_for_writer(path: str, nbytes: int) -> None:
    with contextlib.suppress(OSError):
        while (status := os.stat(path)).st_size in (0, nbytes):
            if abs(time.time() - status.st_ctime) > _PATIENCE_SECONDS:
                return
            threads.check_stop()
            time.sleep(0.005)


def _is_intact(path: str, nbytes: int) -> bool:
    crc = _first_crc(path)
    with open(path, "rb") as file:
        for offset in range(0, nbytes, _STEP_BYTES):
            crc = google_crc32c.extend(crc, file.read(min(nbytes - offset, _STEP_BYTES)))
        return file.read(_CRC.size + 1) == _CRC.pack(crc)

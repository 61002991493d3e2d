"""The files of one read as a table, and the fetching of their ranges."""

import itertools
import operator
import os
import time
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from gpuload.common.lazy import lazy_property
from gpuload.common.segments import Columns, expand, starts
from gpuload.errors import FallbackWarning
from gpuload.reading.native import library
from gpuload.reading.native.jobs import Job, Struct
from gpuload.runtime import threads
from gpuload.storage import files as storage
from gpuload.storage.files import File, LocalFile, Stamp
from gpuload.storage.remote import download_all

_TASK_BYTES = 1 << 20
_TASK_RANGES = 16  # at most, on average, so that many small ranges are shared among threads too
Row = tuple[int, ...]


@dataclass
class Ranges(Columns):
    """Bytes to fetch, sorted by wave and by position."""

    wave: np.ndarray
    file: np.ndarray
    offset: np.ndarray
    nbytes: np.ndarray
    position: np.ndarray  # in the wave's fetch buffer

    @classmethod
    def packed(cls, file: np.ndarray, offset: np.ndarray, nbytes: np.ndarray) -> "Ranges":
        """One wave, with the ranges end to end."""
        return cls(np.zeros_like(file), file, offset, nbytes, starts(nbytes))

    def split(self, limit: int) -> "Ranges":
        """The same bytes, in ranges of at most `limit`."""
        rows, number = expand(-(-self.nbytes // limit))
        parts = self[rows]
        skip = number * limit
        parts.offset += skip
        parts.position += skip
        parts.nbytes = np.minimum(parts.nbytes - skip, limit)
        return parts

    def rows(self) -> list[Row]:
        """The form that `File.read_ranges` takes."""
        columns = self.file, self.offset, self.position, self.nbytes
        return list(zip(*map(np.ndarray.tolist, columns), strict=True))


class Files:
    """Versions of files. A local one becomes a Python object only if somebody asks for it.

    Attributes:
        stamps: (n, 4), the fields of `Stamp`. Of a file that is not local, only the size is set.
    """

    def __init__(
        self, names: list[str], stamps: np.ndarray, objects: Sequence[File] | None = None
    ) -> None:
        self.names, self.stamps, self._objects = names, stamps, objects
        self._readers = np.zeros(len(names), np.int64)
        self._others = [n for n, f in enumerate(objects or ()) if not isinstance(f, LocalFile)]
        # This is judged by the time before any byte is read, since a file may change after that.
        self._settled_before = time.time_ns() - storage.SETTLING_NS

    @classmethod
    def of(cls, objects: Sequence[File]) -> "Files":
        stamps = [f.stamp if isinstance(f, LocalFile) else (f.size, 0, 0, 0) for f in objects]
        return cls([f.name for f in objects], np.array(stamps, np.int64).reshape(-1, 4), objects)

    @classmethod
    def look_up(cls, paths: list[str]) -> "Files | None":
        """Local files as they are now, through the C core. An absent one has a size of -1.

        None if any is neither a regular file nor plainly absent.
        """
        files = cls(paths, np.empty((len(paths), 4), np.int64))
        job = Job("stamp_file", files.struct, len(paths), urgent=True, reading=files.being_read)
        return files if job.run(waits=True) else None

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, number: int) -> File:
        if self._objects is not None:
            return self._objects[number]
        return LocalFile(self.names[number], Stamp(*self.stamps[number].tolist()))

    @property
    def sizes(self) -> np.ndarray:
        return self.stamps[:, 0]

    @property
    def any_remote(self) -> bool:
        return any(self[number].remote for number in self._others)

    @lazy_property
    def settled(self) -> np.ndarray:
        """Whether each has a `File.version`. Nothing may be kept of a file that has none."""
        settled = self.stamps[:, 3] < self._settled_before
        if self._others:
            settled[self._others] = [self._versions[number] is not None for number in self._others]
        return settled

    @lazy_property
    def _versions(self) -> dict[int, Hashable]:
        return {number: self[number].version for number in self._others}

    def cache_keys(self, file: np.ndarray, *columns: np.ndarray | int) -> list[Hashable]:
        """Cache keys for parts of files. Each covers its file's version, and a row of `columns`."""
        table = np.empty((len(file), 5 + len(columns)), np.int64)
        table[:, 0] = self._name_hashes[file]
        table[:, 1:5] = self.stamps.take(file, 0)
        for number, column in enumerate(columns, 5):
            table[:, number] = column
        keys = table.view(f"V{table.shape[1] * 8}").ravel().tolist()  # bytes are quick to look up
        if not self._others:
            return keys
        return list(zip(map(self._versions.get, file.tolist()), keys, strict=True))

    @lazy_property
    def _name_hashes(self) -> np.ndarray:
        return np.fromiter(map(hash, self.names), np.int64, len(self))

    @lazy_property
    def struct(self) -> Struct:
        paths = np.frombuffer(os.fsencode("\0".join(["", *self.names, ""])), np.uint8)
        begins = (paths == 0).nonzero()[0][:-1] + 1
        if len(begins) != len(self):
            raise ValueError(f"a path holds a null character: one of {self.names}")
        return Struct(
            "Files",
            count=len(self),
            paths=paths,
            path=begins,
            stamps=self.stamps,
            readers=self._readers,
        )

    def being_read(self) -> list[str]:
        return [self.names[number] for number in self._readers.nonzero()[0].tolist()]

    def download(self, file: np.ndarray, offset: np.ndarray, nbytes: np.ndarray) -> None:
        """Bring those of these ranges that are remote, all at once."""
        if self._others:
            objects = map(self.__getitem__, file.tolist())
            download_all(zip(objects, offset.tolist(), nbytes.tolist(), strict=True))

    def request(
        self, ranges: Ranges, address: int = 0, nbytes: int = 0, task_nbytes: int = 0
    ) -> Struct:
        """A `struct Fetch`. The C core copies from memory what does not lie in a local file."""
        memory = None
        held = []
        if self._others:
            rows = np.isin(ranges.file, self._others).nonzero()[0]
            held = threads.map_lookups(
                lambda row: self[row[0]].bytes_at(row[1], row[3]), ranges[rows].rows()
            )
            memory = np.zeros(len(ranges), np.int64)
            memory[rows] = [each.ctypes.data for each in held]
        request = Struct(
            "Fetch",
            files=self.struct,
            ranges=Struct.of("Ranges", ranges),
            memory=memory,
            buffer=address,
            nbytes=nbytes,
            task_nbytes=task_nbytes,
            announced=0,
        )
        request.keep(held)
        return request

    def fetch(self, ranges: Ranges, buffer: np.ndarray) -> None:
        """Read one wave's ranges into `buffer`, on all threads."""
        if not len(ranges):
            return
        if native := library.load():
            nbytes = len(buffer)
            each = min(_TASK_BYTES, nbytes * _TASK_RANGES // len(ranges) + 1)
            request = self.request(ranges, buffer.ctypes.data, nbytes, each)
            count = -(-nbytes // each)
            job = Job("fetch_part", request, count, urgent=True, reading=self.being_read)
            if job.run(waits=each < _TASK_BYTES // 4):
                return
        by_file = itertools.groupby(ranges.rows(), operator.itemgetter(0))
        tasks = [(self[file], list(rows)) for file, rows in by_file]
        threads.map_all(lambda task: task[0].read_ranges(task[1], buffer.data), tasks)
        if native:
            warn_of_c_failure(self.names[ranges.file[0]])

    def read(self, file: np.ndarray, offset: np.ndarray, nbytes: np.ndarray) -> np.ndarray:
        """These ranges, end to end."""
        self.download(file, offset, nbytes)
        buffer = np.empty(nbytes.sum(), np.uint8)
        self.fetch(Ranges.packed(file, offset, nbytes), buffer)
        return buffer


def warn_of_c_failure(name: str) -> None:
    """The C core only says that something is wrong. Python has tried again, and found no fault."""
    warnings.warn(
        f"the C core failed on a read of {name}, which Python has then done. If this repeats, the "
        "storage is unreliable or memory is short",
        FallbackWarning,
        stacklevel=1,
    )

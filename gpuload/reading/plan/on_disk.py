"""Put a cache's files on disk in the place of remote chunks. The rest of the read is then local."""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpuload.formats.array import Array
from gpuload.reading.cache import Cache
from gpuload.runtime.lru import Lru
from gpuload.storage.remote import RemoteFile

ABSENT, UNSTORED = -1, -2  # in place of a file: never written, or the array has no files
_MEMORY_BYTES = 256 << 20


class DiskReads:
    """One reader's use of a cache on disk. What a server has said holds until `forget`.

    Attributes:
        known: The remote files that were found, and the chunks that are absent or on disk.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self.forget()

    def forget(self) -> None:
        self.known = Lru(_MEMORY_BYTES)  # a new one, since other threads may still add to the old

    def locate(
        self,
        arrays: Sequence[Array],
        array_ids: np.ndarray,
        places: np.ndarray,
        find: Callable[[list[int], Lru], list[Any]],
    ) -> list[Any]:
        """Each chunk's extent, on disk if it can be.

        Args:
            places: For each chunk, a row of integers that is unique within its array.
            find: Takes the numbers of some chunks, and gives their extents in their own stores.
        """
        known, cache = self.known, self._cache
        assert cache.on_disk is not None
        owners = list(map(weakref.ref, arrays))
        rows = places.view(f"V{places[0].nbytes}").ravel().tolist()
        keys = list(zip(map(owners.__getitem__, array_ids.tolist()), rows, strict=True))
        extents = known.get_all(keys)
        unknown = [chunk for chunk, extent in enumerate(extents) if extent is None]
        cache.hits += len(extents) - len(unknown)
        if not unknown:
            return extents
        found = dict(zip(unknown, find(unknown, known), strict=True))
        remote = {n: extent for n, extent in found.items() if isinstance(extent[0], RemoteFile)}
        entries, hits = cache.on_disk.keep(list(remote.values()))
        cache.hits += hits
        cache.misses += len(remote) - hits
        kept = {chunk: entry for chunk, entry in zip(remote, entries, strict=True) if entry}
        absent = {n: e for n, e in found.items() if e[0] == ABSENT and arrays[array_ids[n]].remote}
        known.put_all((keys[chunk], extent, 0) for chunk, extent in (kept | absent).items())
        for chunk, extent in (found | kept).items():
            extents[chunk] = extent
        return extents


# Those of the read that this thread is making, if it has such a cache.
DISK_READS = contextvars.ContextVar[DiskReads | None]("DISK_READS", default=None)


@contextlib.contextmanager
def reading_through(reads: DiskReads | None) -> Iterator[None]:
    token = DISK_READS.set(reads)
    try:
        yield
    finally:
        DISK_READS.reset(token)

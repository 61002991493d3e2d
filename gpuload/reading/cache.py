"""Decoded chunks, kept in host memory within a budget."""

import functools
from collections.abc import Hashable

import numpy as np

from gpuload.formats.array import Array
from gpuload.formats.layout import Codec
from gpuload.formats.storage.files import Extent, LocalFile
from gpuload.lru import ENTRY_BYTES, Lru
from gpuload.reading import whole
from gpuload.sizes import parse_bytes, spell_bytes

# A larger blosc chunk is cheaper to read in part than to decode whole for the cache's sake.
_REPLACING_BYTES = 4 << 20


class Cache:
    """Decoded chunks in host memory, for `cache=` in `gl.read` and `gl.Loader`.

    The least recently used go first. A chunk whose file has changed is decoded again.

    Args:
        budget: Bytes, or text such as "8GB".

    Attributes:
        hits, misses: Counts of chunks, each once per batch.
    """

    def __init__(self, budget: int | str) -> None:
        self._chunks = Lru(parse_bytes(budget, "cache"))
        self.hits = self.misses = 0

    @property
    def budget(self) -> int:
        return self._chunks.budget

    @property
    def nbytes(self) -> int:
        return self._chunks.nbytes

    def clear(self) -> None:
        self._chunks.clear()

    def __repr__(self) -> str:
        return (
            f"<Cache: {spell_bytes(self.nbytes)} of {spell_bytes(self.budget)}, {self.hits:,} "
            f"hits, {self.misses:,} misses>"
        )

    def entry(self, array: Array, extent: Extent) -> "Entry | None":
        """How a chunk is served through the cache. None if it is read as without one."""
        layout = array.layout
        plain = layout is not None and layout.codec == Codec.RAW and not layout.blosc
        if plain and isinstance(extent.file, LocalFile):
            return None  # the operating system caches it already
        version, nbytes = extent.file.version, array.chunk_nbytes + ENTRY_BYTES
        key = (version, extent.offset, array.name, array.dtype, array.chunks, layout)
        if (data := self._chunks.get(key)) is not None:
            self.hits += 1
            return Entry(self._chunks, key, data)
        self.misses += 1
        costly = layout is not None and (plain or layout.blosc) and nbytes > _REPLACING_BYTES
        fits = nbytes <= self.budget - self.nbytes * costly
        return Entry(self._chunks, key, None) if fits and version is not None else None


class Entry:
    def __init__(self, chunks: Lru, key: Hashable, data: np.ndarray | None) -> None:
        self._chunks, self._key, self.data = chunks, key, data

    def load(self, array: Array, extent: Extent, index: tuple[int, ...]) -> np.ndarray:
        if self.data is not None:
            return self.data
        data = whole.decode(array, extent, index)
        self._chunks.put(self._key, data, array.chunk_nbytes)
        return data


@functools.lru_cache(1)
def shared_cache(budget: int) -> Cache:
    """The cache that calls of `gl.read` share when they give only a budget."""
    return Cache(budget)

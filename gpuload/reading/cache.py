"""`gl.Cache`, and its decoded chunks in host memory. `cuda/caching.py` serves a GPU's."""

import functools
import os
import threading
import weakref
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np
import torch

from gpuload.common.options import format_bytes, parse_bytes
from gpuload.formats.array import Array
from gpuload.formats.codecs.layout import Codec
from gpuload.reading.cuda.arena import Arena
from gpuload.reading.host import whole
from gpuload.runtime import device as devices
from gpuload.runtime.lru import ENTRY_BYTES, Lru
from gpuload.storage.disk import DiskCache
from gpuload.storage.files import Extent, LocalFile
from gpuload.storage.paths import local_path

# A larger blosc chunk is cheaper to read in part than to decode whole for the cache's sake.
_REPLACING_BYTES = 4 << 20


class Cache:
    """Chunks in host memory, GPU memory or a folder, for `cache=` in `gl.read` and `gl.Loader`.

    Memory holds chunks decoded. On the host, the least recently used go first. On a GPU, the first
    to come stay. A chunk whose file has changed is read again.

    Args:
        budget: Bytes, or text such as "8GB". A GPU gives all of it at the first read.
        device: "cpu", or a CUDA device. Plain "cuda" is the GPU of the first read.
        folder: Keep remote chunks there instead, as they are stored. Ranks and later runs share it.

    Attributes:
        hits, misses: Counts of chunks, each once per batch.
    """

    on_gpu: Arena | None = None
    on_disk: DiskCache | None = None

    def __init__(
        self,
        budget: int | str,
        device: torch.device | str | int = "cpu",
        *,
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        self._chunks = Lru(parse_bytes(budget, "cache"))
        named = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if folder is not None:
            if named.type != "cpu":
                raise ValueError("a cache lies on a GPU or in a folder: leave out one of the two")
            self.on_disk = DiskCache(local_path(folder), self.budget)
        elif named.type != "cpu":
            devices.resolve(named, start=False)  # raises for a device that is not there
            self.on_gpu = Arena(self.budget, named.index)
        self.hits = self.misses = 0

    @property
    def budget(self) -> int:
        return self._chunks.budget

    @property
    def nbytes(self) -> int:
        return (self.on_gpu or self.on_disk or self._chunks).nbytes

    def clear(self) -> None:
        (self.on_gpu or self.on_disk or self._chunks).clear()

    def __repr__(self) -> str:
        where = " on the GPU" if self.on_gpu else ""
        where = f" in {self.on_disk.folder}" if self.on_disk else where
        return (
            f"<Cache{where}: {format_bytes(self.nbytes)} of {format_bytes(self.budget)}, "
            f"{self.hits:,} hits, {self.misses:,} misses>"
        )

    def look_up(self, array: Array, extent: Extent) -> "CachedChunk | None":
        """How a chunk is served through the cache. None if it is read as without one."""
        layout = array.layout
        plain = layout is not None and layout.codec == Codec.RAW and not layout.blosc
        if plain and isinstance(extent.file, LocalFile):
            return None  # the operating system caches it already
        version = extent.file.version
        nbytes = array.chunk_nbytes + ENTRY_BYTES
        key = (version, extent.offset, extent.name, array.name, array.encoding)
        task = (os.getpid(), id(self), key)
        decoding = _UNDER_WAY.get(task)
        if (data := self._chunks.get(key)) is not None:
            decoding = _Decoding(self._chunks, key, data)
        if decoding is not None:
            self.hits += 1
            return CachedChunk(decoding, hit=True)
        self.misses += 1
        costly = layout is not None and (plain or layout.blosc) and nbytes > _REPLACING_BYTES
        available = self.budget - self.nbytes if costly else self.budget
        if version is None or nbytes > available:
            return None
        decoding = _UNDER_WAY[task] = _Decoding(self._chunks, key, None)
        return CachedChunk(decoding, hit=False)


class _Decoding:
    """Batches that load at once share it, and whichever comes first decodes the chunk."""

    def __init__(self, chunks: Lru, key: Hashable, data: np.ndarray | None) -> None:
        self._chunks, self._key, self._data = chunks, key, data
        self._lock = threading.Lock()

    def load(self, array: Array, extent: Extent, index: tuple[int, ...]) -> np.ndarray:
        with self._lock:
            if self._data is None:
                self._data = whole.decode(array, extent, index)
                self._chunks.put(self._key, self._data, array.chunk_nbytes)
            return self._data


class CachedChunk(NamedTuple):
    decoding: _Decoding
    hit: bool


_UNDER_WAY: weakref.WeakValueDictionary[Hashable, _Decoding] = weakref.WeakValueDictionary()


@functools.lru_cache(1)
def shared_cache(budget: int) -> Cache:
    """The cache that calls of `gl.read` share when they give only a budget."""
    return Cache(budget)


_STREAMS = Cache("2GiB")


def stream_cache(arrays: Iterable[Array]) -> Cache | None:
    """For reads with no cache of their own: a `.nii.gz` or PNG is not decoded for every patch."""
    return _STREAMS if any(array.one_stream for array in arrays) else None

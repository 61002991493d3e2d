"""`Array`: what every format offers to the reader."""

import enum
import functools
import math
import os
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import torch

from gpuload.errors import ReadError
from gpuload.formats.codecs.layout import Layout, Sharding
from gpuload.formats.space import UNKNOWN, Space
from gpuload.runtime.lru import Lru
from gpuload.storage.files import Extent
from gpuload.storage.limits import MAX_AXES, MAX_CHUNK_BYTES
from gpuload.storage.location import Hint, Location
from gpuload.storage.remote import RemoteFile, RemotePath

Missing = Literal["fill", "error"]  # what a chunk that was never written gives
# Takes a file's index in the grid of files, and slots: the C-order numbers of chunks in that file.
# Returns where each chunk's stored bytes lie, or None for a chunk that was never written.
Finder = Callable[[tuple[int, ...], list[int]], list[Extent | None]]


class ReadMode(enum.Enum):
    """Who decodes an array's data. Only a planned array can be decoded on a GPU."""

    PLANNED = enum.auto()  # `finder` locates chunks, and the reader decodes them by `layout`
    BY_CHUNK = enum.auto()  # `finder` locates chunks, and `read_chunk` decodes each whole
    BY_WINDOW = enum.auto()  # no bytes can be located, and `read_window` slices the data


class ChunkFiles(NamedTuple):
    """Local files that are named after their grid index, so that many can be found in one call."""

    pattern: str  # a path, with %d for each axis
    alternative: str | None  # tried where the first is absent
    sharding: Sharding | None
    check: Callable[[], None]  # raises if the array has vanished or was replaced


class Array:
    """A read-only n-dimensional array. `gl.open_array` makes one, and `gl.read` reads it.

    Attributes:
        name: The path or URL, or a description of an array that has none.
        shape: The length of each axis.
        dtype: NumPy's, in native byte order.
        chunks: The shape of the unit of compression: the inner chunk of a sharded array.
        axes: The stored axis names, or None.
        attrs: The stored attributes.
        fill_value: What a chunk that was never written holds.
        missing: Whether such a chunk gives the "fill" value or an "error".
        missing_chunks: How often a read has met one.
        layout: How chunks are encoded, or None where only the array itself can decode them.
    """

    missing: Missing = "fill"
    missing_chunks = 0
    remote = False
    one_stream = False  # it can only be decoded whole, so it is cached even with no `cache=`
    space: Space = UNKNOWN  # if the file itself states a voxel size
    runs_user_code = False  # if so, it is read for one batch at a time
    # For a level of a pyramid: raises if its group no longer says the same of it.
    check_group: Callable[[], None] | None = None
    anchor: str | None = None  # a file beside the chunks, if they can be read from a local disk

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: np.dtype,
        chunks: tuple[int, ...] | None = None,
        *,
        grid: tuple[int, ...] = (),
        axes: tuple[str, ...] | None = None,
        attrs: dict[str, Any] | None = None,
        fill_value: Any = 0,
        layout: Layout | None = None,
    ) -> None:
        check_dtype(name, dtype)
        if len(shape) > MAX_AXES or min(shape, default=0) < 0 or math.prod(shape) >= 2**62:
            raise ReadError(
                f"{name} has the shape {shape}: the limits are {MAX_AXES} axes and 2**62 elements"
            )
        self.name = name
        self.shape = shape
        self.dtype = np.dtype(dtype.name)  # native, and never the `long long` that torch refuses
        self.chunked = chunks is not None
        self.chunks = tuple(max(n, 1) for n in shape) if chunks is None else chunks
        self.grid = grid  # chunks per file along each axis; empty for one chunk per file
        self.axes = axes
        self.attrs = attrs or {}
        self.fill_value = np.array(fill_value).astype(self.dtype)
        self.layout = layout
        self.encoding: Hashable = (self.dtype, self.chunks, layout)  # caches of chunks go by it
        self.chunk_nbytes = math.prod(self.chunks) * dtype.itemsize
        if chunks and (min(chunks) < 1 or self.chunk_nbytes > MAX_CHUNK_BYTES):
            raise bad_chunks(name, chunks)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype.name)

    @property
    def mode(self) -> ReadMode:
        """How it is read. A subclass that is read by window overrides this."""
        return ReadMode.BY_CHUNK if self.layout is None else ReadMode.PLANNED

    @property
    def codecs(self) -> str:
        """How its chunks are encoded, in words."""
        return self.layout.codecs if self.layout else "its own library decodes it"

    @functools.cached_property
    def filesystem(self) -> int:
        return os.stat(self.anchor or "").st_dev

    def finder(self, *, sparing: bool = False, known: Lru | None = None) -> Finder | None:
        """Locates the current chunks, for one batch.

        Args:
            sparing: Avoid downloading them as well.
            known: Remote files that need not be looked for again. Others may be added.
        """
        return None

    def _find_file(
        self, location: Location, hint: Hint, index: tuple[int, ...], known: Lru | None
    ) -> Extent | None:
        """The file at an index in the grid of files."""
        if known is None or not self.remote:
            return location.find(hint)
        if file := known.get(key := (weakref.ref(self), index)):
            return Extent(file.emptied(), 0, file.size, file.name)
        extent = location.find(hint)
        if extent and isinstance(location, RemotePath) and extent.file.version:
            known.put(key, cast(RemoteFile, extent.file).emptied(), 0)
        return extent

    def check_unchanged(self) -> None:
        """Raise if a remote array's metadata has changed, where `finder` has not seen to that."""

    def chunk_files(self) -> ChunkFiles | None:
        """A quicker way to what `finder` finds, if there is one."""
        return None

    def scanned(self) -> "Array | None":
        """For a slide whose scanner left out tiles: booleans that tell where it did not."""
        return None

    def file_name(self, index: tuple[int, ...]) -> str:
        """What messages call the file at an index in the grid of files."""
        return self.name

    def read_chunk(self, extent: Extent, index: tuple[int, ...]) -> np.ndarray:
        """Decode the chunk at an index in the grid of chunks. It may stop at the array's border."""
        raise NotImplementedError

    def read_window(self, window: tuple[slice, ...]) -> np.ndarray:
        """The values in a window, which lies within one chunk."""
        raise NotImplementedError

    def __repr__(self) -> str:
        encoding = self.layout or self.dtype
        return f"<Array {self.name} shape={self.shape} chunks={self.chunks} {encoding}>"


def chunk_counts(shape: Sequence[int], chunks: Sequence[int]) -> tuple[int, ...]:
    """The number of chunks along each axis. An empty axis has one."""
    return tuple(max(-(-length // step), 1) for length, step in zip(shape, chunks, strict=True))


def check_dtype(name: str, dtype: np.dtype) -> None:
    if dtype.hasobject:
        raise TypeError(f"{name} holds objects, not numbers, and pickled data is never loaded")
    if dtype.kind not in "biufc" or dtype.char in "gG":  # those are the long doubles
        raise TypeError(f"{name} holds {dtype}, which no tensor can: only numbers are read")


def bad_chunks(name: str, chunks: Any) -> ReadError:
    return ReadError(
        f"{name} has chunks of shape {chunks}: a chunk must hold between one element and the "
        f"limit of {MAX_CHUNK_BYTES >> 30} GiB"
    )


def replaced(name: str) -> ReadError:
    return ReadError(
        f"{name} has changed since it was opened. It has another shape, dtype or encoding, or "
        "other axes, channels, voxel sizes or attributes: open it again"
    )

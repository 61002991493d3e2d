"""What every array offers to the reader."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuload.errors import ReadError
from gpuload.formats.codecs.layout import Layout, Sharding
from gpuload.storage.files import Extent
from gpuload.storage.limits import MAX_AXES, MAX_CHUNK_BYTES

# Given a place in the grid of files and chunk numbers within that file: where each chunk's
# stored bytes lie, or None for a chunk that was never written.
Finder = Callable[[tuple[int, ...], list[int]], list[Extent | None]]
MISSING = ("fill", "error")


class ChunkFiles(NamedTuple):
    """Local files that are named after their place in the grid, and so can be found at once."""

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

    missing = "fill"
    missing_chunks = 0
    remote = False
    runs_user_code = False  # so it is read for one batch at a time
    anchor: str | None = None  # a local file beside chunks that lie in local files as they are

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
        self.dtype = dtype.newbyteorder("=")
        self.chunked = chunks is not None
        self.chunks = tuple(max(n, 1) for n in shape) if chunks is None else chunks
        self.grid = grid  # chunks per file along each axis; empty for one chunk per file
        self.axes = axes
        self.attrs = attrs or {}
        self.fill_value = np.array(fill_value).astype(self.dtype)
        self.layout = layout
        self.chunk_nbytes = math.prod(self.chunks) * dtype.itemsize
        if self.chunked and (
            min(self.chunks, default=1) < 1 or self.chunk_nbytes > MAX_CHUNK_BYTES
        ):
            raise bad_chunks(name, self.chunks)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype.name)

    @property
    def codecs(self) -> str:
        """How its chunks are encoded, in words."""
        return self.layout.codecs if self.layout else "its own library decodes it"

    @functools.cached_property
    def filesystem(self) -> int:
        return os.stat(self.anchor or "").st_dev

    def finder(self, *, sparing: bool = False) -> Finder | None:
        """Finds chunks as they are now, for one batch. None if `read_region` is the only way.

        If `sparing`, looking for a remote chunk does not download it as well.
        """
        return None

    def chunk_files(self) -> ChunkFiles | None:
        """A quicker way to what `finder` finds, if there is one."""
        return None

    def file_name(self, index: tuple[int, ...]) -> str:
        """What messages call the file at a place in the grid of files."""
        return self.name

    def read_chunk(self, extent: Extent, index: tuple[int, ...]) -> np.ndarray:
        """Decode the chunk at a place in the grid of chunks, for an array with no `layout`.

        The result may stop at the array's border.
        """
        raise NotImplementedError

    def read_region(self, region: tuple[slice, ...]) -> np.ndarray:
        """Decode a region within one chunk, for an array with no `finder`."""
        raise NotImplementedError

    def __repr__(self) -> str:
        encoding = self.layout or self.dtype
        return f"<Array {self.name} shape={self.shape} chunks={self.chunks} {encoding}>"


def check_dtype(name: str, dtype: np.dtype) -> None:
    if dtype.hasobject:
        raise TypeError(f"{name} holds objects, not numbers, and pickled data is never loaded")
    if dtype.kind not in "biufc" or dtype.char in "gG":
        raise TypeError(f"{name} holds {dtype}, which no tensor can: only numbers are read")


def bad_chunks(name: str, chunks: Any) -> ReadError:
    return ReadError(
        f"{name} has chunks of shape {chunks}: a chunk must hold between one element and the "
        f"limit of {MAX_CHUNK_BYTES >> 30} GiB"
    )

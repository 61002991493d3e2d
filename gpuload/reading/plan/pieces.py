"""The planner's first half: cut windows at chunk borders, and find each chunk once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuload.common.segments import changes, expand, heads_of
from gpuload.formats.array import Array
from gpuload.reading.plan.array_info import ArrayInfo, array_info
from gpuload.reading.plan.locate import ChunkRequest, Locations, locate
from gpuload.reading.plan.windows import Fills, InnerWindows, Pad, Windows, confine
from gpuload.runtime.lru import Lru


@dataclass
class Pieces(InnerWindows):
    """Parts of windows that each lie within one chunk, sorted by chunk."""

    chunk: np.ndarray


class ChunkedWindows(NamedTuple):
    """Windows split at chunk borders. Chunks are numbered by array, then file, then slot."""

    arrays: Sequence[Array]
    info: ArrayInfo
    pieces: Pieces
    padding: Fills
    chunk_array: np.ndarray  # each chunk's position in `arrays`
    chunk_index: np.ndarray  # (n, ndim) its index in that array's grid of chunks
    locations: Locations


def split_windows(
    arrays: Sequence[Array],
    windows: Windows,
    pad: Pad | list[Pad],
    *,
    sparing: bool,
    known: Lru | None = None,
) -> ChunkedWindows:
    """`sparing` and `known` are as in `locate`."""
    info = array_info(arrays, windows.origin.shape[1])
    inner, padding = confine(arrays, info.shape, windows, pad)
    window, index = touched_chunks(inner, info)
    array_id = inner.array[window]

    # Sort by array, by file, and by the chunk's slot within its shard.
    file_index = index
    slot = np.zeros(len(index), np.int64)
    if (info.grid > 1).any():
        file_index, in_shard = np.divmod(index, info.grid.take(array_id, 0))
        slot = np.vecdot(in_shard, info.slot_stride.take(array_id, 0))
    file = np.vecdot(file_index, info.file_stride.take(array_id, 0))
    order = np.lexsort((slot, file, array_id))
    array_id, slot, index = array_id[order], slot[order], index.take(order, 0)
    new_file = changes(array_id, file[order])
    new_chunk = new_file | changes(slot)

    # Clip each window to its chunk.
    parts = inner[window[order]]
    shape = info.chunk_shape.take(array_id, 0)
    corner = index * shape
    origin = np.maximum(parts.origin, corner)
    pieces = Pieces(
        array=array_id,
        origin=origin,
        extent=np.minimum(parts.origin + parts.extent, corner + shape) - origin,
        target=parts.target + np.vecdot(origin - parts.origin, parts.stride),
        stride=parts.stride,
        repeat=parts.repeat,
        chunk=new_chunk.cumsum() - 1,
    )

    first_pieces = new_chunk.nonzero()[0]
    first_in_file = new_file.nonzero()[0]
    request = ChunkRequest(
        array=array_id[first_in_file],
        index=file_index.take(order[first_in_file], 0),
        bounds=heads_of(new_file[first_pieces]),
        slot=slot[first_pieces],
    )
    locations = locate(arrays, request, sparing=sparing, known=known)
    return ChunkedWindows(
        arrays,
        info,
        pieces,
        padding,
        array_id[first_pieces],
        index.take(first_pieces, 0),
        locations,
    )


def touched_chunks(inner: InnerWindows, info: ArrayInfo) -> tuple[np.ndarray, np.ndarray]:
    """A row for each chunk under each window: the window, and the chunk's index in the grid."""
    shape = info.chunk_shape.take(inner.array, 0)
    first = inner.origin // shape
    counts = (inner.origin + inner.extent - 1) // shape - first + 1
    window, number = expand(np.multiply.reduce(counts, 1))
    index = first.take(window, 0)
    for axis in (counts > 1).any(axis=0).nonzero()[0][::-1].tolist():
        number, step = np.divmod(number, counts[:, axis][window])
        index[:, axis] += step
    return window, index

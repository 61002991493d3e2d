"""The planner's first half: cut windows at chunk borders, and find each chunk once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuload.common.segments import changes, expand, heads_of
from gpuload.formats.array import Array
from gpuload.reading.plan.described import Described, describe
from gpuload.reading.plan.finding import Found, Wanted, find
from gpuload.reading.plan.windows import Fills, Pad, Regions, Windows, confine


@dataclass
class Pieces(Regions):
    """Regions that each lie within one chunk, sorted by chunk."""

    chunk: np.ndarray


class Cut(NamedTuple):
    """Chunks are numbered by array, by file, and by their place in that file."""

    arrays: Sequence[Array]
    described: Described
    pieces: Pieces
    padding: Fills
    chunk_array: np.ndarray  # each chunk's position in `arrays`
    chunk_index: np.ndarray  # (n, ndim) its place in that array's grid of chunks
    found: Found


def cut_windows(
    arrays: Sequence[Array], windows: Windows, pad: Pad | list[Pad], *, sparing: bool
) -> Cut:
    """If `sparing`, looking for a remote chunk does not download it as well."""
    described = describe(arrays, windows.origin.shape[1])
    regions, padding = confine(arrays, described.shape, windows, pad)
    region, index = _touched_chunks(regions, described)
    owner = regions.array[region]

    file_index, slot = index, np.zeros(len(index), np.int64)
    if (described.grid > 1).any():
        file_index, inner = np.divmod(index, described.grid.take(owner, 0))
        slot = np.vecdot(inner, described.slot_stride.take(owner, 0))
    file = np.vecdot(file_index, described.file_stride.take(owner, 0))
    order = np.lexsort((slot, file, owner))
    owner, slot, index = owner[order], slot[order], index.take(order, 0)
    new_file = changes(owner, file[order])
    new_chunk = new_file | changes(slot)

    parts = regions[region[order]]
    shape = described.chunk_shape.take(owner, 0)
    corner = index * shape
    origin = np.maximum(parts.origin, corner)
    pieces = Pieces(
        array=owner,
        origin=origin,
        extent=np.minimum(parts.origin + parts.extent, corner + shape) - origin,
        target=parts.target + np.vecdot(origin - parts.origin, parts.stride),
        stride=parts.stride,
        repeat=parts.repeat,
        chunk=new_chunk.cumsum() - 1,
    )
    chunk_heads, file_heads = new_chunk.nonzero()[0], new_file.nonzero()[0]
    wanted = Wanted(
        array=owner[file_heads],
        index=file_index.take(order[file_heads], 0),
        bounds=heads_of(new_file[chunk_heads]),
        slot=slot[chunk_heads],
    )
    found = find(arrays, wanted, sparing=sparing)
    return Cut(
        arrays, described, pieces, padding, owner[chunk_heads], index.take(chunk_heads, 0), found
    )


def _touched_chunks(regions: Regions, described: Described) -> tuple[np.ndarray, np.ndarray]:
    """A row for each chunk under each region: the region, and the chunk's place in the grid."""
    shape = described.chunk_shape.take(regions.array, 0)
    first = regions.origin // shape
    counts = (regions.origin + regions.extent - 1) // shape - first + 1
    region, number = expand(np.multiply.reduce(counts, 1))
    index = first.take(region, 0)
    for axis in (counts > 1).any(axis=0).nonzero()[0][::-1].tolist():
        number, step = np.divmod(number, counts[:, axis][region])
        index[:, axis] += step
    return region, index

"""The table of chunks: where each is stored, and how it is encoded."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuload.common.segments import Columns
from gpuload.formats.array import Array
from gpuload.formats.codecs.layout import Codec
from gpuload.reading.cache import Cache, CachedChunk
from gpuload.reading.plan.frames import Shuffle, frames_of
from gpuload.reading.plan.locate import ABSENT, Locations
from gpuload.reading.plan.pieces import ChunkedWindows
from gpuload.storage.files import damaged

CHECKSUM_BYTES = 4


class ChunkKind(enum.IntEnum):
    """The smallest part of a chunk that can be decoded alone. This is its *block*."""

    ABSENT = 0  # never written
    PLAIN = 1  # any byte, since it is not compressed
    BLOCKS = 2  # a blosc block
    WHOLE = 3  # only the whole chunk
    DELEGATED = 4  # the array or the cache decodes it


@dataclass
class Chunks(Columns):
    """A row for each chunk that a read touches."""

    array: np.ndarray  # position in the list of arrays
    index: np.ndarray  # (n, ndim) in that array's grid of chunks
    kind: np.ndarray
    file: np.ndarray  # position in the list of files
    offset: np.ndarray  # of the encoded chunk in its file
    nbytes: np.ndarray  # encoded, with any checksum
    checksum: np.ndarray  # 1 if the last four bytes are a crc32c
    swap: np.ndarray  # 0, or the width of the numbers whose bytes are stored in reverse
    decoded_nbytes: np.ndarray
    codec: np.ndarray
    block_nbytes: np.ndarray  # decoded
    row_nbytes: np.ndarray  # these four are as in `ArrayInfo`
    delta_nbytes: np.ndarray
    delta_step: np.ndarray
    tiff_header: np.ndarray
    shuffle: np.ndarray  # of each blosc block or, outside blosc, of each row
    typesize: np.ndarray  # the size of the elements that were shuffled
    # The rest is from the header of a blosc frame: see `Frames`. Outside blosc it is 0.
    header_start: np.ndarray
    splits: np.ndarray
    snappy: np.ndarray
    first_block: np.ndarray


_BLOSC_COLUMNS = ("header_start", "splits", "snappy", "first_block")
_NO_BLOCKS = np.empty((0, 2), np.uint32)


class ChunkTables(NamedTuple):
    chunks: Chunks
    block_table: np.ndarray  # (n, 2) offset within the chunk, and size, of blosc blocks
    cached: dict[int, CachedChunk]  # the chunks that go through a cache on the host


def describe_chunks(
    chunked: ChunkedWindows, cache: Cache | None = None, skipped: np.ndarray | None = None
) -> ChunkTables:
    """`skipped` chunks count as DELEGATED, and are not read."""
    arrays, info, locations = chunked.arrays, chunked.info, chunked.locations
    array_id = chunked.chunk_array
    cached = _look_up_in_cache(arrays, array_id, locations, cache) if cache else {}
    planned = (locations.file >= 0) & (info.has_layout[array_id] != 0)
    if cached:
        planned[list(cached)] = False
    if skipped is not None:
        planned &= ~skipped

    chunks = _from_metadata(chunked, planned)
    payload_nbytes = chunks.nbytes - CHECKSUM_BYTES * chunks.checksum
    _check_sizes(chunks, payload_nbytes, planned, locations)

    in_blosc = (planned & (info.blosc[array_id] != 0)).nonzero()[0]
    if not len(in_blosc):
        return ChunkTables(chunks, _NO_BLOCKS, cached)
    block_table = _add_blosc_headers(chunks, in_blosc, payload_nbytes, locations)
    return ChunkTables(chunks, block_table, cached)


def _look_up_in_cache(
    arrays: Sequence[Array], array_id: np.ndarray, locations: Locations, cache: Cache
) -> dict[int, CachedChunk]:
    cached = {}
    for chunk, number in enumerate(array_id.tolist()):
        extent = locations.extent(chunk)
        if extent and (found := cache.look_up(arrays[number], extent)):
            cached[chunk] = found
    return cached


def _from_metadata(chunked: ChunkedWindows, planned: np.ndarray) -> Chunks:
    """All that is known of the chunks before any of them is read."""
    info, array_id, locations = chunked.info, chunked.chunk_array, chunked.locations
    codec = info.codec[array_id]
    decoded_nbytes = info.chunk_nbytes[array_id]
    if info.clipped.any():
        shape = info.chunk_shape.take(array_id, 0)
        inside = np.minimum(shape, info.shape.take(array_id, 0) - chunked.chunk_index * shape)
        clipped_nbytes = inside.prod(axis=1) * chunked.arrays[0].dtype.itemsize
        decoded_nbytes = np.where(info.clipped[array_id], clipped_nbytes, decoded_nbytes)
    typesize = info.byte_planes[array_id]
    plain = planned & (codec == Codec.RAW.value)
    kind = np.where(planned, ChunkKind.WHOLE.value, ChunkKind.DELEGATED.value)
    kind[plain] = ChunkKind.PLAIN.value
    kind[locations.file == ABSENT] = ChunkKind.ABSENT.value
    zeros = np.zeros((len(_BLOSC_COLUMNS), len(array_id)), np.int64)
    return Chunks(
        array=array_id,
        index=chunked.chunk_index,
        kind=kind,
        file=locations.file,
        offset=locations.offset,
        nbytes=locations.nbytes,
        checksum=info.checksum[array_id] * planned,
        swap=info.swap[array_id],
        decoded_nbytes=decoded_nbytes,
        codec=codec,
        block_nbytes=np.where(plain, 1, decoded_nbytes),
        row_nbytes=info.row_nbytes[array_id],
        delta_nbytes=info.delta_nbytes[array_id],
        delta_step=info.delta_step[array_id],
        tiff_header=info.tiff_header[array_id],
        shuffle=(typesize > 1) * Shuffle.BYTE_SHUFFLE.value,
        typesize=typesize,
        **dict(zip(_BLOSC_COLUMNS, zeros, strict=True)),
    )


def _check_sizes(
    chunks: Chunks, payload_nbytes: np.ndarray, planned: np.ndarray, locations: Locations
) -> None:
    empty = planned & (payload_nbytes <= 0)
    wrong_size = (chunks.kind == ChunkKind.PLAIN.value) & (payload_nbytes != chunks.decoded_nbytes)
    if not (wrong := empty | wrong_size).any():
        return
    chunk = int(wrong.argmax())
    if empty[chunk]:
        fault = f"a chunk has only {chunks.nbytes[chunk]} bytes"
    else:
        expected = chunks.decoded_nbytes[chunk]
        fault = f"an uncompressed chunk has {payload_nbytes[chunk]} bytes instead of {expected}"
    raise damaged(locations.name(chunk), fault)


def _add_blosc_headers(
    chunks: Chunks, rows: np.ndarray, payload_nbytes: np.ndarray, locations: Locations
) -> np.ndarray:
    """Write into these rows what their headers say. Returns the table of their blocks."""
    frames = frames_of(locations, rows, payload_nbytes[rows], chunks.decoded_nbytes[rows])
    chunks.kind[rows] = np.where(frames.block_count, ChunkKind.BLOCKS.value, ChunkKind.PLAIN.value)
    for name in ("codec", "block_nbytes", "shuffle", "typesize", *_BLOSC_COLUMNS):
        getattr(chunks, name)[rows] = getattr(frames, name)
    return frames.block_table

"""Parse and validate what frames compressed data: shard indexes, blosc headers and checksums.

Each function raises `ValueError` with the fault; the caller knows the file's name.
"""

import struct
from typing import NamedTuple

import google_crc32c
import numpy as np

from gpuload.formats.codecs.layout import Codec, Sharding

BLOSC_HEADER = struct.Struct("<4B3I")  # two versions, flags, typesize, then three sizes
SNAPPY = 2  # blosc's number for that codec, in the top three bits of its flags
SHUFFLE, STORED, BITSHUFFLE, UNSPLIT = 0x01, 0x02, 0x04, 0x10
_BLOSC_CODECS = {0: Codec.OTHER, 1: Codec.LZ4, 2: Codec.OTHER, 3: Codec.ZLIB, 4: Codec.ZSTD}
BLOSC_FIRST_READ_BYTES = 16 << 10  # holds the header and table of a frame with 4,092 blocks


class BloscFrame(NamedTuple):
    """What a blosc header says."""

    word: int  # its first four bytes, as a little-endian number
    codec: Codec
    block_nbytes: int
    count: int  # type: ignore[assignment]  # of blocks; 0 if the data follows the header as it is


def check_crc32c(data: np.ndarray) -> None:
    """Verify bytes that end with their own checksum."""
    if google_crc32c.value(data[:-4]) != int.from_bytes(data[-4:].tobytes(), "little"):
        raise ValueError("its crc32c checksum does not match")


def parse_shard_indexes(data: np.ndarray, sharding: Sharding, file_sizes: np.ndarray) -> np.ndarray:
    """For each row of `data`, (offset, size) of every chunk of a shard: (shards, chunks, 2).

    A chunk that was never written has -1. All entries are checked, so a truncated shard is refused
    whichever chunk is wanted.
    """
    count, length = data.shape
    stored = data[:, : length - 4 * sharding.index_checksum]
    if sharding.index_checksum:
        stated = data[:, -4:].copy().view("<u4").ravel().tolist()
        if list(map(google_crc32c.value, stored)) != stated:
            raise ValueError("its shard index has a wrong checksum; it may be truncated")
    shape, order = (*sharding.grid, 2), sharding.index_order
    stored = np.ascontiguousarray(stored).view(sharding.index_dtype)
    stored = stored.reshape(count, *[shape[axis] for axis in order])
    entries = stored.transpose(0, *np.argsort(order) + 1).astype(np.int64).reshape(count, -1, 2)
    offset, nbytes = entries[..., 0], entries[..., 1]
    low = length * sharding.index_first
    high = file_sizes[:, None] - length + low
    outside = (offset < low) | (offset > high) | (nbytes < 0) | (nbytes > high - offset)
    outside &= (offset != -1) | (nbytes != -1)
    if outside.any():
        size = file_sizes[outside.any(axis=1).argmax()]
        raise ValueError(f"its shard index points outside its {size} bytes of data")
    return entries


def parse_blosc_header(data: np.ndarray, nbytes: int, decoded_nbytes: int) -> BloscFrame:
    """Check the start of a frame of `nbytes` that must decode to `decoded_nbytes`."""
    if len(data) < BLOSC_HEADER.size:
        raise ValueError(f"its {nbytes} bytes are too few for a blosc header")
    *versions, flags, typesize, decoded, block, total = BLOSC_HEADER.unpack_from(data.data)
    if versions != [2, 1] or typesize == 0 or flags & 0x08 or flags >> 5 not in _BLOSC_CODECS:
        raise ValueError("it does not start with a blosc header")
    if total != nbytes:
        raise ValueError(f"it has {nbytes} bytes, but its blosc header says {total}")
    if decoded != decoded_nbytes:
        raise ValueError(f"it decodes to {decoded} bytes instead of {decoded_nbytes}")
    word = int.from_bytes(data[:4].tobytes(), "little")
    if flags & STORED:
        if total != decoded + BLOSC_HEADER.size:
            raise ValueError(f"it stores {total - BLOSC_HEADER.size} bytes instead of {decoded}")
        return BloscFrame(word, Codec.RAW, 1, 0)
    count = -(-decoded // max(block, 1))
    if not 0 < block <= decoded or BLOSC_HEADER.size + 8 * count > total:
        raise ValueError(f"its blosc block size, {block}, is impossible")
    return BloscFrame(word, _BLOSC_CODECS[flags >> 5], block, count)


class BlockTableError(ValueError):
    def __init__(self, frame: int) -> None:
        super().__init__("its blosc block offsets overlap or point outside it")
        self.frame = frame


def parse_block_tables(data: np.ndarray, counts: np.ndarray, nbytes: np.ndarray) -> np.ndarray:
    """(offset, size) of every block, from the offset tables of several frames laid end to end.

    Blosc's threads write blocks in the order in which they finish, so a block ends where the one
    with the next larger offset begins.

    Args:
        counts, nbytes: The number of blocks in each frame, which is at least 1, and its size.
    """
    offsets, ends = data.view("<u4"), counts.cumsum()
    frame = np.arange(len(counts)).repeat(counts)
    order = (frame << 32 | offsets).argsort(kind="stable")
    ascending = offsets[order].astype(np.int64)
    following = np.roll(ascending, -1)
    following[ends - 1] = nbytes
    sizes = following - ascending
    wrong = sizes <= 4
    wrong[ends - counts] |= ascending[ends - counts] != BLOSC_HEADER.size + 4 * counts
    if wrong.any():
        raise BlockTableError(int(frame[wrong.argmax()]))
    table = np.empty((len(offsets), 2), np.uint32)
    table[:, 0] = offsets
    table[order, 1] = sizes
    return table

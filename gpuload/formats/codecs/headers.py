"""Parse and validate what surrounds compressed data: shard indexes, blosc headers and checksums.

Each function raises `ValueError` with the fault. The caller adds the file's name.
"""

import struct
from typing import NamedTuple

import google_crc32c
import numpy as np

from gpuload.formats.codecs.layout import Codec, Sharding

BLOSC_HEADER = struct.Struct("<4B3I")  # two versions, flags, typesize, then three sizes
SHUFFLE, STORED, BITSHUFFLE, _RESERVED, UNSPLIT = 0x01, 0x02, 0x04, 0x08, 0x10  # blosc's flags
CODEC_SHIFT = 5  # the top three bits of the flags hold blosc's number for the codec
SNAPPY = 2
_BLOSC_CODECS = {0: Codec.OTHER, 1: Codec.LZ4, SNAPPY: Codec.OTHER, 3: Codec.ZLIB, 4: Codec.ZSTD}
BLOSC_FIRST_READ_BYTES = 16 << 10  # holds the header and offsets of a frame with 4,092 blocks


class BloscFrame(NamedTuple):
    """What a blosc header says."""

    word: int  # its first four bytes, as a little-endian number
    codec: Codec
    block_nbytes: int
    count: int  # type: ignore[assignment]  # of blocks; 0 if raw data follows the header


def check_crc32c(data: np.ndarray) -> None:
    """Verify bytes that end with their own checksum."""
    if google_crc32c.value(data[:-4]) != int.from_bytes(data[-4:].tobytes(), "little"):
        raise ValueError("its crc32c checksum does not match")


def parse_shard_indexes(data: np.ndarray, sharding: Sharding, file_sizes: np.ndarray) -> np.ndarray:
    """Parse one shard index per row of `data` into (offset, size) pairs: (shards, chunks, 2).

    A chunk that was never written has -1. All pairs are checked, so a truncated shard is refused
    whichever chunk is wanted.
    """
    count, index_nbytes = data.shape
    if sharding.index_checksum:
        stated = data[:, -4:].copy().view("<u4").ravel().tolist()
        data = data[:, :-4]
        if list(map(google_crc32c.value, data)) != stated:
            raise ValueError("its shard index has a wrong checksum; it may be truncated")
    shape = (*sharding.grid, 2)
    order = sharding.index_order
    stored = np.ascontiguousarray(data).view(sharding.index_dtype)
    stored = stored.reshape(count, *[shape[axis] for axis in order])
    pairs = stored.transpose(0, *np.argsort(order) + 1).astype(np.int64).reshape(count, -1, 2)
    offset, nbytes = pairs[..., 0], pairs[..., 1]
    start = index_nbytes if sharding.index_first else 0  # of the bytes that hold chunks
    stop = start + file_sizes[:, None] - index_nbytes
    written = (offset != -1) | (nbytes != -1)
    outside = (offset < start) | (offset > stop) | (nbytes < 0) | (nbytes > stop - offset)
    outside &= written
    if outside.any():
        size = file_sizes[outside.any(axis=1).argmax()]
        raise ValueError(f"its shard index points outside its {size} bytes of data")
    return pairs


def parse_blosc_header(data: np.ndarray, nbytes: int, decoded_nbytes: int) -> BloscFrame:
    """Check the start of a frame of `nbytes` that must decode to `decoded_nbytes`.

    Spare bytes may follow the frame: z5py writes some, and blosc ignores them.
    """
    if len(data) < BLOSC_HEADER.size:
        raise ValueError(f"its {nbytes} bytes are too few for a blosc header")
    *versions, flags, typesize, decoded, block, total = BLOSC_HEADER.unpack_from(data.data)
    codec = _BLOSC_CODECS.get(flags >> CODEC_SHIFT)
    if versions != [2, 1] or typesize == 0 or flags & _RESERVED or codec is None:
        raise ValueError("it does not start with a blosc header")
    if total > nbytes:
        raise ValueError(f"it has {nbytes} bytes, but its blosc header says {total}")
    if decoded != decoded_nbytes:
        raise ValueError(f"it decodes to {decoded} bytes instead of {decoded_nbytes}")
    word = int.from_bytes(data[:4].tobytes(), "little")
    if flags & STORED:
        if total != decoded + BLOSC_HEADER.size:
            raise ValueError(f"it stores {total - BLOSC_HEADER.size} bytes instead of {decoded}")
        return BloscFrame(word, Codec.RAW, 1, 0)
    count = -(-decoded // max(block, 1))
    if not 0 < block <= decoded or BLOSC_HEADER.size + 8 * count > total:  # an offset and a length
        raise ValueError(f"its blosc block size, {block}, is impossible")
    return BloscFrame(word, codec, block, count)


class BlockTableError(ValueError):
    def __init__(self, frame: int) -> None:
        super().__init__("its blosc block offsets overlap or point outside it")
        self.frame = frame


def parse_block_tables(data: np.ndarray, counts: np.ndarray, nbytes: np.ndarray) -> np.ndarray:
    """(offset, size) of every block, from the block offsets of several frames laid end to end.

    Each frame has `counts` blocks, at least 1, and `nbytes` bytes. Blosc's threads write blocks in
    the order in which they finish, so a block ends where the one with the next offset begins.
    """
    offsets = data.view("<u4")
    ends = counts.cumsum()
    frame = np.arange(len(counts)).repeat(counts)
    order = (frame << 32 | offsets).argsort(kind="stable")  # by frame, then by offset
    ascending = offsets[order].astype(np.int64)
    following = np.roll(ascending, -1)
    following[ends - 1] = nbytes
    sizes = following - ascending
    wrong = sizes <= 4  # a block starts with a length of four bytes
    wrong[ends - counts] |= ascending[ends - counts] != BLOSC_HEADER.size + 4 * counts
    if wrong.any():
        raise BlockTableError(int(frame[wrong.argmax()]))
    blocks = np.empty((len(offsets), 2), np.uint32)
    blocks[:, 0] = offsets
    blocks[order, 1] = sizes
    return blocks

"""Parse and validate what frames compressed data: shard indexes, blosc headers and checksums.

Each function raises `ValueError` with the fault; the caller knows the file's name.
"""

import struct
from typing import NamedTuple

import google_crc32c
import numpy as np

from gpuload.formats.layout import Codec, Sharding

BLOSC_HEADER = struct.Struct("<4B3I")  # two versions, flags, typesize, then three sizes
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


def parse_shard_index(data: np.ndarray, sharding: Sharding, file_size: int) -> np.ndarray:
    """Return (offset, size) for every chunk of a shard, with -1 for those never written.

    All entries are checked, so a truncated shard is refused whichever chunk is wanted.
    """
    if sharding.index_checksum:
        try:
            check_crc32c(data)
        except ValueError:
            raise ValueError("its shard index has a wrong checksum; it may be truncated") from None
    shape, order = (*sharding.grid, 2), sharding.index_order
    stored = data[: len(data) - 4 * sharding.index_checksum].view(sharding.index_dtype)
    stored = stored.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
    entries = np.ascontiguousarray(stored, np.int64).reshape(-1, 2)
    offset, nbytes = entries[(entries != -1).any(axis=1)].T
    low, high = (len(data), file_size) if sharding.index_first else (0, file_size - len(data))
    if ((offset < low) | (offset > high) | (nbytes < 0) | (nbytes > high - offset)).any():
        raise ValueError(f"its shard index points outside its {file_size} bytes of data")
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


def parse_block_table(data: np.ndarray, nbytes: int) -> np.ndarray:
    """Return (offset, size) for each block of a frame, given the bytes of its offset table.

    Blosc's threads write blocks in the order in which they finish, so a block ends where the one
    with the next larger offset begins.
    """
    offsets = data.view("<u4").astype(np.int64)
    order = offsets.argsort(kind="stable")
    ascending = offsets[order]
    sizes = np.append(ascending[1:], nbytes) - ascending
    if ascending[0] != BLOSC_HEADER.size + len(data) or sizes.min() <= 4:
        raise ValueError("its blosc block offsets overlap or point outside it")
    table = np.empty((len(offsets), 2), np.uint32)
    table[:, 0] = offsets
    table[order, 1] = sizes
    return table

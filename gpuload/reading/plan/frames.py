"""The headers and block tables of blosc frames. They are read once for each version of a file."""

import enum
import itertools
from typing import NamedTuple

import numpy as np

from gpuload.common.segments import expand, starts
from gpuload.formats.codecs import headers
from gpuload.reading.plan.locate import Locations
from gpuload.storage.files import INDEX_CACHE, damaged

_WHOLE_REMOTE_BYTES = 256 << 10  # a smaller blosc chunk is downloaded together with its header
_HEADER_BYTES = headers.BLOSC_HEADER.size
# A frame's record is pairs of uint32: two with its `BloscFrame`, and then one for each block.
_PAIR_BYTES, _HEADER_PAIRS = 8, 2
_MAX_SPLITS, _MIN_SPLIT_BYTES = 16, 128  # blosc's rules for splitting a block by byte plane


class Shuffle(enum.IntEnum):
    """The C core and the kernels use the same numbers."""

    NO_SHUFFLE = 0
    BYTE_SHUFFLE = 1
    BIT_SHUFFLE = 2


class Frames(NamedTuple):
    """A row for each frame, and the blocks of them all."""

    header_start: np.ndarray  # the first four bytes
    codec: np.ndarray
    snappy: np.ndarray  # the one codec that the C core lacks
    typesize: np.ndarray  # the size of the elements that blosc shuffled
    shuffle: np.ndarray
    splits: np.ndarray  # bitstreams in a whole block
    block_nbytes: np.ndarray  # decoded
    block_count: np.ndarray  # 0 if the data follows the header uncompressed
    first_block: np.ndarray  # in `block_table`
    block_table: np.ndarray  # (n, 2) uint32: the offset within the frame, and the size


def frames_of(
    locations: Locations, chunks: np.ndarray, nbytes: np.ndarray, decoded_nbytes: np.ndarray
) -> Frames:
    """The frames of these chunks, given each one's size and the size that it must decode to."""
    files = locations.files
    file = locations.file[chunks]
    cache_keys = files.cache_keys(file, locations.offset[chunks], nbytes, decoded_nbytes)
    records = INDEX_CACHE.get_all(cache_keys)
    if None in records:
        unknown = [i for i, record in enumerate(records) if record is None]
        fresh = _read_records(locations, chunks[unknown], nbytes[unknown], decoded_nbytes[unknown])
        for i, record in zip(unknown, fresh, strict=True):
            records[i] = record
        items = zip([cache_keys[i] for i in unknown], fresh, map(len, fresh), strict=True)
        INDEX_CACHE.put_all(itertools.compress(items, files.settled[file[unknown]].tolist()))
    return _unpack(records)


def _unpack(records: list[bytes]) -> Frames:
    """Only here are the bits of a header taken apart."""
    pairs = np.frombuffer(b"".join(records), np.uint32).reshape(-1, 2)
    first_pair = starts(np.fromiter(map(len, records), np.int64)) // _PAIR_BYTES
    header_start, codec = pairs[first_pair].T
    block_nbytes, block_count = pairs[first_pair + 1].T
    flags = header_start >> 16 & 0xFF
    typesize = header_start >> 24

    shuffle = np.where(flags & headers.BITSHUFFLE, Shuffle.BIT_SHUFFLE.value, 0)
    shuffle[(flags & headers.SHUFFLE != 0) & (typesize > 1)] = Shuffle.BYTE_SHUFFLE.value
    shuffle[block_count == 0] = Shuffle.NO_SHUFFLE.value  # whatever the flags say
    may_split = (flags & headers.UNSPLIT == 0) & (typesize <= _MAX_SPLITS)
    is_split = may_split & (block_nbytes >= _MIN_SPLIT_BYTES * typesize)
    return Frames(
        header_start=header_start,
        codec=codec,
        snappy=flags >> 5 == headers.SNAPPY,
        typesize=typesize,
        shuffle=shuffle,
        splits=np.where(is_split, typesize, 1),
        block_nbytes=block_nbytes,
        block_count=block_count,
        first_block=first_pair + _HEADER_PAIRS,
        block_table=pairs,
    )


def _read_records(
    locations: Locations, chunks: np.ndarray, nbytes: np.ndarray, decoded_nbytes: np.ndarray
) -> list[bytes]:
    files = locations.files
    file = locations.file[chunks]
    offset = locations.offset[chunks]
    first_read = np.where(nbytes <= _WHOLE_REMOTE_BYTES, nbytes, headers.BLOSC_FIRST_READ_BYTES)
    files.download(file, offset, first_read)

    parsed, frame_nbytes = _read_headers(locations, chunks, nbytes, decoded_nbytes)
    block_count = parsed[:, -1]
    lengths = block_count + _HEADER_PAIRS
    first_pair = starts(lengths)
    pairs = np.empty((lengths.sum(), 2), np.uint32)
    pairs[first_pair] = parsed[:, :2]
    pairs[first_pair + 1] = parsed[:, 2:]

    if len(rows := block_count.nonzero()[0]):
        data = files.read(file[rows], offset[rows] + _HEADER_BYTES, 4 * block_count[rows])
        try:
            blocks = headers.parse_block_tables(data, block_count[rows], frame_nbytes[rows])
        except headers.BlockTableError as fault:
            raise damaged(locations.name(chunks[rows[fault.frame]]), fault) from None
        frame, number = expand(block_count)
        pairs.view(np.uint64)[first_pair[frame] + _HEADER_PAIRS + number] = blocks.view(np.uint64)

    joined = pairs.tobytes()
    begins = (first_pair * _PAIR_BYTES).tolist()
    return [joined[low:high] for low, high in itertools.pairwise([*begins, len(joined)])]


def _read_headers(
    locations: Locations, chunks: np.ndarray, nbytes: np.ndarray, decoded_nbytes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A `BloscFrame` in each row, and the size of each frame without any spare bytes after it."""

    def parse(row: int, header: np.ndarray) -> headers.BloscFrame:
        try:
            return headers.parse_blosc_header(header, int(nbytes[row]), int(decoded_nbytes[row]))
        except ValueError as fault:
            raise damaged(locations.name(chunks[row]), fault) from None

    if nbytes.min() < _HEADER_BYTES:
        parse(int(nbytes.argmin()), np.empty(0, np.uint8))  # which raises
    sizes = np.full_like(nbytes, _HEADER_BYTES)
    data = locations.files.read(locations.file[chunks], locations.offset[chunks], sizes)
    data = data.reshape(-1, _HEADER_BYTES)

    # Headers differ mostly in the frame's own size. So they are grouped by all else, and only the
    # smallest frame of each group is parsed: if that one is valid, then all are.
    start, stated, block, total = data.view("<u4").T
    size_if_stored = np.where(start >> 16 & headers.STORED, total, 0)
    group = np.array([start, stated, block, decoded_nbytes, total <= nbytes, size_if_stored])
    order = np.lexsort((total, *group))
    is_first = np.append(True, np.diff(group[:, order]).any(axis=0))
    by_group = np.array([parse(row, data[row]) for row in order[is_first].tolist()], np.int64)
    parsed = np.empty((len(chunks), by_group.shape[1]), np.int64)
    parsed[order] = by_group[is_first.cumsum() - 1]
    return parsed, total.astype(np.int64)

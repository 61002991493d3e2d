"""The headers and block tables of blosc frames. They are read once for each version of a file."""

import itertools
from typing import NamedTuple

import numpy as np

from gpuload.common.segments import expand, starts
from gpuload.formats.codecs import headers
from gpuload.reading.plan.finding import Found
from gpuload.storage.files import INDEX_CACHE, damaged

_WHOLE_REMOTE_BYTES = 256 << 10  # a smaller blosc chunk is downloaded together with its header
_HEADER_BYTES = headers.BLOSC_HEADER.size
# A frame's record is pairs of uint32: two with its `BloscFrame`, and then one for each block.
_PAIR_BYTES, _HEAD_PAIRS = 8, 2


class Frames(NamedTuple):
    """The fields of `BloscFrame` as columns, and the blocks of all the frames."""

    word: np.ndarray
    codec: np.ndarray
    block_nbytes: np.ndarray
    block_count: np.ndarray
    first_block: np.ndarray  # in `block_table`
    block_table: np.ndarray  # (n, 2) uint32: the offset within the frame, and the size


def frames_of(found: Found, chunks: np.ndarray, nbytes: np.ndarray, decoded: np.ndarray) -> Frames:
    """Of these chunks, given each frame's size and the size that it must decode to."""
    files, file = found.files, found.file[chunks]
    keys = files.keys(file, found.offset[chunks], nbytes, decoded)
    records = INDEX_CACHE.get_all(keys)
    if None in records:
        unknown = [i for i, record in enumerate(records) if record is None]
        fresh = _read(found, chunks[unknown], nbytes[unknown], decoded[unknown])
        for i, record in zip(unknown, fresh, strict=True):
            records[i] = record
        entries = zip([keys[i] for i in unknown], fresh, map(len, fresh), strict=True)
        INDEX_CACHE.put_all(itertools.compress(entries, files.settled[file[unknown]].tolist()))
    pairs = np.frombuffer(b"".join(records), np.uint32).reshape(-1, 2)
    heads = starts(np.fromiter(map(len, records), np.int64)) // _PAIR_BYTES
    word, codec = pairs[heads].T
    block_nbytes, block_count = pairs[heads + 1].T
    return Frames(word, codec, block_nbytes, block_count, heads + _HEAD_PAIRS, pairs)


def _read(found: Found, chunks: np.ndarray, nbytes: np.ndarray, decoded: np.ndarray) -> list[bytes]:
    files, file, offset = found.files, found.file[chunks], found.offset[chunks]
    first_read = np.where(nbytes <= _WHOLE_REMOTE_BYTES, nbytes, headers.BLOSC_FIRST_READ_BYTES)
    files.download(file, offset, first_read)
    heads = _headers(found, chunks, nbytes, decoded)
    counts = heads[:, -1]
    lengths = counts + _HEAD_PAIRS
    begins = starts(lengths)
    pairs = np.empty((lengths.sum(), 2), np.uint32)
    pairs[begins], pairs[begins + 1] = heads[:, :2], heads[:, 2:]
    if len(split := counts.nonzero()[0]):  # the others hold their data as it is
        data = files.read(file[split], offset[split] + _HEADER_BYTES, 4 * counts[split])
        try:
            table = headers.parse_block_tables(data, counts[split], nbytes[split])
        except headers.BlockTableError as fault:
            raise damaged(found.name(chunks[split[fault.frame]]), fault) from None
        frame, number = expand(counts)
        pairs.view(np.uint64)[begins[frame] + _HEAD_PAIRS + number] = table.view(np.uint64)
    joined = pairs.tobytes()
    places = zip((begins * _PAIR_BYTES).tolist(), (lengths * _PAIR_BYTES).tolist(), strict=True)
    return [joined[begin : begin + length] for begin, length in places]


def _headers(
    found: Found, chunks: np.ndarray, nbytes: np.ndarray, decoded: np.ndarray
) -> np.ndarray:
    """A `BloscFrame` in each row."""

    def parse(row: int, header: np.ndarray) -> headers.BloscFrame:
        try:
            return headers.parse_blosc_header(header, int(nbytes[row]), int(decoded[row]))
        except ValueError as fault:
            raise damaged(found.name(chunks[row]), fault) from None

    if nbytes.min() < _HEADER_BYTES:
        parse(int(nbytes.argmin()), np.empty(0, np.uint8))
    sizes = np.full_like(nbytes, _HEADER_BYTES)
    data = found.files.read(found.file[chunks], found.offset[chunks], sizes)
    data = data.reshape(-1, _HEADER_BYTES)
    word, stated, block, total = data.view("<u4").T
    # Frames differ mostly in their own size. If the smallest of a kind is sound, then all are.
    size_if_stored = np.where(word >> 16 & headers.STORED, nbytes, 0)
    traits = np.array([word, stated, block, decoded, total == nbytes, size_if_stored])
    order = np.lexsort((nbytes, *traits))
    opens = np.append(True, np.diff(traits[:, order]).any(axis=0))
    parsed = np.array([parse(row, data[row]) for row in order[opens].tolist()], np.int64)
    heads = np.empty((len(chunks), parsed.shape[1]), np.int64)
    heads[order] = parsed[opens.cumsum() - 1]
    return heads

"""Say of each chunk where it lies and how it is encoded. Only this part of planning reads."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuload.common.segments import Columns
from gpuload.formats.array import Array
from gpuload.formats.codecs.layout import Codec
from gpuload.reading.cache import Cache, Entry
from gpuload.reading.plan.described import Described
from gpuload.reading.plan.finding import ABSENT, Found
from gpuload.reading.plan.frames import frames_of
from gpuload.storage.files import damaged


class Kind(enum.IntEnum):
    """The smallest part of a chunk that can be decoded alone."""

    ABSENT = 0  # never written
    PLAIN = 1  # any byte
    BLOCKS = 2  # a blosc block
    STREAM = 3  # only the whole chunk
    GENERAL = 4  # whatever the array or the cache makes of it


@dataclass
class Chunks(Columns):
    array: np.ndarray  # position in the list of arrays
    kind: np.ndarray
    file: np.ndarray  # position in the list of files
    offset: np.ndarray  # of the encoded chunk in its file
    nbytes: np.ndarray  # encoded, with any checksum
    checksum: np.ndarray  # 1 if the last four bytes are a crc32c
    swap: np.ndarray  # 0, or the width of the numbers whose bytes are stored in reverse
    decoded_nbytes: np.ndarray
    codec: np.ndarray
    block_nbytes: np.ndarray  # decoded size of that smallest part
    blosc_word: np.ndarray  # a blosc header's first four bytes; 0 outside blosc
    first_block: np.ndarray  # the chunk's first row in the block table


class Located(NamedTuple):
    chunks: Chunks
    block_table: np.ndarray  # (n, 2) offset within the chunk, and size, of blosc blocks
    entries: dict[int, Entry]  # the chunks that go through a cache on the host


_NO_BLOCKS = np.empty((0, 2), np.uint32)


def locate(
    arrays: Sequence[Array],
    described: Described,
    owner: np.ndarray,
    found: Found,
    cache: Cache | None = None,
    skipped: np.ndarray | None = None,
) -> Located:
    """`owner` is each chunk's array. `skipped` chunks count as GENERAL, and are not read."""
    entries = _cache_entries(arrays, owner, found, cache) if cache else {}
    planned = (found.file >= 0) & (described.has_layout[owner] != 0)
    if entries:
        planned[list(entries)] = False
    if skipped is not None:
        planned &= ~skipped
    codec, decoded = described.codec[owner], described.chunk_nbytes[owner]
    checksum = described.checksum[owner] * planned
    blosc, payload = planned & (described.blosc[owner] != 0), found.nbytes - 4 * checksum
    plain = planned & (codec == Codec.RAW.value)
    if (wrong := planned & (payload <= 0) | plain & (payload != decoded)).any():
        chunk = int(wrong.argmax())
        fault = f"an uncompressed chunk has {payload[chunk]} bytes instead of {decoded[chunk]}"
        if payload[chunk] <= 0:
            fault = f"a chunk has only {found.nbytes[chunk]} bytes"
        raise damaged(found.name(chunk), fault)

    kind = np.where(planned, Kind.STREAM.value, Kind.GENERAL.value)
    kind[plain] = Kind.PLAIN.value
    kind[found.file == ABSENT] = Kind.ABSENT.value
    blosc_word, first_block = np.zeros((2, len(owner)), np.int64)
    chunks = Chunks(
        array=owner,
        kind=kind,
        file=found.file,
        offset=found.offset,
        nbytes=found.nbytes,
        checksum=checksum,
        swap=described.swap[owner],
        decoded_nbytes=decoded,
        codec=codec,
        block_nbytes=np.where(plain, 1, decoded),
        blosc_word=blosc_word,
        first_block=first_block,
    )
    if not len(rows := blosc.nonzero()[0]):
        return Located(chunks, _NO_BLOCKS, entries)
    frames = frames_of(found, rows, payload[rows], decoded[rows])
    kind[rows] = np.where(frames.block_count, Kind.BLOCKS.value, Kind.PLAIN.value)
    codec[rows] = frames.codec
    chunks.block_nbytes[rows] = frames.block_nbytes
    blosc_word[rows] = frames.word
    first_block[rows] = frames.first_block
    return Located(chunks, frames.block_table, entries)


def _cache_entries(
    arrays: Sequence[Array], owner: np.ndarray, found: Found, cache: Cache
) -> dict[int, Entry]:
    entries = {}
    for chunk, number in enumerate(owner.tolist()):
        extent = found.extent(chunk)
        if extent and (entry := cache.entry(arrays[number], extent)):
            entries[chunk] = entry
    return entries

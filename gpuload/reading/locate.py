"""Find chunks in their files. This is the only part of planning that touches the disk."""

import collections
import enum
import math
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpuload.errors import ReadError
from gpuload.formats.array import Array
from gpuload.formats.layout import Codec, Layout, Sharding
from gpuload.reading import files, framing, threads
from gpuload.reading.files import File
from gpuload.reading.tables import Table, starts

_CACHE_BYTES = 128 << 20
_ENTRY_OVERHEAD_BYTES = 600
_FIRST_READ_BYTES = 16 << 10  # holds the header and table of a frame with 4,092 blocks
_FILES_PER_TASK = 32


class Kind(enum.IntEnum):
    """The smallest part of a chunk that can be decoded alone."""

    ABSENT = 0  # never written
    PLAIN = 1  # any byte
    BLOCKS = 2  # a blosc block
    STREAM = 3  # only the whole chunk
    GENERAL = 4  # whatever `Array.read_region` makes of it


@dataclass
class Chunks(Table):
    kind: np.ndarray
    file: np.ndarray  # position in the list of files
    offset: np.ndarray  # of the encoded chunk in its file
    nbytes: np.ndarray  # encoded, with any checksum
    checksum: np.ndarray  # 1 if the last four bytes are a crc32c
    decoded_nbytes: np.ndarray
    codec: np.ndarray
    block_nbytes: np.ndarray  # decoded size of that smallest part
    blosc_word: np.ndarray  # a blosc header's first four bytes; 0 outside blosc
    first_block: np.ndarray  # the chunk's first row in the joined block tables


class Located(NamedTuple):
    chunks: Chunks
    files: list[File]
    block_table: np.ndarray  # (n, 2) offset within the chunk, and size, of every blosc block


class _TableCache:
    """Parsed indexes and block tables by file version; the least recently used go first."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._entries: collections.OrderedDict[Hashable, tuple[Any, np.ndarray]]
        self._entries = collections.OrderedDict()
        self._nbytes = 0
        self._lock = threading.Lock()

    def get(
        self, parse: Callable[..., tuple[Any, np.ndarray]], file: File, *args: Hashable
    ) -> tuple[Any, np.ndarray]:
        key = (file, *args)
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
        settled = file.settled
        with files.opened(file) as descriptor:
            entry = parse(descriptor, file, *args)
        with self._lock:
            if settled and key not in self._entries:
                self._entries[key] = entry
                self._nbytes += entry[1].nbytes + _ENTRY_OVERHEAD_BYTES
            while self._nbytes > _CACHE_BYTES:
                _, (_, table) = self._entries.popitem(last=False)
                self._nbytes -= table.nbytes + _ENTRY_OVERHEAD_BYTES
        return entry


_TABLES = _TableCache()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_TABLES.reset)

_NO_BLOCKS = np.empty((0, 2), np.uint32)
# A row of `Chunks` from `offset` to `blosc_word`, between its kind and its block table.
_Row = tuple[Kind, tuple[int, ...], np.ndarray]
_ABSENT: _Row = (Kind.ABSENT, (0, 0, 0, 0, Codec.RAW, 1, 0), _NO_BLOCKS)


def locate(wanted: Sequence[tuple[Array, tuple[int, ...], list[int]]]) -> Located:
    """Look up chunks, given for each file its array, its index and the chunks' slots in it."""
    found: list[Any] = [None] * len(wanted)

    def task(number: int) -> None:
        for i in range(number * size, min((number + 1) * size, len(wanted))):
            found[i] = _in_file(*wanted[i])

    # On a network file system each look-up is a round trip, so several are kept in flight.
    size = min(_FILES_PER_TASK, len(wanted) // threads.thread_count() + 1)
    threads.run_all(task, -(-len(wanted) // size))
    rows = [(kind, i, *row) for i, (_, rows) in enumerate(found) for kind, row, _ in rows]
    tables = [table for _, rows in found for _, _, table in rows]
    first_block = starts(np.array([len(table) for table in tables], np.int64))
    chunks = Chunks(*np.array(rows, np.int64).reshape(-1, 9).T, first_block)  # type: ignore[call-arg]
    return Located(chunks, [file for file, _ in found], np.concatenate([_NO_BLOCKS, *tables]))


def _in_file(
    array: Array, index: tuple[int, ...], slots: list[int]
) -> tuple[File | None, list[_Row]]:
    layout = array.layout
    decoded = math.prod(array.chunks) * array.dtype.itemsize
    if layout is None:
        return None, [(Kind.GENERAL, (0, 0, 0, decoded, Codec.OTHER, decoded, 0), _NO_BLOCKS)]
    file = files.find(array, array.file_of(index))
    if file is None:
        return None, [_ABSENT] * len(slots)
    try:
        if layout.sharding is None:
            extents = [(array.data_offset(), file.size - array.data_offset())]
        else:
            extents = _TABLES.get(_read_index, file, layout.sharding)[1][slots].tolist()
        return file, [_chunk(file, layout, *extent, decoded) for extent in extents]
    except ValueError as fault:
        raise damaged(file, fault) from None


def damaged(file: File, fault: Exception | str) -> ReadError:
    return ReadError(f"{file.path} is damaged: {fault}")


def _chunk(file: File, layout: Layout, offset: int, nbytes: int, decoded: int) -> _Row:
    if offset < 0:
        return _ABSENT
    place = (offset, nbytes, layout.checksum, decoded)
    payload = nbytes - 4 * layout.checksum
    if payload <= 0:
        raise ValueError(f"a chunk has only {nbytes} bytes")
    if layout.blosc:
        frame, table = _TABLES.get(_read_frame, file, offset, payload, decoded)
        kind = Kind.BLOCKS if frame.count else Kind.PLAIN
        return kind, (*place, frame.codec, frame.block_nbytes, frame.word), table
    if layout.codec != Codec.RAW:
        return Kind.STREAM, (*place, layout.codec, decoded, 0), _NO_BLOCKS
    if payload != decoded:
        raise ValueError(f"an uncompressed chunk has {payload} bytes instead of {decoded}")
    return Kind.PLAIN, (*place, Codec.RAW, 1, 0), _NO_BLOCKS


def _read_index(descriptor: int, file: File, sharding: Sharding) -> tuple[None, np.ndarray]:
    nbytes = sharding.index_nbytes
    if file.size < nbytes:
        raise ValueError(f"its {file.size} bytes are too few for its shard index of {nbytes}")
    data = files.read_bytes(descriptor, 0 if sharding.index_first else file.size - nbytes, nbytes)
    return None, framing.parse_shard_index(data, sharding, file.size)


def _read_frame(
    descriptor: int, file: File, offset: int, nbytes: int, decoded: int
) -> tuple[framing.BloscFrame, np.ndarray]:
    data = files.read_bytes(descriptor, offset, min(nbytes, _FIRST_READ_BYTES))
    frame = framing.parse_blosc_header(data, nbytes, decoded)
    if frame.count == 0:
        return frame, _NO_BLOCKS
    end = framing.BLOSC_HEADER.size + 4 * frame.count
    if end > len(data):
        data = files.read_bytes(descriptor, offset, end)
    return frame, framing.parse_block_table(data[framing.BLOSC_HEADER.size : end], nbytes)

"""Find chunks in their files. This is the only part of planning that touches storage."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpuload import threads
from gpuload.errors import ReadError
from gpuload.formats import framing
from gpuload.formats.array import Array
from gpuload.formats.layout import Codec, Layout
from gpuload.formats.storage import remote
from gpuload.formats.storage.files import Extent, File, damaged
from gpuload.reading.cache import Cache, Entry
from gpuload.reading.tables import Table, starts

T = TypeVar("T")
_WHOLE_REMOTE_BYTES = 256 << 10  # a smaller blosc chunk is fetched together with its header


class Kind(enum.IntEnum):
    """The smallest part of a chunk that can be decoded alone."""

    ABSENT = 0  # never written
    PLAIN = 1  # any byte
    BLOCKS = 2  # a blosc block
    STREAM = 3  # only the whole chunk
    GENERAL = 4  # whatever the array or the cache makes of it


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
    extents: list[Extent | None]  # by chunk
    entries: dict[int, Entry]  # the chunks that go through the cache


_NO_BLOCKS = np.empty((0, 2), np.uint32)
_ABSENT = (Kind.ABSENT, 0, 0, 0, 0, 0, Codec.RAW, 1, 0)
_Wanted = tuple[Array, tuple[int, ...], list[int]]


def locate(wanted: Sequence[_Wanted], cache: Cache | None) -> Located:
    """Look up chunks, given for each file its array, its index and the chunks' slots in it."""
    arrays = list(dict.fromkeys(array for array, _, _ in wanted))
    distant = any(array.remote for array in arrays)

    def each_of(function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        if distant:
            return threads.map_all(function, items, remote.REQUESTS_IN_FLIGHT)
        return threads.map_lookups(function, items)

    made = each_of(lambda array: array.finder(sparing=bool(cache)), arrays)
    finders = dict(zip(arrays, made, strict=True))

    def in_file(request: _Wanted) -> list[Extent | None]:
        array, index, slots = request
        find = finders[array]
        found: list[Extent | None] = [None] if find is None else find(index, slots)
        if find and array.missing == "error" and None in found:
            part = f"chunk {slots[found.index(None)]} of " if array.grid else ""
            raise ReadError(f"{part}{array.file_name(index)} is absent, and missing='error'")
        return found

    by_file = each_of(in_file, wanted)
    extents = [extent for found in by_file for extent in found]
    owners = [array for array, _, slots in wanted for _ in slots]
    entries = {}
    for chunk, extent in enumerate(extents if cache else ()):
        if cache and extent and (entry := cache.entry(owners[chunk], extent)):
            entries[chunk] = entry

    files: dict[File, int] = {}
    rows: list[tuple[int, ...]] = []
    framed = []
    for chunk, (array, extent) in enumerate(zip(owners, extents, strict=True)):
        layout, decoded = array.layout, array.chunk_nbytes
        if extent is None and finders[array] is not None:
            rows.append(_ABSENT)
        elif extent is None or layout is None or chunk in entries:
            rows.append((Kind.GENERAL, 0, 0, 0, 0, decoded, Codec.OTHER, decoded, 0))
        else:
            rows.append(_row(files.setdefault(extent.file, len(files)), extent, layout, decoded))
            if layout.blosc:
                payload = extent.nbytes - 4 * layout.checksum
                framed.append((chunk, extent.file, (extent.offset, payload, extent.name, decoded)))

    if distant:
        remote.download_all(
            (file, at, n if n <= _WHOLE_REMOTE_BYTES else framing.BLOSC_FIRST_READ_BYTES)
            for _, file, (at, n, *rest) in framed
            if not file.is_parsed(_read_frame, at, n, *rest)
        )
    frames = each_of(lambda each: each[1].parsed(_read_frame, *each[2]), framed)
    counts = np.zeros(len(rows), np.int64)
    for (chunk, _, _), (frame, _) in zip(framed, frames, strict=True):
        kind = Kind.BLOCKS if frame.count else Kind.PLAIN
        rows[chunk] = (kind, *rows[chunk][1:6], frame.codec, frame.block_nbytes, frame.word)
        counts[chunk] = frame.count
    chunks = Chunks(*np.array(rows, np.int64).reshape(-1, 9).T, starts(counts))  # type: ignore[call-arg]
    table = np.concatenate([_NO_BLOCKS, *[table for _, table in frames]])
    return Located(chunks, list(files), table, extents, entries)


def _row(file: int, extent: Extent, layout: Layout, decoded: int) -> tuple[int, ...]:
    _, offset, nbytes, name = extent
    payload = nbytes - 4 * layout.checksum
    if payload <= 0:
        raise damaged(name, f"a chunk has only {nbytes} bytes")
    if layout.codec != Codec.RAW:
        return Kind.STREAM, file, offset, nbytes, layout.checksum, decoded, layout.codec, decoded, 0
    if payload != decoded:
        raise damaged(name, f"an uncompressed chunk has {payload} bytes instead of {decoded}")
    return Kind.PLAIN, file, offset, nbytes, layout.checksum, decoded, Codec.RAW, 1, 0


def _read_frame(
    file: File, offset: int, nbytes: int, name: str, decoded: int
) -> tuple[tuple[framing.BloscFrame, np.ndarray], int]:
    data = file.read(offset, min(nbytes, framing.BLOSC_FIRST_READ_BYTES))
    try:
        frame, table = framing.parse_blosc_header(data, nbytes, decoded), _NO_BLOCKS
        if frame.count:
            end = framing.BLOSC_HEADER.size + 4 * frame.count
            data = data if end <= len(data) else file.read(offset, end)
            table = framing.parse_block_table(data[framing.BLOSC_HEADER.size : end], nbytes)
    except ValueError as fault:
        raise damaged(name, fault) from None
    return (frame, table), table.nbytes

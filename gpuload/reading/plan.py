"""The planner: a batch of windows becomes tables that either executor can run.

Windows are cut at chunk borders, then into boxes so thin that no box skips a whole block. The
decoded bytes under a box are then one run of blocks, and runs that overlap join into a *span*.
Each span is fetched and decoded once, and each box is one strided copy out of its span.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from gpuload.formats.array import Array
from gpuload.formats.framing import BLOSC_HEADER
from gpuload.formats.storage.files import Extent, File
from gpuload.formats.storage.remote import download_all
from gpuload.reading.cache import Cache, Entry
from gpuload.reading.locate import Chunks, Kind, Located, locate
from gpuload.reading.tables import Table, c_strides, changes, expand, merge, round_up
from gpuload.reading.windows import Fills, Pad, Regions, Windows, confine, stacked

# In uncompressed data, a shorter gap between rows costs less to read through than to skip.
_PLAIN_GAP_BYTES = 16 << 10
# Boxes are cut to this size so that one large window still keeps every thread busy.
_BOX_BYTES = 2 << 20
# A longer chain of overlapping boxes is cut to bound memory. The blocks at a cut decode twice.
_SPAN_BYTES = 16 << 20

R = TypeVar("R", bound=Regions)


@dataclass
class Spans(Table):
    """Runs of decoded bytes, sorted by file, chunk and start."""

    chunk: np.ndarray
    start: np.ndarray  # in the decoded chunk
    nbytes: np.ndarray


@dataclass
class Blocks(Table):
    """The stored bytes that decode to the spans, in the same order."""

    span: np.ndarray
    offset: np.ndarray  # in the file
    nbytes: np.ndarray
    start: np.ndarray  # in the decoded span
    decoded_nbytes: np.ndarray


@dataclass
class Boxes(Table):
    """Strided copies from spans to the output, sorted by span. Axes are in stored order."""

    span: np.ndarray
    source: np.ndarray  # byte within the span
    source_stride: np.ndarray  # (n, ndim) in bytes
    extent: np.ndarray  # (n, ndim)
    target: np.ndarray  # element of the output
    stride: np.ndarray  # (n, ndim) in output elements


@dataclass
class Pieces(Regions):
    """Regions that each lie within one chunk, sorted by chunk."""

    chunk: np.ndarray


@dataclass
class Plan:
    """Everything that one read does. Executors never change it."""

    arrays: Sequence[Array]
    files: list[File]
    chunks: Chunks
    extents: list[Extent | None]  # by chunk
    entries: dict[int, Entry]  # the chunks that go through the cache
    chunk_array: np.ndarray  # each chunk's position in `arrays`
    spans: Spans
    blocks: Blocks
    boxes: Boxes
    fills: Fills
    delegated: Pieces  # what the arrays or the cache must supply

    def decoded_nbytes(self) -> int:
        """How much is decoded, or for uncompressed data read, to serve the windows."""
        chunked = np.array([array.chunked for array in self.arrays])
        whole = (self.chunks.kind == Kind.GENERAL) & chunked[self.chunk_array]
        whole[[chunk for chunk, entry in self.entries.items() if entry.data is not None]] = False
        sliced = self.delegated.extent[~chunked[self.delegated.array]].prod(axis=1).sum()
        others = self.chunks.decoded_nbytes[whole].sum() + sliced * self.arrays[0].dtype.itemsize
        return int(self.spans.nbytes.sum() + others)

    def download(self) -> None:
        """Bring all that is remote at once, so that the executors find it in memory."""
        chunk = self.spans.chunk[self.blocks.span]
        parts = self.blocks[self.chunks.checksum[chunk] == 0]
        files = [self.files[i] for i in self.chunks.file[self.spans.chunk[parts.span]].tolist()]
        whole = np.flatnonzero(self.chunks.checksum | (self.chunks.kind == Kind.GENERAL)).tolist()
        hits = {chunk for chunk, entry in self.entries.items() if entry.data is not None}
        extents = filter(None, (self.extents[chunk] for chunk in whole if chunk not in hits))
        blocks = zip(files, parts.offset.tolist(), parts.nbytes.tolist(), strict=True)
        download_all([*blocks, *[extent[:3] for extent in extents]])

    def only(self, box: int) -> "Plan":
        """The part of this plan that writes one box."""
        span = self.boxes.span[box]
        blocks, boxes = self.blocks[self.blocks.span == span], self.boxes[[box]]
        blocks.span[:] = boxes.span[:] = 0
        return dataclasses.replace(
            self,
            spans=self.spans[[span]],
            blocks=blocks,
            boxes=boxes,
            fills=self.fills[:0],
            delegated=self.delegated[:0],
        )


def make_plan(
    arrays: Sequence[Array],
    windows: Windows,
    pad: Pad | list[Pad] = None,
    cache: Cache | None = None,
) -> Plan:
    """Plan a read of non-empty windows from arrays of one dtype."""
    regions, padding = confine(arrays, windows, pad)
    ndim = windows.origin.shape[1]
    shapes = stacked([array.chunks for array in arrays], ndim)
    pieces = regions
    for axis in range(ndim):
        pieces = _cut(pieces, axis, shapes[pieces.array, axis], aligned=True)
    pieces, chunk, located = _locate(arrays, pieces, shapes, cache)
    chunks = located.chunks
    kind = chunks.kind[chunk]

    absent = pieces[kind == Kind.ABSENT]
    values = np.array([array.fill_value for array in arrays])[absent.array]
    unwritten = Fills(values, absent.target, absent.extent * absent.repeat, absent.stride)

    by_chunk = Pieces(**vars(pieces), chunk=chunk)
    stored = by_chunk[(kind != Kind.ABSENT) & (kind != Kind.GENERAL)]
    spans, boxes = _spans(arrays, stored, chunks, shapes)
    return Plan(
        arrays=arrays,
        files=located.files,
        chunks=chunks,
        extents=located.extents,
        entries=located.entries,
        chunk_array=pieces.array[changes(chunk)],
        spans=spans,
        blocks=_blocks(spans, located),
        boxes=boxes,
        fills=Fills.join([padding, unwritten]),
        delegated=by_chunk[kind == Kind.GENERAL],
    )


def _cut(regions: R, axis: int, step: np.ndarray, *, aligned: bool) -> R:
    """Cut regions along an axis: at multiples of `step`, or every `step` from their own start."""
    low = regions.origin[:, axis]
    high = low + regions.extent[:, axis]
    base = low - low % step if aligned else low
    counts = -(-(high - base) // step)
    if (counts == 1).all():
        return regions
    rows, number = expand(counts)
    begin = base[rows] + number * step[rows]
    parts = regions[rows]
    parts.origin[:, axis] = np.maximum(begin, low[rows])
    parts.extent[:, axis] = np.minimum(begin + step[rows], high[rows]) - parts.origin[:, axis]
    parts.target += (parts.origin[:, axis] - low[rows]) * parts.stride[:, axis]
    return parts


def _locate(
    arrays: Sequence[Array], pieces: Regions, shapes: np.ndarray, cache: Cache | None
) -> tuple[Regions, np.ndarray, Located]:
    """Sort pieces by file and chunk, number the distinct chunks, and look each up once."""
    ndim = shapes.shape[1]
    grids = stacked([array.grid for array in arrays], ndim)
    file_index, inner = np.divmod(pieces.origin // shapes[pieces.array], grids[pieces.array])
    slot = (inner * c_strides(grids)[pieces.array]).sum(axis=1)
    order = np.lexsort((slot, *file_index.T[::-1], pieces.array))
    pieces, file_index, slot = pieces[order], file_index[order], slot[order]
    new_file = changes(pieces.array, *file_index.T)
    new_chunk = new_file | changes(slot)
    slots = slot[new_chunk].tolist()
    bounds = [*np.flatnonzero(new_file[new_chunk]).tolist(), len(slots)]
    owners = [arrays[i] for i in pieces.array[new_file].tolist()]
    wanted = [
        (array, tuple(index[ndim - array.ndim :]), slots[bounds[i] : bounds[i + 1]])
        for i, (array, index) in enumerate(zip(owners, file_index[new_file].tolist(), strict=True))
    ]
    return pieces, np.cumsum(new_chunk) - 1, locate(wanted, cache)


def _spans(
    arrays: Sequence[Array], pieces: Pieces, chunks: Chunks, shapes: np.ndarray
) -> tuple[Spans, Boxes]:
    itemsize = arrays[0].dtype.itemsize
    pieces, strides = _in_stored_order(arrays, pieces, shapes)
    strides *= itemsize
    for axis in range(shapes.shape[1]):
        stride, block = strides[pieces.array], chunks.block_nbytes[pieces.chunk]
        layer = ((pieces.extent - 1) * stride)[:, axis + 1 :].sum(axis=1) + itemsize
        gap = np.where(chunks.kind[pieces.chunk] == Kind.PLAIN, _PLAIN_GAP_BYTES, block)
        step = np.maximum(np.maximum(block, _BOX_BYTES) // stride[:, axis], 1)
        step[stride[:, axis] - layer >= gap] = 1
        pieces = _cut(pieces, axis, step, aligned=False)

    first = (pieces.origin * strides[pieces.array]).sum(axis=1)
    order = np.lexsort((first, pieces.chunk))
    pieces, first = pieces[order], first[order]
    stride, block = strides[pieces.array], chunks.block_nbytes[pieces.chunk]
    end = first + ((pieces.extent - 1) * stride).sum(axis=1) + itemsize
    low = first - first % block
    high = np.minimum(round_up(end, block), chunks.decoded_nbytes[pieces.chunk])
    span, heads, _ = merge(changes(pieces.chunk), low, high, gap=-1)
    span, heads, ends = merge(changes(span, (low - low[heads][span]) // _SPAN_BYTES), low, high, -1)
    boxes = Boxes(
        span=span,
        source=first - low[heads][span],
        source_stride=np.where(pieces.repeat > 1, 0, stride),
        extent=pieces.extent * pieces.repeat,
        target=pieces.target,
        stride=pieces.stride,
    )
    return Spans(pieces.chunk[heads], low[heads], ends - low[heads]), boxes


def _in_stored_order(
    arrays: Sequence[Array], pieces: Pieces, shapes: np.ndarray
) -> tuple[Pieces, np.ndarray]:
    """Make origins relative to the chunk, and list axes as the file does. Also gives strides."""
    ndim = shapes.shape[1]
    orders = np.tile(np.arange(ndim), (len(arrays), 1))
    for order, array in zip(orders, arrays, strict=True):
        if array.layout is not None and array.ndim > 1:
            order[-array.ndim :] = [axis + ndim - array.ndim for axis in array.layout.order]
    rows, axes = np.arange(len(pieces))[:, None], orders[pieces.array]
    permuted = dataclasses.replace(
        pieces,
        origin=(pieces.origin % shapes[pieces.array])[rows, axes],
        extent=pieces.extent[rows, axes],
        stride=pieces.stride[rows, axes],
        repeat=pieces.repeat[rows, axes],
    )
    return permuted, c_strides(np.take_along_axis(shapes, orders, axis=1))


def _blocks(spans: Spans, located: Located) -> Blocks:
    """One row per blosc block, and one for each span of any other kind."""
    chunks = located.chunks[spans.chunk]
    unit = np.where(chunks.kind == Kind.BLOCKS, chunks.block_nbytes, spans.nbytes)
    span, number = expand(-(-spans.nbytes // unit))
    start = number * unit[span]
    decoded = np.minimum(unit[span], spans.nbytes[span] - start)

    plain = chunks.kind == Kind.PLAIN
    header = BLOSC_HEADER.size * (chunks.blosc_word != 0)
    offset = (chunks.offset + plain * (header + spans.start))[span]
    nbytes = np.where(plain, spans.nbytes, chunks.nbytes - 4 * chunks.checksum)[span]
    blosc = (chunks.kind == Kind.BLOCKS)[span]
    rows = (chunks.first_block + spans.start // unit)[span] + number
    table = located.block_table[rows[blosc]]
    offset[blosc] += table[:, 0]
    nbytes[blosc] = table[:, 1]
    return Blocks(span, offset, nbytes, start, decoded)

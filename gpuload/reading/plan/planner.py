"""The planner: a batch of windows becomes tables that every executor can run.

Windows are cut at chunk borders, then into boxes so thin that no box skips a whole block. The
decoded bytes under a box are then one run of blocks, and runs that overlap join into a *span*.
Each span is fetched and decoded once, and each box is one strided copy out of its span.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuload.common.lazy import lazy_property
from gpuload.common.segments import Columns, changes, expand, round_up, starts
from gpuload.formats.array import Array
from gpuload.reading.cache import Cache, Entry
from gpuload.reading.files import Files
from gpuload.reading.native.jobs import Struct
from gpuload.reading.plan.described import Described
from gpuload.reading.plan.finding import Found
from gpuload.reading.plan.locate import Chunks, Kind, locate
from gpuload.reading.plan.pieces import Cut, Pieces, cut_windows
from gpuload.reading.plan.windows import Fills, Pad, Windows

# In uncompressed data, a shorter gap between rows costs less to read through than to skip.
_PLAIN_GAP_BYTES = 16 << 10
# Boxes are cut to this size so that one large window still keeps every thread busy.
_BOX_BYTES = 2 << 20
# A longer chain of overlapping boxes is cut to bound memory. The blocks at a cut decode twice.
_SPAN_BYTES = 16 << 20


@dataclass
class Spans(Columns):
    """Runs of decoded bytes, sorted by file, chunk and start."""

    chunk: np.ndarray
    start: np.ndarray  # in the decoded chunk
    nbytes: np.ndarray


@dataclass
class Boxes(Columns):
    """Strided copies from spans to the output, sorted by span. Axes are in stored order."""

    span: np.ndarray
    source: np.ndarray  # byte within the span
    source_stride: np.ndarray  # (n, ndim) in bytes
    extent: np.ndarray  # (n, ndim)
    target: np.ndarray  # element of the output
    stride: np.ndarray  # (n, ndim) in output elements


@dataclass
class Plan:
    """Everything that one read does. Executors never change it."""

    arrays: Sequence[Array]
    found: Found
    chunks: Chunks
    block_table: np.ndarray  # (n, 2) offset within the chunk, and size, of blosc blocks
    entries: dict[int, Entry]  # the chunks that go through a cache on the host
    spans: Spans
    boxes: Boxes
    fills: Fills
    delegated: Pieces  # what the arrays or that cache must supply

    @property
    def files(self) -> Files:
        return self.found.files

    @lazy_property
    def structs(self) -> dict[str, Struct]:
        """The tables that several of the core's jobs take."""
        return {"chunks": Struct.of("Chunks", self.chunks), "spans": Struct.of("Spans", self.spans)}

    def decoded_nbytes(self) -> int:
        """How much is decoded, or for uncompressed data read, to serve the windows."""
        nbytes, pieces = self.spans.nbytes.sum(), self.delegated
        if len(pieces):
            chunked = np.array([array.chunked for array in self.arrays])[pieces.array]
            hits = [chunk for chunk, entry in self.entries.items() if entry.hit]
            nbytes += self.chunks.decoded_nbytes[np.setdiff1d(pieces.chunk[chunked], hits)].sum()
            nbytes += pieces.extent[~chunked].prod(axis=1).sum() * self.arrays[0].dtype.itemsize
        return int(nbytes)

    def stored_nbytes(self) -> np.ndarray:
        """About how much each span takes in its file, if its chunk compresses evenly."""
        chunks = self.chunks
        ratio = chunks.nbytes / np.maximum(chunks.decoded_nbytes, 1)
        return self.spans.nbytes * ratio[self.spans.chunk]

    def only(self, box: int) -> "Plan":
        """The part of this plan that writes one box."""
        boxes = self.boxes[[box]]
        spans = self.spans[boxes.span]
        boxes.span[:] = 0
        return dataclasses.replace(
            self, spans=spans, boxes=boxes, fills=self.fills[:0], delegated=self.delegated[:0]
        )


def make_plan(
    arrays: Sequence[Array],
    windows: Windows,
    pad: Pad | list[Pad] = None,
    cache: Cache | None = None,
) -> Plan:
    """Plan a read of non-empty windows from arrays of one dtype."""
    return plan_pieces(cut_windows(arrays, windows, pad, sparing=bool(cache)), cache)


def plan_pieces(cut: Cut, cache: Cache | None = None, skipped: np.ndarray | None = None) -> Plan:
    """`skipped` marks the chunks whose pieces are left out."""
    arrays, pieces, fills = cut.arrays, cut.pieces, cut.padding
    chunks, block_table, entries = locate(
        arrays, cut.described, cut.chunk_array, cut.found, cache, skipped
    )
    if skipped is not None:
        pieces = pieces[~skipped[pieces.chunk]]
    kind = chunks.kind[pieces.chunk]
    absent, general = kind == Kind.ABSENT.value, kind == Kind.GENERAL.value
    delegated = pieces[:0]
    if (others := absent | general).any():
        delegated, unwritten, pieces = pieces[general], pieces[absent], pieces[~others]
        values = np.array([array.fill_value for array in arrays])[unwritten.array]
        extent = unwritten.extent * unwritten.repeat
        fills = Fills.join([fills, Fills(values, unwritten.target, extent, unwritten.stride)])
    itemsize = arrays[0].dtype.itemsize
    boxes = _thin(_in_chunks(pieces, cut.described), chunks, itemsize)
    spans, boxes = _join(boxes, chunks, itemsize)
    return Plan(arrays, cut.found, chunks, block_table, entries, spans, boxes, fills, delegated)


def _in_chunks(pieces: Pieces, described: Described) -> Boxes:
    """Pieces as boxes whose `span` is a whole chunk, with the axes in the chunk's own order."""
    origin = pieces.origin % described.chunk_shape.take(pieces.array, 0)
    columns = [origin, pieces.extent, pieces.stride, pieces.repeat]
    if (described.order != np.arange(origin.shape[1])).any():
        order = described.order.take(pieces.array, 0)
        columns = [np.take_along_axis(column, order, 1) for column in columns]
    origin, extent, stride, repeat = columns
    source_stride = described.byte_stride.take(pieces.array, 0)
    source = np.vecdot(origin, source_stride)
    source_stride *= repeat == 1
    return Boxes(pieces.chunk, source, source_stride, extent * repeat, pieces.target, stride)


def _thin(boxes: Boxes, chunks: Chunks, itemsize: int) -> Boxes:
    """Cut boxes along the axes on which they would skip a block, or grow too large."""
    block = chunks.block_nbytes[boxes.span]
    plain = chunks.kind[boxes.span] == Kind.PLAIN.value
    gap, limit = np.where(plain, _PLAIN_GAP_BYTES, block), np.maximum(block, _BOX_BYTES)
    stride, reach = boxes.source_stride, (boxes.extent - 1) * boxes.source_stride
    layer = reach[:, ::-1].cumsum(axis=1)[:, ::-1] - reach + itemsize  # under one step of an axis
    skips = stride - layer >= gap[:, None]
    too_thick = (skips | (reach + stride > limit[:, None])) & (reach > 0)
    rows = np.arange(len(boxes))
    for axis in too_thick.any(axis=0).nonzero()[0].tolist():
        step = np.where(skips[:, axis], 1, np.maximum(limit // np.maximum(stride[:, axis], 1), 1))
        step = np.where(too_thick[:, axis][rows], step[rows], boxes.extent[:, axis])
        parents, number = expand(-(-boxes.extent[:, axis] // step))
        boxes, rows, step = boxes[parents], rows[parents], step[parents]
        skip = number * step
        boxes.extent[:, axis] = np.minimum(boxes.extent[:, axis] - skip, step)
        boxes.source += skip * boxes.source_stride[:, axis]
        boxes.target += skip * boxes.stride[:, axis]
    return boxes


def _join(boxes: Boxes, chunks: Chunks, itemsize: int) -> tuple[Spans, Boxes]:
    """Widen each box to whole blocks, and make one span of those that overlap."""
    # With all chunks laid end to end, one sort and one running maximum serve them all.
    base = starts(chunks.decoded_nbytes * (chunks.kind != Kind.GENERAL.value))
    place = base[boxes.span] + boxes.source
    if (place[1:] < place[:-1]).any():
        boxes = boxes[place.argsort(kind="stable")]
    chunk, first = boxes.span, boxes.source
    block, shift = chunks.block_nbytes[chunk], base[chunk]
    end = first + np.vecdot(boxes.extent - 1, boxes.source_stride) + itemsize
    low = first - first % block
    high = np.minimum(round_up(end, block), chunks.decoded_nbytes[chunk])
    opens = np.ones(len(boxes), bool)
    opens[1:] = (low + shift)[1:] >= np.maximum.accumulate(high + shift)[:-1]
    span, heads = opens.cumsum() - 1, opens.nonzero()[0]
    if ((ahead := low - low[heads][span]) >= _SPAN_BYTES).any():
        opens = changes(span, ahead // _SPAN_BYTES)
        span, heads = opens.cumsum() - 1, opens.nonzero()[0]
    start = low[heads]
    spans = Spans(chunk[heads], start, np.maximum.reduceat(high, heads) - start)
    source = first - start[span]
    return spans, Boxes(span, source, boxes.source_stride, boxes.extent, boxes.target, boxes.stride)

"""The planner: a batch of windows becomes tables that every executor can run.

A rectangle has three forms on its way:

1. A *window* is a rectangle of one array.
2. A *piece* is the part of a window that lies in one chunk.
3. A *copy* is a piece, or a slice of one, in bytes. It is so thin that it skips no whole block.

The decoded bytes under a copy are therefore consecutive blocks. Copies whose blocks overlap use the
same *span*. Each span is fetched and decoded once, and each copy is one strided copy out of it.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuload.common.lazy import lazy_property
from gpuload.common.segments import Columns, changes, expand, round_up, starts
from gpuload.formats.array import Array
from gpuload.reading.cache import Cache, CachedChunk
from gpuload.reading.files import Files
from gpuload.reading.native.jobs import Struct
from gpuload.reading.plan.array_info import ArrayInfo
from gpuload.reading.plan.chunks import ChunkKind, Chunks, describe_chunks
from gpuload.reading.plan.locate import Locations
from gpuload.reading.plan.pieces import ChunkedWindows, Pieces, split_windows
from gpuload.reading.plan.windows import Fills, Pad, Windows

# In uncompressed data, a shorter gap between rows costs less to read through than to skip.
_PLAIN_GAP_BYTES = 16 << 10
# Copies are cut to this size so that one large window still keeps every thread busy.
_COPY_BYTES = 2 << 20
# A longer chain of overlapping copies is cut to bound memory. The blocks at a cut decode twice.
_SPAN_BYTES = 16 << 20


@dataclass
class Spans(Columns):
    """Runs of decoded bytes, sorted by file, chunk and start."""

    chunk: np.ndarray
    start: np.ndarray  # in the decoded chunk
    nbytes: np.ndarray


@dataclass
class Copies(Columns):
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
    locations: Locations
    chunks: Chunks
    block_table: np.ndarray  # (n, 2) offset within the chunk, and size, of blosc blocks
    cached: dict[int, CachedChunk]  # the chunks that go through a cache on the host
    spans: Spans
    copies: Copies
    fills: Fills
    delegated: Pieces  # what the arrays or that cache must supply

    @property
    def files(self) -> Files:
        return self.locations.files

    @lazy_property
    def structs(self) -> dict[str, Struct]:
        """The tables that several of the C core's jobs take."""
        return {"chunks": Struct.of("Chunks", self.chunks), "spans": Struct.of("Spans", self.spans)}

    def decoded_nbytes(self) -> int:
        """How much is decoded, or for uncompressed data read, to serve the windows."""
        nbytes = self.spans.nbytes.sum()
        pieces = self.delegated
        if len(pieces):
            chunked = np.array([array.chunked for array in self.arrays])[pieces.array]
            hits = [chunk for chunk, cached in self.cached.items() if cached.hit]
            nbytes += self.chunks.decoded_nbytes[np.setdiff1d(pieces.chunk[chunked], hits)].sum()
            nbytes += pieces.extent[~chunked].prod(axis=1).sum() * self.arrays[0].dtype.itemsize
        return int(nbytes)

    def stored_nbytes(self) -> np.ndarray:
        """About how much each span takes in its file, if its chunk compresses evenly."""
        chunks = self.chunks
        ratio = chunks.nbytes / np.maximum(chunks.decoded_nbytes, 1)
        return self.spans.nbytes * ratio[self.spans.chunk]

    def only(self, copy: int) -> "Plan":
        """The part of this plan that writes one copy."""
        copies = self.copies[[copy]]
        spans = self.spans[copies.span]
        copies.span[:] = 0
        return dataclasses.replace(
            self, spans=spans, copies=copies, fills=self.fills[:0], delegated=self.delegated[:0]
        )


def make_plan(
    arrays: Sequence[Array],
    windows: Windows,
    pad: Pad | list[Pad] = None,
    cache: Cache | None = None,
) -> Plan:
    """Plan a read of non-empty windows from arrays of one dtype."""
    return plan_pieces(split_windows(arrays, windows, pad, sparing=bool(cache)), cache)


def plan_pieces(
    chunked: ChunkedWindows, cache: Cache | None = None, skipped: np.ndarray | None = None
) -> Plan:
    """`skipped` marks the chunks whose pieces are left out."""
    arrays, pieces = chunked.arrays, chunked.pieces
    chunks, block_table, cached = describe_chunks(chunked, cache, skipped)
    if skipped is not None:
        pieces = pieces[~skipped[pieces.chunk]]

    kind = chunks.kind[pieces.chunk]
    is_absent = kind == ChunkKind.ABSENT.value
    is_delegated = kind == ChunkKind.DELEGATED.value
    delegated = pieces[:0]
    fills = chunked.padding
    if (unplanned := is_absent | is_delegated).any():
        delegated = pieces[is_delegated]
        fills = Fills.join([fills, _fill_values(arrays, pieces[is_absent])])
        pieces = pieces[~unplanned]

    itemsize = arrays[0].dtype.itemsize
    copies = _thin(_in_chunks(pieces, chunked.info), chunks, itemsize)
    spans, copies = _join(copies, chunks, itemsize)
    return Plan(
        arrays, chunked.locations, chunks, block_table, cached, spans, copies, fills, delegated
    )


def _fill_values(arrays: Sequence[Array], pieces: Pieces) -> Fills:
    values = np.array([array.fill_value for array in arrays])[pieces.array]
    return Fills(values, pieces.target, pieces.extent * pieces.repeat, pieces.stride)


def _in_chunks(pieces: Pieces, info: ArrayInfo) -> Copies:
    """Pieces as copies whose `span` is a whole chunk, with the axes in the chunk's own order."""
    origin = pieces.origin % info.chunk_shape.take(pieces.array, 0)
    columns = [origin, pieces.extent, pieces.stride, pieces.repeat]
    if (info.order != np.arange(origin.shape[1])).any():
        order = info.order.take(pieces.array, 0)
        columns = [np.take_along_axis(column, order, 1) for column in columns]
    origin, extent, stride, repeat = columns
    source_stride = info.byte_stride.take(pieces.array, 0)
    source = np.vecdot(origin, source_stride)
    source_stride *= repeat == 1
    return Copies(pieces.chunk, source, source_stride, extent * repeat, pieces.target, stride)


def _thin(copies: Copies, chunks: Chunks, itemsize: int) -> Copies:
    """Cut copies along the axes on which they would skip a block, or grow too large."""
    block = chunks.block_nbytes[copies.span]
    plain = chunks.kind[copies.span] == ChunkKind.PLAIN.value
    gap = np.where(plain, _PLAIN_GAP_BYTES, block)
    limit = np.maximum(block, _COPY_BYTES)
    stride = copies.source_stride
    reach = (copies.extent - 1) * stride  # along each axis, from the first element to the last
    layer = reach[:, ::-1].cumsum(axis=1)[:, ::-1] - reach + itemsize  # under one step of an axis
    skips = stride - layer >= gap[:, None]
    too_thick = (skips | (reach + stride > limit[:, None])) & (reach > 0)

    rows = np.arange(len(copies))
    for axis in too_thick.any(axis=0).nonzero()[0].tolist():
        step = np.where(skips[:, axis], 1, np.maximum(limit // np.maximum(stride[:, axis], 1), 1))
        step = np.where(too_thick[:, axis][rows], step[rows], copies.extent[:, axis])
        parents, number = expand(-(-copies.extent[:, axis] // step))
        copies, rows, step = copies[parents], rows[parents], step[parents]
        skip = number * step
        copies.extent[:, axis] = np.minimum(copies.extent[:, axis] - skip, step)
        copies.source += skip * copies.source_stride[:, axis]
        copies.target += skip * copies.stride[:, axis]
    return copies


def _join(copies: Copies, chunks: Chunks, itemsize: int) -> tuple[Spans, Copies]:
    """Widen each copy to whole blocks, and make one span of those that overlap."""
    # With all chunks laid end to end, one sort and one running maximum serve them all.
    base = starts(chunks.decoded_nbytes * (chunks.kind != ChunkKind.DELEGATED.value))
    position = base[copies.span] + copies.source
    if (position[1:] < position[:-1]).any():
        copies = copies[position.argsort(kind="stable")]

    chunk = copies.span
    first = copies.source
    block = chunks.block_nbytes[chunk]
    shift = base[chunk]
    end = first + np.vecdot(copies.extent - 1, copies.source_stride) + itemsize
    low = first - first % block
    high = np.minimum(round_up(end, block), chunks.decoded_nbytes[chunk])
    is_first = np.ones(len(copies), bool)
    is_first[1:] = (low + shift)[1:] >= np.maximum.accumulate(high + shift)[:-1]
    span = is_first.cumsum() - 1
    if ((into_span := low - low[is_first][span]) >= _SPAN_BYTES).any():
        is_first = changes(span, into_span // _SPAN_BYTES)
        span = is_first.cumsum() - 1

    first_rows = is_first.nonzero()[0]
    start = low[first_rows]
    spans = Spans(chunk[first_rows], start, np.maximum.reduceat(high, first_rows) - start)
    source = first - start[span]
    return spans, Copies(
        span, source, copies.source_stride, copies.extent, copies.target, copies.stride
    )

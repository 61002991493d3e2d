"""The host executor in Python. It is the core's reference, words its errors, and stands in for it.

All arithmetic is done for the whole plan up front. What remains for a wave is a few calls that
release the GIL.
"""

import itertools
import operator
import threading
from typing import Any

import numpy as np

from gpuload.common.segments import as_tuples, changes, expand, starts
from gpuload.formats.codecs import decoders
from gpuload.formats.codecs import headers as framing
from gpuload.formats.codecs.layout import Codec
from gpuload.reading.host import bitshuffle
from gpuload.reading.host.buffers import SCRATCH
from gpuload.reading.plan.locate import Chunks, Kind
from gpuload.reading.plan.planner import Boxes, Plan
from gpuload.reading.plan.schedule import even_waves, make_schedule
from gpuload.runtime import threads
from gpuload.runtime.cores import thread_count
from gpuload.storage.files import blocks_from_disk, damaged

# A small wave stays near the processor's cache. A large one hides its fixed cost, which holds the
# GIL, and so matters more with more threads.
_WAVE_BYTES, _WAVE_BYTES_PER_THREAD = (256 << 10, 6 << 20), 768 << 10
_ZSTD_BLOCK_BYTES = 128 << 10  # stopping early saves nothing within one
_BLOSC = -1
_DECODERS = decoders.STREAM_DECODERS | {_BLOSC: decoders.blosc_frame}
_HEADER_WORDS = framing.BLOSC_HEADER.size // 4


def execute(plan: Plan, out: np.ndarray) -> None:
    """Run a plan's spans and fills into `out`, a flat array of the plan's dtype."""
    if len(plan.spans):
        waves = _Waves(plan, out)
        threads.run_all(waves.run, len(waves.schedule))
    size = out.itemsize
    for value, target, extent, stride in zip(*vars(plan.fills).values(), strict=True):
        np.ndarray(tuple(extent), out.dtype, out, target * size, tuple(stride * size))[...] = value


def _stacked(boxes: Boxes) -> Boxes:
    """Join equal boxes at even steps, such as the planes of a window, along one more axis."""
    boxes = boxes[np.lexsort((boxes.target, boxes.span))]
    kind = np.column_stack([boxes.span, boxes.extent, boxes.source_stride, boxes.stride])
    steps = np.diff([boxes.source, boxes.target], append=0)  # to the next box
    linked = (kind[1:] == kind[:-1]).all(axis=1)
    linked[1:] &= ~linked[:-1] | (steps[:, 1:-1] == steps[:, :-2]).all(axis=0)
    heads = np.flatnonzero(np.append(True, ~linked))
    counts, first = np.diff(heads, append=len(boxes)), boxes[heads]
    steps = steps[:, heads] * (counts > 1)
    first.extent = np.column_stack([counts, first.extent])
    first.source_stride = np.column_stack([steps[0], first.source_stride])
    first.stride = np.column_stack([steps[1], first.stride])
    return first


class _Waves:
    """A plan as lists of Python numbers. A thread's scratch is [headers | fetched | decoded].

    Each run is copied out as soon as it is decoded, while it is still in the processor's cache.
    """

    def __init__(self, plan: Plan, out: np.ndarray) -> None:
        self.plan, self.out = plan, out
        spans, boxes, count = plan.spans, plan.boxes, thread_count()
        share = min(spans.nbytes.sum() // (4 * count), count * _WAVE_BYTES_PER_THREAD)
        span_bounds = even_waves(plan, np.clip(share, *_WAVE_BYTES))
        self.schedule = schedule = make_schedule(plan, span_bounds)
        self.ranges, self.range_bounds = schedule.ranges.rows(), schedule.range_bounds().tolist()
        self.announced = False
        self.scratch: dict[int, np.ndarray] = {}  # by thread

        checked = np.flatnonzero(plan.chunks.checksum[spans.chunk] * changes(spans.chunk))
        places = schedule.chunk_position[checked], plan.chunks.nbytes[spans.chunk[checked]]
        self.checks = np.column_stack([spans.chunk[checked], *places]).tolist()
        self.check_bounds = checked.searchsorted(span_bounds).tolist()

        # A run is the spans of one chunk whose blocks decode end to end.
        opens_run = changes(schedule.span_wave, spans.chunk)
        ends_short = spans.nbytes % plan.chunks.block_nbytes[spans.chunk] != 0
        opens_run[1:] |= ends_short[:-1]
        heads, span_run = np.flatnonzero(opens_run), np.cumsum(opens_run) - 1
        chunk, wave = spans.chunk[heads], schedule.span_wave[heads]
        chunks = plan.chunks[chunk]
        plain = chunks.kind == Kind.PLAIN
        block_bounds = schedule.block_bounds[np.append(heads, len(spans))]
        decoded = np.add.reduceat(spans.nbytes, heads) * ~plain
        begin, end = self._frame(chunks, wave, block_bounds, decoded)

        in_run = starts(spans.nbytes) - starts(spans.nbytes)[heads][span_run]
        in_fetched = schedule.block_position[schedule.block_bounds[:-1]]
        source = np.where(plain[span_run], in_fetched, in_run)[boxes.span] + boxes.source
        box_run = span_run[boxes.span]
        cuts, source, source_stride = bitshuffle.plan_cuts(
            plan, schedule, chunks, block_bounds, decoded, box_run, source
        )
        reach = source + ((boxes.extent - 1) * source_stride).sum(axis=1) + out.itemsize
        needed = np.maximum.reduceat(reach, np.flatnonzero(changes(box_run)))
        placed = Boxes(box_run, source, source_stride, boxes.extent, boxes.target, boxes.stride)
        copies = _stacked(placed)
        used = (copies.extent > 1).any(axis=0)
        reads = (copies.extent[:, used], copies.source, copies.source_stride[:, used])
        writes = (copies.target * out.itemsize, copies.stride[:, used] * out.itemsize)
        rows = list(zip(*map(as_tuples, (*reads, *writes)), strict=True))
        bounds = copies.span.searchsorted(np.arange(len(heads) + 1)).tolist()
        dtypes = [array.layout and array.layout.stored_dtype for array in plan.arrays]
        codec = np.where(chunks.kind == Kind.BLOCKS, _BLOSC, chunks.codec)
        needed *= (codec == Codec.ZSTD) & (needed <= decoded - _ZSTD_BLOCK_BYTES)
        self.runs = list(
            zip(
                *[column.tolist() for column in (chunk, codec, begin, end, decoded, needed)],
                cuts,
                [dtypes[i] for i in chunks.array.tolist()],
                [tuple(rows[low:high]) for low, high in itertools.pairwise(bounds)],
                strict=True,
            )
        )
        run_bounds = wave.searchsorted(np.arange(len(schedule) + 1))
        self.run_bounds = run_bounds.tolist()
        room = np.where(list(map(bool, cuts)), bitshuffle.scratch_nbytes(decoded), decoded)
        self.room = np.maximum.reduceat(room, run_bounds[:-1]).tolist()

    def _frame(
        self, chunks: Chunks, wave: np.ndarray, block_bounds: np.ndarray, decoded: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Where each run's encoded bytes begin and end, counted from the fetch buffer.

        Blosc gets a new, small frame of just the wanted blocks. A frame's offsets may point
        anywhere after its header, so a header placed in front of the fetch buffer makes a frame of
        the blocks where they lie, with no copy.
        """
        position, first, count = (
            self.schedule.block_position,
            block_bounds[:-1],
            np.diff(block_bounds),
        )
        end = np.maximum.reduceat(position + self.schedule.block_nbytes, first)
        blosc = chunks.kind == Kind.BLOCKS
        words = (_HEADER_WORDS + count) * blosc
        at, waves = starts(words), np.arange(len(self.schedule) + 1)
        word_bounds = np.append(at, words.sum())[wave.searchsorted(waves)]
        lead = 4 * (word_bounds[wave + 1] - at)  # from a header to the fetch buffer
        headers = np.empty(word_bounds[-1], "<u4")
        # Blosc never splits a short last block, and refuses a frame that is shorter than a block.
        word = chunks.blosc_word | (decoded < chunks.block_nbytes) * (framing.UNSPLIT << 16)
        fields = (word, decoded, np.minimum(decoded, chunks.block_nbytes), lead + end)
        for i, field in enumerate(fields):
            headers[at[blosc] + i] = field[blosc]
        run, number = expand(count * blosc)
        headers[at[run] + _HEADER_WORDS + number] = lead[run] + position[first[run] + number]
        self.headers, self.header_bounds = headers.view(np.uint8), (4 * word_bounds).tolist()
        return np.where(blosc, -lead, position[first]), end

    def _read_ahead(self, wave: int) -> None:
        """A thread has one request in flight, where a disk can serve dozens."""
        if not self.announced:
            self.announced = True
            rows = self.ranges[self.range_bounds[wave + 1] :]
            for file, group in itertools.groupby(rows, operator.itemgetter(0)):
                self.plan.files[file].announce(group)

    def run(self, wave: int) -> None:
        schedule, out, thread = self.schedule, self.out, threading.get_ident()
        here = slice(wave, wave + 2)
        headers = self.headers[slice(*self.header_bounds[here])]
        base = len(headers)
        last = base + int(schedule.fetched_nbytes[wave])
        middle = last + -last % 64
        scratch = self.scratch.get(thread)
        if scratch is None or len(scratch) < middle + self.room[wave]:
            nbytes = max(middle + self.room[wave], _WAVE_BYTES[1])
            scratch = self.scratch[thread] = SCRATCH.take(nbytes)
        scratch[:base] = headers
        fetched, room = scratch[base:last], scratch[middle:]
        from_disk = blocks_from_disk()
        self.plan.files.read_rows(self.ranges[slice(*self.range_bounds[here])], fetched.data)
        if blocks_from_disk() > from_disk:
            self._read_ahead(wave)
        try:
            for chunk, position, nbytes in self.checks[slice(*self.check_bounds[here])]:  # noqa: B007
                framing.check_crc32c(fetched[position : position + nbytes])
            for run in self.runs[slice(*self.run_bounds[here])]:
                chunk, codec, begin, end, nbytes, needed, cut, dtype, boxes = run
                data: Any = fetched
                source = scratch[base + begin : base + end]
                if cut:
                    data = bitshuffle.decode(cut, source, fetched, room)
                elif needed:
                    data = decoders.zstd_start(source, room[:nbytes], needed)
                elif nbytes:
                    data = _DECODERS[codec](source, room[:nbytes])
                for extent, first, source_stride, target, stride in boxes:
                    box = np.ndarray(extent, dtype, data, first, source_stride)
                    np.ndarray(extent, out.dtype, out, target, stride)[...] = box
        except decoders.FAULTS as fault:
            raise damaged(self.plan.found.name(chunk), fault) from None

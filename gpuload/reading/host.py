"""The host executor: threads fetch, decode and copy, one wave at a time.

All arithmetic is done for the whole plan up front. What remains for a wave is a few calls that
release the GIL, so that the speed keeps growing with the number of cores.
"""

import itertools
import operator
import threading
from typing import Any

import numpy as np

from gpuload import threads
from gpuload.cores import thread_count
from gpuload.formats import decoders, framing
from gpuload.formats.layout import Codec
from gpuload.formats.storage.files import blocks_from_disk, damaged
from gpuload.reading import columns, delegated
from gpuload.reading.buffers import SCRATCH
from gpuload.reading.locate import Chunks, Kind
from gpuload.reading.plan import Boxes, Plan
from gpuload.reading.schedule import Ranges, make_schedule, span_sizes
from gpuload.reading.tables import as_tuples, changes, expand, starts

# A small wave stays near the processor's cache. A large one hides its fixed cost, which holds the
# GIL, and so matters more with more threads.
_WAVE_BYTES, _WAVE_BYTES_PER_THREAD = (256 << 10, 8 << 20), 1 << 20
_ZSTD_BLOCK_BYTES = 128 << 10  # stopping early saves nothing within one
Row = tuple[int, ...]
_BLOSC = -1
_DECODERS = decoders.STREAM_DECODERS | {_BLOSC: decoders.blosc_frame}
_HEADER_WORDS = framing.BLOSC_HEADER.size // 4


def execute(plan: Plan, out: np.ndarray) -> None:
    """Run a plan into `out`, a flat array of the plan's dtype."""
    if len(plan.spans):
        waves = _Waves(plan, out)
        threads.run_all(waves.run, len(waves.schedule))
    if len(plan.delegated):
        delegated.execute(plan, out)
    for value, target, extent, stride in zip(*vars(plan.fills).values(), strict=True):
        box_view(out, target, extent, stride)[...] = value


def box_view(flat: np.ndarray, target: int, extent: np.ndarray, stride: np.ndarray) -> np.ndarray:
    """A box of a flat array. NumPy refuses one that leaves the array."""
    size = flat.itemsize
    return np.ndarray(tuple(extent), flat.dtype, flat, target * size, tuple(stride * size))


def range_rows(ranges: Ranges) -> list[Row]:
    """The form in which `fetch` takes ranges."""
    return as_tuples(np.column_stack([ranges.file, ranges.offset, ranges.position, ranges.nbytes]))


def fetch(plan: Plan, rows: list[Row], buffer: memoryview) -> None:
    """Read ranges into a wave's fetch buffer."""
    for file, group in itertools.groupby(rows, operator.itemgetter(0)):
        plan.files[file].read_ranges(group, buffer)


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
        cost = np.add(*span_sizes(plan))
        count = thread_count()
        budget = np.clip(
            min(cost.sum() // (4 * count), count * _WAVE_BYTES_PER_THREAD), *_WAVE_BYTES
        )
        self.schedule = schedule = make_schedule(plan, cost, budget)
        self.ranges = range_rows(schedule.ranges)
        checks = schedule.checks
        self.checks = np.column_stack([checks.chunk, checks.position, checks.nbytes]).tolist()
        self.announced = False
        self.scratch: dict[int, np.ndarray] = {}  # by thread

        heads = np.flatnonzero(schedule.opens_run)
        chunk, wave = plan.spans.chunk[heads], schedule.span_wave[heads]
        chunks, boxes = plan.chunks[chunk], plan.boxes
        block_bounds = np.append(plan.blocks.span.searchsorted(heads), len(plan.blocks))
        decoded = np.add.reduceat(plan.spans.nbytes, heads) * (chunks.kind != Kind.PLAIN)
        begin, end = self._frame(chunks, wave, block_bounds, decoded)

        box_run = (np.cumsum(schedule.opens_run) - 1)[boxes.span]
        run_position = schedule.span_position[heads] * (chunks.kind != Kind.PLAIN)
        source = schedule.span_position[boxes.span] + boxes.source - run_position[box_run]
        cuts, source, source_stride = columns.plan_cuts(
            plan, chunks, block_bounds, schedule.block_position, box_run, source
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
                [dtypes[i] for i in plan.chunk_array[chunk].tolist()],
                [tuple(rows[low:high]) for low, high in itertools.pairwise(bounds)],
                strict=True,
            )
        )
        run_bounds = wave.searchsorted(np.arange(len(schedule) + 1))
        self.run_bounds = run_bounds.tolist()
        room = np.where(list(map(bool, cuts)), columns.scratch_nbytes(decoded), decoded)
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
        end = np.maximum.reduceat(position + self.plan.blocks.nbytes, first)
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
            rows = self.ranges[self.schedule.range_bounds[wave + 1] :]
            for file, group in itertools.groupby(rows, operator.itemgetter(0)):
                self.plan.files[file].announce(group)

    def run(self, wave: int) -> None:
        schedule, out, thread = self.schedule, self.out, threading.get_ident()
        here = slice(wave, wave + 2)
        headers = self.headers[slice(*self.header_bounds[here])]
        base = len(headers)
        last = base + schedule.fetched_nbytes[wave]
        middle = last + -last % 64
        scratch = self.scratch.get(thread)
        if scratch is None or len(scratch) < middle + self.room[wave]:
            nbytes = max(middle + self.room[wave], _WAVE_BYTES[1])
            scratch = self.scratch[thread] = SCRATCH.take(nbytes)
        scratch[:base] = headers
        fetched, room = scratch[base:last], scratch[middle:]
        from_disk = blocks_from_disk()
        fetch(self.plan, self.ranges[slice(*schedule.range_bounds[here])], fetched.data)
        if blocks_from_disk() > from_disk:
            self._read_ahead(wave)
        try:
            for chunk, position, nbytes in self.checks[slice(*schedule.check_bounds[here])]:  # noqa: B007
                framing.check_crc32c(fetched[position : position + nbytes])
            for run in self.runs[slice(*self.run_bounds[here])]:
                chunk, codec, begin, end, nbytes, needed, cut, dtype, boxes = run
                data: Any = fetched
                source = scratch[base + begin : base + end]
                if cut:
                    data = columns.decode(cut, source, fetched, room)
                elif needed:
                    data = decoders.zstd_start(source, room[:nbytes], needed)
                elif nbytes:
                    data = _DECODERS[codec](source, room[:nbytes])
                for extent, first, source_stride, target, stride in boxes:
                    box = np.ndarray(extent, dtype, data, first, source_stride)
                    np.ndarray(extent, out.dtype, out, target, stride)[...] = box
        except decoders.FAULTS as fault:
            stored = self.plan.extents[chunk]
            raise damaged(stored.name if stored else "a chunk", fault) from None

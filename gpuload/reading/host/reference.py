"""The host executor in Python.

It is the reference for the C core, raises its errors, and stands in where it cannot be compiled.
All arithmetic is done for the whole plan up front. What remains for a wave is a few calls that
release the GIL.
"""

import itertools
import operator
import threading
from typing import Any

import numpy as np

from gpuload.common.segments import as_tuples, changes, expand, round_up, starts
from gpuload.formats.codecs import decoders, headers
from gpuload.formats.codecs.layout import Codec
from gpuload.reading.host import bitshuffle
from gpuload.reading.host.buffers import SCRATCH
from gpuload.reading.host.runs import Runs, join_spans, stack_copies
from gpuload.reading.plan.chunks import ChunkKind
from gpuload.reading.plan.planner import Copies, Plan
from gpuload.reading.plan.schedule import Schedule, even_waves, make_schedule
from gpuload.runtime import threads
from gpuload.runtime.cores import thread_count
from gpuload.storage.files import blocks_from_disk, damaged

# A small wave stays near the processor's cache. A large one hides its fixed cost, which holds the
# GIL, and so matters more with more threads.
_WAVE_BYTES, _WAVE_BYTES_PER_THREAD = (256 << 10, 6 << 20), 768 << 10
_ZSTD_BLOCK_BYTES = 128 << 10  # stopping early saves nothing within one
_BLOSC = -1
_DECODERS = decoders.STREAM_DECODERS | {_BLOSC: decoders.blosc_frame}
_HEADER_WORDS = headers.BLOSC_HEADER.size // 4


def execute(plan: Plan, out: np.ndarray) -> None:
    """Run a plan's spans and fills into `out`, a flat array of the plan's dtype."""
    if len(plan.spans):
        waves = _Waves(plan, out)
        threads.run_all(waves.run, len(waves.schedule))
    size = out.itemsize
    for value, target, extent, stride in zip(*vars(plan.fills).values(), strict=True):
        np.ndarray(tuple(extent), out.dtype, out, target * size, tuple(stride * size))[...] = value


def _schedule(plan: Plan) -> Schedule:
    count = thread_count()
    wave_nbytes = min(plan.spans.nbytes.sum() // (4 * count), count * _WAVE_BYTES_PER_THREAD)
    return make_schedule(plan, even_waves(plan, np.clip(wave_nbytes, *_WAVE_BYTES)))


def _grouped(rows: list[Any], group: np.ndarray, count: int) -> list[list[Any]]:
    """`rows` as `count` lists, given each row's list. `group` ascends."""
    bounds = group.searchsorted(np.arange(count + 1)).tolist()
    return [rows[low:high] for low, high in itertools.pairwise(bounds)]


def _checksums(plan: Plan, schedule: Schedule) -> list[list[Any]]:
    """For each wave: the number, position and size of the chunks that end with a crc32c."""
    chunk = plan.spans.chunk
    span = np.flatnonzero(plan.chunks.checksum[chunk] * changes(chunk))
    columns = [chunk[span], schedule.chunk_position[span], plan.chunks.nbytes[chunk[span]]]
    return _grouped(np.column_stack(columns).tolist(), schedule.span_wave[span], len(schedule))


def _blosc_headers(
    schedule: Schedule, runs: Runs
) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """Each wave's headers, and where each run begins and ends, counted from the fetch buffer.

    Blosc gets a new, small frame of just the wanted blocks. A frame's offsets may point anywhere
    after its header, so a header placed in front of the fetch buffer makes a frame of the blocks
    where they lie, with no copy.
    """
    chunks, position = runs.chunks, schedule.block_position
    end = np.maximum.reduceat(position + schedule.block_stored_nbytes, runs.first_block)
    blosc = chunks.kind == ChunkKind.BLOCKS
    word_count = (_HEADER_WORDS + runs.block_count) * blosc
    first_word = starts(word_count)
    run_bounds = runs.wave.searchsorted(np.arange(len(schedule) + 1))
    word_bounds = np.append(first_word, word_count.sum())[run_bounds]
    lead = 4 * (word_bounds[runs.wave + 1] - first_word)  # from a header to the fetch buffer

    # Blosc never splits a short last block, and refuses a frame that is shorter than a block.
    short = runs.decoded_nbytes < chunks.block_nbytes
    fields = (
        chunks.header_start | short * (headers.UNSPLIT << 16),
        runs.decoded_nbytes,
        np.minimum(runs.decoded_nbytes, chunks.block_nbytes),
        lead + end,
    )
    words = np.empty(word_bounds[-1], "<u4")
    for word, field in enumerate(fields):
        words[first_word[blosc] + word] = field[blosc]
    run, number = expand(runs.block_count * blosc)
    block_offset = lead[run] + position[runs.first_block[run] + number]
    words[first_word[run] + _HEADER_WORDS + number] = block_offset

    by_wave = np.split(words.view(np.uint8), 4 * word_bounds[1:-1])
    return by_wave, np.where(blosc, -lead, position[runs.first_block]), end


def _needed_nbytes(runs: Runs, copies: Copies, itemsize: int) -> np.ndarray:
    """For each run: after how many bytes zstd may stop, or 0 if stopping saves nothing."""
    end = copies.source + np.vecdot(copies.extent - 1, copies.source_stride) + itemsize
    needed = np.maximum.reduceat(end, np.flatnonzero(changes(copies.span)))
    bare_zstd = (runs.chunks.kind != ChunkKind.BLOCKS) & (runs.chunks.codec == Codec.ZSTD)
    return needed * (bare_zstd & (needed <= runs.decoded_nbytes - _ZSTD_BLOCK_BYTES))


def _views(copies: Copies, itemsize: int, run_count: int) -> list[list[Any]]:
    """For each run: the shape, offsets and strides of its copies, as `np.ndarray` takes them."""
    copies = stack_copies(copies)
    used = (copies.extent > 1).any(axis=0)
    columns = (
        copies.extent[:, used],
        copies.source,
        copies.source_stride[:, used],
        copies.target * itemsize,
        copies.stride[:, used] * itemsize,
    )
    return _grouped(list(zip(*map(as_tuples, columns), strict=True)), copies.span, run_count)


class _Waves:
    """A plan as lists of Python numbers. A thread's scratch is [headers | fetched | decoded].

    Each run is copied out as soon as it is decoded, while it is still in the processor's cache.
    """

    def __init__(self, plan: Plan, out: np.ndarray) -> None:
        self.plan = plan
        self.out = out
        self.schedule = schedule = _schedule(plan)
        self.ranges = schedule.ranges.rows()
        self.range_bounds = schedule.range_bounds().tolist()
        self.checksums = _checksums(plan, schedule)
        self.announced = False
        self.scratch: dict[int, np.ndarray] = {}  # by thread

        runs, copies = join_spans(plan, schedule)
        self.headers, begin, end = _blosc_headers(schedule, runs)
        crops, copies = bitshuffle.plan_crops(plan, schedule, runs, copies)
        codec = np.where(runs.chunks.kind == ChunkKind.BLOCKS, _BLOSC, runs.chunks.codec)
        needed = _needed_nbytes(runs, copies, out.itemsize)
        dtypes = [array.layout and array.layout.stored_dtype for array in plan.arrays]
        rows = zip(
            *map(as_tuples, (runs.chunk, codec, begin, end, runs.decoded_nbytes, needed)),
            crops,
            [dtypes[i] for i in runs.chunks.array.tolist()],
            _views(copies, out.itemsize, len(crops)),
            strict=True,
        )
        self.runs = _grouped(list(rows), runs.wave, len(schedule))

        cropping_nbytes = bitshuffle.scratch_nbytes(runs.decoded_nbytes)
        nbytes = np.where(list(map(bool, crops)), cropping_nbytes, runs.decoded_nbytes)
        self.work_nbytes = np.maximum.reduceat(nbytes, np.flatnonzero(changes(runs.wave))).tolist()

    def _read_ahead(self, wave: int) -> None:
        """A thread has one request in flight, where a disk can serve dozens."""
        if not self.announced:
            self.announced = True
            rows = self.ranges[self.range_bounds[wave + 1] :]
            for file, group in itertools.groupby(rows, operator.itemgetter(0)):
                self.plan.files[file].announce(group)

    def _scratch(self, nbytes: int) -> np.ndarray:
        thread = threading.get_ident()
        if thread not in self.scratch or len(self.scratch[thread]) < nbytes:
            self.scratch[thread] = SCRATCH.take(max(nbytes, _WAVE_BYTES[1]))
        return self.scratch[thread]

    def _fetch(self, wave: int, buffer: np.ndarray) -> None:
        before = blocks_from_disk()
        rows = self.ranges[self.range_bounds[wave] : self.range_bounds[wave + 1]]
        self.plan.files.read_rows(rows, buffer.data)
        if blocks_from_disk() > before:
            self._read_ahead(wave)

    def run(self, wave: int) -> None:
        out = self.out
        base = len(self.headers[wave])
        fetched_end = base + int(self.schedule.fetched_nbytes[wave])
        work_start = round_up(fetched_end, 64)
        scratch = self._scratch(work_start + self.work_nbytes[wave])
        scratch[:base] = self.headers[wave]
        fetched, work = scratch[base:fetched_end], scratch[work_start:]
        self._fetch(wave, fetched)
        try:
            for chunk, position, nbytes in self.checksums[wave]:  # noqa: B007
                headers.check_crc32c(fetched[position : position + nbytes])
            for run in self.runs[wave]:
                chunk, codec, begin, end, nbytes, needed, crop, dtype, views = run
                data: Any = fetched
                encoded = scratch[base + begin : base + end]
                if crop:
                    data = bitshuffle.decode(crop, encoded, fetched, work)
                elif needed:
                    data = decoders.zstd_start(encoded, work[:nbytes], needed)
                elif nbytes:
                    data = _DECODERS[codec](encoded, work[:nbytes])
                for extent, source, source_stride, target, stride in views:
                    values = np.ndarray(extent, dtype, data, source, source_stride)
                    np.ndarray(extent, out.dtype, out, target, stride)[...] = values
        except decoders.FAULTS as fault:
            raise damaged(self.plan.locations.name(chunk), fault) from None

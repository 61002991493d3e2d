"""The host executor: threads fetch, decode and copy, one wave at a time.

All arithmetic is done for the whole plan up front. What remains for a wave is a few calls that
release the GIL, so that the speed keeps growing with the number of cores.
"""

import itertools
import operator

import numpy as np

from gpuload import threads
from gpuload.cores import thread_count
from gpuload.formats import decoders, framing
from gpuload.formats.storage.files import damaged
from gpuload.reading import delegated
from gpuload.reading.buffers import SCRATCH
from gpuload.reading.locate import Kind
from gpuload.reading.plan import Plan
from gpuload.reading.schedule import Ranges, Schedule, make_schedule, span_sizes
from gpuload.reading.tables import expand, starts

# Large enough to hide a task's fixed cost, small enough to stay in a core's share of the cache.
_WAVE_BYTES = (256 << 10, 4 << 20)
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


def range_rows(ranges: Ranges) -> list[list[int]]:
    """The form in which `fetch` takes ranges."""
    return np.column_stack([ranges.file, ranges.offset, ranges.position, ranges.nbytes]).tolist()


def fetch(plan: Plan, rows: list[list[int]], buffer: memoryview) -> None:
    """Read ranges into a wave's fetch buffer."""
    for file, group in itertools.groupby(rows, operator.itemgetter(0)):
        plan.files[file].read_ranges(group, buffer)


class _Waves:
    """A plan as lists of Python numbers. A wave's scratch is [headers | fetched | decoded]."""

    def __init__(self, plan: Plan, out: np.ndarray) -> None:
        self.plan, self.out = plan, out
        cost = np.add(*span_sizes(plan))
        budget = np.clip(cost.sum() // (4 * thread_count()), *_WAVE_BYTES)
        self.schedule = schedule = make_schedule(plan, cost, budget)
        self.ranges = range_rows(schedule.ranges)
        checks = schedule.checks
        self.checks = np.column_stack([checks.chunk, checks.position, checks.nbytes]).tolist()
        self._prepare_runs(plan, schedule)

        boxes = plan.boxes
        chunk = plan.spans.chunk[boxes.span]
        used = (boxes.extent > 1).any(axis=0)
        dtypes = [array.layout and array.layout.stored_dtype for array in plan.arrays]
        self.boxes = list(
            zip(
                boxes.extent[:, used].tolist(),
                [dtypes[i] for i in plan.chunk_array[chunk].tolist()],
                (plan.chunks.kind[chunk] == Kind.PLAIN).tolist(),
                (schedule.span_position[boxes.span] + boxes.source).tolist(),
                boxes.source_stride[:, used].tolist(),
                (boxes.target * out.itemsize).tolist(),
                (boxes.stride[:, used] * out.itemsize).tolist(),
                strict=True,
            )
        )

    def _prepare_runs(self, plan: Plan, schedule: Schedule) -> None:
        """One decoder call per run. Blosc gets a new, small frame of just the wanted blocks.

        A frame's offsets may point anywhere after its header, so a header placed in front of the
        fetch buffer makes a frame of the blocks where they lie, with no copy.
        """
        heads = np.flatnonzero(schedule.opens_run)
        first = plan.blocks.span.searchsorted(heads)
        count = np.diff(first, append=len(plan.blocks))
        chunk, wave = plan.spans.chunk[heads], schedule.span_wave[heads]
        chunks = plan.chunks[chunk]
        decoded = np.add.reduceat(plan.spans.nbytes, heads)
        end = np.maximum.reduceat(schedule.block_position + plan.blocks.nbytes, first)

        blosc = chunks.kind == Kind.BLOCKS
        words = (_HEADER_WORDS + count) * blosc
        at = starts(words)
        word_bounds = np.append(at, words.sum())[wave.searchsorted(np.arange(len(schedule) + 1))]
        lead = 4 * (word_bounds[wave + 1] - at)  # from a header to the fetch buffer
        headers = np.empty(word_bounds[-1], "<u4")
        # Blosc never splits a short last block, and refuses a frame that is shorter than a block.
        word = chunks.blosc_word | (decoded < chunks.block_nbytes) * (framing.UNSPLIT << 16)
        fields = (word, decoded, np.minimum(decoded, chunks.block_nbytes), lead + end)
        for i, field in enumerate(fields):
            headers[at[blosc] + i] = field[blosc]
        run, number = expand(count * blosc)
        position = schedule.block_position[first[run] + number]
        headers[at[run] + _HEADER_WORDS + number] = lead[run] + position
        self.headers, self.header_bounds = headers.view(np.uint8), (4 * word_bounds).tolist()

        begin = np.where(blosc, -lead, schedule.block_position[first])
        codec = np.where(blosc, -1, chunks.codec)
        table = np.column_stack([chunk, codec, begin, end, schedule.span_position[heads], decoded])
        wanted = chunks.kind != Kind.PLAIN
        self.runs = table[wanted].tolist()
        self.run_bounds = wave[wanted].searchsorted(np.arange(len(schedule) + 1)).tolist()

    def run(self, wave: int) -> None:
        schedule, out = self.schedule, self.out
        here = slice(wave, wave + 2)
        headers = self.headers[slice(*self.header_bounds[here])]
        base = len(headers)
        middle = base + schedule.fetched_nbytes[wave]
        middle += -middle % 64
        scratch = SCRATCH.take(max(middle + schedule.decoded_nbytes[wave], _WAVE_BYTES[1]))
        scratch[:base] = headers
        fetched, decoded = scratch[base:middle], scratch[middle:]
        fetch(self.plan, self.ranges[slice(*schedule.range_bounds[here])], fetched.data)
        try:
            for chunk, position, nbytes in self.checks[slice(*schedule.check_bounds[here])]:  # noqa: B007
                framing.check_crc32c(fetched[position : position + nbytes])
            for chunk, codec, begin, end, at, nbytes in self.runs[slice(*self.run_bounds[here])]:  # noqa: B007
                decode = decoders.STREAM_DECODERS.get(codec, decoders.blosc_frame)
                decode(scratch[base + begin : base + end], decoded[at : at + nbytes])
        except decoders.FAULTS as fault:
            extent = self.plan.extents[chunk]
            raise damaged(extent.name if extent else "a chunk", fault) from None
        boxes = self.boxes[slice(*schedule.box_bounds[here])]
        for extent, dtype, plain, source, source_stride, target, stride in boxes:
            data = np.ndarray(extent, dtype, fetched if plain else decoded, source, source_stride)
            np.ndarray(extent, out.dtype, out, target, stride)[...] = data

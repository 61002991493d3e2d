"""Cut a plan into waves, and lay out each wave's fetch buffer.

A wave *fetches* byte ranges of files into one buffer, and decodes its spans from there. On the host
a wave is one thread's task; on a GPU it is one batch for the decoder.
"""

from dataclasses import dataclass

import numpy as np

from gpuload.common.segments import changes, expand, heads_of, round_up, starts
from gpuload.formats.codecs.headers import BLOSC_HEADER
from gpuload.reading.files import Ranges
from gpuload.reading.native import library
from gpuload.reading.native.jobs import Job, Struct
from gpuload.reading.plan.chunks import ChunkKind
from gpuload.reading.plan.planner import Plan
from gpuload.storage.remote import download_all

GAP_BYTES = 8 << 10  # ranges nearer than this become one


@dataclass
class Schedule:
    """Item i owns rows `bounds[i]` to `bounds[i + 1]`. Positions are in a wave's fetch buffer."""

    span_bounds: np.ndarray  # by wave
    span_wave: np.ndarray
    block_bounds: np.ndarray  # by span: one block for each of blosc's, or else just one
    block_position: np.ndarray
    block_stored_nbytes: np.ndarray
    chunk_position: np.ndarray  # by span, for a chunk with a checksum, which is fetched whole
    ranges: Ranges
    fetched_nbytes: np.ndarray  # by wave

    def __len__(self) -> int:
        return len(self.fetched_nbytes)

    def range_bounds(self) -> np.ndarray:
        return self.ranges.wave.searchsorted(np.arange(len(self) + 1))


def may_start_wave(plan: Plan) -> np.ndarray:
    """For each span. Those of a chunk with a checksum stay together, so it is verified once."""
    return changes(plan.spans.chunk) | (plan.chunks.checksum[plan.spans.chunk] == 0)


def even_waves(plan: Plan, nbytes: int) -> np.ndarray:
    """Span bounds for waves that each decode about `nbytes`."""
    spans = plan.spans
    cost = spans.nbytes + GAP_BYTES  # a range costs about as much as copying that many bytes
    if not plan.chunks.checksum.any():
        return heads_of(changes(starts(cost) // nbytes))
    whole = plan.chunks.checksum * plan.chunks.nbytes
    cost += whole[spans.chunk] * changes(spans.chunk)
    candidates = heads_of(may_start_wave(plan))
    return candidates[heads_of(changes(starts(cost)[candidates[:-1]] // nbytes))]


def make_schedule(
    plan: Plan, span_bounds: np.ndarray, alignment: int = 1, gap: int = GAP_BYTES
) -> Schedule:
    """Ranges start on multiples of `alignment`, a power of two, in the file and in the buffer."""
    spans, chunks = plan.spans, plan.chunks
    in_blocks = chunks.kind[spans.chunk] == ChunkKind.BLOCKS.value
    block_bounds = np.zeros(len(spans) + 1, np.int64)
    counts = np.where(in_blocks, -(-spans.nbytes // chunks.block_nbytes[spans.chunk]), 1)
    counts.cumsum(out=block_bounds[1:])
    waves = len(span_bounds) - 1
    position, nbytes, *range_columns = np.empty((7, block_bounds[-1]), np.int64)
    schedule = Schedule(
        span_bounds=span_bounds,
        span_wave=np.arange(waves).repeat(span_bounds[1:] - span_bounds[:-1]),
        block_bounds=block_bounds,
        block_position=position,
        block_stored_nbytes=nbytes,
        chunk_position=np.empty(len(spans), np.int64),
        ranges=Ranges(*range_columns),
        fetched_nbytes=np.zeros(waves, np.int64),
    )
    fill = _fill_in_c if library.load() else _fill_in_python
    fill(plan, schedule, alignment, gap)
    if alignment > 1:
        ranges = schedule.ranges
        ranges.nbytes = np.minimum(ranges.nbytes, plan.files.sizes[ranges.file] - ranges.offset)
    return schedule


def download(plan: Plan) -> None:
    """Bring all that is remote at once, so that the executors find it in memory."""
    wanted = []
    if len(plan.spans):
        ranges = make_schedule(plan, np.array([0, len(plan.spans)])).ranges
        wanted = [(plan.files[row[0]], row[1], row[3]) for row in ranges.rows()]
    hits = {chunk for chunk, cached in plan.cached.items() if cached.hit}
    extents = map(plan.locations.extent, set(plan.delegated.chunk.tolist()) - hits)
    download_all([*wanted, *[extent[:3] for extent in extents if extent]])


def _fill_in_c(plan: Plan, schedule: Schedule, alignment: int, gap: int) -> None:
    ranges = Struct.of("Ranges", schedule.ranges)
    arguments = Struct(
        "Schedule",
        **vars(schedule) | {"ranges": ranges},
        **plan.structs,
        block_table=plan.block_table,
        table_rows=len(plan.block_table),
        alignment=alignment,
        gap=gap,
    )
    if not Job("fill_schedule", arguments, 1, urgent=True).run():
        raise RuntimeError(f"the C core could not lay out a read of {plan.arrays[0].name}")
    schedule.ranges = schedule.ranges[: ranges["count"]]


def _fill_in_python(plan: Plan, schedule: Schedule, alignment: int, gap: int) -> None:
    """What the C core's `fill_schedule` does, with a row for every block."""
    # Where each block is stored.
    span, number = expand(np.diff(schedule.block_bounds))
    chunks, spans = plan.chunks[plan.spans.chunk[span]], plan.spans[span]
    plain, blosc = chunks.kind == ChunkKind.PLAIN, chunks.kind == ChunkKind.BLOCKS
    header = BLOSC_HEADER.size * (chunks.header_start != 0)
    offset = chunks.offset + plain * (header + spans.start)
    nbytes = np.where(plain, spans.nbytes, chunks.nbytes - 4 * chunks.checksum)
    entry = chunks.first_block + spans.start // chunks.block_nbytes + number
    table = plan.block_table[entry[blosc]]
    offset[blosc] += table[:, 0]
    nbytes[blosc] = table[:, 1]

    # Join near blocks into ranges. A chunk with a checksum is fetched whole.
    order = np.lexsort((offset, span))  # rows move only within their span
    whole = chunks.checksum != 0
    low = np.where(whole, chunks.offset, offset)[order]
    high = round_up(low + np.where(whole, chunks.nbytes, nbytes)[order], alignment)
    low -= low % alignment
    wave = schedule.span_wave[span]
    is_first = changes(wave, chunks.file)
    is_first[1:] |= (low[1:] < low[:-1]) | (low[1:] > high[:-1] + gap)
    first_rows = np.flatnonzero(is_first)
    sizes = np.maximum.reduceat(high, first_rows) - low[first_rows]
    first_ranges = np.flatnonzero(changes(wave[first_rows]))
    position = starts(sizes) - starts(sizes)[first_ranges][wave[first_rows]]

    # From offsets in the files to positions in the fetch buffer.
    shift = np.empty_like(offset)
    shift[order] = (position - low[first_rows])[is_first.cumsum() - 1]
    schedule.block_position = offset + shift
    schedule.block_stored_nbytes = nbytes
    schedule.chunk_position = (whole * (chunks.offset + shift))[schedule.block_bounds[:-1]]
    schedule.ranges = Ranges(
        wave[first_rows], chunks.file[first_rows], low[first_rows], sizes, position
    )
    schedule.fetched_nbytes = np.add.reduceat(sizes, first_ranges)

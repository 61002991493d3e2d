"""Cut a plan into waves, and lay out each wave's fetch buffer.

A wave *fetches* byte ranges of files into one buffer, and decodes its spans from there. On the host
a wave is one thread's task; on a GPU it is one batch for the decoder.
"""

from dataclasses import dataclass

import numpy as np

from gpuload.common.segments import changes, heads_of, starts
from gpuload.reading.files import Ranges
from gpuload.reading.native.jobs import Job, Struct
from gpuload.reading.plan.chunks import ChunkKind
from gpuload.reading.plan.planner import Plan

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
    _fill(plan, schedule, alignment, gap)
    if alignment > 1:
        ranges = schedule.ranges
        ranges.nbytes = np.minimum(ranges.nbytes, plan.files.sizes[ranges.file] - ranges.offset)
    return schedule


def _fill(plan: Plan, schedule: Schedule, alignment: int, gap: int) -> None:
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

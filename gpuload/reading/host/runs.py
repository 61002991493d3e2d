"""The Python executor's unit of work. A *run* is the spans of one chunk that one call decodes."""

from typing import NamedTuple

import numpy as np

from gpuload.common.segments import changes, starts
from gpuload.reading.plan.chunks import ChunkKind, Chunks
from gpuload.reading.plan.planner import Copies, Plan
from gpuload.reading.plan.schedule import Schedule


class Runs(NamedTuple):
    """A row for each run."""

    chunk: np.ndarray
    chunks: Chunks  # those rows of the plan's table
    wave: np.ndarray
    first_block: np.ndarray  # in the schedule
    block_count: np.ndarray
    decoded_nbytes: np.ndarray  # 0 if it is not compressed


def join_spans(plan: Plan, schedule: Schedule) -> tuple[Runs, Copies]:
    """The runs, and the plan's copies with a run in place of each span.

    A copy out of uncompressed data reads straight from the fetch buffer.
    """
    spans, copies = plan.spans, plan.copies
    is_first = changes(schedule.span_wave, spans.chunk)
    ends_short = spans.nbytes % plan.chunks.block_nbytes[spans.chunk] != 0
    is_first[1:] |= ends_short[:-1]  # blosc allows a short block only at the end
    first_span = np.flatnonzero(is_first)
    span_run = np.cumsum(is_first) - 1

    chunk = spans.chunk[first_span]
    chunks = plan.chunks[chunk]
    plain = chunks.kind == ChunkKind.PLAIN
    block_bounds = schedule.block_bounds[np.append(first_span, len(spans))]
    runs = Runs(
        chunk=chunk,
        chunks=chunks,
        wave=schedule.span_wave[first_span],
        first_block=block_bounds[:-1],
        block_count=np.diff(block_bounds),
        decoded_nbytes=np.add.reduceat(spans.nbytes, first_span) * ~plain,
    )

    in_run = starts(spans.nbytes) - starts(spans.nbytes)[first_span][span_run]
    in_fetched = schedule.block_position[schedule.block_bounds[:-1]]
    source = np.where(plain[span_run], in_fetched, in_run)[copies.span] + copies.source
    run = span_run[copies.span]
    return runs, Copies(
        run, source, copies.source_stride, copies.extent, copies.target, copies.stride
    )


def stack_copies(copies: Copies) -> Copies:
    """Join equal copies at even steps, such as the planes of a window, along one more axis."""
    copies = copies[np.lexsort((copies.target, copies.span))]
    form = np.column_stack([copies.span, copies.extent, copies.source_stride, copies.stride])
    steps = np.diff([copies.source, copies.target], append=0)  # to the next copy
    linked = (form[1:] == form[:-1]).all(axis=1)
    linked[1:] &= ~linked[:-1] | (steps[:, 1:-1] == steps[:, :-2]).all(axis=0)
    first_rows = np.flatnonzero(np.append(True, ~linked))
    counts = np.diff(first_rows, append=len(copies))
    source_step, target_step = steps[:, first_rows] * (counts > 1)
    stacked = copies[first_rows]
    stacked.extent = np.column_stack([counts, stacked.extent])
    stacked.source_stride = np.column_stack([source_step, stacked.source_stride])
    stacked.stride = np.column_stack([target_step, stacked.stride])
    return stacked

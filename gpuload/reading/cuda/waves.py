"""Cut a plan into as few waves as `device_memory` allows, since each has a fixed latency."""

from typing import NamedTuple

import numpy as np

from gpuload.common.segments import heads_of
from gpuload.formats.codecs.layout import Codec
from gpuload.reading.cuda import decode, nvcomp, tables
from gpuload.reading.cuda.engine import Engine
from gpuload.reading.cuda.fetch import SLACK_BYTES
from gpuload.reading.plan.planner import Plan
from gpuload.reading.plan.schedule import (
    MAX_GAP_BYTES,
    Schedule,
    make_schedule,
    may_start_wave,
)

# A chunk that cannot be divided may take this fraction of the budget: it is fetched twice over, and
# decoded once, with three times that as zstd's scratch.
CHUNK_FRACTION = 1 / 6
_FETCH_BUFFERS = 2  # one wave is uploaded while another decodes
_TABLE_ROW_BYTES = 256  # bounds what a bitstream or a copy takes in the kernels' tables


class Waves(NamedTuple):
    schedule: Schedule
    tables: list[tables.Wave]
    work_nbytes: list[int]  # what each takes while it decodes, beside its fetch buffer
    one_wave_nbytes: int  # the budget with which there would be just one


def plan_waves(engine: Engine, plan: Plan, budget: int, alignment: int) -> Waves:
    bitstreams = tables.bitstreams_of(plan)
    work = _work_nbytes(engine, plan, bitstreams)
    deflated = any(bool((bitstreams.codec == codec.value).any()) for codec in decode.DEFLATED)
    buffers = _FETCH_BUFFERS + deflated  # deflate's input is moved, to align it
    padding = SLACK_BYTES + alignment  # of a fetch buffer

    # The items are the runs of spans between the places where a wave may start.
    bounds = heads_of(may_start_wave(plan))
    item_work = np.add.reduceat(work, bounds[:-1])

    def attempt(fetched: np.ndarray) -> tuple[Schedule, np.ndarray]:
        chosen = _balanced(buffers * fetched + item_work, budget - buffers * padding)
        schedule = make_schedule(plan, bounds[chosen], alignment)
        return schedule, np.add.reduceat(item_work, chosen[:-1])

    # Only laying blocks out tells their sizes. A guess from their chunks' nearly always fits.
    schedule, works = attempt(np.add.reduceat(plan.stored_nbytes(), bounds[:-1]))
    if (buffers * (schedule.fetched_nbytes + padding) + works).max() > budget:
        # Joined to its neighbour, an item adds at most a gap to what it would fetch alone.
        fetched = _fetched_nbytes(plan, schedule, bounds) + MAX_GAP_BYTES + 2 * alignment
        schedule, works = attempt(fetched)
    one_wave = buffers * (schedule.fetched_nbytes.sum() + padding) + works.sum()
    works += deflated * schedule.fetched_nbytes
    wave_tables = tables.wave_tables(plan, schedule, bitstreams)
    return Waves(schedule, wave_tables, works.astype(np.int64).tolist(), int(one_wave))


def _fetched_nbytes(plan: Plan, schedule: Schedule, bounds: np.ndarray) -> np.ndarray:
    """What each run of spans covers in its wave's fetch buffer."""
    first_rows, position = schedule.block_bounds[bounds[:-1]], schedule.block_position
    low = np.minimum.reduceat(position, first_rows)
    high = np.maximum.reduceat(position + schedule.block_stored_nbytes, first_rows)
    chunk = plan.spans.chunk[bounds[:-1]]
    return np.where(plan.chunks.checksum[chunk], plan.chunks.nbytes[chunk], high - low)


def _work_nbytes(engine: Engine, plan: Plan, bitstreams: tables.Bitstreams) -> np.ndarray:
    """For each span: its decoded bytes, its rows in the tables, and its part of the scratch."""
    rows = bitstreams.counts + 2.0 * np.bincount(plan.copies.span)
    work = bitstreams.decoded_nbytes + tables.DECODED_ALIGNMENT + _TABLE_ROW_BYTES * rows
    for number in np.bincount(bitstreams.codec[bitstreams.counts > 0]).nonzero()[0].tolist():
        if number not in nvcomp.FAMILIES:
            raise RuntimeError("a blosc frame uses another codec than its array's metadata names")
        # nvCOMP's scratch is a fixed amount per bitstream, and a multiple of the decoded size.
        mine = bitstreams.codec == number
        counts, decoded = bitstreams.counts * mine, bitstreams.decoded_nbytes * mine
        count, total = int(counts.sum()), int(decoded.sum())
        each, whole = (
            engine.nvcomp.scratch_nbytes(Codec(number), *sizes, engine.gpu.handle())
            for sizes in ((1, 1, 1), (count, int((bitstreams.largest * mine).max()), total))
        )
        work += each * counts + max(whole - each * count, 0) / total * decoded
    return work


def _balanced(cost: np.ndarray, budget: int) -> list[int]:
    """Bounds of the fewest groups within `budget`, and equal ones. One item may exceed it."""
    running = np.append(0, cost.cumsum())

    def bounds(limit: float) -> list[int]:
        chosen = [0]
        while chosen[-1] < len(cost):
            furthest = int(running.searchsorted(running[chosen[-1]] + limit, "right")) - 1
            chosen.append(max(furthest, chosen[-1] + 1))
        return chosen

    if len(fewest := bounds(budget)) == 2:
        return fewest
    return bounds(min(budget, running[-1] / (len(fewest) - 1) + cost.max()))

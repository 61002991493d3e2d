"""Cut a plan into as few waves as `device_memory` allows, since each has a fixed latency."""

from typing import NamedTuple

import numpy as np

from gpuload.common.segments import heads_of
from gpuload.formats.codecs.layout import Codec
from gpuload.reading.cuda import decode, nvcomp, tables
from gpuload.reading.cuda.engine import Engine, NoRoom, Unfit
from gpuload.reading.cuda.workspace import Sizes, needed_nbytes
from gpuload.reading.files import Ranges
from gpuload.reading.plan.planner import Plan
from gpuload.reading.plan.schedule import make_schedule, may_start_wave

# A chunk that cannot be divided may take this fraction of the budget: it is fetched twice over, and
# decoded once, with three times that as zstd's scratch.
CHUNK_FRACTION = 1 / 6
_TABLE_ROW_BYTES = 256  # about what a bitstream or a copy takes in the kernels' tables
_MARGIN = 0.98  # of a second guess


class Wave(NamedTuple):
    ranges: Ranges
    tables: tables.WaveTables
    fetched_nbytes: int
    buffers: Sizes  # what it takes while it decodes
    needed_nbytes: int  # of the workspace


def plan_waves(engine: Engine, plan: Plan, budget: int, alignment: int, gap: int) -> list[Wave]:
    """Only laying a wave out tells its size. A first guess from its chunks' nearly always fits."""
    bitstreams = tables.bitstreams_of(plan)
    # The items are the runs of spans between the places where a wave may start.
    items = heads_of(may_start_wave(plan))
    guesses = np.add.reduceat(_guess_nbytes(engine, plan, bitstreams), items[:-1])
    limit = float(budget)
    while True:
        bounds = _balanced(guesses, limit)
        schedule = make_schedule(plan, items[bounds], alignment, gap)
        sizes = (schedule.fetched_nbytes + decode.SLACK_BYTES).tolist()
        range_bounds = schedule.range_bounds().tolist()
        waves = []
        for number, own in enumerate(tables.wave_tables(plan, schedule, bitstreams)):
            ranges = schedule.ranges[range_bounds[number] : range_bounds[number + 1]]
            buffers = decode.wave_buffers(engine, own, sizes[number])
            needed = needed_nbytes(sizes[number], buffers)
            waves.append(Wave(ranges, own, sizes[number], buffers, needed))
        largest, number = max((wave.needed_nbytes, n) for n, wave in enumerate(waves))
        if largest <= budget:
            return waves
        if len(own_guesses := guesses[bounds[number] : bounds[number + 1]]) == 1:
            check_room(largest, budget)
        limit = own_guesses.sum() * _MARGIN * budget / largest


def check_room(needed: int, budget: int) -> None:
    if needed > budget:
        enough = 1 << needed.bit_length()
        raise NoRoom(f"such a read needs up to device_memory={enough:_}, not {budget:_}")


def _guess_nbytes(engine: Engine, plan: Plan, bitstreams: tables.Bitstreams) -> np.ndarray:
    """For each span: its stored and decoded bytes, its rows in the tables, and its scratch."""
    rows = bitstreams.counts + 2.0 * np.bincount(plan.copies.span)
    stored = plan.stored_nbytes()
    guess = 2 * stored + bitstreams.decoded_nbytes + _TABLE_ROW_BYTES * rows
    for number in np.bincount(bitstreams.codec[bitstreams.counts > 0]).nonzero()[0].tolist():
        if number not in nvcomp.FAMILIES:
            raise Unfit("a blosc frame uses another codec than its array's metadata names")
        # nvCOMP's scratch is a fixed amount per bitstream, and a multiple of the decoded size.
        mine = bitstreams.codec == number
        counts, decoded = bitstreams.counts * mine, bitstreams.decoded_nbytes * mine
        count, total = int(counts.sum()), int(decoded.sum())
        each, whole = (
            engine.nvcomp.scratch_nbytes(Codec(number), *sizes, engine.gpu.handle())
            for sizes in ((1, 1, 1), (count, int((bitstreams.largest * mine).max()), total))
        )
        guess += each * counts + max(whole - each * count, 0) / total * decoded
        if number in decode.DEFLATED:  # its input is moved, to align it
            guess += stored * mine
    return guess


def _balanced(cost: np.ndarray, budget: float) -> list[int]:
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

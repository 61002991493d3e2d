"""The CUDA executor: while one wave decodes, the next is read and uploaded."""

import collections
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gpuload.device import Event
from gpuload.formats.layout import Codec
from gpuload.reading.cuda import decode, nvcomp, source, tables
from gpuload.reading.cuda.engine import Engine
from gpuload.reading.cuda.fetch import TRANSPORTS
from gpuload.reading.plan import Plan
from gpuload.reading.schedule import make_schedule, span_sizes
from gpuload.reading.tables import changes

_WAVES_IN_FLIGHT = 2
# Each of the two fetch buffers may take this share of the budget, and decoding takes the rest.
FETCH_SHARE = 1 / 6
_TABLE_ROW_BYTES = 256  # bounds what a stream or a box takes in the kernels' tables


class _Wave(NamedTuple):
    done: Event
    report: Tensor
    fetched: Tensor  # belongs to the copy stream, so it must outlive the decode stream's use


def execute(
    engine: Engine, route: str, plan: Plan, budget: int, shape: tuple[int, ...], out: Tensor | None
) -> Tensor:
    """Run a plan, and return once the result is complete and verified.

    Only the calling thread waits, and only for the engine's own streams, unless `out` is given:
    then work that the caller has queued on it comes first.
    """
    gpu = engine.gpu
    earlier = None if out is None else gpu.record()
    with gpu.use(engine.decode_stream):
        if out is None:
            out = gpu.empty(shape, plan.arrays[0].torch_dtype)
        else:
            gpu.wait(earlier)
        in_flight: collections.deque[_Wave] = collections.deque()
        try:
            if len(plan.fills):
                decode.fill(engine, plan.fills, out)
            if len(plan.spans):
                _run_waves(engine, route, plan, budget, out, in_flight)
        finally:
            gpu.block(gpu.record())
        for wave in in_flight:
            _inspect(wave.report)
    gpu.keep(out)
    return out


def _run_waves(
    engine: Engine,
    route: str,
    plan: Plan,
    budget: int,
    out: Tensor,
    in_flight: collections.deque[_Wave],
) -> None:
    gpu, transport = engine.gpu, TRANSPORTS[route]
    counts = tables.stream_counts(plan)
    cost = _costs(engine, plan, counts, transport.alignment)
    schedule = make_schedule(plan, cost, budget, transport.alignment)
    for wave in range(len(schedule)):
        if len(in_flight) == _WAVES_IN_FLIGHT:
            gpu.block(in_flight[0].done)
            _inspect(in_flight.popleft().report)
        ranges = schedule.ranges[slice(*schedule.range_bounds[wave : wave + 2])]
        fetched, ready = transport.fetch(engine, plan, ranges, schedule.fetched_nbytes[wave])
        with engine.launching:
            gpu.wait(ready)
            try:
                report = decode.decode_wave(engine, plan, schedule, counts, wave, fetched, out)
            except BaseException:
                gpu.keep(fetched)
                raise
            in_flight.append(_Wave(gpu.record(), report, fetched))
        del fetched


def _costs(engine: Engine, plan: Plan, counts: np.ndarray, alignment: int) -> np.ndarray:
    """The part of the budget that each span uses up."""
    fetched, decoded = span_sizes(plan, alignment)
    codec = plan.chunks.codec[plan.spans.chunk]
    streams = np.add.reduceat(counts, np.flatnonzero(changes(plan.blocks.span)))
    work = decoded + _TABLE_ROW_BYTES * (streams + np.bincount(plan.boxes.span) * 2.0)
    if np.isin(codec, decode.DEFLATED).any():
        work += fetched
    largest = int(plan.blocks.decoded_nbytes.max())
    for number in np.unique(codec[streams > 0]).tolist():
        if number not in nvcomp.FAMILIES:
            raise RuntimeError("a blosc frame uses another codec than its array's metadata names")
        # nvCOMP's scratch is a fixed amount per stream, and a multiple of the decoded size.
        mine = codec == number
        count, total = int(streams[mine].sum()), int(decoded[mine].sum())
        each, whole = (
            engine.nvcomp.scratch_nbytes(Codec(number), *sizes, engine.gpu.handle())
            for sizes in ((1, 1, 1), (count, min(largest, total), total))
        )
        work += mine * (each * streams + max(whole - each * count, 0) / total * decoded)
    return np.maximum(fetched / FETCH_SHARE, work / (1 - _WAVES_IN_FLIGHT * FETCH_SHARE))


def _inspect(report: Tensor) -> None:
    if fault := next(filter(None, report.tolist()), 0):
        names = {number: name for name, number in source.enum("Fault").items()}
        raise RuntimeError(f"the GPU decoder reported {names.get(fault, fault)}")

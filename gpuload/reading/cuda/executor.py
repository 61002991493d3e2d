"""The CUDA executor: while one wave decodes, the next is uploaded and a third is read.

Those waves may belong to different batches, which several threads run at once.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gpuload.reading.cuda import decode, source, tables
from gpuload.reading.cuda.arena import Lease
from gpuload.reading.cuda.engine import Engine
from gpuload.reading.cuda.fetch import SLACK_BYTES, Transport, transport_of
from gpuload.reading.cuda.memory import Claim, DeviceMemory
from gpuload.reading.cuda.waves import plan_waves
from gpuload.reading.plan.planner import Plan
from gpuload.reading.routing.speeds import Cost
from gpuload.runtime import turns
from gpuload.runtime.device import Event


class _Queued(NamedTuple):
    began: Event
    claim: Claim
    report: Tensor


class Execution:
    """One read. Leaving it waits until nothing of it runs, and frees its device memory.

    Only the calling thread waits, and only for the engine's own streams, unless `out` is given:
    then work that the caller has queued on it comes first.
    """

    def __init__(self, engine: Engine, memory: DeviceMemory) -> None:
        self.engine, self._gpu, self._memory = engine, engine.gpu, memory
        self._claims: list[Claim] = []
        self._last: Event = None
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "Execution":
        self._stack.enter_context(self._gpu.use(self.engine.decode_stream))
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            if self._last is not None:
                self._stack.callback(self._gpu.block, self._last)
            for claim in reversed(self._claims):
                self._stack.callback(self._memory.release, self._gpu, claim)

    @contextlib.contextmanager
    def launching(self, claim: Claim | None = None) -> Iterator[None]:
        """Queue work on the decode stream, with no other thread's in between."""
        with self.engine.launching:
            try:
                yield
            finally:
                self._last = self._gpu.record(timed=True)
                if claim is not None:
                    self._memory.queued(claim, self._last)

    def fetch(
        self, transport: Transport | None, nbytes: int, work_nbytes: int
    ) -> tuple[Claim, Event]:
        """Claim a wave's memory. Its `buffer` is filled once the event has passed."""
        gpu, alignment = self._gpu, transport.alignment if transport else 1
        nbytes += SLACK_BYTES + alignment
        self._claims.append(claim := self._memory.claim(gpu, nbytes, work_nbytes))
        with gpu.use(self.engine.copy_stream):
            buffer = gpu.empty((nbytes,), torch.uint8)
            claim.buffer = buffer[-buffer.data_ptr() % alignment :] if alignment > 1 else buffer
            if transport is not None:
                transport.fill(claim.buffer)
            return claim, gpu.record()


def execute(
    engine: Engine,
    route: str,
    plan: Plan,
    memory: DeviceMemory,
    shape: tuple[int, ...],
    out: Tensor | None,
    lease: Lease | None = None,
) -> tuple[Tensor, Cost]:
    """Run a plan, and return once the result is complete and verified.

    The chunks whose file is `lease.file` are copied from a cache on the GPU.
    """
    gpu = engine.gpu
    earlier = None if out is None else gpu.record()
    made: list[Tensor] = []
    queued: list[_Queued] = []
    cost = Cost()

    def output() -> Tensor:
        """It is made as late as can be, so that a batch may fetch before there is room for it."""
        if not made:
            turns.await_room()
            made.append(gpu.empty(shape, plan.arrays[0].torch_dtype) if out is None else out)
            with execution.launching():
                if earlier is not None:
                    gpu.wait(earlier)
                if len(plan.fills):
                    decode.run_copies(engine, tables.fill_table(plan.fills), None, made[0])
        return made[0]

    with Execution(engine, memory) as execution:
        if len(plan.spans):
            cost, queued = _run_waves(execution, route, plan, memory.budget, output, lease)
        result = output()
    for wave in queued:
        _inspect(wave.report)
    gpu.keep(result)
    gpu_seconds = sum(gpu.seconds_between(wave.began, wave.claim.done) for wave in queued)
    return result, cost._replace(gpu_seconds=gpu_seconds)


def _run_waves(
    execution: Execution,
    route: str,
    plan: Plan,
    budget: int,
    output: Callable[[], Tensor],
    lease: Lease | None,
) -> tuple[Cost, list[_Queued]]:
    engine, gpu = execution.engine, execution.engine.gpu
    transport_type = transport_of(engine, route, plan.arrays)
    waves = plan_waves(engine, plan, budget, transport_type.alignment)
    bounds = waves.schedule.range_bounds().tolist()
    fetched_nbytes = waves.schedule.fetched_nbytes.tolist()
    queued = []
    seconds = 0.0
    for number, wave in enumerate(waves.tables):
        ranges = waves.schedule.ranges[bounds[number] : bounds[number + 1]]
        cached = None
        if lease is not None:
            cached, ranges = ranges[ranges.file == lease.file], ranges[ranges.file != lease.file]
        transport = transport_type(engine, plan.files, ranges) if len(ranges) else None
        out = output()
        claim, ready = execution.fetch(transport, fetched_nbytes[number], waves.work_nbytes[number])
        seconds += transport.seconds if transport else 0.0
        del transport  # and its pinned memory
        with execution.launching(claim):
            assert claim.buffer is not None
            gpu.wait(ready)
            began = gpu.record(timed=True)
            if lease is not None and cached:
                decode.copy_ranges(engine, cached, lease.memory(), claim.buffer)
            queued.append(
                _Queued(began, claim, decode.decode_wave(engine, wave, claim.buffer, out))
            )
    return Cost(seconds, 0.0, len(queued), waves.one_wave_nbytes), queued


def _inspect(report: Tensor) -> None:
    if fault := next(filter(None, report.tolist()), 0):
        names = {number: name for name, number in source.enum("Fault").items()}
        raise RuntimeError(f"the GPU decoder reported {names.get(fault, fault)}")

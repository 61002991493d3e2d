"""The CUDA executor: while one wave decodes, the next is uploaded and a third is read.

Those waves may belong to different batches, which several threads run at once.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gpuload.reading.cuda import decode, gds, source, tables
from gpuload.reading.cuda.engine import Engine, Unfit
from gpuload.reading.cuda.waves import check_room, plan_waves
from gpuload.reading.cuda.workspace import PAGE_BYTES, Buffers, Claim, needed_nbytes
from gpuload.reading.files import Ranges
from gpuload.reading.plan.planner import Plan
from gpuload.reading.plan.schedule import GAP_BYTES
from gpuload.runtime import turns
from gpuload.runtime.device import Event

_Fill = Callable[[Claim, Tensor], None]  # fills a wave's fetch buffer, on the current stream


class Cost(NamedTuple):
    """What a read took of the GPU."""

    seconds: float = 0.0
    waves: int = 0
    one_wave_nbytes: int = 0  # the `device_memory` that would have made it one wave


class Execution:
    """One read, on the decode stream. Leaving it waits until nothing of it runs.

    Only the calling thread waits, and only for the engine's own streams, unless `earlier` is given:
    that event comes before all of the read's kernels.
    """

    def __init__(self, engine: Engine, budget: int, earlier: Event = None) -> None:
        self._engine, self._gpu, self._budget = engine, engine.gpu, budget
        self._earlier = earlier
        self._claims: list[Claim] = []
        self._began: list[Event] = []
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "Execution":
        self._stack.enter_context(self._gpu.use(self._engine.decode_stream))
        self._stack.callback(self._engine.workspace.release, self._claims)
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        with self._stack:
            if kind is not None:
                self._engine.drain()
            elif self._claims:
                self._gpu.block(self._claims[-1].done)

    def seconds(self) -> float:
        """The time of its kernels, once it has been left."""
        ends = [claim.done for claim in self._claims]
        return sum(map(self._gpu.seconds_between, self._began, ends))

    @contextlib.contextmanager
    def launching(
        self, buffers: Buffers, fetched_nbytes: int = 0, fill: _Fill | None = None
    ) -> Iterator[dict[str, Tensor]]:
        """Give a wave its buffers, and queue its work with no other thread's in between."""
        engine, gpu = self._engine, self._gpu
        self._claims.append(claim := engine.workspace.claim(fetched_nbytes, buffers, self._budget))
        parts: dict[str, Tensor] = {}
        with gpu.use(engine.copy_stream):  # which also allocated the workspace
            if fill is not None:
                fetched = {"fetched": (fetched_nbytes, torch.uint8)}
                parts = claim.parts(gpu, claim.fetched.start, fetched)
                fill(claim, parts["fetched"])
            ready = gpu.record()
        with engine.launching:
            gpu.wait(ready)
            if self._earlier is not None:
                gpu.wait(self._earlier)
            self._began.append(gpu.record(timed=True))
            parts |= claim.parts(gpu, claim.work.start, buffers)
            try:
                yield parts
            finally:
                parts.clear()  # the workspace may be replaced once this wave has ended
            engine.workspace.mark_queued(claim, gpu.record(timed=True))

    def copy(
        self, table: tables.CopyTable, values: Callable[[], Tensor | None], out: Tensor
    ) -> None:
        """Copy out of the uncompressed `values()`. With none, each row brings its own value."""
        buffers = decode.copy_buffers(table)
        check_room(needed_nbytes(0, buffers), self._budget)
        with self.launching(buffers) as parts:
            decode.run_copies(self._engine, table, parts, values(), out)


def execute(
    engine: Engine, route: str, plan: Plan, budget: int, shape: tuple[int, ...], out: Tensor | None
) -> tuple[Tensor, Cost]:
    """Run a plan, and return once the result is complete and verified."""
    gpu = engine.gpu
    is_direct = route == "gds" and not engine.gds_obstacle(plan.arrays)
    alignment = PAGE_BYTES if is_direct else 1
    gap = gds.GAP_BYTES if route == "gds" else GAP_BYTES
    result, reports = out, []

    def output() -> Tensor:
        """It is made as late as can be, so that a batch may fetch before there is room for it."""
        nonlocal result
        turns.await_room()
        if result is None:
            result = gpu.empty(shape, plan.arrays[0].torch_dtype)
        return result

    def fetch(ranges: Ranges) -> _Fill:
        """Do at once what needs no memory on the GPU. The two routes differ only here."""
        if is_direct:
            return lambda claim, _: engine.gds.read_to_gpu(plan.files, ranges, claim)
        pinned = gpu.pinned((int(ranges.position[-1] + ranges.nbytes[-1]),), torch.uint8)
        if route == "gds":
            engine.gds.read_to_host(plan.files, ranges, pinned.numpy())
        else:
            plan.files.fetch(ranges, pinned.numpy())
        return lambda _, fetched: gpu.copy(pinned, fetched[: len(pinned)])

    with Execution(engine, budget, None if out is None else gpu.record()) as execution:
        waves = plan_waves(engine, plan, budget, alignment, gap) if len(plan.spans) else []
        for wave in waves:
            fill, target = fetch(wave.ranges), output()
            with execution.launching(wave.buffers, wave.fetched_nbytes, fill) as parts:
                reports.append(decode.decode_wave(engine, wave.tables, parts, target))
        if len(plan.fills):
            execution.copy(tables.fill_table(plan.fills), lambda: None, output())
        result = output()
    for report in reports:
        _inspect(report)
    gpu.keep(result)
    return result, Cost(execution.seconds(), len(waves), sum([w.needed_nbytes for w in waves]))


def _inspect(report: Tensor) -> None:
    if fault := next(filter(None, report.tolist()), 0):
        names = {number: name for name, number in source.enum("Fault").items()}
        raise Unfit(f"the GPU decoder reported {names.get(fault, fault)}")

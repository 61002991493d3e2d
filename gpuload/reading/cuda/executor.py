"""The CUDA executor: while one wave decodes, the next is uploaded.

Several threads each run a batch, so a later batch is read from the disk meanwhile.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuload.common.segments import changes, heads_of, starts
from gpuload.reading.cuda import decode, gds, source, tables
from gpuload.reading.cuda.engine import Engine, Unfit
from gpuload.reading.cuda.waves import Wave, check_room, plan_waves
from gpuload.reading.cuda.workspace import PAGE_BYTES, Claim, Sizes, needed_nbytes
from gpuload.reading.files import Files, Ranges
from gpuload.reading.plan.planner import Plan
from gpuload.reading.plan.schedule import GAP_BYTES
from gpuload.runtime.device import Event
from gpuload.runtime.turns import Turn

_Fill = Callable[[Claim], None]  # fills a wave's fetch buffer, on the current stream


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
        self, sizes: Sizes, fetched_nbytes: int = 0, fill: _Fill | None = None
    ) -> Iterator[Claim]:
        """Give a wave its buffers, and queue its work with no other thread's in between."""
        engine, gpu = self._engine, self._gpu
        self._claims.append(claim := engine.workspace.claim(fetched_nbytes, sizes, self._budget))
        with gpu.use(engine.copy_stream):  # which also allocated the workspace
            if fill is not None:
                gpu.mark_parts([claim.addresses["fetched"]], [fetched_nbytes])
                fill(claim)
            ready = gpu.record()
        with engine.launching:
            gpu.wait(ready)
            if self._earlier is not None:
                gpu.wait(self._earlier)
            self._began.append(gpu.record(timed=True))
            gpu.mark_parts(claim.addresses.values(), sizes.values())
            yield claim
            engine.workspace.mark_queued(claim, gpu.record(timed=True))

    def copy(
        self, table: tables.CopyTable, values: Callable[[], Tensor | None], out: Tensor
    ) -> None:
        """Copy out of the uncompressed `values()`. With none, each row brings its own value."""
        buffers = decode.copy_buffers(table)
        check_room(needed_nbytes(0, buffers), self._budget)
        with self.launching(buffers) as claim:
            decode.run_copies(self._engine, table, claim, values(), out)


def execute(
    engine: Engine,
    route: str,
    plan: Plan,
    budget: int,
    shape: tuple[int, ...],
    out: Tensor | None,
    turn: Turn,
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
        turn.wait_for_room()
        if result is None:
            result = gpu.empty(shape, plan.arrays[0].torch_dtype)
        return result

    with Execution(engine, budget, None if out is None else gpu.record()) as execution:
        waves = plan_waves(engine, plan, budget, alignment, gap) if len(plan.spans) else []
        if is_direct:
            fills: Iterable[_Fill] = [
                functools.partial(engine.gds.read_to_gpu, plan.files, wave.ranges) for wave in waves
            ]
        else:
            fills = _through_pinned_memory(engine, route, plan.files, waves, budget)
        for wave, fill in zip(waves, fills, strict=True):
            target = output()
            with execution.launching(wave.buffers, wave.fetched_nbytes, fill) as claim:
                reports.append(decode.decode_wave(engine, wave.tables, claim, target))
        if len(plan.fills):
            execution.copy(tables.fill_table(plan.fills), lambda: None, output())
        result = output()
    for report in reports:
        _inspect(report)
    gpu.keep(result)
    return result, Cost(execution.seconds(), len(waves), sum([w.needed_nbytes for w in waves]))


def _through_pinned_memory(
    engine: Engine, route: str, files: Files, waves: list[Wave], budget: int
) -> Iterator[_Fill]:
    """Read many waves at once, about `budget` bytes of them, and give the upload of each.

    A read empties the processor's caches, so the Python that follows it is several times slower.
    """
    gpu = engine.gpu
    read = functools.partial(engine.gds.read_to_host, files) if route == "gds" else files.fetch

    def upload(source: Tensor, claim: Claim) -> None:
        gpu.copy(source, claim.tensor(claim.addresses["fetched"], len(source)))

    sizes = np.array([wave.fetched_nbytes for wave in waves], np.int64)
    positions = starts(sizes)
    for low, high in itertools.pairwise(heads_of(changes(positions // budget)).tolist()):
        ranges = Ranges.join([wave.ranges for wave in waves[low:high]])
        ranges.position += positions[ranges.wave] - positions[low]
        own_sizes = sizes[low:high].tolist()
        pinned = gpu.pinned((sum(own_sizes),), torch.uint8)
        read(ranges, pinned.numpy())
        yield from [functools.partial(upload, part) for part in pinned.split_with_sizes(own_sizes)]


def _inspect(report: Tensor) -> None:
    if fault := next(filter(None, report.numpy().view(np.int64).tolist()), 0):
        names = {number: name for name, number in source.enum("Fault").items()}
        raise Unfit(f"the GPU decoder reported {names.get(fault, fault)}")

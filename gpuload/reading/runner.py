"""Run a plan on the chosen route, and fall back or fail clearly when it goes wrong."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from gpuload.errors import FallbackWarning, ReadError, RouteError
from gpuload.formats.array import Array
from gpuload.formats.codecs.layout import Codec
from gpuload.reading.cuda import caching, executor, resident, self_check
from gpuload.reading.cuda.engine import Engine, engine_of
from gpuload.reading.cuda.memory import DeviceMemory
from gpuload.reading.host import executor as host
from gpuload.reading.host.buffers import OUTPUTS
from gpuload.reading.plan.planner import Plan
from gpuload.reading.plan.schedule import download
from gpuload.reading.routing import routes
from gpuload.reading.routing.choosing import Choice
from gpuload.reading.routing.routes import Route
from gpuload.reading.routing.speeds import Cost, Work
from gpuload.reading.stats import ReadStats
from gpuload.runtime import turns
from gpuload.runtime.device import Cuda


@dataclasses.dataclass
class Runner:
    gpu: Cuda | None
    route: str
    memory: DeviceMemory
    cached_on_host: bool
    stats: ReadStats

    def choose(self, arrays: Sequence[Array]) -> Route:
        """The route that reads of these arrays have last taken, or will take first."""
        possible = self.possible(arrays)
        name = next(iter(possible))
        reason = ""
        if self.gpu is not None and len(possible) > 1:
            chooser = engine_of(self.gpu).chooser
            name, reason = chooser.usual(arrays, list(possible), self.memory.budget)
        return routes.explained(name, reason, possible[name])

    def possible(self, arrays: Sequence[Array]) -> dict[str, str]:
        budget, cached = self.memory.budget, self.cached_on_host
        return routes.possible(arrays, self.gpu, self.route, budget, cached=cached)

    def empty(self, shape: tuple[int, ...], like: Array) -> Tensor:
        if self.gpu is not None:
            return self.gpu.empty(shape, like.torch_dtype)
        memory = OUTPUTS.take(math.prod(shape) * like.dtype.itemsize)
        return torch.from_numpy(memory.view(like.dtype).reshape(shape))

    @contextlib.contextmanager
    def _choosing(self, plan: Plan, shape: tuple[int, ...], on_gpu: bool) -> Iterator[Choice]:
        """If `on_gpu`, a cache there has some of the bytes, so the host comes last."""
        possible = self.possible(plan.arrays)
        if self.gpu is None or len(possible) == 1 or on_gpu or not len(plan.spans):
            name = next(iter(possible))
            yield Choice(name, possible[name])
            return
        chooser, work = engine_of(self.gpu).chooser, _work(plan, shape)
        with chooser.choose(plan.arrays, list(possible), work, self.memory.budget) as choice:
            choice.remark = possible[choice.route]
            yield choice

    def run(
        self,
        plan: Plan,
        shape: tuple[int, ...],
        out: Tensor | None,
        held: caching.ArenaChunks | None = None,
    ) -> Tensor:
        """`held` gives the chunks that a cache on the GPU has as they are stored."""
        cached = plan if held is None else caching.from_arena(plan, held)
        if any(array.remote for array in plan.arrays):
            download(cached)
        with self._choosing(plan, shape, held is not None) as choice:
            if choice.route in ("gds", "staged"):
                outcome = self._on_gpu(choice.route, plan, cached, shape, out, held)
            else:
                outcome = self._without_decoder(choice.route, plan, shape, out)
            choice.cost = outcome and outcome[1]
        if outcome is None:
            return self.run(plan, shape, out, held)
        route = routes.explained(choice.route, choice.reason, choice.remark)
        self.stats.add(route, choice.cost, decoded_bytes=plan.decoded_nbytes())
        return outcome[0]

    def _without_decoder(
        self, route: str, plan: Plan, shape: tuple[int, ...], out: Tensor | None
    ) -> tuple[Tensor, Cost]:
        turns.await_room()
        result = self.empty(shape, plan.arrays[0]) if out is None else out
        if route == "resident":
            resident.execute(plan, result)
            return result, Cost()
        if self.gpu is None:
            return result, Cost(host.execute(plan, result.numpy().reshape(-1)))
        pinned = self.gpu.pinned(shape, result.dtype)
        seconds = host.execute(plan, pinned.numpy().reshape(-1))
        self.gpu.copy(pinned, result)
        return result, Cost(seconds)

    def _on_gpu(
        self,
        route: str,
        plan: Plan,
        cached: Plan,
        shape: tuple[int, ...],
        out: Tensor | None,
        held: caching.ArenaChunks | None,
    ) -> tuple[Tensor, Cost] | None:
        """Returns None if the route has failed, and `auto` should take the next one."""
        assert self.gpu is not None
        engine = engine_of(self.gpu)
        lease = held and held.lease
        try:
            result, cost = executor.execute(engine, route, cached, self.memory, shape, out, lease)
            self_check.verify(engine, route, plan, result)
            return result, cost
        except (ReadError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            failure = error
        # The host judges whether the data or the route is at fault. So damage gives the same
        # error on every route, and the kernels need only say that something is wrong.
        host.execute(plan, np.empty(math.prod(shape), plan.arrays[0].dtype))
        self.give_up(engine, route, plan.arrays, failure)
        return None

    def give_up(
        self, engine: Engine, route: str, arrays: Sequence[Array], failure: Exception
    ) -> None:
        """The data is intact, and the route is at fault. Only `auto` goes on, without it."""
        reason = f"route {route!r} failed on {arrays[0].name}, which the host can read: {failure}"
        if not engine.usable():
            raise RouteError(
                f"{reason}. The GPU is unusable until this process restarts: use route='host'"
            ) from failure
        if self.route != "auto":
            raise RouteError(reason) from failure
        engine.failed.update({(route, a.layout): reason for a in arrays if a.layout})
        warnings.warn(f"{reason}. The next route takes over.", FallbackWarning, stacklevel=1)


def _work(plan: Plan, shape: tuple[int, ...]) -> Work:
    chunks, spans = plan.chunks, plan.spans
    block = chunks.block_nbytes[spans.chunk]
    slowest = int(block.argmax())
    return Work(
        codec=Codec(chunks.codec[spans.chunk[slowest]]),
        bitstream_nbytes=int(block[slowest]),
        spans=len(spans),
        stored=float(plan.stored_nbytes().sum()),
        decoded=float(spans.nbytes.sum()),
        delivered=math.prod(shape) * plan.arrays[0].dtype.itemsize,
    )

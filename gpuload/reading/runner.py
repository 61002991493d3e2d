"""Run a plan on its route, and fall back or fail clearly when that goes wrong."""

import dataclasses
import functools
import math
import operator
import os
import sys
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gpuload.common.options import format_bytes
from gpuload.errors import FallbackWarning, ReadError, RouteError
from gpuload.formats.array import Array
from gpuload.reading import routes
from gpuload.reading.cuda import executor, resident, self_check
from gpuload.reading.cuda.engine import Engine, NoRoom, Unfit, engine_of
from gpuload.reading.cuda.workspace import Block
from gpuload.reading.host import executor as host
from gpuload.reading.plan.planner import Plan
from gpuload.reading.routes import Route
from gpuload.reading.stats import ReadStats
from gpuload.runtime.buffers import OUTPUTS
from gpuload.runtime.device import Cuda
from gpuload.runtime.turns import Turn
from gpuload.storage.remote import map_requests


class GpuIsFull(RouteError, torch.OutOfMemoryError):
    """A route that was named has no room on the GPU."""


def host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@dataclasses.dataclass
class Runner:
    gpu: Cuda | None
    route: str
    budget: int
    cached_on_host: bool
    stats: ReadStats
    block: Block | None = None  # it keeps the workspace from one read to the next
    _met: set[str] = dataclasses.field(default_factory=set)  # the names of arrays
    _met_nbytes: int = 0

    def choose(self, arrays: Sequence[Array]) -> Route:
        given = arrays, self.gpu, self.budget
        if self.route != "auto":
            return routes.by_name(self.route, *given, cached=self.cached_on_host)
        huge = self.gpu is not None and self._has_met_huge_data(arrays)
        return routes.by_rule(*given, cached=self.cached_on_host, huge=huge)

    def _has_met_huge_data(self, arrays: Sequence[Array]) -> bool:
        """Whether all the files that it has read from would, decoded, outgrow the host's memory."""
        for array in arrays:
            if array.anchor and array.name not in self._met:
                self._met.add(array.name)
                self._met_nbytes += math.prod(array.shape) * array.dtype.itemsize
        return sys.platform == "linux" and self._met_nbytes > host_memory()

    def engine(self) -> Engine:
        assert self.gpu is not None
        engine = engine_of(self.gpu)
        self.block = engine.workspace.block()
        return engine

    def empty(self, shape: tuple[int, ...], like: Array) -> Tensor:
        if self.gpu is not None:
            return self.gpu.empty(shape, like.torch_dtype)
        memory = OUTPUTS.take(math.prod(shape) * like.dtype.itemsize)
        return torch.from_numpy(memory.view(like.dtype).reshape(shape))

    def run(self, plan: Plan, shape: tuple[int, ...], out: Tensor | None, turn: Turn) -> Tensor:
        route = self.choose(plan.arrays)
        if plan.files.any_remote or plan.locations.unchecked:
            checks = [array.check_unchanged for array in plan.locations.unchecked]
            map_requests(operator.call, [functools.partial(host.download, plan), *checks])
        if route.name not in ("gds", "staged"):
            turn.wait_for_room()
            return self._without_decoder(route, plan, shape, out)
        engine = self.engine()
        try:
            result, cost = executor.execute(engine, route.name, plan, self.budget, shape, out, turn)
            self_check.verify(engine, route.name, plan, result)
            self.stats.add(route, cost, decoded_bytes=plan.decoded_nbytes())
            return result
        except ReadError:
            raise
        except Exception as error:
            reason = self._explain(error, route.name, plan, shape)
            is_full, is_unfit = isinstance(error, torch.OutOfMemoryError), isinstance(error, Unfit)
        if is_full:
            engine.workspace.give_up()
        turn.wait_for_room()
        # If the data is at fault, this raises. So damage gives the same error on every route.
        result = self._without_decoder(Route("host", reason), plan, shape, out)
        if is_unfit:
            engine.failed.update({(route.name, a.layout): reason for a in plan.arrays if a.layout})
        which = "such reads" if is_unfit or is_full else "this read"
        warnings.warn(f"{reason}. Another route takes {which}.", FallbackWarning, stacklevel=1)
        return result

    def _explain(self, error: Exception, route: str, plan: Plan, shape: tuple[int, ...]) -> str:
        """Why a GPU route has failed. This raises unless the host may take over."""
        named = self.route != "auto"
        if isinstance(error, torch.OutOfMemoryError):
            if named:
                raise GpuIsFull(
                    f"route {route!r} cannot run: the GPU has no room for the batch and up to "
                    f"device_memory={format_bytes(self.budget)!r}. Lower that, or use route='host'"
                ) from error
            return routes.NO_ROOM
        if isinstance(error, NoRoom):
            if named:
                raise RouteError(f"route {route!r} cannot run: {error}") from None
            return str(error)
        reason = (
            f"route {route!r} failed on {plan.arrays[0].name}, which the host can read: {error}"
        )
        is_usable = self.engine().drain()
        if is_usable and not named:
            return reason
        host.execute(plan, np.empty(math.prod(shape), plan.arrays[0].dtype))  # raises for damage
        if not is_usable:
            reason += ". The GPU is unusable until this process restarts: use route='host'"
        raise RouteError(reason) from error

    def _without_decoder(
        self, route: Route, plan: Plan, shape: tuple[int, ...], out: Tensor | None
    ) -> Tensor:
        result = self.empty(shape, plan.arrays[0]) if out is None else out
        if route.name == "resident":
            resident.execute(plan, result)
        elif self.gpu is None:
            host.execute(plan, result.numpy().reshape(-1))
        else:
            pinned = self.gpu.pinned(shape, result.dtype)
            host.execute(plan, pinned.numpy().reshape(-1))
            self.gpu.copy(pinned, result)
        self.stats.add(route, decoded_bytes=plan.decoded_nbytes())
        return result

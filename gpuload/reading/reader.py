"""Run a read on the chosen route, and fall back or fail clearly when it goes wrong."""

import contextlib
import copy
import math
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from gpuload.device import Cuda
from gpuload.errors import FallbackWarning, ReadError, RouteError
from gpuload.formats.array import Array
from gpuload.formats.storage.files import FileChangedError
from gpuload.reading import host, routes
from gpuload.reading.buffers import OUTPUTS
from gpuload.reading.cache import Cache
from gpuload.reading.cuda import executor, resident, self_check
from gpuload.reading.cuda.engine import engine_of
from gpuload.reading.locate import Kind
from gpuload.reading.plan import Plan, make_plan
from gpuload.reading.routes import Route
from gpuload.reading.windows import Pad, Windows
from gpuload.sizes import parse_bytes

DEVICE_MEMORY = "1GiB"
_REPLANS = 2


@dataclass
class Tally:
    routes: dict[str, Route] = field(default_factory=dict)  # each with its latest reason
    decoded_bytes: int = 0
    delivered_bytes: int = 0
    missing_chunks: int = 0
    plan_seconds: float = 0.0
    read_seconds: float = 0.0


class Reader:
    """Reads onto one device, and keeps count of what it did."""

    def __init__(
        self,
        gpu: Cuda | None,
        route: str = "auto",
        device_memory: int | str = DEVICE_MEMORY,
        cache: Cache | None = None,
    ) -> None:
        if route not in routes.ROUTES:
            raise ValueError(f"route={route!r} is not one of {routes.ROUTES}")
        self.gpu = gpu
        self.route = route
        self.budget = parse_bytes(device_memory, "device_memory")
        self.cache = cache
        self.tally = Tally()

    def on_host(self) -> "Reader":
        """A reader onto the CPU that shares this one's cache and counts."""
        reader = copy.copy(self)
        reader.gpu, reader.route = None, "auto"
        return reader

    def choose(self, arrays: Sequence[Array]) -> Route:
        return routes.choose(arrays, self.gpu, self.route, self.budget, cached=bool(self.cache))

    def read(
        self,
        arrays: Sequence[Array],
        windows: Windows,
        shape: tuple[int, ...],
        pad: Pad | list[Pad] = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Fill a tensor of `shape` with windows that cover it. The current stream may use it."""
        for array in arrays:
            if array.dtype != arrays[0].dtype:
                raise TypeError(
                    f"one batch cannot hold both {arrays[0].dtype} ({arrays[0].name}) and "
                    f"{array.dtype} ({array.name}): read them separately"
                )
        if 0 in shape:
            return self._empty(shape, arrays[0]) if out is None else out

        def attempt() -> Tensor:
            began = time.perf_counter()
            plan = make_plan(arrays, windows, pad, self.cache)
            planned = time.perf_counter()
            result = self._run(plan, shape, out)
            self.tally.plan_seconds += planned - began
            self.tally.read_seconds += time.perf_counter() - planned
            return result

        for _ in range(_REPLANS):
            with contextlib.suppress(FileChangedError):
                return attempt()
        return attempt()

    def _empty(self, shape: tuple[int, ...], like: Array) -> Tensor:
        if self.gpu is not None:
            return self.gpu.empty(shape, like.torch_dtype)
        memory = OUTPUTS.take(math.prod(shape) * like.dtype.itemsize)
        return torch.from_numpy(memory.view(like.dtype).reshape(shape))

    def _run(self, plan: Plan, shape: tuple[int, ...], out: Tensor | None) -> Tensor:
        route = self.choose(plan.arrays)
        if any(array.remote for array in plan.arrays):
            plan.download()
        if route.name in ("gds", "staged"):
            result = self._on_gpu(route.name, plan, shape, out)
            if result is None:
                return self._run(plan, shape, out)
        else:
            result = self._empty(shape, plan.arrays[0]) if out is None else out
            if route.name == "resident":
                resident.execute(plan, result)
            elif self.gpu is None:
                host.execute(plan, result.numpy().reshape(-1))
            else:
                pinned = self.gpu.pinned(shape, result.dtype)
                host.execute(plan, pinned.numpy().reshape(-1))
                self.gpu.copy(pinned, result)
        self.tally.routes[route.name] = route
        self.tally.delivered_bytes += math.prod(shape) * result.element_size()
        self.tally.decoded_bytes += plan.decoded_nbytes()
        for number in plan.chunk_array[plan.chunks.kind == Kind.ABSENT].tolist():
            plan.arrays[number].missing_chunks += 1
            self.tally.missing_chunks += 1
        return result

    def _on_gpu(
        self, route: str, plan: Plan, shape: tuple[int, ...], out: Tensor | None
    ) -> Tensor | None:
        """Returns None if the route has failed, and `auto` should take the next one."""
        assert self.gpu is not None
        engine = engine_of(self.gpu)
        try:
            result = executor.execute(engine, route, plan, self.budget, shape, out)
            self_check.verify(engine, route, plan, result)
            return result
        except (ReadError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            failure = error
        # The host judges whether the data or the route is at fault. So damage gives the same
        # error on every route, and the kernels need only say that something is wrong.
        host.execute(plan, np.empty(math.prod(shape), plan.arrays[0].dtype))
        reason = (
            f"route {route!r} failed on {plan.arrays[0].name}, which the host can read: {failure}"
        )
        if not engine.usable():
            raise RouteError(
                f"{reason}. The GPU is unusable until this process restarts: use route='host'"
            ) from failure
        if self.route != "auto":
            raise RouteError(reason) from failure
        engine.failed.update({(route, a.layout): reason for a in plan.arrays if a.layout})
        warnings.warn(f"{reason}. The next route takes over.", FallbackWarning, stacklevel=1)
        return None


class PlanningReader(Reader):
    """Counts what reads would decode, and does none. Its results hold nothing."""

    def __init__(self) -> None:
        super().__init__(None)

    def _run(self, plan: Plan, shape: tuple[int, ...], out: Tensor | None) -> Tensor:
        self.tally.decoded_bytes += plan.decoded_nbytes()
        self.tally.delivered_bytes += math.prod(shape) * plan.arrays[0].dtype.itemsize
        return self._empty(shape, plan.arrays[0])

"""Run a read on the chosen route, and fall back or fail clearly when it goes wrong."""

import contextlib
import copy
import math
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from gpuload import turns
from gpuload.device import Cuda
from gpuload.errors import FallbackWarning, ReadError, RouteError
from gpuload.formats.array import Array
from gpuload.formats.layout import Codec
from gpuload.formats.storage.files import FileChangedError
from gpuload.reading import host, routes
from gpuload.reading.buffers import OUTPUTS
from gpuload.reading.cache import Cache
from gpuload.reading.choosing import Choice
from gpuload.reading.cuda import caching, executor, resident, self_check
from gpuload.reading.cuda.engine import Engine, engine_of
from gpuload.reading.cuda.fetch import Staged, transport_of
from gpuload.reading.cuda.memory import DeviceMemory
from gpuload.reading.locate import Kind
from gpuload.reading.pieces import Cut, cut_windows
from gpuload.reading.plan import Plan, make_plan, plan_pieces
from gpuload.reading.routes import Route
from gpuload.reading.schedule import download
from gpuload.reading.speeds import Spent, Work
from gpuload.reading.tally import Tally
from gpuload.reading.windows import Pad, Windows
from gpuload.sizes import parse_bytes

DEVICE_MEMORY = "1GiB"
_REPLANS = 2
_CACHED = Route("resident", "the cache on the GPU holds the chunks decoded")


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
        if cache is not None and cache.on_gpu is not None and gpu is None:
            raise ValueError(
                "the cache is on a GPU, but the read is to the CPU: use gl.Cache(budget) there"
            )
        self.gpu = gpu
        self.route = route
        self.memory = DeviceMemory(parse_bytes(device_memory, "device_memory"))
        self.cache = cache
        self.tally = Tally()

    @property
    def _host_cache(self) -> Cache | None:
        return None if self.cache is None or self.cache.on_gpu else self.cache

    def on_host(self) -> "Reader":
        """A reader onto the CPU that shares this one's counts, and its cache if that is there."""
        reader = copy.copy(self)
        reader.gpu, reader.route, reader.cache = None, "auto", self._host_cache
        return reader

    def choose(self, arrays: Sequence[Array]) -> Route:
        """The route that reads of these arrays have last taken, or will take first."""
        possible = self._possible(arrays)
        name, reason = next(iter(possible)), ""
        if self.gpu is not None and len(possible) > 1:
            chooser = engine_of(self.gpu).chooser
            name, reason = chooser.usual(arrays, list(possible), self.memory.budget)
        return routes.explained(name, reason, possible[name])

    def _possible(self, arrays: Sequence[Array]) -> dict[str, str]:
        cached = self._host_cache is not None
        return routes.possible(arrays, self.gpu, self.route, self.memory.budget, cached=cached)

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
        if any(array.runs_user_code for array in arrays):
            turns.await_turn()

        def attempt() -> Tensor:
            elapsed = turns.stopwatch()
            if self.cache is self._host_cache or not caching.can_hold(arrays[0].torch_dtype):
                plan = make_plan(arrays, windows, pad, self._host_cache)
                planning = elapsed()
                result = self._run(plan, shape, out)
            else:
                cut = cut_windows(arrays, windows, pad, sparing=True)
                planning = elapsed()
                plan, result = self._through_gpu_cache(cut, shape, out)
            self.tally.add(
                plan_seconds=planning,
                read_seconds=elapsed() - planning,
                delivered_bytes=math.prod(shape) * arrays[0].dtype.itemsize,
                missing_chunks=_count_missing(plan),
            )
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

    def _through_gpu_cache(
        self, cut: Cut, shape: tuple[int, ...], out: Tensor | None
    ) -> tuple[Plan, Tensor]:
        assert self.gpu is not None and self.cache is not None and self.cache.on_gpu is not None
        engine, arena = engine_of(self.gpu), self.cache.on_gpu
        if obstacle := engine.obstacle("staged"):
            raise RouteError(f"a cache on the GPU cannot run: {obstacle}")
        turns.await_room()  # before the cache's lock, which an earlier batch may need
        arena.expect((array, 1.0) for array in cut.arrays)
        route = next(iter(self._possible(cut.arrays)))
        if route in ("gds", "staged") and not arena.holds_all:
            plan, held = plan_pieces(cut), self._hold_stored(self.cache, engine, route, cut)
            return plan, self._run(plan, shape, out, held if (held.places >= 0).any() else None)

        def fill(plan: Plan, target: Tensor) -> Tensor:
            return self._run(plan, tuple(target.shape), target)

        held = caching.hold_decoded(self.cache, engine, cut, fill)
        plan = plan_pieces(cut, skipped=held.places >= 0)
        if len(plan.spans) or len(plan.delegated):
            result = self._run(plan, shape, out)
        else:
            result, _ = executor.execute(engine, "staged", plan, self.memory, shape, out)
            self.tally.add(_CACHED)
        caching.crop_decoded(engine, self.memory, cut, held, result)
        return plan, result

    def _hold_stored(self, cache: Cache, engine: Engine, route: str, cut: Cut) -> caching.Held:
        kind = transport_of(engine, route, cut.arrays)
        try:
            return caching.hold_stored(cache, engine, self.memory, kind, cut)
        except (ReadError, torch.OutOfMemoryError):
            raise
        except RuntimeError as failure:
            if kind is Staged:
                raise
            # Through pinned memory, a file that is at fault raises in the usual words.
            held = caching.hold_stored(cache, engine, self.memory, Staged, cut)
            self._give_up(engine, route, cut.arrays, failure)
            return held

    @contextlib.contextmanager
    def _choosing(self, plan: Plan, shape: tuple[int, ...], on_gpu: bool) -> Iterator[Choice]:
        """If `on_gpu`, a cache there has some of the bytes, so the host comes last."""
        possible = self._possible(plan.arrays)
        if self.gpu is None or len(possible) == 1 or on_gpu or not len(plan.spans):
            name = next(iter(possible))
            yield Choice(name, possible[name], 0.0, 0.0)
            return
        chooser, work = engine_of(self.gpu).chooser, _work(plan, shape)
        with chooser.choose(plan.arrays, list(possible), work, self.memory.budget) as choice:
            choice.remark = possible[choice.route]
            yield choice

    def _run(
        self,
        plan: Plan,
        shape: tuple[int, ...],
        out: Tensor | None,
        held: caching.Held | None = None,
    ) -> Tensor:
        cached = plan if held is None else caching.from_arena(plan, held)
        if any(array.remote for array in plan.arrays):
            download(cached)
        with self._choosing(plan, shape, held is not None) as choice:
            if choice.route in ("gds", "staged"):
                outcome = self._on_gpu(choice.route, plan, cached, shape, out, held)
            else:
                outcome = self._without_decoder(choice.route, plan, shape, out)
            choice.spent = outcome and outcome[1]
        if outcome is None:
            return self._run(plan, shape, out, held)
        route = routes.explained(choice.route, choice.reason, choice.remark)
        self.tally.add(route, choice.spent, decoded_bytes=plan.decoded_nbytes())
        return outcome[0]

    def _without_decoder(
        self, route: str, plan: Plan, shape: tuple[int, ...], out: Tensor | None
    ) -> tuple[Tensor, Spent]:
        turns.await_room()
        result = self._empty(shape, plan.arrays[0]) if out is None else out
        if route == "resident":
            resident.execute(plan, result)
            return result, Spent()
        if self.gpu is None:
            return result, Spent(host.execute(plan, result.numpy().reshape(-1)))
        pinned = self.gpu.pinned(shape, result.dtype)
        seconds = host.execute(plan, pinned.numpy().reshape(-1))
        self.gpu.copy(pinned, result)
        return result, Spent(seconds)

    def _on_gpu(
        self,
        route: str,
        plan: Plan,
        cached: Plan,
        shape: tuple[int, ...],
        out: Tensor | None,
        held: caching.Held | None,
    ) -> tuple[Tensor, Spent] | None:
        """Returns None if the route has failed, and `auto` should take the next one."""
        assert self.gpu is not None
        engine, lease = engine_of(self.gpu), held and held.lease
        try:
            result, spent = executor.execute(engine, route, cached, self.memory, shape, out, lease)
            self_check.verify(engine, route, plan, result)
            return result, spent
        except (ReadError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            failure = error
        # The host judges whether the data or the route is at fault. So damage gives the same
        # error on every route, and the kernels need only say that something is wrong.
        host.execute(plan, np.empty(math.prod(shape), plan.arrays[0].dtype))
        self._give_up(engine, route, plan.arrays, failure)
        return None

    def _give_up(
        self, engine: Engine, route: str, arrays: Sequence[Array], failure: Exception
    ) -> None:
        """The data is sound, and the route is at fault. Only `auto` goes on, without it."""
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
    stream = chunks.block_nbytes[spans.chunk]
    slowest = int(stream.argmax())
    return Work(
        codec=Codec(chunks.codec[spans.chunk[slowest]]),
        stream_nbytes=int(stream[slowest]),
        spans=len(spans),
        stored=float(plan.stored_nbytes().sum()),
        decoded=float(spans.nbytes.sum()),
        delivered=math.prod(shape) * plan.arrays[0].dtype.itemsize,
    )


def _count_missing(plan: Plan) -> int:
    """Each array keeps its own count too."""
    owners = plan.chunks.array[plan.chunks.kind == Kind.ABSENT.value]
    for array, count in zip(plan.arrays, np.bincount(owners).tolist(), strict=False):
        array.missing_chunks += count
    return len(owners)


class PlanningReader(Reader):
    """Counts what reads would decode, and does none. Its results hold nothing."""

    def __init__(self) -> None:
        super().__init__(None)

    def _run(
        self,
        plan: Plan,
        shape: tuple[int, ...],
        out: Tensor | None,
        held: caching.Held | None = None,
    ) -> Tensor:
        self.tally.add(decoded_bytes=plan.decoded_nbytes())
        return self._empty(shape, plan.arrays[0])

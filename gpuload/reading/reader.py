"""Plan a read, take it through any cache, and plan it again if a file changes meanwhile."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from gpuload.common.options import parse_bytes
from gpuload.errors import ReadError, RouteError
from gpuload.formats.array import Array
from gpuload.reading import routes
from gpuload.reading.cache import Cache, stream_cache
from gpuload.reading.cuda import caching, executor
from gpuload.reading.held import HeldChunks
from gpuload.reading.host.executor import crop
from gpuload.reading.plan.boxes import Boxes, crops, plan_boxes, whole_chunks
from gpuload.reading.plan.chunks import ChunkKind
from gpuload.reading.plan.locate import LAST_FOUND
from gpuload.reading.plan.on_disk import DiskReads, reading_through
from gpuload.reading.plan.pieces import ChunkedWindows, split_windows
from gpuload.reading.plan.planner import Plan, make_plan, plan_pieces
from gpuload.reading.plan.windows import Pad, Windows
from gpuload.reading.routes import Route
from gpuload.reading.runner import Runner
from gpuload.reading.stats import ReadStats
from gpuload.reading.stays import can_stay
from gpuload.runtime.device import Cuda
from gpuload.runtime.lru import Lru
from gpuload.runtime.turns import ALONE, Turn
from gpuload.storage.files import FileChangedError

DEVICE_MEMORY = "1GiB"
_REPLANS = 2
_CACHED = Route("resident", "the cache on the GPU holds the chunks decoded")
_HELD = Route("resident", "earlier batches have decoded the chunks on the GPU")


class Reader:
    """Reads onto one device, and keeps count of what it did.

    Attributes:
        turn: Of the batch that it reads, among the others that a loader has in flight.
        held: The chunks that the loader holds for several batches, and this batch's step.
    """

    turn = ALONE
    held: tuple[HeldChunks, int] | None = None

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
        self.gpu, self.cache, self.stats = gpu, cache, ReadStats()
        self._host_cache = None if cache is None or cache.on_gpu or cache.on_disk else cache
        self._disk_reads = DiskReads(cache) if cache and cache.on_disk else None
        budget = parse_bytes(device_memory, "device_memory")
        self._runner = Runner(gpu, route, budget, self._host_cache is not None, self.stats)

    def at(self, turn: Turn, held: tuple[HeldChunks, int] | None = None) -> "Reader":
        """This reader, for one batch of a loader."""
        reader = object.__new__(Reader)  # `copy.copy` is slow enough to show on tiny batches
        vars(reader).update(vars(self), turn=turn, held=held)
        return reader

    def on_host(self) -> "Reader":
        """A reader onto the CPU that shares this one's counts, and its cache if that is there."""
        reader = self.at(self.turn, self.held)
        reader.gpu, reader.cache = None, self._host_cache
        reader._runner = dataclasses.replace(self._runner, gpu=None, route="auto")
        return reader

    def choose(self, arrays: Sequence[Array]) -> Route:
        return self._runner.choose(arrays)

    def refresh(self) -> None:
        """From now on, what is kept of a remote file is used only after asking its server again."""
        if self.held is not None:
            self.held[0].remote_files = Lru(LAST_FOUND.budget)
        if self._disk_reads is not None:
            self._disk_reads.forget()

    def release(self) -> None:
        """Let go of the GPU's workspace, until the next read."""
        self._runner.block = None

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
            return self._runner.empty(shape, arrays[0]) if out is None else out
        if any(array.runs_user_code for array in arrays):
            self.turn.wait_for_earlier()

        through, known = None, None
        if self.cache and self.cache.on_gpu and caching.can_hold(arrays[0].torch_dtype):
            through = self._through_gpu_cache
        elif self.held is not None and any(map(can_stay, arrays)):
            through, known = self._through_held_chunks, self.held[0].remote_files

        def attempt() -> Tensor:
            began = self.turn.clock()
            if through is None:
                plan = make_plan(arrays, windows, pad, self._host_cache or stream_cache(arrays))
                planned = self.turn.clock()
                result = self._runner.run(plan, shape, out, self.turn)
            else:
                chunked = split_windows(arrays, windows, pad, sparing=True, known=known)
                planned = self.turn.clock()
                plan, result = through(chunked, shape, out)
            self.stats.add(
                plan_seconds=planned - began,
                read_seconds=self.turn.clock() - planned,
                delivered_bytes=math.prod(shape) * arrays[0].dtype.itemsize,
                missing_chunks=_count_missing(plan),
            )
            return result

        return self._until_unchanged(attempt)

    def _until_unchanged(self, attempt: Callable[[], Tensor]) -> Tensor:
        for _ in range(_REPLANS):
            try:
                with reading_through(self._disk_reads):
                    return attempt()
            except ReadError as error:
                LAST_FOUND.clear()
                self.refresh()
                if not isinstance(error, FileChangedError):
                    raise
        return attempt()  # with no cache on disk, in case other processes keep deleting from it

    def _through_gpu_cache(
        self, chunked: ChunkedWindows, shape: tuple[int, ...], out: Tensor | None
    ) -> tuple[Plan, Tensor]:
        assert self.cache is not None
        runner, engine = self._runner, self._runner.engine()
        if obstacle := engine.obstacle("staged"):
            raise RouteError(f"a cache on the GPU cannot run: {obstacle}")
        self.turn.wait_for_room()  # before the cache's lock, which an earlier batch may need

        def fill(plan: Plan, target: Tensor) -> Tensor:
            return runner.run(plan, tuple(target.shape), target, self.turn)

        lease = caching.hold(self.cache, engine, chunked, fill)
        plan = plan_pieces(chunked, skipped=lease.offsets >= 0)
        result = self._rest_on_gpu(plan, shape, out, _CACHED)
        copies = crops(chunked, whole_chunks(chunked), lease.offsets)
        caching.crop(engine, runner.budget, copies, lease.memory, result)
        return plan, result

    def _rest_on_gpu(
        self, plan: Plan, shape: tuple[int, ...], out: Tensor | None, if_none: Route
    ) -> Tensor:
        """Read what does not lie decoded on the GPU. Padding alone needs no route."""
        runner = self._runner
        if len(plan.spans) or len(plan.delegated):
            return runner.run(plan, shape, out, self.turn)
        self.stats.add(if_none)
        engine = runner.engine()
        return executor.execute(engine, "staged", plan, runner.budget, shape, out, self.turn)[0]

    def _through_held_chunks(
        self, chunked: ChunkedWindows, shape: tuple[int, ...], out: Tensor | None
    ) -> tuple[Plan, Tensor]:
        """Chunks are held where their route decodes them."""
        route = self.choose(chunked.arrays)
        if route.name == "host":
            return self._held_on_host(chunked, shape, out, route)
        assert self.held is not None
        held, step = self.held
        runner, engine = self._runner, self._runner.engine()

        def fill(boxes: Boxes, chunks: np.ndarray, memory: Tensor) -> None:
            target = memory.view(chunked.arrays[0].torch_dtype)
            with engine.gpu.use(engine.decode_stream):
                runner.run(plan_boxes(chunked, boxes, chunks), (len(target),), target, ALONE)

        holding = held.hold(step, chunked, engine, fill)
        plan = plan_pieces(chunked, skipped=holding.held)
        result = self._rest_on_gpu(plan, shape, out, _HELD)
        caching.crop(engine, runner.budget, holding.copies, lambda: holding.memory, result)
        return plan, result

    def _held_on_host(
        self, chunked: ChunkedWindows, shape: tuple[int, ...], out: Tensor | None, route: Route
    ) -> tuple[Plan, Tensor]:
        assert self.held is not None
        held, step = self.held
        like, cache = chunked.arrays[0], self._host_cache or stream_cache(chunked.arrays)
        host = dataclasses.replace(self._runner, gpu=None, route="host", stats=ReadStats())

        def fill(boxes: Boxes, chunks: np.ndarray, memory: Tensor) -> None:
            target = memory.view(like.torch_dtype)
            host.run(plan_boxes(chunked, boxes, chunks, cache), (len(target),), target, ALONE)

        holding = held.hold(step, chunked, None, fill)
        plan = plan_pieces(chunked, cache, holding.held)
        self.turn.wait_for_room()
        result = self._runner.empty(shape, like) if out is None else out
        on_host = self.gpu.pinned(shape, result.dtype) if self.gpu else result
        host.run(plan, shape, on_host, ALONE)
        crop(holding.copies, holding.memory.numpy(), on_host.numpy().reshape(-1))
        if self.gpu:
            self.gpu.copy(on_host, result)
        self.stats.add(route, **host.stats.sums)
        return plan, result


def _count_missing(plan: Plan) -> int:
    """Each array keeps its own count too."""
    array_ids = plan.chunks.array[plan.chunks.kind == ChunkKind.ABSENT.value]
    for array, count in zip(plan.arrays, np.bincount(array_ids).tolist(), strict=False):
        array.missing_chunks += count
    return len(array_ids)

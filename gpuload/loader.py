"""`gl.Loader` joins an order, a source, a transform and the prefetcher."""

import dataclasses
import inspect
import numbers
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import default_collate

from gpuload import device as devices
from gpuload import random
from gpuload.device import Cuda, DeviceLike
from gpuload.prefetcher import Prefetching, checked_depth
from gpuload.reading.cache import Cache
from gpuload.reading.reader import DEVICE_MEMORY, Reader
from gpuload.report import Report
from gpuload.sampling.order import Cursor, Draw, Order
from gpuload.sampling.sampler import Sampler
from gpuload.sources.source import Source

_SOURCE_KEYS, _TRANSFORM_KEYS = 0, 1


class _Item(NamedTuple):
    """A batch on its way through the prefetcher."""

    batch: Any
    keys: Any
    count: int  # type: ignore[assignment]
    after: Cursor


class Loader:
    """Batches from a source, on the device and transformed, ahead of the loop that uses them.

    Each pass over the loader is one epoch. The loop's current stream may use a batch at once, and
    nothing overwrites a batch while it is referenced.

    Args:
        source: A source such as `gl.patches(...)`, or any sequence or map-style dataset.
        batch_size: Samples per batch on each rank.
        transform: Called as `transform(batch, keys)`, on the device.
        seed: With the epoch and a sample's position in it, decides the order, the crops and the
            augmentation. None draws one from torch's generator, and rank 0's is used.
        device: None means CUDA where there is one, else the CPU.
        drop_last: Leave out the tail of an epoch that does not fill a batch on every rank.
        rank, world_size: From `torch.distributed` unless given.
        depth: How many batches are kept ready.
        route, device_memory: As in `gl.read`.
        cache: A `gl.Cache` of decoded chunks, or a budget such as "8GB" for one of its own.
        collate_fn: Makes a batch of a dataset's samples. The default is torch's.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int,
        transform: Callable[..., Any] | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        device: DeviceLike = None,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        depth: int = 2,
        route: str = "auto",
        device_memory: int | str = DEVICE_MEMORY,
        cache: Cache | int | str | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        _check(source, batch_size, transform, collate_fn)
        self.source, self.batch_size, self.transform = source, int(batch_size), transform
        self._depth, self._collate = checked_depth(depth), collate_fn or default_collate
        self._keyed = transform is not None and _takes_keys(transform)
        self._gpu = devices.resolve(device)
        self.device = self._gpu.device if self._gpu else torch.device("cpu")
        cache = cache if cache is None or isinstance(cache, Cache) else Cache(cache)
        self._reader = Reader(self._gpu, route, device_memory, cache)
        self._stream = self._gpu and self._gpu.new_stream()
        rank, world_size = _ranks(rank, world_size)
        seed = _agreed_seed(world_size, shuffle, self._gpu) if seed is None else int(seed)
        order = Order(
            len(source), self.batch_size, bool(shuffle), seed, drop_last, rank, world_size
        )
        if order.steps() == 0:
            raise ValueError(
                f"the source has {order.length} samples, which makes no batch of {batch_size} on "
                f"each of {world_size} ranks{' with drop_last=True' * drop_last}"
            )
        self.sampler = Sampler(order)
        self._report = Report(str(self.device))
        self._running: weakref.WeakSet[Prefetching] = weakref.WeakSet()

    def __len__(self) -> int:
        """The number of batches in a whole epoch, which is the same on every rank."""
        return self.sampler.order.steps()

    def __iter__(self) -> Iterator[Any]:
        sampler, report = self.sampler, self._report
        start = sampler.upcoming
        if sampler.order.steps(start.position) == 0:  # resumed within a tail that is dropped
            sampler.set_epoch(start.epoch + 1)
            return
        if repeats := sampler.order.repeats(start.position):
            warnings.warn(
                f"{repeats} samples are repeated in this epoch, so that each of "
                f"{sampler.order.world_size} ranks has a sample at every step",
                stacklevel=2,
            )
        asked = time.perf_counter()
        items = self._start(sampler.order.draws(start))
        try:
            for batch, _, count, after in items:
                sampler.delivered(start.epoch, after)
                given = time.perf_counter()
                report.batches += 1
                report.samples += count
                report.waited_seconds += given - asked
                report.loop_seconds += given - asked
                yield batch
                del batch
                asked = time.perf_counter()
                report.loop_seconds += asked - given
        finally:
            items.close()

    def peek(self) -> Any:
        """The batch that the next pass starts with. No epoch is used up."""
        order, start = self.sampler.order, self.sampler.upcoming
        draws = order.draws(start if order.steps(start.position) else Cursor(start.epoch + 1, 0))
        items = self._start([next(draws)])
        try:
            return next(items).batch
        finally:
            items.close()

    def _start(self, draws: Iterable[Draw]) -> Prefetching:
        # A dataset is the user's code, so it runs on the default stream and not on the side one.
        ours = isinstance(self.source, Source)
        items = Prefetching(
            draws if ours else map(self._load, draws),
            self._gpu,
            self._stream,
            self._depth,
            load=self._load if ours else None,
            transform=None if self.transform is None else self._transform,
        )
        self._running.add(items)
        return items

    def _load(self, draw: Draw) -> _Item:
        began, source = time.perf_counter(), self.source
        try:
            if isinstance(source, Source):
                batch = source.load(
                    draw.indices, random.fold(draw.keys, _SOURCE_KEYS), self._reader
                )
            elif getattr(source, "__getitems__", None):
                batch = self._collate(source.__getitems__(draw.indices.tolist()))
            else:
                batch = self._collate([source[index] for index in draw.indices.tolist()])
        except StopIteration as error:  # it would pass for the end of the epoch
            raise RuntimeError(f"the source raised StopIteration at {draw.indices}") from error
        self._report.load_seconds += time.perf_counter() - began
        keys = random.fold(draw.keys, _TRANSFORM_KEYS) if self._keyed else None
        return _Item(batch, keys, len(draw.indices), draw.after)

    def _transform(self, item: _Item) -> _Item:
        assert self.transform is not None
        began = time.perf_counter()
        try:
            batch = (
                self.transform(item.batch, item.keys) if self._keyed else self.transform(item.batch)
            )
        except StopIteration as error:
            raise RuntimeError("the transform raised StopIteration") from error
        self._report.transform_seconds += time.perf_counter() - began
        return item._replace(batch=batch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Without this, each pass takes the next epoch."""
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """A few JSON-serializable values that mark the last batch that the loop received."""
        return self.sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, with its seed. Batch size and ranks may differ."""
        self.sampler.load_state_dict(state)

    def explain(self) -> Report:
        """The route and why it was taken, and where the time has gone."""
        reader = self._reader
        return dataclasses.replace(
            self._report,
            routes=list(reader.taken.values()),
            decoded_bytes=reader.decoded_bytes,
            delivered_bytes=reader.delivered_bytes,
            missing_chunks=reader.missing_chunks,
        )

    def close(self) -> None:
        """End every pass that is under way. The loader can still start another."""
        for items in list(self._running):
            items.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Loader: {len(self)} batches of {self.batch_size} on {self.device}>"


def _check(source: Any, batch_size: int, transform: Any, collate_fn: Any) -> None:
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")) or isinstance(
        source, str
    ):
        raise TypeError(
            f"the source must have a length and be indexable, as gl.patches(...) is, but it is a "
            f"{type(source).__name__}. For an iterable of batches, use gl.prefetch"
        )
    if not isinstance(batch_size, numbers.Integral) or batch_size < 1:
        raise ValueError(f"batch_size={batch_size!r} must be a whole number, at least 1")
    if transform is not None and not callable(transform):
        raise TypeError(f"transform={transform!r} is not callable: join steps with T.compose")
    if collate_fn is not None and isinstance(source, Source):
        raise TypeError("collate_fn is for datasets: gpuload's sources make whole batches")


def _takes_keys(transform: Callable[..., Any]) -> bool:
    """Whether it has a second parameter that is required, or is named `keys`."""
    function = transform.forward if isinstance(transform, torch.nn.Module) else transform
    try:
        second = list(inspect.signature(function).parameters.values())[1:2]
    except ValueError:  # a builtin
        return False
    positional = [p for p in second if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return any(p.name == "keys" or p.default in (p.empty, None) for p in positional)


def _distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if world_size is None:
        world_size = dist.get_world_size() if _distributed() else 1
    if rank is None:
        if world_size > 1 and not _distributed():
            raise ValueError(f"world_size={world_size} needs rank= too, without torch.distributed")
        rank = dist.get_rank() if world_size > 1 else 0
    if not 0 <= rank < world_size:
        raise ValueError(f"rank={rank} must be from 0 to world_size - 1, which is {world_size - 1}")
    return rank, world_size


def _agreed_seed(world_size: int, shuffle: bool, gpu: Cuda | None) -> int:
    seed = [int(torch.randint(2**53, (), device="cpu"))]  # exact in any JSON reader
    if world_size > 1 and _distributed() and dist.get_world_size() == world_size:
        dist.broadcast_object_list(
            seed, device=gpu.device if gpu and dist.get_backend() == "nccl" else None
        )
    elif world_size > 1 and shuffle:
        raise ValueError("ranks that shuffle must agree on the order: pass the same seed= to each")
    return seed[0]

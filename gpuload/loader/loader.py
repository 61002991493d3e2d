"""`gl.Loader`."""

import dataclasses
import functools
import inspect
import itertools
import operator
import textwrap
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from gpuload.common.options import check_int
from gpuload.loader import dataloader_options
from gpuload.loader.head_start import HeadStart
from gpuload.loader.report import Report
from gpuload.loader.stages import Item, Stages, profiled, takes_keys
from gpuload.prefetcher import MEMORY, Limits, Prefetching, Stage
from gpuload.reading.cache import Cache
from gpuload.reading.reader import DEVICE_MEMORY, Reader
from gpuload.runtime import device as devices
from gpuload.runtime import turns
from gpuload.runtime.device import Cuda, DeviceLike, Stream
from gpuload.sampling import ranks
from gpuload.sampling.order import Cursor, Draw, Order
from gpuload.sampling.rules import Rule
from gpuload.sampling.selections import InTurn
from gpuload.sampling.state import Sampler
from gpuload.sources.core.adapters import as_source

_ONE_BATCH = Limits(2, 2**62)  # with room to find that no other follows
_PLANNED_BATCHES = 8  # to estimate what a local shuffle saves


class Loader:
    """Batches from a source, on the device and transformed, ahead of the loop that uses them.

    Each pass over the loader is one epoch. The loop's current stream may use a batch at once, and
    nothing overwrites a batch while it is referenced.

    Args:
        source: A source such as `gl.patches(...)`, a table, or any sequence or map-style dataset.
        batch_size: Samples per batch on each rank.
        transform: Called as `transform(batch, keys)`, on the device.
        seed: With the epoch and a sample's position in it, decides the order, the crops and the
            augmentation. None draws one from torch's generator, and rank 0's is used.
        device: None means CUDA where there is one, else the CPU.
        drop_last: Leave out the tail of an epoch that does not fill a batch on every rank.
        rank, world_size: From `torch.distributed` unless given.
        sampler: From `gl.sampler`, for weights, balance, groups, or a fixed number of steps.
        depth, memory, timeout: As in `gl.prefetch`.
        head_start: Load the next epoch's first batch before this epoch ends. The default is yes,
            unless the dataset has a `set_epoch`. Turn it off if the data changes between epochs.
        route, device_memory: As in `gl.read`.
        cache: A `gl.Cache`, or a budget such as "8GB" for one of its own in host memory.
        collate_fn: Makes a batch of a dataset's samples. The default is torch's.
        threads: How many samples of a dataset are fetched at once. It must be safe for that.
    """

    batch_sampler = None  # Lightning looks for one wherever there is a sampler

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
        sampler: Rule | None = None,
        depth: int = 2,
        memory: int | str = MEMORY,
        timeout: float | None = None,
        head_start: bool | None = None,
        route: str = "auto",
        device_memory: int | str = DEVICE_MEMORY,
        cache: Cache | int | str | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        threads: int = 1,
        **others: Any,
    ) -> None:
        self._given = {n: v for n, v in locals().items() if n not in ("self", "others")}
        dataloader_options.refuse(others, list(inspect.signature(Loader).parameters))
        if not isinstance(sampler, Rule | None):
            dataloader_options.refuse_sampler(sampler)
        if transform is not None and not callable(transform):
            raise TypeError(f"transform={transform!r} is not callable: join steps with T.compose")
        self.source, self.transform = source, transform
        self._source = as_source(source, collate_fn, check_int("threads", threads))
        self.batch_size, self._rule = check_int("batch_size", batch_size), sampler or Rule()
        self._limits = Limits.of(depth, memory, timeout)
        self._cache = cache if cache is None or isinstance(cache, Cache) else Cache(cache)
        self._announced = False  # whether a cache on the GPU knows the size of the data
        self._attach()
        changing = any(s.follows_epoch for s in self._source.walk())
        self._wants_head_start = not changing if head_start is None else head_start
        self._head_start = HeadStart()
        self._running: weakref.WeakSet[Prefetching] = weakref.WeakSet()
        self._shuffle, self._drop_last = bool(shuffle), bool(drop_last)
        self._seed = None if seed is None else operator.index(seed)
        place = ranks.place(rank, world_size)
        self._may_join = world_size is None and place[1] == 1
        self._sampler = Sampler(*self._arrange(*place), self._source.identity)

    def _attach(self) -> None:
        """Take this rank's device."""
        given = self._given
        self._gpu = devices.resolve(given["device"])
        self.device = self._gpu.device if self._gpu else torch.device("cpu")
        self._reader = Reader(self._gpu, given["route"], given["device_memory"], self._cache)
        self._stream = self._gpu and self._gpu.new_stream()
        self._report = Report(str(self.device))
        self._stages = Stages(self._source, self._reader, self._report)

    def __reduce__(self) -> tuple[Any, ...]:
        """For launchers that spawn their ranks. The copy has the same seed and place."""
        sampler = self._sampler
        given: Any = self._given | {"seed": sampler.order.seed, "transform": self.transform}
        return functools.partial(Loader, **given), (), (sampler.received, sampler.upcoming)

    def __setstate__(self, cursors: tuple[Cursor, Cursor]) -> None:
        self._sampler.received, self._sampler.upcoming = cursors

    def _arrange(self, rank: int, world_size: int) -> tuple[Order, dict[str, Any]]:
        """The order, and the settings that a saved state must have in common with it."""
        rule, count, width = self._rule, len(self._source), self.batch_size * world_size
        selection, described = InTurn(0, False), dict[str, Any]()
        if count:
            selection, described = rule.bind(self._source, self._shuffle, width, self._drop_last)
        seed, drawn = self._seed, self._shuffle or bool(described.keys() - {"steps"})
        seed = ranks.agreed_seed(world_size, drawn, self._gpu) if seed is None else seed
        length = rule.steps * width if rule.steps and selection.period else selection.period
        order = Order(selection, length, self.batch_size, seed, self._drop_last, rank, world_size)
        if order.steps() == 0:
            raise ValueError(
                f"the source has {count} samples, which makes no batch of {self.batch_size} on "
                f"each of {world_size} ranks{' with drop_last=True' * self._drop_last}"
            )
        settings: dict[str, Any] = {"length": count, "shuffle": self._shuffle}
        settings |= {"sampler": described} if described else {}
        settings |= {"global_batch_size": width} if rule.steps or selection.width else {}
        return order, settings

    @property
    def sampler(self) -> Sampler:
        """A loader made before `torch.distributed` was set up, as for Lightning, joins it here."""
        if self._may_join and (place := ranks.place(None, None))[1] > 1:
            self._may_join = False
            self._head_start.close()
            self._attach()
            self._sampler.rearrange(*self._arrange(*place))
        return self._sampler

    @property
    def epoch(self) -> int:
        """The epoch that is under way. With its last batch, it becomes the next."""
        return self.sampler.received.epoch

    @property
    def rank(self) -> int:
        return self.sampler.order.rank

    @property
    def world_size(self) -> int:
        return self.sampler.order.world_size

    @property
    def dataset(self) -> Any:
        """The source, by the name that a `DataLoader` has for it."""
        return self.source

    def __len__(self) -> int:
        """The number of batches in a whole epoch, which is the same on every rank."""
        return self.sampler.order.steps()

    def __iter__(self) -> Iterator[Any]:
        sampler = self.sampler
        report = self._report
        order, start = sampler.order, sampler.upcoming
        if order.steps(start.position) == 0:  # resumed within a tail that is dropped
            sampler.set_epoch(start.epoch + 1)
            return
        if repeats := order.repeats(start.position):
            warnings.warn(
                f"{repeats} samples are repeated in this epoch, so that each of {order.world_size} "
                "ranks has a sample at every step",
                stacklevel=2,
            )
        asked = time.perf_counter()
        items = self._start(start, whole=True)
        try:
            while True:
                transforming = report.transform_seconds + report.compile_seconds
                with profiled("wait"):
                    item = next(items, None)
                if item is None:
                    return
                sampler.delivered(start.epoch, item.after)
                given = time.perf_counter()
                if not report.batches:
                    transforming -= report.transform_seconds + report.compile_seconds
                    report.startup_seconds = given - asked + transforming
                report.batches += 1
                report.samples += item.samples
                report.waited_seconds += given - asked
                report.loop_seconds += given - asked
                yield item.batch
                del item
                asked = time.perf_counter()
                report.loop_seconds += asked - given
        finally:
            items.close()

    def peek(self) -> Any:
        """The batch that the next pass starts with. No epoch is used up."""
        start = self.sampler.upcoming
        report = self._report
        if self.sampler.order.steps(start.position) == 0:
            start = Cursor(start.epoch + 1, 0)
        items, before = self._start(start, whole=False), report.compile_seconds
        try:
            return next(items).batch
        finally:
            items.close()
            report.waited_seconds += report.compile_seconds - before
            report.loop_seconds += report.compile_seconds - before

    def _start(self, start: Cursor, *, whole: bool) -> Prefetching:
        for source in self._source.walk():
            if whole and not self._wants_head_start:
                source.close()  # workers would keep the data as it was when they were forked
            source.start()
        if self._cache is not None and self._cache.on_gpu is not None and not self._announced:
            self._cache.on_gpu.expect(each for s in self._source.walk() for each in s.arrays())
            self._announced = True
        order, stages, head_start = self.sampler.order, self._stages, self._head_start
        keyed = self.transform is not None and takes_keys(self.transform)
        begin = functools.partial(
            _begin, self._gpu, self._stream, not self._source.loads_on_side_stream
        )
        draws = itertools.islice(order.draws(start, keyed=keyed), None if whole else 1)
        first, onward = next(draws), whole and self._wants_head_start

        def load(draw: Draw) -> Item:
            if draw is first:
                if not whole:
                    head_start.wait()
                elif ready := head_start.take(draw):
                    return ready
            return stages.load(draw)

        def epoch() -> Iterator[Draw]:
            yield first
            yield from draws
            if onward:
                turns.await_turn()  # it takes the place of one more batch of this pass
                draw = next(order.draws(Cursor(start.epoch + 1, 0), keyed=keyed))
                head_start.begin(
                    draw, functools.partial(begin, _ONE_BATCH, stages.load, ordered=False)
                )

        transform = (
            None if self.transform is None else functools.partial(stages.transform, self.transform)
        )
        overlap = whole and any(source.reads_storage for source in self._source.walk())
        items = begin(self._limits, load, epoch(), transform, overlap=overlap)
        self._running.add(items)
        return items

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Without this, each pass takes the next epoch."""
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """A few JSON-serializable values that mark the last batch that the loop received."""
        return self.sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Make the next pass go on from `state`, with its seed. Batch size and ranks may differ.

        Args:
            strict: Refuse a state whose source differs in its files' names, places or shapes.
        """
        self.sampler.load_state_dict(state, strict)
        self._seed = self.sampler.order.seed

    def explain(self) -> Report:
        """The route and why it was taken, where the time has gone, and what to change."""
        tally, cache, sources = self._reader.tally, self._reader.cache, list(self._source.walk())
        return dataclasses.replace(
            self._report,
            **tally.totals(),
            cache_hits=cache.hits if cache else None,
            cache_misses=cache.misses if cache else None,
            failures=sum(each.failure_count for each in sources),
            local_saving=self._local_saving if self._rule.local else None,
            user_code=any(each.runs_user_code for each in sources),
        )

    @functools.cached_property
    def _local_saving(self) -> float:
        """From the plans of a few batches in this order, and of as many in a full shuffle."""
        order, decoded = self.sampler.order, []
        for selection in (order.selection, InTurn(len(self._source), True)):
            draws = dataclasses.replace(order, selection=selection).draws(Cursor(0, 0))
            planned = itertools.islice(draws, _PLANNED_BATCHES)
            costs = [self._source.plan(draw.indices, draw.source_keys) for draw in planned]
            decoded.append(sum(cost.decoded_nbytes for cost in costs))
        return 1 - decoded[0] / decoded[1] if decoded[1] else 0.0

    def close(self) -> None:
        """End every pass that is under way, and any workers. The loader can still start another."""
        for items in list(self._running):
            items.close()
        self._head_start.close()
        for source in self._source.walk():
            source.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        order = self.sampler.order
        rank = f", rank {order.rank} of {order.world_size}" * (order.world_size > 1)
        parts: dict[str, Any] = {"source": self._source, "transform": self.transform}
        parts |= {"sampler": self._rule} if self._given["sampler"] else {}
        lines = "".join(f"\n{name}: {part}" for name, part in parts.items() if part is not None)
        return (
            f"Loader of {len(self):,} batches of {self.batch_size} on {self.device}{rank}, next at "
            f"epoch {self.sampler.upcoming.epoch}{textwrap.indent(lines, '    ')}"
        )


def _begin(
    gpu: Cuda | None,
    stream: Stream,
    dataset: bool,
    limits: Limits,
    load: Stage,
    draws: Iterable[Draw],
    transform: Stage | None = None,
    *,
    ordered: bool = True,
    overlap: bool = False,
) -> Prefetching:
    if dataset:  # the user's code runs on the default stream, and not on the side one
        return Prefetching(map(load, draws), gpu, stream, limits, None, transform, ordered)
    return Prefetching(draws, gpu, stream, limits, load, transform, ordered, overlap)

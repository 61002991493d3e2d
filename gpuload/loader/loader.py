"""`gl.Loader`."""

import contextlib
import dataclasses
import functools
import inspect
import operator
import textwrap
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from gpuload.common.options import check_int
from gpuload.loader import dataloader_options, lightning, reuse
from gpuload.loader.epoch import EpochIterator, HeadStart
from gpuload.loader.keys import takes_keys
from gpuload.loader.report import Report
from gpuload.loader.stages import Stages
from gpuload.prefetcher import MEMORY, PrefetchIterator
from gpuload.reading.cache import Cache
from gpuload.reading.reader import DEVICE_MEMORY, Reader
from gpuload.reading.routes import RouteName
from gpuload.runtime import device as devices
from gpuload.runtime.device import Cuda, DeviceLike
from gpuload.runtime.turns import Limits
from gpuload.sampling import ranks
from gpuload.sampling.batching import Cursor, RankOrder
from gpuload.sampling.rules import Rule
from gpuload.sampling.state import Sampler
from gpuload.sources.combine.map import close_workers, count_failures, start_workers
from gpuload.sources.core import tree
from gpuload.sources.core.adapters import SourceLike, as_source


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
        rank, world_size: From `torch.distributed` unless given. Under several ranks, a loader that
            does not shuffle needs `world_size`: "auto" shares the samples among the ranks, and 1
            gives this rank all of them.
        sampler: From `gl.sampler`, for weights, balance, groups, or a fixed number of steps.
        depth, memory, timeout: As in `gl.prefetch`. With `gl.sampler(local=)`, `memory` also bounds
            the decoded chunks that are held for later batches.
        head_start: Load the next epoch's first batch before this epoch ends. By default that is
            done for patches of files, and the batch is read again if they have changed. True
            promises that nothing changes between epochs: it serves any source, and keeps the
            worker processes of `gl.map`.
        route, device_memory: As in `gl.read`.
        cache: A `gl.Cache`, or a budget such as "8GB" for one of its own in host memory.
        collate_fn: Makes a batch of a dataset's samples. The default is torch's.
        threads: How many samples of a dataset are fetched at once. It must be safe for that.
    """

    batch_sampler = None  # Lightning looks for one wherever there is a sampler

    def __init__(
        self,
        source: SourceLike,
        batch_size: int,
        transform: Callable[..., Any] | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        device: DeviceLike = None,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: ranks.WorldSize = None,
        *,
        sampler: Rule | None = None,
        depth: int = 2,
        memory: int | str = MEMORY,
        timeout: float | None = None,
        head_start: bool | None = None,
        route: RouteName = "auto",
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
        self.source: Any = source
        self.transform = transform
        self._source = as_source(source, collate_fn, check_int("threads", threads))
        self.batch_size = check_int("batch_size", batch_size)
        self._rule = sampler or Rule()
        self._source = self._source._stratified(self._rule.names())
        self._limits = Limits.of(depth, memory, timeout)
        self._cache = cache if cache is None or isinstance(cache, Cache) else Cache(cache)
        self._device = devices.Deferred(device)
        self._make_reader()
        self._never_changes = bool(head_start)
        has_versions = tree.has_versions(self._source)
        self._wants_head_start = has_versions if head_start is None else head_start
        self._head_start = HeadStart(checked=not self._never_changes)
        self._lengths = [(each, len(each)) for each in tree.walk(self._source)]
        self._running = weakref.WeakSet[EpochIterator | PrefetchIterator]()
        self._shuffle = bool(shuffle)
        self._drop_last = bool(drop_last)
        self._seed = None if seed is None else operator.index(seed)
        rank, ranks_found = ranks.resolve(rank, world_size)
        self._may_join = world_size in (None, "auto") and ranks_found == 1
        order, settings = self._make_order(rank, ranks_found)
        details = functools.partial(tree.hashed_details, self._source)
        self._sampler = Sampler(order, settings, self._source.identity, details)

    def _make_reader(self) -> None:
        given = self._given
        self._reader = Reader(self._device.gpu, given["route"], given["device_memory"], self._cache)
        self._report = Report(str(self._device))
        self._stages = Stages(self._source, self._reader, self._report)

    def _attach_device(self) -> Cuda | None:
        """Start CUDA, if the device needs it."""
        if self._device.settle() is not self._reader.gpu:
            self._make_reader()
        return self._reader.gpu

    @property
    def device(self) -> torch.device:
        """Where the batches are. Asking for it settles what a plain "cuda" means."""
        gpu = self._attach_device()
        return gpu.device if gpu else torch.device("cpu")

    def __reduce__(self) -> tuple[Any, ...]:
        """For launchers that spawn their ranks. The copy has the same seed and position."""
        sampler = self._sampler
        given: Any = self._given | {"seed": sampler.order.seed, "transform": self.transform}
        position = sampler.received, sampler.upcoming, sampler.open_runs(sampler.upcoming.epoch)
        return functools.partial(Loader, **given), (), position

    def __setstate__(self, position: tuple[Cursor, Cursor, int | None]) -> None:
        sampler = self._sampler
        sampler.received, sampler.upcoming, open_runs = position
        if sampler.upcoming.position:
            sampler.keep_open_runs(sampler.upcoming.epoch, open_runs)

    def _make_order(self, rank: int, world_size: int) -> tuple[RankOrder, dict[str, Any]]:
        """The order, and the settings that a saved state must have in common with it."""
        count = len(self._source)
        if count == 0:
            raise self._no_batch(world_size)
        global_batch_size = self.batch_size * world_size
        rule = self._rule
        samples, described = rule.bind(
            self._source, self._shuffle, global_batch_size, self._drop_last
        )
        # This comes before the seed's broadcast, which would hang if only one rank were here.
        if world_size > 1 and not samples.shuffle and self._given["world_size"] is None:
            raise ValueError(
                f"this loader does not shuffle, and there are {world_size} ranks: pass "
                "world_size='auto' if all of them run it and share its samples, or world_size=1 "
                "to give this rank every sample"
            )
        seed = self._seed
        if seed is None:
            is_random = self._shuffle or bool(described.keys() - {"steps"})
            seed = ranks.agreed_seed(world_size, is_random, self._attach_device)
        length = rule.steps * global_batch_size if rule.steps and samples.period else samples.period
        order = RankOrder(samples, length, self.batch_size, seed, self._drop_last, rank, world_size)
        if order.steps() == 0:
            raise self._no_batch(world_size)
        order.check_repeats()
        settings: dict[str, Any] = {"length": count, "shuffle": self._shuffle}
        if described:
            settings["sampler"] = described
        if rule.steps or samples.global_batch_size:
            settings["global_batch_size"] = global_batch_size
        return order, settings

    def _no_batch(self, world_size: int) -> ValueError:
        dropping = " with drop_last=True" if self._drop_last else ""
        return ValueError(
            f"the source has {len(self._source)} samples, which makes no batch of "
            f"{self.batch_size} on each of {world_size} ranks{dropping}"
        )

    @property
    def sampler(self) -> Sampler:
        """A loader made before `torch.distributed` was set up, as for Lightning, joins it here."""
        if self._may_join and (found := ranks.resolve(None, None)) != (0, 1):
            self._head_start.close()
            self._device = devices.Deferred(self._given["device"])
            self._make_reader()
            self._sampler.reorder(*self._make_order(*found))
            self._may_join = False  # only now, or after an error each rank would take all samples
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
        lightning.reopen_epoch(self)
        return self._epoch()

    def _epoch(self) -> Iterator[Any]:
        # As a generator, it starts at the first `next`. Frameworks call `set_epoch` after `iter`.
        lightning.count_epoch_as_started(self)
        sampler = self.sampler
        order, start = sampler.order, sampler.upcoming
        if order.steps(start.position) == 0:  # resumed within a tail that is dropped
            sampler.set_epoch(start.epoch + 1)
            return
        order.check_repeats(start.position)
        if repeats := order.repeats(start.position):
            warnings.warn(
                f"{repeats} samples are repeated in this epoch, so that each of {order.world_size} "
                "ranks has a sample at every step",
                stacklevel=2,
            )
        self._start_sources()
        epoch = EpochIterator(
            sampler,
            self._stages,
            self._limits,
            self.transform,
            self._head_start,
            self._wants_head_start,
        )
        self._running.add(epoch)
        with contextlib.closing(epoch):
            yield from epoch

    def peek(self) -> Any:
        """The batch that the next pass starts with. No epoch is used up."""
        order, start = self.sampler.order, self.sampler.upcoming
        if order.steps(start.position) == 0:
            start = Cursor(start.epoch + 1, 0)
        self._start_sources()
        spec = next(order.specs(start, keyed=takes_keys(self.transform)))
        specs = self._head_start.when_idle(spec)
        batches = self._stages.prefetch(specs, self._stages.load, self._limits, self.transform)
        self._running.add(batches)
        report = self._report
        compile_before = report.compile_seconds
        try:
            return next(batches).batch
        finally:
            batches.close()
            report.waited_seconds += report.compile_seconds - compile_before
            report.loop_seconds += report.compile_seconds - compile_before

    def _start_sources(self) -> None:
        if not self._never_changes:
            self._reader.refresh()
        for source, length in self._lengths:
            if not self._never_changes:
                source._refresh()
            if len(source) != length:
                raise ValueError(
                    f"the source had {length:,} samples when the loader was made, and now has "
                    f"{len(source):,}: make a new loader, and call its set_epoch"
                )
        start_workers(self._source)
        self._attach_device()  # after any workers have been forked

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Without this, each pass takes the next epoch."""
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """A few JSON-serializable values that mark the last batch that the loop received."""
        return self.sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Make the next pass go on from `state`, with its seed. Batch size and ranks may differ.

        Args:
            strict: Refuse a state whose source differs in its files, its tables or its options.
        """
        self.sampler.load_state_dict(state, strict)
        self._seed = self.sampler.order.seed

    def explain(self) -> Report:
        """The route and why it was taken, where the time has gone, and what to change."""
        cache = self._reader.cache
        report = dataclasses.replace(
            self._report,
            **self._reader.stats.totals(),
            cache_hits=cache.hits if cache else None,
            cache_misses=cache.misses if cache else None,
            failures=count_failures(self._source),
            user_code=any(each._runs_user_code for each in tree.walk(self._source)),
        )
        if self._rule.local:
            plain, own = self._plain_amplification, report.amplification
            report.local_saving = 1 - own / plain if plain and own is not None else 0.0
        elif report.decodes_too_much and self._sampler.order.global_order.shuffle:
            own, local = report.amplification, self._local_amplification
            report.local_gain = own / local if own and local else None
        return report

    @functools.cached_property
    def _plain_amplification(self) -> float | None:
        return reuse.plain_amplification(self._source, self.batch_size)

    @functools.cached_property
    def _local_amplification(self) -> float | None:
        return reuse.local_amplification(self._source)

    def close(self) -> None:
        """End every pass that is under way, and any workers. The loader can still start another."""
        for iterator in list(self._running):
            iterator.close()
        self._head_start.close()
        close_workers(self._source)
        self._reader.release()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        order = self.sampler.order
        rank = f", rank {order.rank} of {order.world_size}" if order.world_size > 1 else ""
        parts: dict[str, Any] = {"source": self._source, "transform": self.transform}
        parts |= {"sampler": self._rule} if self._given["sampler"] else {}
        lines = "".join(f"\n{name}: {part}" for name, part in parts.items() if part is not None)
        return (
            f"Loader of {len(self):,} batches of {self.batch_size} on {self._device}{rank}, "
            f"next at epoch {self.sampler.upcoming.epoch}{textwrap.indent(lines, '    ')}"
        )

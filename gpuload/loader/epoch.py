"""One epoch of a loader, and the head start that it leaves for the next."""

import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuload.loader.keys import takes_keys
from gpuload.loader.stages import Loaded, Stages, Transform, profiled
from gpuload.prefetcher import PrefetchIterator
from gpuload.reading.held import HeldChunks
from gpuload.runtime import threads
from gpuload.runtime.fork import after_fork, before_fork
from gpuload.runtime.turns import Limits, Turn
from gpuload.sampling.batching import BatchSpec, Cursor
from gpuload.sampling.state import Sampler

_ONE_BATCH = Limits(depth=2, nbytes=2**62)  # with room to find that no other follows


class HeadStart:
    """The next epoch's first batch, which loads while the last ones of this epoch are in use.

    Its thread ends once the batch is loaded, so nothing runs between epochs.
    If `checked`, the batch is used only if the files that it came from have not changed.
    """

    def __init__(self, *, checked: bool) -> None:
        self._checked = checked
        self._lock = threading.Lock()
        self._held: tuple[BatchSpec, PrefetchIterator] | None = None
        _HEAD_STARTS.add(self)

    def begin(self, spec: BatchSpec, stages: Stages) -> None:
        self.close()
        load = stages.load_with_version if self._checked else stages.load
        with self._lock:
            threads.check_stop()  # an epoch that was closed must leave nothing behind
            self._held = spec, stages.prefetch([spec], load, _ONE_BATCH, ordered=False)

    def take(self, wanted: BatchSpec, stages: Stages) -> Loaded | None:
        """The batch, if it is this one and is up to date. Any other is dropped, as is an error."""
        if (held := self._pop()) is None:
            return None
        spec, loading = held
        with contextlib.closing(loading), contextlib.suppress(Exception):
            if not all(map(np.array_equal, wanted, spec)):  # type: ignore[arg-type]
                loading.close()
            threads.wait_for(*loading.threads)  # a source may not be safe for two threads at once
            loaded: Loaded = next(loading)
            if not self._checked or loaded.version == stages.version(spec):
                return loaded
        return None

    def when_idle(self, spec: BatchSpec) -> Iterator[BatchSpec]:
        """Yield `spec` once no batch is loading. The held batch stays for its own epoch."""
        if (held := self._held) is not None:
            threads.wait_for(*held[1].threads)
        yield spec

    def close(self) -> None:
        if (held := self._pop()) is not None:
            held[1].close()

    def _pop(self) -> tuple[BatchSpec, PrefetchIterator] | None:
        with self._lock:
            held, self._held = self._held, None
        return held


_HEAD_STARTS: weakref.WeakSet[HeadStart] = weakref.WeakSet()


@before_fork
def _let_head_starts_finish() -> None:
    """A child would inherit any lock that their threads hold."""
    for each in list(_HEAD_STARTS):
        if (held := each._held) is not None:
            threads.join_briefly(held[1].threads)


@after_fork
def _forget_head_starts() -> None:
    for each in _HEAD_STARTS:
        each._lock, each._held = threading.Lock(), None


class _Producer:
    """The background threads' side of an epoch. It must not keep the iterator alive."""

    def __init__(
        self,
        stages: Stages,
        head_start: HeadStart,
        later: Iterator[BatchSpec],
        held: HeldChunks | None,
    ) -> None:
        self._stages = stages
        self._head_start = head_start
        self._held = held
        self._later = later  # the next epoch

    def load(self, item: tuple[int, BatchSpec | None], turn: Turn) -> Loaded:
        """None ends the epoch. The head start then takes the place of one more batch."""
        step, spec = item
        if spec is None:
            turn.wait_for_earlier()
            self._head_start.begin(next(self._later), self._stages)
            raise StopIteration
        ready = self._head_start.take(spec, self._stages) if step == 0 else None
        if self._held is None:
            return ready or self._stages.load(spec, turn)
        if self._stages.places_by_user_code:  # looking ahead runs it
            turn.wait_for_earlier()
        with self._held.during(step):
            return ready or self._stages.load(spec, turn, (self._held, step))


class EpochIterator(Iterator[Any]):
    """The batches from `sampler.upcoming` to the end of its epoch.

    It moves the sampler past each batch that the loop receives, and times the loop for the report.
    The first batch comes from `head_start` if it is there. With `load_next_epoch`, it leaves one.
    """

    def __init__(
        self,
        sampler: Sampler,
        stages: Stages,
        limits: Limits,
        transform: Transform | None,
        head_start: HeadStart,
        load_next_epoch: bool,
    ) -> None:
        self._sampler = sampler
        self._report = stages.report
        self._epoch = sampler.upcoming.epoch
        self._delivered_at: float | None = None  # when the loop last received a batch
        keyed = takes_keys(transform)
        specs = sampler.order.specs(sampler.upcoming, keyed=keyed)
        later = sampler.order.specs(Cursor(self._epoch + 1, 0), keyed=keyed)
        held = stages.held_chunks(sampler.order, sampler.upcoming, limits)
        producer = _Producer(stages, head_start, later, held)
        items = enumerate(itertools.chain(specs, [None] if load_next_epoch else []))
        self._batches = stages.prefetch(items, producer.load, limits, transform, overlap=True)

    def __next__(self) -> Any:
        report = self._report
        asked_at = time.perf_counter()
        if self._delivered_at is not None:
            report.loop_seconds += asked_at - self._delivered_at  # the loop's own step
        transform_before = report.transform_seconds + report.compile_seconds
        held_before = self._batches.held_seconds
        with profiled("wait"):
            loaded: Loaded = next(self._batches)
        self._sampler.delivered(self._epoch, loaded.after)
        self._delivered_at = time.perf_counter()
        held = self._batches.held_seconds - held_before  # for its own steps, and not for data
        waited = self._delivered_at - asked_at - held
        if not report.batches:
            transforming = report.transform_seconds + report.compile_seconds - transform_before
            report.startup_seconds = waited - transforming
        report.waited_seconds += waited
        report.loop_seconds += waited + held
        report.batches += 1
        report.samples += loaded.samples
        return loaded.batch

    def close(self) -> None:
        self._batches.close()

"""What is done to each batch, and how long that takes."""

import contextlib
import functools
import itertools
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from gpuload.loader.keys import keys_for
from gpuload.loader.report import Report
from gpuload.loader.reuse import held_chunks
from gpuload.prefetcher import Load, PrefetchIterator
from gpuload.reading.held import HeldChunks
from gpuload.reading.reader import Reader
from gpuload.runtime.turns import ALONE, Limits, Turn
from gpuload.sampling.batching import BatchSpec, Cursor, RankOrder
from gpuload.sources.core import tree
from gpuload.sources.core.adapters import DatasetSource
from gpuload.sources.core.builtin import BuiltinSource

Transform = Callable[..., Any]
_NOTHING = contextlib.nullcontext()


def profiled(name: str) -> contextlib.AbstractContextManager[Any]:
    """A range in `torch.profiler`. It costs nothing while no profiler runs."""
    running = getattr(torch.autograd.profiler, "_is_profiler_enabled", True)
    return torch.profiler.record_function(f"gpuload.{name}") if running else _NOTHING


class Loaded(NamedTuple):
    """A batch on its way through the prefetcher."""

    batch: Any
    keys: Any
    samples: int
    after: Cursor
    version: int | None = None  # of its files before they were read, for a checked head start


class Stages:
    """Threads refer to this and not to the loader, which can therefore be dropped."""

    def __init__(self, source: BuiltinSource, reader: Reader, report: Report) -> None:
        self.report = report
        self._source = source
        self._reader = reader
        self.places_by_user_code = any(each._places_by_user_code for each in tree.walk(source))

    def prefetch(
        self,
        specs: Iterable[Any],
        load: Load,
        limits: Limits,
        transform: Transform | None = None,
        *,
        ordered: bool = True,
        overlap: bool = False,
    ) -> PrefetchIterator:
        """Start loading and transforming these batches. The options are `PrefetchIterator`'s."""
        stage = None if transform is None else functools.partial(self._transform, transform)
        gpu = self._reader.gpu
        if isinstance(self._source, DatasetSource):  # a dataset's code uses the default stream
            loaded = map(load, specs, itertools.repeat(ALONE))
            return PrefetchIterator(loaded, gpu, limits, None, stage, ordered)
        overlap = overlap and any(source._reads_storage for source in tree.walk(self._source))
        return PrefetchIterator(specs, gpu, limits, load, stage, ordered, overlap)

    def held_chunks(self, order: RankOrder, start: Cursor, limits: Limits) -> HeldChunks | None:
        return held_chunks(self._source, order, start, limits, self._reader.stats)

    def load(
        self, spec: BatchSpec, turn: Turn, held: tuple[HeldChunks, int] | None = None
    ) -> Loaded:
        began = turn.clock()
        reader = self._reader.at(turn, held)
        try:
            with profiled("load"):
                batch = self._source._load(spec.indices, spec.source_keys, reader)
        except StopIteration as error:  # it would pass for the end of the epoch
            raise RuntimeError(f"the source raised StopIteration at {spec.indices}") from error
        seconds = turn.clock() - began  # before the sum is read, since other threads add to it too
        self.report.load_seconds += seconds
        return Loaded(batch, spec.transform_keys, len(spec.indices), spec.after)

    def version(self, spec: BatchSpec) -> int | None:
        return tree.version(self._source, spec.indices, spec.source_keys)

    def load_with_version(self, spec: BatchSpec, turn: Turn) -> Loaded:
        """It loads nothing if a later change could go unnoticed."""
        if (version := self.version(spec)) is None:
            raise StopIteration
        self._reader.refresh()  # so that it reads nothing older than that version
        return self.load(spec, turn)._replace(version=version)

    def _transform(self, transform: Transform, loaded: Loaded) -> Loaded:
        began = time.perf_counter()
        graphs_before = _graphs()
        batch, keys = loaded.batch, loaded.keys
        keys = keys if keys is None else keys_for(batch, keys, transform)
        try:
            with profiled("transform"):
                batch = transform(batch) if keys is None else transform(batch, keys)
        except StopIteration as error:
            raise RuntimeError("the transform raised StopIteration") from error
        if (compiled := _graphs() - graphs_before) > 0:
            self.report.compilations += compiled
            self.report.compile_seconds += time.perf_counter() - began
        else:
            self.report.transform_seconds += time.perf_counter() - began
        return loaded._replace(batch=batch)


def _graphs() -> int:
    """How many graphs Dynamo has compiled in this process."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", None)
    return counters["stats"]["unique_graphs"] if counters else 0

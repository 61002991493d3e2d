"""`gl.map`: a costly function of each sample, on threads or in processes."""

import contextlib
import functools
import inspect
import numbers
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gpuload import random
from gpuload.common.options import as_names, check_choice, check_fraction, check_int
from gpuload.reading.reader import PlanningReader, Reader
from gpuload.runtime import threads, turns
from gpuload.runtime.cores import thread_count
from gpuload.runtime.processes import Workers
from gpuload.sources.combine.split import part_of
from gpuload.sources.core.adapters import Items, Records, as_source
from gpuload.sources.core.batch import Parts
from gpuload.sources.core.collate import Failure, Results
from gpuload.sources.core.indexed import Indexed
from gpuload.sources.core.source import Source
from gpuload.tables.column import Column

_SEEDING = -2  # folded into a key, apart from the other sources' draws


def _call(function: Any, seeded: bool, dataset: Any, item: Any, seed: int) -> Any:
    item = item if dataset is None else dataset[item]
    if function is None:
        return item
    result = function(item, seed=seed) if seeded else function(item)
    if result is None:
        raise ValueError(f"{getattr(function, '__name__', 'the function')} returned None")
    return result


class Map(Source):
    """See `gl.map`.

    Attributes:
        failures: The error of each sample that was replaced, by its number in the mapped source.
    """

    def __init__(
        self,
        source: Source,
        function: Callable[..., Any] | None,
        workers: int | None,
        processes: bool,
        max_failures: float | None,
        ragged: tuple[str, ...],
    ) -> None:
        self.members, self.failures = (source,), dict[int, str]()
        self._source, self._function, self._ragged = source, function, ragged
        self._count, self._max_failures = workers, max_failures
        # A dataset's own work is done by the workers too. An iterator has to stay in this process.
        dataset = source.dataset if isinstance(source, Items) else None
        self._dataset = None if isinstance(dataset, Indexed) else dataset
        call = functools.partial(_call, function, _takes_seed(function), self._dataset)
        self._call = Workers(call) if processes else call

    def __len__(self) -> int:
        return len(self._source)

    def __repr__(self) -> str:
        name = getattr(self._function, "__name__", self._function)
        kind = "processes" if isinstance(self._call, Workers) else "threads"
        return f"map of {name} on {self._count or thread_count()} {kind}, over {self._source}"

    def identity(self) -> dict[str, Any]:
        return {"kind": "map", "of": self._source.identity()}

    def column(self, name: str) -> Column:
        return self._source.column(name)

    def homes(self) -> np.ndarray | None:
        return self._source.homes()

    def units(self, by: tuple[str, ...]) -> list[Column]:
        return self._source.units(by)

    @property
    def unit_count(self) -> int:
        return self._source.unit_count

    def part(self, kept: np.ndarray) -> Source | None:
        if isinstance(self._source, Items):  # whose samples the workers fetch
            return None
        options = self._count, isinstance(self._call, Workers), self._max_failures, self._ragged
        return Map(part_of(self._source, kept), self._function, *options)

    def start(self) -> None:
        if isinstance(self._call, Workers):
            self._call.start(self._count or thread_count())

    def close(self) -> None:
        if isinstance(self._call, Workers):
            self._call.close()

    def gather(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Parts:
        if isinstance(reader, PlanningReader):
            return {} if self._dataset is not None else self._source.gather(indices, keys, reader)
        return {"": Results(self._results(indices, keys, reader), self._ragged)}

    def _results(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> list[Any]:
        if self._dataset is not None:
            items = indices.tolist()
        elif isinstance(self._source, Map):
            items = self._source._results(indices, keys, reader)
        else:
            items = self._source.samples(indices, keys, reader)
        seeds = random.below(random.fold(keys, _SEEDING), 2**32).tolist()
        turns.await_turn()

        gpu = reader.gpu
        stream = gpu and gpu.current_stream()

        def one(row: int) -> Any:
            if isinstance(items[row], Failure):
                return items[row]
            try:
                # Any CUDA work of the function's is then in order with the batch's own.
                with gpu.use(stream) if gpu else contextlib.nullcontext():
                    return self._call(items[row], seeds[row])
            except Exception as error:
                if self._max_failures is not None:
                    return self._replaced(int(indices[row]), error, self._max_failures)
                sample = self._describe(int(indices[row]))
                error.add_note(f"This is {sample}. gl.map(on_error='replace') would take another.")
                raise

        return threads.map_all(one, range(len(items)), self._count)

    def _describe(self, index: int) -> str:
        source = self._source
        return source.table.describe(index) if isinstance(source, Records) else f"sample {index}"

    def _replaced(self, index: int, error: Exception, most: float) -> Failure:
        sample, first = self._describe(index), not self.failures
        self.failures[index] = repr(error)
        if len(self.failures) > most:
            raise RuntimeError(
                f"{len(self.failures):,} samples have failed, which is more than max_failures="
                f"{int(most)}. The last was {sample}: {error!r}"
            ) from error
        if first:
            warnings.warn(
                f"{sample} has failed with {error!r}, and another takes its place. Further "
                "failures are only counted, in `failures` and `loader.explain()`",
                stacklevel=1,
            )
        return Failure()


def _takes_seed(function: Any) -> bool:
    try:
        parameter = inspect.signature(function).parameters.get("seed")
    except (TypeError, ValueError):  # None, or a builtin
        return False
    return parameter is not None and parameter.default in (parameter.empty, None)


def map(
    source: Any,
    fn: Callable[..., Any] | None = None,
    *,
    workers: int | None = None,
    processes: bool = False,
    on_error: str = "raise",
    max_failures: int | float = 100,
    ragged: str | Iterable[str] = (),
) -> Map:
    """Call `fn` on each sample when its batch is due, so after shuffling and sharding.

    The entries of a dict that `fn` returns become the batch's, and any other result becomes
    "value". Numbers and arrays are stacked, and other objects stay in a list.

    Args:
        source: A source, a table, or any sequence or map-style dataset. A table's row arrives as a
            dict of Python values. A dataset is indexed by the workers, several at a time.
        fn: If it has a parameter `seed`, that gets a number which follows from the sample's key.
            None only fetches the samples.
        workers: How many calls run at once. The default is this rank's share of the cores.
        processes: Use processes, for a function that holds the GIL. Samples and results are
            pickled.
        on_error: "raise", or "replace" a failed sample by one that its key chooses.
        max_failures: With "replace", how many distinct samples may fail on this rank; or as a
            float, what share of them.
        ragged: Entries to join end to end, with `batch` and `ptr` as in `gl.rows`.
    """
    if fn is not None and not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}, not a function: call gl.map(source, fn)")
    inner = as_source(source)
    if isinstance(max_failures, numbers.Integral):
        most: float = check_int("max_failures", max_failures, 0)
    else:
        most = check_fraction("max_failures", max_failures) * len(inner)
    replacing = check_choice("on_error", on_error, ("raise", "replace")) == "replace"
    count = None if workers is None else check_int("workers", workers)
    return Map(inner, fn, count, processes, most if replacing else None, as_names(ragged))

"""`gl.map`: a costly function of each sample, on threads or in processes."""

import contextlib
import functools
import inspect
import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import numpy as np

from gpuload import random
from gpuload.common.lazy import lazy_property
from gpuload.common.options import as_names, check_choice, check_fraction, check_int
from gpuload.reading.reader import Reader
from gpuload.runtime import threads
from gpuload.runtime.cores import thread_count
from gpuload.runtime.processes import Workers
from gpuload.sources.combine.wrapper import Wrapper
from gpuload.sources.core import tree
from gpuload.sources.core.adapters import DatasetSource, SourceLike, as_source
from gpuload.sources.core.batch import Entries
from gpuload.sources.core.builtin import BuiltinSource, Partition
from gpuload.sources.core.collate import Failure, Uncollated
from gpuload.sources.core.indexed import Indexed
from gpuload.sources.core.streams import Stream, stream_keys


def _call(function: Any, takes_seed: bool, dataset: Any, item: Any, seed: int) -> Any:
    """What a worker does for one sample. With a dataset, `item` is the sample's number."""
    item = item if dataset is None else dataset[item]
    if function is None:
        return item
    result = function(item, seed=seed) if takes_seed else function(item)
    if result is None:
        raise ValueError(f"{getattr(function, '__name__', 'the function')} returned None")
    return result


class Map(Wrapper):
    """See `gl.map`.

    Attributes:
        failures: The error of each sample that was replaced, by its number in the mapped source.
    """

    _runs_user_code = True

    def __init__(
        self,
        source: BuiltinSource,
        function: Callable[..., Any] | None,
        workers: int | None,
        processes: bool,
        max_failures: float | None,
        ragged: tuple[str, ...],
    ) -> None:
        self._members = (source,)
        self.failures: dict[int, str] = {}
        self._function = function
        self._worker_count = workers
        self._max_failures = max_failures  # None raises at the first
        self._ragged = ragged
        # The workers index a dataset themselves. An iterator has to stay in this process.
        dataset = source.dataset if isinstance(source, DatasetSource) else None
        self._dataset = None if isinstance(dataset, Indexed) else dataset
        call = functools.partial(_call, function, _takes_seed(function), self._dataset)
        self._call = Workers(call) if processes else call

    def __repr__(self) -> str:
        name = getattr(self._function, "__name__", self._function)
        kind = "processes" if isinstance(self._call, Workers) else "threads"
        return f"map of {name} on {self._worker_count or thread_count()} {kind}, over {self._inner}"

    def identity(self) -> dict[str, Any]:
        return {"kind": "map", "of": self._inner.identity()}

    def _refresh(self) -> None:
        if isinstance(self._call, Workers):
            self._call.close()  # they have the function and the data as they were at the fork

    def _numeric_columns(self) -> Iterator[tuple[str, np.ndarray]]:
        return iter(())  # the function makes the entries

    def _draws_from(self, stream: Stream) -> bool:
        return stream is Stream.SEED and _takes_seed(self._function)

    @lazy_property
    def _inner_depth(self) -> int:
        return tree.depth(self._inner, Stream.SEED)

    @lazy_property
    def _inner_maps(self) -> int:
        """It tells this map from those inside it, which get the same keys."""
        return len(_maps(self._inner))

    def _partition(self, by: tuple[str, ...]) -> Partition:
        if not isinstance(self._inner, DatasetSource):
            return super()._partition(by)
        return self._inner._partition(by)  # subsets of this map, whose workers index the dataset

    def _wrap(self, inner: BuiltinSource) -> BuiltinSource:
        processes = isinstance(self._call, Workers)
        options = self._worker_count, processes, self._max_failures, self._ragged
        return Map(inner, self._function, *options)

    def _gather_entries(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Entries:
        return {"": Uncollated(self._samples(indices, keys, reader), self._ragged)}

    def _samples(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> list[Any]:
        """The function's results as they are, which is also how an outer `gl.map` gets them."""
        fetched_here = self._dataset is None
        items = self._inner._samples(indices, keys, reader) if fetched_here else indices.tolist()
        own_keys = stream_keys(keys, Stream.SEED, self._inner_depth)
        seeds = random.below(own_keys, 2**32).tolist()
        worker_keys = random.fold(own_keys, self._inner_maps).tolist()
        reader.turn.wait_for_earlier()
        gpu = reader.gpu
        stream = gpu and gpu.current_stream()

        def compute(row: int) -> Any:
            if isinstance(items[row], Failure):
                return items[row]
            try:
                # On the batch's stream, the function's CUDA work is ordered with the batch's own.
                with gpu.use(stream) if gpu else contextlib.nullcontext():
                    if isinstance(self._call, Workers):
                        return self._call(worker_keys[row], items[row], seeds[row])
                    return self._call(items[row], seeds[row])
            except Exception as error:
                if self._max_failures is not None:
                    return self._record_failure(int(indices[row]), error, self._max_failures)
                sample = self._describe(int(indices[row]))
                error.add_note(f"This is {sample}. gl.map(on_error='replace') would take another.")
                raise

        return threads.map_all(compute, range(len(items)), self._worker_count)

    def _describe(self, index: int) -> str:
        return (
            f"sample {index}" if self._inner._table is None else self._inner._table.describe(index)
        )

    def _record_failure(self, index: int, error: Exception, limit: float) -> Failure:
        sample = self._describe(index)
        is_first = not self.failures
        self.failures[index] = repr(error)
        if len(self.failures) > limit:
            raise RuntimeError(
                f"{len(self.failures):,} samples have failed, which is more than max_failures="
                f"{int(limit)}. The last was {sample}: {error!r}"
            ) from error
        if is_first:
            warnings.warn(
                f"{sample} has failed with {error!r}, and another takes its place. Further "
                "failures are only counted, in `failures` and `loader.explain()`",
                stacklevel=1,
            )
        return Failure()


def start_workers(source: BuiltinSource) -> None:
    """Of every map within a source. The loop's thread calls this before each pass."""
    for each in _maps(source):
        if isinstance(each._call, Workers):
            each._call.start(each._worker_count or thread_count())


def close_workers(source: BuiltinSource) -> None:
    """The source stays usable."""
    for each in _maps(source):
        if isinstance(each._call, Workers):
            each._call.close()


def count_failures(source: BuiltinSource) -> int:
    return sum(len(each.failures) for each in _maps(source))


def _maps(source: BuiltinSource) -> list[Map]:
    return [each for each in tree.walk(source) if isinstance(each, Map)]


def _takes_seed(function: Any) -> bool:
    try:
        parameter = inspect.signature(function).parameters.get("seed")
    except (TypeError, ValueError):  # None, or a builtin
        return False
    return parameter is not None and parameter.default in (parameter.empty, None)


def map(
    source: SourceLike,
    fn: Callable[..., Any] | None = None,
    *,
    workers: int | None = None,
    processes: bool = False,
    on_error: Literal["raise", "replace"] = "raise",
    max_failures: int | float = 100,
    ragged: str | Iterable[str] = (),
) -> Map:
    """Call `fn` on each sample when its batch is loaded, so after shuffling and sharding.

    If `fn` returns a dict, its entries become the batch's. Any other result becomes the entry
    "value". Numbers and arrays are stacked, and other objects stay in a list.

    Args:
        source: A source, a table, or any sequence or map-style dataset. A table's row arrives as a
            dict of Python values. A dataset is indexed by the workers, several at a time.
        fn: If it has a parameter `seed`, that gets an integer derived from the sample's key. None
            only fetches the samples.
        workers: How many calls run at once. The default is the number of cores that this rank has.
        processes: Use processes, for a function that holds the GIL. Samples and results are
            pickled. Before each sample, its key seeds `numpy.random`, torch and `random`.
        on_error: "raise", or "replace" a failed sample by one that its key chooses.
        max_failures: With "replace", how many distinct samples may fail on this rank. A float is a
            fraction of the source.
        ragged: Entries to concatenate, with `batch` and `ptr` as in `gl.rows`.
    """
    if fn is not None and not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}, not a function: call gl.map(source, fn)")
    inner = as_source(source)
    if isinstance(max_failures, numbers.Integral):
        limit: float = check_int("max_failures", max_failures, 0)
    else:
        limit = check_fraction("max_failures", max_failures) * len(inner)
    replace = check_choice("on_error", on_error, ("raise", "replace")) == "replace"
    count = None if workers is None else check_int("workers", workers)
    return Map(inner, fn, count, processes, limit if replace else None, as_names(ragged))

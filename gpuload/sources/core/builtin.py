"""The private hooks that the loader, the sampler and other sources use, beyond `gl.Source`.

They are not on `gl.Source`, where a user's own attributes, such as `_table` or `_load`, would take
their place. `adapters.as_source` gives them to whatever a user passes in.
"""

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gpuload import random
from gpuload.reading.reader import Reader
from gpuload.sources.core import batch
from gpuload.sources.core.batch import Entries
from gpuload.sources.core.collate import Uncollated
from gpuload.sources.core.details import (
    Details,
)
from gpuload.sources.core.source import Source, single_sample
from gpuload.sources.core.streams import Stream, stream_keys
from gpuload.sources.core.unread import UnreadPatches
from gpuload.tables.column import Column
from gpuload.tables.table import Table

_MAX_REPLACEMENTS = 100  # in a row, for one sample


class Partition(NamedTuple):
    """How `gl.split` may divide a source.

    It assigns *units* to the parts. A unit is a sample, unless separating the samples would not
    separate their data: it is an image for `gl.anywhere`, and a time for `gl.time_windows`.
    """

    columns: list[Column]  # a row for each unit; units with equal rows go to the same part
    # Makes a part from a mask of the units. None means a plain subset of the samples.
    build: Callable[[np.ndarray], "BuiltinSource"] | None = None
    consecutive: bool = False  # the parts are periods, and not random selections


class Population(NamedTuple):
    """All that a source takes its samples from, whether or not each has given one."""

    columns: list[Column]  # a row for each image, or for each row of a table
    images: np.ndarray | None  # the identity of each row's image; None for the rows of a table


def numeric(columns: Mapping[str, Column]) -> Iterator[tuple[str, np.ndarray]]:
    return ((name, each.values) for name, each in columns.items() if each.labels is None)


class BuiltinSource(Source):
    """A source of gpuload's own. It must define `__len__`, `_gather_entries` and `identity`."""

    _members: Sequence["BuiltinSource"] = ()  # the sources that it is built on

    # These describe the source itself. `tree.walk` reaches its members.
    _reads_storage = False  # it pays to load several batches at once
    _runs_user_code = False
    _places_by_user_code = False  # `_patches_to_read` may run it too
    _reads_only_patches = False  # all that can change in a sample is in `_patches_to_read`
    _at_spacing = False  # it gives the entry `stored_origin`
    _shares_data = False  # a sample reads other samples' data
    _table: Table | None = None  # if the samples are simply its rows
    _collections: Mapping[str, Any] = MappingProxyType({})  # that it cuts patches from, by field
    # Set on a part of a split: the images that were dealt to it, if whole images were dealt.
    _dealt_images: frozenset[str] | None = None

    @abc.abstractmethod
    def _gather_entries(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Entries:
        """`gather`, with patches left unread so that an outer source can read them in one plan.

        The result depends only on the indices and the keys, and the caller owns it. This may run
        for several batches at once, so call `reader.turn.wait_for_earlier` before any user's code.
        """

    def gather(self, indices: np.ndarray, keys: Tensor) -> dict[str, Any]:
        loaded = self._load(np.asarray(indices, np.int64), np.asarray(keys), Reader(None))
        del loaded["index"]
        return loaded

    def _load(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Any:
        """The finished batch. The loader uploads what is not on `reader`'s device yet."""
        return batch.finish(self._gather_and_replace(indices, keys, reader), reader)

    def _refresh(self) -> None:
        """Drop what it keeps of data that may have changed. A loader calls this before each pass.

        Another loader's threads may be using the source meanwhile.
        """

    def _stratified(self, names: tuple[str, ...]) -> "BuiltinSource":
        """A source whose samples each keep their value of these columns, for a sampler."""
        return self

    def _samples(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> list[Any]:
        """Each sample alone, on the CPU, for `gl.map`. One that has failed is a `Failure`."""
        reader = reader.on_host()
        entries = self._gather_entries(indices, keys, reader) | {"index": indices.copy()}
        return batch.separate(entries, reader)

    def __getitem__(self, index: int) -> Any:
        reader = Reader(None)
        entries = self._gather_and_replace(*single_sample(index, len(self)), reader)
        return batch.separate(entries, reader)[0]

    def _gather_and_replace(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Entries:
        """Only the outermost source replaces failed samples, so that none crosses a split."""
        entries = self._gather_entries(indices, keys, reader)
        entries["index"] = indices.copy()
        for _ in range(_MAX_REPLACEMENTS):
            failed = [each.failed() for each in entries.values() if isinstance(each, Uncollated)]
            if not any(map(any, failed)):
                return entries
            rows = np.flatnonzero(np.any(failed, axis=0))
            keys = stream_keys(keys, Stream.REPLACEMENT)
            others = random.below(stream_keys(keys[rows], Stream.REPLACEMENT), len(self))
            replacements = self._gather_entries(others, keys[rows], reader) | {"index": others}
            order = np.arange(len(indices))
            order[rows] = len(indices) + np.arange(len(rows))
            entries = batch.merge([entries, replacements], order, reader.gpu)
        raise RuntimeError(f"{_MAX_REPLACEMENTS} samples in a row have failed: see source.failures")

    def _patches_to_read(self, indices: np.ndarray, keys: np.ndarray) -> list[UnreadPatches]:
        """All that the reader would be asked for, for these samples."""
        return []

    def _details(self) -> Details:
        """What decides its own samples, beyond its `identity`."""
        return {}

    def column(self, name: str) -> Column:
        raise ValueError(f"{self._title} has no column {name!r}: pass a value for each sample")

    def _chunk_ids(self) -> np.ndarray | None:
        """A number for each sample, equal within a chunk. None if neighbours share chunks."""
        return None

    def _partition(self, by: tuple[str, ...]) -> Partition:
        """How to split it so that equal values of these columns stay together."""
        return Partition([self.column(name) for name in by] or [Column(np.arange(len(self)))])

    def _population(self, by: tuple[str, ...]) -> Population | None:
        """What `gl.split` deals out. None if that is only what the samples have."""
        return None

    def _numeric_columns(self) -> Iterator[tuple[str, np.ndarray]]:
        """The numbers from tables in its batches, also its members', by the entries' names."""
        for member in self._members:
            yield from member._numeric_columns()

    def _draws_from(self, stream: Stream) -> bool:
        """Whether the source itself draws from this stream of a sample's key."""
        return False

    def _fixed_tiles(self, indices: np.ndarray) -> tuple[Any, np.ndarray] | None:
        """For `gl.stitch`: the `gl.patches` source behind these samples, and their numbers in it.

        None unless each sample is one patch, at a place that does not depend on its key.
        """
        return None

    @property
    def _title(self) -> str:
        """What messages call it."""
        return f"gl.{self.identity()['kind']}"

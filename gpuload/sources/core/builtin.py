"""What the loader, the sampler and other sources ask of a source, beyond `gl.Source`.

These hooks are not on `gl.Source`, where a user's own attributes (`samples`, `start`, `load`)
would collide with them. `adapters.as_source` gives them to whatever a user passes in.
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
    SAMPLES_PROBED,
    Details,
    evenly_spaced,
    hash_details,
    hash_values,
)
from gpuload.sources.core.source import Source, single_sample
from gpuload.sources.core.streams import Stream, stream_keys
from gpuload.sources.core.unread import ReadCost, UnreadPatches, cost_of, read_all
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


class BuiltinSource(Source):
    """A source of gpuload's own. It must define `__len__`, `gather_entries` and `identity`."""

    members: Sequence["BuiltinSource"] = ()  # the sources that it is built on

    # These describe the source itself. `walk` reaches its members.
    reads_storage = False  # it pays to load several batches at once
    runs_user_code = False
    follows_epoch = False  # it has a `set_epoch`, so the next epoch cannot be loaded early
    shares_data = False  # a sample reads other samples' data
    loads_on_side_stream = True  # of CUDA; only the outermost source's value counts
    failure_count = 0  # samples that were replaced
    table: Table | None = None  # if the samples are simply its rows
    fields: Mapping[str, Any] = MappingProxyType({})  # the `gl.images` that it cuts patches from
    # Set on a part of a split: the images that were dealt to it, if whole images were dealt.
    dealt_images: frozenset[str] | None = None

    @abc.abstractmethod
    def gather_entries(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Entries:
        """`gather`, with patches left unread so that an outer source can read them in one plan.

        The result depends only on the indices and the keys, and the caller owns it. This may run
        for several batches at once, so call `reader.turn.wait_for_earlier` before any user's code.
        """

    def gather(self, indices: np.ndarray, keys: Tensor) -> dict[str, Any]:
        loaded = self.load(np.asarray(indices, np.int64), np.asarray(keys), Reader(None))
        del loaded["index"]
        return loaded

    def load(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Any:
        """The finished batch. The loader uploads what is not on `reader`'s device yet."""
        return batch.finish(self._gather_and_replace(indices, keys, reader), reader)

    def stratified(self, names: tuple[str, ...]) -> "BuiltinSource":
        """A source whose samples each keep their value of these columns, for a sampler."""
        return self

    def samples(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> list[Any]:
        """Each sample alone, on the CPU, for `gl.map`. One that has failed is a `Failure`."""
        reader = reader.on_host()
        entries = self.gather_entries(indices, keys, reader) | {"index": indices.copy()}
        return batch.separate(entries, reader)

    def __getitem__(self, index: int) -> Any:
        reader = Reader(None)
        entries = self._gather_and_replace(*single_sample(index, len(self)), reader)
        return batch.separate(entries, reader)[0]

    def _gather_and_replace(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Entries:
        """Only the outermost source replaces failed samples, so that none crosses a split."""
        entries = self.gather_entries(indices, keys, reader)
        entries["index"] = indices.copy()
        for _ in range(_MAX_REPLACEMENTS):
            failed = [each.failed() for each in entries.values() if isinstance(each, Uncollated)]
            if not any(map(any, failed)):
                return entries
            rows = np.flatnonzero(np.any(failed, axis=0))
            keys = stream_keys(keys, Stream.REPLACEMENT)
            others = random.below(stream_keys(keys[rows], Stream.REPLACEMENT), len(self))
            replacements = self.gather_entries(others, keys[rows], reader) | {"index": others}
            order = np.arange(len(indices))
            order[rows] = len(indices) + np.arange(len(rows))
            entries = batch.merge([entries, replacements], order, reader.gpu)
        raise RuntimeError(f"{_MAX_REPLACEMENTS} samples in a row have failed: see source.failures")

    def plan(self, indices: np.ndarray, keys: np.ndarray) -> ReadCost:
        """What loading these samples would decode and deliver. Nothing is decoded."""
        return cost_of(self.patches_to_read(indices, keys))

    def patches_to_read(self, indices: np.ndarray, keys: np.ndarray) -> list[UnreadPatches]:
        """All that the reader would be asked for, for these samples."""
        return []

    def details(self) -> Details:
        """What decides its own samples, beyond its `identity`. `walk` reaches its members'."""
        return {}

    def hashed_details(self) -> dict[str, str]:
        return hash_details(each.details() for each in self.walk())

    def _probe_patches(self) -> list[str]:
        """A hash of the stored voxels of a few samples. A user's own array is not asked."""
        indices = evenly_spaced(len(self), SAMPLES_PROBED)
        hashes = []
        for index in indices[:, None]:
            entries = self.patches_to_read(index, random.fold(random.key_of(0), index))
            parts = [part for entry in entries for _, part in entry.as_stored()]
            parts = [p for p in parts if not any(array.runs_user_code for array, _ in p.inputs)]
            hashes += sorted(hash_values(each.numpy()) for each in read_all(parts, Reader(None)))
        return hashes

    def column(self, name: str) -> Column:
        raise ValueError(f"{self.title} has no column {name!r}: pass a value for each sample")

    def chunk_ids(self) -> np.ndarray | None:
        """A number for each sample, equal within a chunk. None if neighbours share chunks."""
        return None

    def partition(self, by: tuple[str, ...]) -> Partition:
        """How to split it so that equal values of these columns stay together."""
        return Partition([self.column(name) for name in by] or [Column(np.arange(len(self)))])

    def population(self, by: tuple[str, ...]) -> Population | None:
        """What `gl.split` deals out. None if that is only what the samples have."""
        return None

    def table_entries(self) -> Mapping[str, Column]:
        """The entries of a batch that come from a table."""
        return {}

    def numeric_columns(self) -> Iterator[tuple[str, np.ndarray]]:
        """The numbers from tables in its batches, also its members', by the entries' names."""
        for name, column in self.table_entries().items():
            if column.labels is None:
                yield name, column.values
        for member in self.members:
            yield from member.numeric_columns()

    def draws_from(self, stream: Stream) -> bool:
        """Whether the source itself draws from this stream of a sample's key."""
        return False

    def depth(self, stream: Stream) -> int:
        """The most users of this stream that a key can meet, from here inward."""
        inside = max((member.depth(stream) for member in self.members), default=0)
        return inside + self.draws_from(stream)

    def fixed_tiles(self, indices: np.ndarray) -> tuple[Any, np.ndarray] | None:
        """For `gl.stitch`: the `gl.patches` source behind these samples, and their numbers in it.

        None unless each sample is one patch, at a place that does not depend on its key.
        """
        return None

    def as_dataset(self) -> Any:
        """The user's dataset, if the samples are simply its items. Otherwise None."""
        return None

    def start(self) -> None:
        """Start any workers. The loop's thread calls this before each pass."""

    def close(self) -> None:
        """Release what `start` took. The source stays usable."""

    @property
    def title(self) -> str:
        """What messages call it."""
        return f"gl.{self.identity()['kind']}"

    def walk(self) -> Iterator["BuiltinSource"]:
        """This source, and all those that it is built on."""
        yield self
        for member in self.members:
            yield from member.walk()

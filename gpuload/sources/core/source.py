"""What a loader, a sampler and other sources ask of a source."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gpuload import random
from gpuload.formats.array import Array
from gpuload.reading.reader import Reader
from gpuload.sources.core import batch as parts
from gpuload.sources.core.batch import Parts
from gpuload.sources.core.collate import Failure, Results
from gpuload.tables.column import Column

_REPLACEMENTS = 100  # in a row, for one sample
_REPLACING = -1  # folded into a key, apart from the sources' own draws


class Source:
    """A numbered collection of samples that loads a whole batch at a time."""

    members: Sequence["Source"] = ()  # the sources that it is built on
    entangled = False  # a sample reads other samples' data
    reads_storage = False  # so that the loading of successive batches is worth overlapping
    in_periods = False  # it is split into consecutive parts, not random ones

    def __len__(self) -> int:
        raise NotImplementedError

    def gather(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Parts:
        """These samples, as a pure function of their numbers and keys. The caller owns them.

        It may run for several batches at once. The user's code must follow `turns.await_turn`.
        """
        raise NotImplementedError

    def identity(self) -> dict[str, Any]:
        """What tells it from other data, wherever its files lie. A loader's state holds it."""
        raise NotImplementedError

    def column(self, name: str) -> Column:
        """A value for each sample, to sample, split or relate them by."""
        raise ValueError(f"{self.title} has no column {name!r}: pass a value for each sample")

    def homes(self) -> np.ndarray | None:
        """A number for each sample, equal within a chunk. None if neighbours in order share one."""
        return None

    def units(self, by: tuple[str, ...]) -> list[Column]:
        """What `gl.split` deals out, as columns in which equal rows stay together.

        The units are the samples, unless keeping those apart would not keep their data apart.
        """
        return [self.column(name) for name in by] or [Column(np.arange(len(self)))]

    @property
    def unit_count(self) -> int:
        return len(self)

    def part(self, kept: np.ndarray) -> "Source | None":
        """The source of only these units. None where that is a plain subset of the samples."""
        return None

    def table_entries(self) -> Mapping[str, Column]:
        """The entries of a batch that come from a table."""
        return {}

    def arrays(self) -> Iterator[tuple[Array, float]]:
        """The arrays that it reads itself, each with the fraction of its chunks that it uses."""
        return iter(())

    def start(self) -> None:
        """Called from the loop's thread before a pass."""

    def close(self) -> None:
        """Give back what `start` took. The source stays usable."""

    @property
    def title(self) -> str:
        return f"gl.{self.identity()['kind']}"

    def walk(self) -> Iterator["Source"]:
        yield self
        for member in self.members:
            yield from member.walk()

    def load(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> dict[str, Any]:
        """The batch of these samples. The loader uploads what is not on `reader`'s device yet."""
        return parts.finish(self._complete(indices, keys, reader), reader)

    def samples(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> list[Any]:
        """Each of these samples alone, on the CPU. A failed one is not replaced."""
        reader = reader.on_host()
        return parts.separate(
            self.gather(indices, keys, reader) | {"index": indices.copy()}, reader
        )

    def _complete(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Parts:
        """Failed samples are replaced here, in the outermost source, so never across a split."""
        found = self.gather(indices, keys, reader)
        found["index"] = indices.copy()
        for _ in range(_REPLACEMENTS):
            failed = [part.failed() for part in found.values() if isinstance(part, Results)]
            if not any(map(any, failed)):
                return found
            rows, order = np.flatnonzero(np.any(failed, axis=0)), np.arange(len(indices))
            keys = random.fold(keys, _REPLACING)
            others = random.below(random.fold(keys[rows], _REPLACING), len(self))
            again = self.gather(others, keys[rows], reader) | {"index": others}
            order[rows] = len(indices) + np.arange(len(rows))
            found = parts.merge([found, again], order, reader.gpu)
        raise RuntimeError(f"{_REPLACEMENTS} samples in a row have failed: see source.failures")

    def __getitem__(self, index: int) -> Any:
        """One sample on the CPU, for a look at the data. It is the same at every call."""
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"sample {number} is out of range: there are {len(self)}")
        indices = np.array([number % len(self)])
        keys, reader = random.fold(random.key_of(0), indices), Reader(None)
        (sample,) = self.samples(indices, keys, reader)
        if isinstance(sample, Failure):
            (sample,) = parts.separate(self._complete(indices, keys, reader), reader)
        return sample

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

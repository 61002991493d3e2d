"""The base of the sources that are built on one other source, and `Subset`, the plainest."""

from typing import Any

import numpy as np

from gpuload.common.fingerprint import digest
from gpuload.reading.reader import Reader
from gpuload.sources.core.batch import Entries
from gpuload.sources.core.builtin import BuiltinSource, Partition
from gpuload.sources.core.unread import UnreadPatches
from gpuload.tables.column import Column


class Wrapper(BuiltinSource):
    """Forwards to the inner source.

    Attributes:
        indices: Each sample's number in the inner source. None if the numbers are the same.
    """

    indices: np.ndarray | None = None

    @property
    def inner(self) -> BuiltinSource:
        return self.members[0]

    def to_inner(self, indices: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The indices and the keys that the inner source loads for these samples."""
        return indices if self.indices is None else self.indices[indices], keys

    def __len__(self) -> int:
        return len(self.inner if self.indices is None else self.indices)

    def gather_entries(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Entries:
        return self.inner.gather_entries(*self.to_inner(indices, keys), reader)

    def patches_to_read(self, indices: np.ndarray, keys: np.ndarray) -> list[UnreadPatches]:
        return self.inner.patches_to_read(*self.to_inner(indices, keys))

    def column(self, name: str) -> Column:
        column = self.inner.column(name)
        return column if self.indices is None else column[self.indices]

    def chunk_ids(self) -> np.ndarray | None:
        ids = self.inner.chunk_ids()
        return ids if ids is None or self.indices is None else ids[self.indices]

    def partition(self, by: tuple[str, ...]) -> Partition:
        """Split the inner source, and wrap each part."""
        partition = self.inner.partition(by)
        return partition._replace(build=lambda kept: self.wrap(part(self.inner, partition, kept)))

    def stratified(self, names: tuple[str, ...]) -> BuiltinSource:
        inner = self.inner.stratified(names)
        return self if inner is self.inner else self.wrap(inner)

    def wrap(self, inner: BuiltinSource) -> BuiltinSource:
        """A source like this one, around another."""
        raise NotImplementedError


class Subset(Wrapper):
    """See `gl.subset`."""

    indices: np.ndarray

    def __init__(self, source: BuiltinSource, indices: np.ndarray) -> None:
        self.members = (source,)
        self.indices = indices
        self.dealt_images = None

    def __repr__(self) -> str:
        return f"{len(self):,} samples of {self.inner}"

    def identity(self) -> dict[str, Any]:
        return {"kind": "subset", "indices": digest(self.indices), "of": self.inner.identity()}

    def chunk_ids(self) -> np.ndarray:
        ids = super().chunk_ids()
        return self.indices if ids is None else ids

    def partition(self, by: tuple[str, ...]) -> Partition:
        """Split its own samples, since it has only some of the inner source's units."""
        if sharing := [each.title for each in self.walk() if each.shares_data and len(self)]:
            raise ValueError(
                f"the samples of {sharing[0]} share data, so a subset of them cannot be split: "
                "split first, and then take subsets"
            )
        return BuiltinSource.partition(self, by)

    def wrap(self, inner: BuiltinSource) -> BuiltinSource:
        return Subset(inner, self.indices)

    def fixed_tiles(self, indices: np.ndarray) -> tuple[Any, np.ndarray] | None:
        return self.inner.fixed_tiles(self.indices[indices])


def part(source: BuiltinSource, partition: Partition, kept: np.ndarray) -> BuiltinSource:
    """The part of `source` that has only the units in the mask `kept`."""
    if partition.build is None or not kept.any():
        return Subset(source, np.flatnonzero(kept))
    return partition.build(kept)

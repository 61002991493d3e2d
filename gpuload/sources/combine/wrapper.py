"""The base of the sources that are built on one other source, and `Subset`, the plainest."""

from typing import Any

import numpy as np

from gpuload.common.fingerprint import digest
from gpuload.reading.reader import Reader
from gpuload.sources.core import tree
from gpuload.sources.core.batch import Entries
from gpuload.sources.core.builtin import BuiltinSource, Partition
from gpuload.sources.core.unread import UnreadPatches
from gpuload.tables.column import Column


class Wrapper(BuiltinSource):
    """Forwards to the inner source.

    Attributes:
        indices: Each sample's number in the inner source. None if the numbers are the same.
    """

    _indices: np.ndarray | None = None

    @property
    def _inner(self) -> BuiltinSource:
        return self._members[0]

    def _to_inner(self, indices: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The indices and the keys that the inner source loads for these samples."""
        return indices if self._indices is None else self._indices[indices], keys

    def __len__(self) -> int:
        return len(self._inner if self._indices is None else self._indices)

    def _gather_entries(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Entries:
        return self._inner._gather_entries(*self._to_inner(indices, keys), reader)

    def _patches_to_read(self, indices: np.ndarray, keys: np.ndarray) -> list[UnreadPatches]:
        return self._inner._patches_to_read(*self._to_inner(indices, keys))

    def column(self, name: str) -> Column:
        column = self._inner.column(name)
        return column if self._indices is None else column[self._indices]

    def _chunk_ids(self) -> np.ndarray | None:
        ids = self._inner._chunk_ids()
        return ids if ids is None or self._indices is None else ids[self._indices]

    def _partition(self, by: tuple[str, ...]) -> Partition:
        """Split the inner source, and wrap each part."""
        partition = self._inner._partition(by)
        return partition._replace(build=lambda kept: self._wrap(part(self._inner, partition, kept)))

    def _stratified(self, names: tuple[str, ...]) -> BuiltinSource:
        inner = self._inner._stratified(names)
        return self if inner is self._inner else self._wrap(inner)

    def _wrap(self, inner: BuiltinSource) -> BuiltinSource:
        """A source like this one, around another."""
        raise NotImplementedError


class Subset(Wrapper):
    """See `gl.subset`."""

    _indices: np.ndarray

    def __init__(self, source: BuiltinSource, indices: np.ndarray) -> None:
        self._members = (source,)
        self._indices = indices
        self._dealt_images = None

    def __repr__(self) -> str:
        return f"{len(self):,} samples of {self._inner}"

    def identity(self) -> dict[str, Any]:
        return {"kind": "subset", "indices": digest(self._indices), "of": self._inner.identity()}

    def _chunk_ids(self) -> np.ndarray:
        ids = super()._chunk_ids()
        return self._indices if ids is None else ids

    def _partition(self, by: tuple[str, ...]) -> Partition:
        """Split its own samples, since it has only some of the inner source's units."""
        if sharing := [each._title for each in tree.walk(self) if each._shares_data and len(self)]:
            raise ValueError(
                f"the samples of {sharing[0]} share data, so a subset of them cannot be split: "
                "split first, and then take subsets"
            )
        return BuiltinSource._partition(self, by)

    def _wrap(self, inner: BuiltinSource) -> BuiltinSource:
        return Subset(inner, self._indices)

    def _fixed_tiles(self, indices: np.ndarray) -> tuple[Any, np.ndarray] | None:
        return self._inner._fixed_tiles(self._indices[indices])


def part(source: BuiltinSource, partition: Partition, kept: np.ndarray) -> BuiltinSource:
    """The part of `source` that has only the units in the mask `kept`."""
    if partition.build is None or not kept.any():
        return Subset(source, np.flatnonzero(kept))
    return partition.build(kept)

"""`gl.subset` and `gl.split`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuload.common.fingerprint import digest
from gpuload.common.options import as_names, check_weights
from gpuload.reading.reader import Reader
from gpuload.sampling.permutation import deal
from gpuload.sources.core.adapters import Records, as_source
from gpuload.sources.core.batch import Parts
from gpuload.sources.core.source import Source
from gpuload.sources.images import match_names
from gpuload.sources.patches.source import Patches
from gpuload.tables.column import Column, joint_groups


class Subset(Source):
    """See `gl.subset`.

    Attributes:
        indices: Each sample's number in the whole source.
    """

    def __init__(self, source: Source, indices: np.ndarray) -> None:
        self.members, self.indices = (source,), indices

    def __len__(self) -> int:
        return len(self.indices)

    def __repr__(self) -> str:
        return f"{len(self):,} samples of {self.members[0]}"

    def identity(self) -> dict[str, Any]:
        return {"kind": "subset", "indices": digest(self.indices), "of": self.members[0].identity()}

    def gather(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Parts:
        return self.members[0].gather(self.indices[indices], keys, reader)

    def column(self, name: str) -> Column:
        return self.members[0].column(name)[self.indices]

    def units(self, by: tuple[str, ...]) -> list[Column]:
        if tangled := [each.title for each in self.walk() if each.entangled and len(self)]:
            raise ValueError(
                f"the samples of {tangled[0]} share data, so a subset of them cannot be split: "
                "split first, and then take subsets"
            )
        return super().units(by)

    def homes(self) -> np.ndarray:
        homes = self.members[0].homes()
        return self.indices if homes is None else homes[self.indices]


def subset(source: Any, indices: Any) -> Any:
    """Some samples of a source, or rows of a table: by number, or by a truth value for each."""
    inner, chosen = as_source(source), np.asarray(indices)
    if chosen.dtype == bool and chosen.shape == (len(inner),):
        chosen = np.flatnonzero(chosen)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
        raise TypeError(
            f"indices is {chosen.dtype} of shape {chosen.shape}: give sample numbers, or a truth "
            f"value for each of {len(inner):,} samples"
        )
    if (outside := chosen[(chosen < 0) | (chosen >= len(inner))]).size:
        raise IndexError(f"sample {outside[0]} is out of range: there are {len(inner):,}")
    chosen = chosen.astype(np.int64)
    return inner.table.take(chosen) if isinstance(inner, Records) else Subset(inner, chosen)


def split(
    source: Any, shares: Sequence[float], by: str | Sequence[str] | None = None, *, seed: int = 0
) -> list[Any]:
    """Disjoint parts of a source or a table, such as `train, test = split(source, [0.8, 0.2])`.

    Time windows are split into consecutive periods, and no window lies across two.

    Args:
        shares: Each part's share of the groups. Each gets at least one.
        by: Columns whose equal values form a group that stays together. The default is the image,
            for patches and for a table that names one, so a field of view or a slide is never on
            both sides. "index", and the default for the other sources, is each sample alone.
    """
    inner, columns = as_source(source), as_names(by)
    weights = check_weights("shares", shares, np.size(shares), "parts")
    if by is None and any(isinstance(each, Patches) for each in inner.walk()):
        columns = ("image",)
    elif by is None and isinstance(inner, Records):
        columns = tuple(match_names.usual_columns(inner.table))
    units = inner.units(() if columns == ("index",) else columns)
    groups = joint_groups(units, len(units[0]))
    count, what = int(groups.max(initial=-1)) + 1, f"values of {list(columns or ['index'])}"
    dealt = deal(count, weights, seed, what)
    dealt = np.sort(dealt) if any(each.in_periods for each in inner.walk()) else dealt
    found = [part_of(inner, dealt[groups] == number) for number in range(len(weights))]
    return [each.table if isinstance(each, Records) else each for each in found]


def part_of(source: Source, kept: np.ndarray) -> Source:
    own = source.part(kept) if kept.any() else None
    return Subset(source, np.flatnonzero(kept)) if own is None else own

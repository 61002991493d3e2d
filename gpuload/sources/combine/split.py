"""`gl.subset` and `gl.split`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuload.common.options import as_names, check_weights
from gpuload.sampling.permutation import deal
from gpuload.sources.combine.wrapper import Subset, part
from gpuload.sources.core.adapters import as_source
from gpuload.sources.core.builtin import BuiltinSource
from gpuload.sources.images import match_names
from gpuload.tables.column import joint_groups


def subset(source: Any, indices: Any) -> Any:
    """Some samples of a source, or some rows of a table.

    Args:
        indices: The samples' numbers, or a boolean mask with a value for each sample.
    """
    inner = as_source(source)
    chosen = np.asarray(indices)
    if chosen.dtype == bool and chosen.shape == (len(inner),):
        chosen = np.flatnonzero(chosen)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
        raise TypeError(
            f"indices is {chosen.dtype} of shape {chosen.shape}: give sample numbers, or a boolean "
            f"for each of {len(inner):,} samples"
        )
    if (outside := chosen[(chosen < 0) | (chosen >= len(inner))]).size:
        raise IndexError(f"sample {outside[0]} is out of range: there are {len(inner):,}")
    chosen = chosen.astype(np.int64)
    return Subset(inner, chosen) if inner.table is None else inner.table.take(chosen)


def split(
    source: Any, shares: Sequence[float], by: str | Sequence[str] | None = None, *, seed: int = 0
) -> list[Any]:
    """Disjoint parts of a source or a table, such as `train, test = split(source, [0.8, 0.2])`.

    Time windows are split into consecutive periods, and no window lies across two.

    Args:
        shares: The fraction of the groups that each part gets. Each gets at least one group.
        by: Columns whose equal values form a group that stays together. For patches, and for a
            table that names images, the default is the image. A field of view or a slide is then
            never on both sides. For other sources the default is "index": each sample alone.
    """
    inner = as_source(source)
    fractions = check_weights("shares", shares, np.size(shares), "parts")
    names = _default_columns(inner) if by is None else as_names(by)
    partition = inner.partition(() if names == ("index",) else names)
    group_of_unit = joint_groups(partition.columns, len(partition.columns[0]))
    group_count = int(group_of_unit.max(initial=-1)) + 1
    part_of_group = deal(group_count, fractions, seed, f"values of {list(names or ['index'])}")
    if partition.consecutive:
        part_of_group = np.sort(part_of_group)
    part_of_unit = part_of_group[group_of_unit]
    parts = [part(inner, partition, part_of_unit == number) for number in range(len(fractions))]
    return [each if each.table is None else each.table for each in parts]


def _default_columns(source: BuiltinSource) -> tuple[str, ...]:
    if any(each.fields for each in source.walk()):
        return ("image",)
    return () if source.table is None else tuple(match_names.usual_columns(source.table))

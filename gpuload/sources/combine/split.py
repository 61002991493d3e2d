"""`gl.subset` and `gl.split`."""

import warnings
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

import numpy as np
import numpy.typing as npt

from gpuload.common.options import as_names, check_weights
from gpuload.sampling.permutation import deal
from gpuload.sources.combine.wrapper import Subset, part
from gpuload.sources.core import tree
from gpuload.sources.core.adapters import SourceLike, as_source
from gpuload.sources.core.builtin import BuiltinSource, Partition, Population
from gpuload.sources.core.source import Source
from gpuload.sources.images import match_names
from gpuload.sources.images.cohort import check_complete
from gpuload.sources.images.collection import Images
from gpuload.tables.column import Column, joint_groups
from gpuload.tables.table import Table

if TYPE_CHECKING:  # it imports zarr
    from gpuload.sources.time_windows.source import TimeWindows

By = str | Sequence[str] | None
# A collection, a table and time windows give parts of their own kind.
Kind = TypeVar("Kind", Images, Table, "TimeWindows", Source)


@overload
def subset(source: Table, indices: npt.ArrayLike) -> Table: ...
@overload
def subset(source: Source, indices: npt.ArrayLike) -> Source: ...
@overload
def subset(source: SourceLike, indices: npt.ArrayLike) -> Source | Table: ...
def subset(source: SourceLike, indices: npt.ArrayLike) -> Source | Table:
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
    return Subset(inner, chosen) if inner._table is None else inner._table.take(chosen)


@overload
def split(source: Kind, shares: Sequence[float], by: By = None, *, seed: int = 0) -> list[Kind]: ...
@overload
def split(
    source: SourceLike, shares: Sequence[float], by: By = None, *, seed: int = 0
) -> list[Source | Table]: ...
def split(
    source: SourceLike, shares: Sequence[float], by: By = None, *, seed: int = 0
) -> list[Any]:
    """Disjoint parts of a source, a table or a collection of images.

    Call it as `train, test = split(source, [0.8, 0.2])`.

    An image's part depends only on its collection and the seed, however the image is sampled.
    Time windows are split into consecutive periods, and no window lies across two.

    Args:
        shares: The fraction of the groups that each part gets. Each gets at least one group.
        by: Columns whose equal values form a group that stays together. For patches, and for a
            table that names images, the default is the image. A field of view or a slide is then
            never on both sides. Images can also be split by "well", by "plate", or by the columns
            of their `table=`. For other sources the default is "index": each sample alone.
    """
    fractions = check_weights("shares", shares, np.size(shares), "parts")
    if isinstance(source, Images):
        return _split_images(source, fractions, as_names(by) or ("image",), seed)
    inner = as_source(source)
    names = _group_columns(inner, by)
    partition = inner._partition(() if names == ("index",) else names)
    by_sample = names == ("index",) or partition.consecutive
    populations = [] if by_sample else _populations(inner, names)
    what = f"values of {list(names or ['index'])}"
    part_of_unit, images = _deal(partition, populations, fractions, seed, what)
    if np.setdiff1d(np.flatnonzero(fractions), part_of_unit).size:
        warnings.warn(
            f"a part would have no samples, so only the {what} that have some are split. Another "
            "source of the same images may then split differently: use another seed, or give "
            "only the images that have samples",
            stacklevel=2,
        )
        part_of_unit, images = _deal(partition, [], fractions, seed, what)
    parts = [part(inner, partition, part_of_unit == number) for number in range(len(fractions))]
    for number, each in enumerate(parts):
        each._dealt_images = frozenset(image for image in images if images[image] == number)
    return [each if each._table is None else each._table for each in parts]


def _split_images(
    images: Images, fractions: np.ndarray, names: tuple[str, ...], seed: int
) -> list[Images]:
    columns = []
    for name in names:
        column = images.column("image" if name in ("index", "image_index") else name)
        if column is None:
            known = ["image", *(images.table.names if images.table else ())]
            raise ValueError(
                f"these images have no {name!r}, only {known}: 'well' and 'plate' are for plates, "
                "and other names need gl.images(table=)"
            )
        columns.append(check_complete(column, name, images.names))
    parts, _ = _deal(Partition(columns), [], fractions, seed, f"values of {list(names)}")
    return [images[parts == number] for number in range(len(fractions))]


def _group_columns(source: BuiltinSource, by: str | Sequence[str] | None) -> tuple[str, ...]:
    has_images = any(each._collections for each in tree.walk(source))
    if by is not None:
        return ("image",) if has_images and as_names(by) == ("image_index",) else as_names(by)
    if has_images:
        return ("image",)
    return () if source._table is None else tuple(match_names.usual_columns(source._table))


def _populations(source: BuiltinSource, names: tuple[str, ...]) -> list[Population]:
    """Those of all sources within this one. A part of an earlier split has only its own images."""
    own = source._population(names)
    found = [own] if own else [p for each in source._members for p in _populations(each, names)]
    if (dealt := source._dealt_images) is None:
        return found
    kept = []
    for columns, images in found:
        if images is not None and (rows := [i for i, each in enumerate(images) if each in dealt]):
            kept.append(Population([column[rows] for column in columns], images[rows]))
    return kept


def _deal(
    partition: Partition,
    populations: list[Population],
    fractions: np.ndarray,
    seed: int,
    what: str,
) -> tuple[np.ndarray, dict[str, int]]:
    """The part of each unit, and that of each image in the populations.

    Each population is dealt alone, so that its parts do not depend on the sources around it.
    What is left is dealt together: groups in no population, or in one that is too small.
    """
    tables = [*[each.columns for each in populations], partition.columns]
    joined = [Column.join(c) if populations else c[0] for c in zip(*tables, strict=True)]
    groups = joint_groups(joined, len(joined[0]))
    *groups_of, group_of_unit = np.split(groups, np.cumsum([len(t[0]) for t in tables])[:-1])
    part_of_group = np.full(groups.max(initial=-1) + 1, -1)
    needed = np.count_nonzero(fractions)
    for members in _merge_overlapping(map(_in_own_order, populations, groups_of)):
        if len(members) >= needed:
            part_of_group[members] = deal(len(members), fractions, seed, what)
    left = part_of_group < 0
    if left.sum() >= needed or left.all():
        part_of_group[left] = deal(int(left.sum()), fractions, seed, what)
    else:
        part_of_group[left] = fractions.argmax()
    if partition.consecutive:
        part_of_group = np.sort(part_of_group)
    images: dict[str, int] = {}
    for population, own in zip(populations, groups_of, strict=True):
        if population.images is not None:
            images.update(zip(population.images, part_of_group[own].tolist(), strict=True))
    return part_of_group[group_of_unit], images


def _in_own_order(population: Population, groups: np.ndarray) -> list[int]:
    """A population's distinct groups, in the order that they would have if it were split alone."""
    own = joint_groups(population.columns, len(groups))
    return groups[np.unique(own, return_index=True)[1]].tolist()


def _merge_overlapping(lists: Iterable[list[int]]) -> list[list[int]]:
    """Join the lists that have a number in common, keeping the order of first appearance."""
    merged: list[dict[int, None]] = []
    for numbers in map(dict.fromkeys, lists):
        overlapping = [each for each in merged if not each.keys().isdisjoint(numbers)]
        merged = [each for each in merged if each not in overlapping]
        merged.append({number: None for each in (*overlapping, numbers) for number in each})
    return [list(each) for each in merged]

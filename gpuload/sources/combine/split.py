"""`gl.subset` and `gl.split`."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

import numpy as np
import numpy.typing as npt

from gpuload.common.options import as_names, check_weights
from gpuload.sampling.permutation import deal
from gpuload.sources.combine import groups
from gpuload.sources.combine.wrapper import Subset, part
from gpuload.sources.core import tree
from gpuload.sources.core.adapters import SourceLike, as_source
from gpuload.sources.core.builtin import BuiltinSource, Partition, Population
from gpuload.sources.core.source import Source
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

    An image's part depends only on its collection and the seed, however the image is sampled or
    the files are listed. Time windows are split into consecutive periods, and no window lies
    across two.

    Args:
        shares: The fraction of the groups that each part gets. Each gets at least one group.
        by: Columns whose equal values form a group that stays together. For patches, and for
            tables that name images, the default is the image. A field of view or a slide is then
            never on both sides. Images can also be split by "well", by "plate", or by the columns
            of their `table=`. If that table has further columns, there is no default. For other
            sources the default is "index": each sample alone, with any copies of it.
    """
    fractions = check_weights("shares", shares, np.size(shares), "parts")
    if isinstance(source, Images):
        return _split_images(source, fractions, as_names(by), seed)
    inner = as_source(source)
    fields = [field for each in tree.walk(inner) for field in each._collections.values()]
    names = _group_columns(inner, fields, as_names(by))
    partition = inner._partition(names)
    what = f"values of {list(names or ['index'])}"
    populations: list[Population] = []
    listed: list[Population] = []
    if names and not partition.consecutive:
        for name, column in zip(names, partition.columns, strict=True):
            if name != "image" or not fields:
                groups.check_names(name, column)
        populations, listed = _populations(inner, names)
    elif not partition.consecutive:
        samples = groups.with_copies_joined(inner, partition.columns[0])
        partition = partition._replace(columns=[samples])
    part_of_unit, images = _deal(partition, populations, listed, fractions, seed, what)
    if (empty := np.setdiff1d(np.flatnonzero(fractions), part_of_unit)).size:
        raise ValueError(
            f"part {empty[0]} would be empty, since the {what} that it gets have no samples: pass "
            "another seed=, or give only the images and rows that have samples"
        )
    parts = [part(inner, partition, part_of_unit == number) for number in range(len(fractions))]
    for number, each in enumerate(parts):
        each._dealt_images = frozenset(image for image in images if images[image] == number)
    return [each if each._table is None else each._table for each in parts]


def _split_images(
    images: Images, fractions: np.ndarray, names: tuple[str, ...], seed: int
) -> list[Images]:
    if not names:
        groups.check_no_cohort([images])
    names = tuple("image" if name in ("index", "image_index") else name for name in names)
    names = names or ("image",)
    columns = []
    for name in names:
        if (column := images.column(name)) is None:
            known = ["image", *(images.table.names if images.table else ())]
            raise ValueError(
                f"these images have no {name!r}, only {known}: 'well' and 'plate' are for plates, "
                "and other names need gl.images(table=)"
            )
        columns.append(check_complete(column, name, images.names))
        if name != "image":
            groups.check_names(name, column)
    listed = [_in_path_order(Population(columns, images.identities()), images)]
    parts, _ = _deal(Partition(columns), [], listed, fractions, seed, f"values of {list(names)}")
    return [images[parts == number] for number in range(len(fractions))]


def _group_columns(
    source: BuiltinSource, fields: list[Images], by: tuple[str, ...]
) -> tuple[str, ...]:
    """No columns stand for single samples."""
    if by == ("index",):
        return ()
    if fields and by == ("image_index",):
        return ("image",)
    if by:  # in the order in which a concatenation gives them
        return tuple(sorted(dict.fromkeys(by), key=lambda name: name != "source_index"))
    groups.check_no_cohort(fields)
    return ("image",) if fields else groups.table_image_columns(source)


def _populations(
    source: BuiltinSource, names: tuple[str, ...]
) -> tuple[list[Population], list[Population]]:
    """Those of all sources within this one, and those of all its collections of images.

    In the first, a part of an earlier split has only its own images.
    """
    found, listed = [], []
    if (own := source._population(names)) is None:
        for member in sorted(source._members, key=_only_file):
            of_member = _populations(member, names)
            found += of_member[0]
            listed += of_member[1]
    elif own.images is None:
        found = [own]
    else:
        found = listed = [_in_path_order(own, next(iter(source._collections.values())))]
    if (dealt := source._dealt_images) is None:
        return found, listed
    kept = []
    for columns, images in found:
        if images is not None and (rows := [i for i, each in enumerate(images) if each in dealt]):
            kept.append(Population([column[rows] for column in columns], images[rows]))
    return kept, listed


def _only_file(source: BuiltinSource) -> str:
    """The path of a source of one image. A concatenation of such sources is a list of files."""
    fields = (field for each in tree.walk(source) for field in each._collections.values())
    lead = next(fields, None)
    return (lead.paths[0] or "") if lead and len(lead) == 1 and not lead.places[0] else ""


def _in_path_order(population: Population, images: Images) -> Population:
    """As a glob lists them. The images of one plate, and arrays in memory, keep their order."""
    assert population.images is not None
    stores = [
        (path or "").removesuffix(f"/{place}")
        for path, place in zip(images.paths, images.places, strict=True)
    ]
    numbers = images.taken_from[1].tolist()
    keys = dict(zip(images.identities(), zip(stores, numbers, strict=True), strict=True))
    row_keys = [keys[image] for image in population.images]
    rows = sorted(range(len(row_keys)), key=row_keys.__getitem__)
    return Population([column[rows] for column in population.columns], population.images[rows])


def _deal(
    partition: Partition,
    populations: list[Population],
    listed: list[Population],
    fractions: np.ndarray,
    seed: int,
    what: str,
) -> tuple[np.ndarray, dict[str, int]]:
    """The part of each unit, and that of each image in the populations.

    Each population is dealt alone, so that its parts do not depend on the sources around it.
    What is left is dealt together: groups in no population, or in one that is too small. They
    are taken in the order of the images in `listed`, or else in that of their values.
    """
    tables = [*[each.columns for each in (*listed, *populations)], partition.columns]
    starts = np.cumsum([0, *[len(columns[0]) for columns in tables]])
    joined = [Column.join(c) if len(c) > 1 else c[0] for c in zip(*tables, strict=True)]
    joined = [groups.in_sorted_order(column, starts[len(listed)]) for column in joined]
    group_of_row = joint_groups(joined, starts[-1])
    *groups_of, group_of_unit = np.split(group_of_row, starts[1:-1])[len(listed) :]
    part_of_group = np.full(group_of_row.max(initial=-1) + 1, -1)
    needed = np.count_nonzero(fractions)
    for members in _merge_overlapping(map(_in_own_order, populations, groups_of)):
        if len(members) >= needed:
            part_of_group[members] = deal(len(members), fractions, seed, what)
    present = np.unique(group_of_row[starts[len(listed)] :])
    left = present[part_of_group[present] < 0]
    if len(left) >= needed or len(left) == len(present):
        part_of_group[left] = deal(len(left), fractions, seed, what)
    else:
        part_of_group[left] = fractions.argmax()
    if partition.consecutive:
        part_of_group = np.sort(part_of_group)
    images: dict[str, int] = {}
    for population, own in zip(populations, groups_of, strict=True):
        if population.images is not None:
            images.update(zip(population.images, part_of_group[own].tolist(), strict=True))
    return part_of_group[group_of_unit], images


def _in_own_order(population: Population, group_of_row: np.ndarray) -> list[int]:
    """A population's distinct groups, in the order that they would have if it were split alone."""
    columns = population.columns
    if population.images is None:
        columns = [groups.in_sorted_order(column) for column in columns]
    own = joint_groups(columns, len(group_of_row))
    return group_of_row[np.unique(own, return_index=True)[1]].tolist()


def _merge_overlapping(lists: Iterable[list[int]]) -> list[list[int]]:
    """Join the lists that have a number in common, keeping the order of first appearance."""
    merged: list[dict[int, None]] = []
    for numbers in map(dict.fromkeys, lists):
        overlapping = [each for each in merged if not each.keys().isdisjoint(numbers)]
        merged = [each for each in merged if each not in overlapping]
        merged.append({number: None for each in (*overlapping, numbers) for number in each})
    return [list(each) for each in merged]

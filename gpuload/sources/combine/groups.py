"""Which samples belong together: those of one image, of one name, and copies of one sample."""

import collections
import re
import unicodedata
from collections.abc import Iterable

import numpy as np

from gpuload.sources.combine.concat import Concat
from gpuload.sources.combine.wrapper import Subset
from gpuload.sources.core import tree
from gpuload.sources.core.adapters import DatasetSource, UserSource
from gpuload.sources.core.builtin import BuiltinSource
from gpuload.sources.images import match_names
from gpuload.sources.images.collection import Images
from gpuload.tables.column import Column, joint_groups
from gpuload.tables.converting import MISSING_WORDS


def check_no_cohort(fields: Iterable[Images]) -> None:
    """Any column of the images' table may tie images together, as a patient does."""
    for field in fields:
        if further := [name for name in field.table_entries() if name not in field.naming_columns]:
            raise ValueError(
                f"the images' table has the columns {further}, and images that share a value may "
                "have to stay together: pass by= with such a column, or by='image' if none must"
            )


def table_image_columns(source: BuiltinSource) -> tuple[str, ...]:
    """The columns by which the tables within a source name their images, if they do."""
    tables = [each._table for each in tree.walk(source) if not each._members]
    found = [[] if table is None else match_names.usual_columns(table) for table in tables]
    names = max(found, key=len)
    for table, own in zip(tables, found, strict=True):
        if names and (table is None or own != [table.find(name) for name in names]):
            raise ValueError(
                f"one source names its images in {names}, and another does not: give all these "
                "columns, or pass by= to gl.split and across_images=True to gl.related"
            )
    return tuple(names)


def check_names(name: str, column: Column) -> None:
    """Refuse values that leave it open which samples belong together."""
    spellings = collections.defaultdict(list)
    if column.labels is not None:
        for label in column.take(column.groups()[1]):
            spellings[_plain(str(label))].append(label)
    unknown = [label for plain in MISSING_WORDS for label in spellings.get(plain, ())]
    if unknown or column.absent().any():
        what = repr(unknown[0]) if unknown and unknown[0] else "empty"
        raise ValueError(
            f"{name!r} is {what} for some samples, so they could belong in any part: fill it in, "
            "leave them out, or pass another by="
        )
    for labels in spellings.values():
        if len(labels) > 1:
            raise ValueError(
                f"{name!r} holds both {labels[0]!r} and {labels[1]!r}, which may be one group or "
                "two: spell them alike, or pass by= with a column that tells them apart"
            )


def _plain(label: str) -> str:
    """Without letter case, spaces, outer slashes, and the leading zeros of a number."""
    text = "".join(unicodedata.normalize("NFKC", label).casefold().split()).strip("/")
    return re.sub(r"^0+(?=\d+$)", "", text)


def in_sorted_order(column: Column, ordered_rows: int = 0) -> Column:
    """Numbers in place of text, so that the order of the groups is not that of the rows.

    Args:
        ordered_rows: The values in this many rows at the start come first, as they appear there.
    """
    if column.labels is None:
        return column
    groups, first = column.groups()
    keys = list(zip(first.clip(max=ordered_rows), map(str, column.take(first)), strict=True))
    order = sorted(range(len(keys)), key=keys.__getitem__)
    return Column(np.argsort(order)[groups])


def with_copies_joined(source: BuiltinSource, numbers: Column) -> Column:
    """Give the copies of a sample the least of their numbers."""
    originals = [Column(each) for each in _originals(source).T]
    groups = joint_groups(originals, len(numbers))
    least = np.full(len(numbers), numbers.values.max(initial=0))
    np.minimum.at(least, groups, numbers.values)
    return Column(least[groups])


def _originals(source: BuiltinSource) -> np.ndarray:
    """For each sample, the `id` of the innermost object that has it, and its number there."""
    if source._members:
        inner = np.concatenate([_originals(member) for member in source._members])
        if not isinstance(source, Subset):
            return inner
        joined = [each for each in tree.walk(source) if isinstance(each, Concat)]
        if len(source) and any(each._weights is not None for each in joined):
            raise ValueError(
                "gl.concat with weights repeats samples at random, so a subset of it cannot be "
                "split: split first, and then take subsets"
            )
        return inner[source._indices]
    owner: object = source
    numbers = np.arange(len(source))
    if source._table is not None:
        owner, numbers = source._table._raw, source._table.rows  # a filtered table shares `_raw`
    elif isinstance(source, DatasetSource):
        owner = source.dataset
    elif isinstance(source, UserSource):
        owner = source.source
    return np.column_stack([np.full(len(numbers), id(owner)), numbers])

"""Find each image's row in a table that describes a collection."""

import numpy as np

from gpuload.common.options import suggestion
from gpuload.sources.images import match_names
from gpuload.sources.images.paths import ImagePaths
from gpuload.tables.column import Column
from gpuload.tables.table import Table


def rows_for(images: ImagePaths, table: Table) -> tuple[Table, list[str]]:
    """The table with one row for each image, in their order; and the columns that name them.

    Rows for other images are left out. The usual columns are tried first, and then every other.
    """
    usual = match_names.usual_columns(table)
    if (usual and usual[0] == table.find("image_index")) or not any(images.paths):
        return _by_position(images, table, usual)
    best = np.empty(0), usual
    for columns in filter(None, [usual, *[[name] for name in table.names]]):
        numbers = match_names.match(table, images, columns)[0]
        if len(set(numbers[numbers >= 0])) > len(set(best[0][best[0] >= 0])):
            best = numbers, columns
        if np.isin(np.arange(len(images)), numbers).all():
            break
    return _in_order(images, table, *best), best[1]


def _by_position(images: ImagePaths, table: Table, usual: list[str]) -> tuple[Table, list[str]]:
    if usual and table.column(usual[0]).labels is None:
        return _in_order(images, table, table.numbers(usual[0]), usual), usual
    if len(table) != len(images):
        raise ValueError(
            f"arrays in memory have no names, so they take the rows in order, but there are "
            f"{len(images):,} of them and {len(table):,} rows"
        )
    return table, []


def _in_order(images: ImagePaths, table: Table, numbers: np.ndarray, columns: list[str]) -> Table:
    rows = np.flatnonzero((numbers >= 0) & (numbers < len(images)))
    counts = np.bincount(numbers[rows].astype(np.int64), minlength=len(images))
    if (counts == 1).all():
        return table.take(rows[numbers[rows].argsort()])
    wrong = np.flatnonzero(counts != 1)
    name = images.endings(above=0)[wrong[0]]
    if counts[wrong[0]]:
        first, second = np.flatnonzero(numbers == wrong[0])[:2]
        raise ValueError(
            f"{table.describe(first)} and {table.describe(second)} both name {name!r}, but table= "
            "needs one row for each image. For a row for each patch, use gl.centers or gl.corners"
        )
    if not len(rows):
        raise ValueError(
            f"no column of {table} names the images, such as {name!r}: add one, with the ends of "
            "their paths"
        )
    texts = [str(each) for each in table.text(columns[-1]).take(np.flatnonzero(numbers < 0))]
    raise ValueError(
        f"no row has {name!r}{Table.others(wrong)} in {'/'.join(columns)}"
        f"{suggestion(name, texts)}: add a row for each image, or list only those that have one"
    )


def check_complete(column: Column, name: str, image_names: list[str]) -> Column:
    """An image whose patient is unknown could belong on either side of a split."""
    if (empty := np.flatnonzero(column.absent())).size:
        raise ValueError(
            f"{image_names[empty[0]]}{Table.others(empty)} has no {name!r} in the table: fill it "
            "in, or leave the image out"
        )
    return column

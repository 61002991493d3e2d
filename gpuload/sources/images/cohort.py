"""Find each image's row in a table that describes a collection."""

from collections.abc import Sequence

import numpy as np

from gpuload.common.options import suggestion
from gpuload.sources.images import match_names
from gpuload.sources.images.paths import ImagePaths
from gpuload.tables.column import Column
from gpuload.tables.table import Table


def rows_for(images: ImagePaths, table: Table, given: Sequence[str]) -> tuple[Table, list[str]]:
    """The table with one row for each image, in their order; and the columns that name them.

    Rows for other images are left out.
    """
    columns = list(given) or match_names.usual_columns(table)
    positions = table.find("image_index")
    if (positions and [positions] == [*map(table.find, columns)]) or not any(images.paths):
        return _by_position(images, table, columns)
    names = match_names.ImageNames(images)
    if not given:
        columns = _naming_columns(names, table, columns, len(images))
    numbers, _, texts = names.match(table, columns)
    names.check_spelling(table, columns[-1], texts)
    return _in_order(images, table, numbers, columns), columns


def _naming_columns(
    names: match_names.ImageNames, table: Table, usual: list[str], count: int
) -> list[str]:
    """The usual columns if they name any image, and else the column that names the most.

    "ID" is a column like any other here, since it may as well number the rows or the patients.
    """
    if usual and usual != [table.find("ID")] and (names.match(table, usual)[0] >= 0).any():
        return usual
    found = {name: names.match(table, [name])[0] for name in table.names}
    rows_by_image = {name: np.bincount(n[n >= 0], minlength=count) for name, n in found.items()}
    best = max(found, key=lambda name: np.count_nonzero(rows_by_image[name]))
    for name, numbers in found.items():
        # The right column may have a typing error, so one that nearly fits counts too.
        nearly_fits = np.count_nonzero(rows_by_image[name] == 1) > count / 2
        if nearly_fits and ((numbers >= 0) & (numbers != found[best])).any():
            raise ValueError(
                f"the columns {best!r} and {name!r} could both name the images, and they "
                f"disagree: pass the right one, as in image={best!r}"
            )
    return [best]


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
            "needs one row for each image. Pass image= if another column names them. For a row for "
            "each patch, use gl.centers or gl.corners"
        )
    if not len(rows):
        raise ValueError(
            f"found no column of {table} that names the images, such as {name!r}: pass image= "
            "with one that holds the ends of their paths"
        )
    texts = [str(each) for each in table.text(columns[-1]).take(np.flatnonzero(numbers < 0))]
    raise ValueError(
        f"no row has {name!r}{Table.others(wrong)} in {'/'.join(columns)}"
        f"{suggestion(name, texts)}: add a row for each image, list only those that have one, or "
        "pass image= with another column"
    )


def check_complete(column: Column, name: str, image_names: list[str]) -> Column:
    """An image whose patient is unknown could belong on either side of a split."""
    if (empty := np.flatnonzero(column.absent())).size:
        raise ValueError(
            f"{image_names[empty[0]]}{Table.others(empty)} has no {name!r} in the table: fill it "
            "in, or leave the image out"
        )
    return column

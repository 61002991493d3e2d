"""Refuse the rows of units and of totals, which people put above and below their samples."""

from collections.abc import Mapping

import numpy as np

from gpuload.tables import converting
from gpuload.tables.converting import Cells
from gpuload.tables.table import Table

_LEAST_TERMS = 3  # of a sum, since 10, 20, 30 is ordinary data
_QUICK_LOOK = 100  # rows, in which most columns of text show a word


def check_edges(table: Table, columns: Mapping[str, Cells], ends: np.ndarray) -> None:
    """Look at each file's first and last row. `ends` has the row after each file's last."""
    ends = np.unique(ends[ends > 0])
    if not len(ends):
        return
    firsts = np.append(0, ends[:-1])
    lasts = ends - 1
    numeric = {}
    for name, cells in columns.items():
        if (column := table.column(name)).labels is None:
            numeric[name] = column.values
        elif (row := _lone_word(cells, np.union1d(firsts, lasts))) is not None:
            raise ValueError(
                f"{table.describe(row)} has {name}={cells.text[row].as_py()!r}, where the other "
                f"rows have numbers. {_advice(0 if row in firsts else -1)}, or text={name!r}"
            )
    if (row := _row_of_sums(list(numeric.values()), firsts, lasts)) is not None:
        raise ValueError(
            f"{table.describe(row)} holds the sums of the rows above it. {_advice(-1)}"
        )


def _advice(position: int) -> str:
    return (
        f"If it is a row of units or totals, pass gl.table(path, skip_rows=[{position}]). If it is "
        "a sample, pass skip_rows=[]"
    )


def _lone_word(cells: Cells, edges: np.ndarray) -> int | None:
    """The first of these rows that has a word, if all other rows have numbers or nothing."""
    inner = np.delete(np.arange(len(cells.text)), edges)
    if converting.words_and_numbers(cells.text.take(inner[:_QUICK_LOOK]))[0].any():
        return None
    words, numbers = converting.words_and_numbers(cells.text)
    if words[inner].any() or not 0 < words.sum() <= numbers.sum():
        return None
    return int(words.argmax())


def _row_of_sums(columns: list[np.ndarray], firsts: np.ndarray, lasts: np.ndarray) -> int | None:
    """A last row in which at least half of the numbers are sums. Others may be means."""
    numbers = np.zeros(len(lasts), int)
    sums = np.zeros(len(lasts), int)
    for column in columns:
        last = column[lasts].astype(np.float64)
        # Terms of both signs would often add up to the last by chance.
        above = np.nan_to_num(np.abs(column, dtype=np.float64), posinf=0)
        above[lasts] = 0
        has_terms = np.add.reduceat(above > 0, firsts) >= _LEAST_TERMS
        sums += has_terms & np.isclose(np.add.reduceat(above, firsts), np.abs(last), 1e-6, 0)
        numbers += np.isfinite(last)
    found = lasts[(sums > 0) & (2 * sums >= numbers)]
    return int(found[0]) if len(found) else None

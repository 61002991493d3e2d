"""Tables as columns of NumPy arrays, and the few operations that planning does on them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np


@dataclasses.dataclass
class Table:
    """Base for dataclasses whose fields are columns of equal length."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*[column[rows] for column in vars(self).values()])

    @classmethod
    def join(cls, tables: Sequence[Self]) -> Self:
        columns = zip(*[vars(table).values() for table in tables], strict=True)
        return cls(*map(np.concatenate, columns))


def starts(counts: np.ndarray) -> np.ndarray:
    """Where each item begins when items of these sizes are laid end to end."""
    return np.cumsum(counts) - counts


def expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Repeat row i `counts[i]` times. Returns each copy's row and its number within that row."""
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.arange(len(rows)) - starts(counts)[rows]


def changes(*columns: np.ndarray) -> np.ndarray:
    """True for the first row, and for each row that differs from the one before it."""
    result = np.zeros(len(columns[0]), bool)
    result[:1] = True
    for column in columns:
        result[1:] |= column[1:] != column[:-1]
    return result


def merge(
    first: np.ndarray, low: np.ndarray, high: np.ndarray, gap: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Join intervals [low, high) that are at most `gap` apart; -1 joins only those that overlap.

    Rows come in groups, each starting where `first` is true and sorted by `low`. Returns the
    joined interval that each row falls in, and for each of those its first row and its end.
    """
    # Move each group past the end of the one before, so that one running maximum serves them all.
    ends = np.maximum.reduceat(high, np.flatnonzero(first))
    shift = starts(ends + gap + 1)[np.cumsum(first) - 1]
    reach = np.maximum.accumulate(high + shift)
    opens = first.copy()
    opens[1:] |= (low + shift)[1:] > reach[:-1] + gap
    heads = np.flatnonzero(opens)
    return np.cumsum(opens) - 1, heads, np.maximum.reduceat(high, heads)


def as_tuples(column: np.ndarray) -> list[Any]:
    """Python numbers, or tuples of them. Unlike lists, those cost the garbage collector nothing."""
    if column.ndim == 1:
        return column.tolist()
    return list(zip(*column.T.tolist(), strict=True)) if column.shape[1] else [()] * len(column)


def round_up(value: Any, multiple: Any) -> Any:
    return -(-value // multiple) * multiple


def c_strides(shape: np.ndarray) -> np.ndarray:
    """Element strides in C order, for shapes along the last axis."""
    strides = np.ones_like(shape)
    strides[..., :-1] = np.cumprod(shape[..., :0:-1], axis=-1)[..., ::-1]
    return strides

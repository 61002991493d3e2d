"""Columns of NumPy arrays, and vectorized operations on segments: runs of consecutive rows."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np


@dataclasses.dataclass
class Columns:
    """Base for dataclasses whose fields are columns of equal length."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, rows: Any) -> Self:
        columns = vars(self).values()
        if isinstance(rows, np.ndarray):  # `take` is several times faster than indexing
            rows = rows.nonzero()[0] if rows.dtype == bool else rows
            return type(self)(*[column.take(rows, 0) for column in columns])
        return type(self)(*[column[rows] for column in columns])

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        columns = zip(*[vars(part).values() for part in parts], strict=True)
        return cls(*map(np.concatenate, columns))


def starts(counts: np.ndarray) -> np.ndarray:
    """Where each segment begins, if segments of these lengths are laid end to end."""
    return counts.cumsum() - counts


def expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Repeat row i `counts[i]` times. Returns each repeat's row, and its number from 0."""
    rows = np.arange(len(counts)).repeat(counts)
    return rows, np.arange(len(rows)) - starts(counts)[rows]


def run_positions(first: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """All the positions in runs that have these starts and lengths."""
    return np.repeat(first - starts(lengths), lengths) + np.arange(lengths.sum())


def changes(*columns: np.ndarray) -> np.ndarray:
    """True for the first row, and for each row that differs from the one before it."""
    result = np.zeros(len(columns[0]), bool)
    result[:1] = True
    for column in columns:
        result[1:] |= column[1:] != column[:-1]
    return result


def heads_of(opens: np.ndarray) -> np.ndarray:
    """Segment boundaries: the rows at which `opens` is true, and then the number of rows."""
    marks = np.ones(len(opens) + 1, bool)
    marks[:-1] = opens
    return marks.nonzero()[0]


def round_up(value: Any, multiple: Any) -> Any:
    return -(-value // multiple) * multiple


def c_strides(shape: np.ndarray) -> np.ndarray:
    """Element strides in C order, for shapes along the last axis."""
    strides = np.ones(shape.shape, shape.dtype)
    strides[..., :-1] = shape[..., :0:-1].cumprod(-1)[..., ::-1]
    return strides

"""`Column`: one value for each row, held in arrays and never as Python objects."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Column:
    """Numbers, with NaN where one is missing; or text, as codes that index `labels`."""

    values: np.ndarray
    labels: Any = None  # a NumPy or an Arrow array
    blank: int = -1  # the code of a missing value, or -1 if there is none

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> "Column":
        return dataclasses.replace(self, values=self.values[rows])

    def take(self, rows: Any) -> np.ndarray | list[Any]:
        """Numbers as an array, and anything else as a list."""
        values = self.values[rows]
        if self.labels is None:
            return values
        picked = self.labels.take(values)
        return picked.tolist() if isinstance(picked, np.ndarray) else picked.to_pylist()

    def absent(self) -> np.ndarray:
        """Whether each row's value is missing."""
        return self.values != self.values if self.labels is None else self.values == self.blank

    def groups(self) -> tuple[np.ndarray, np.ndarray]:
        """Group equal values. Returns each row's group, and the first row of each group.

        Groups of numbers are in ascending order, and groups of text in order of first appearance.
        So every form of one table gives the same groups.
        """
        _, first, codes = np.unique(self.values, return_index=True, return_inverse=True)
        if self.labels is None:
            return codes, first
        order = first.argsort()
        return order.argsort()[codes], first[order]

    def as_text(self) -> "Column":
        """12.0 becomes "12"."""
        if self.labels is not None:
            return self
        distinct, codes = np.unique(self.values, return_inverse=True)
        texts = [None if v != v else str(v).removesuffix(".0") for v in distinct.tolist()]
        return Column(codes, np.array(texts, object), texts.index(None) if None in texts else -1)

    @classmethod
    def of_objects(cls, items: Sequence[Any]) -> "Column":
        """Text from Python objects, with None for a missing one."""
        code_of: dict[Any, int] = {}
        codes = np.array([code_of.setdefault(item, len(code_of)) for item in items], np.int32)
        return cls(codes, np.array(list(code_of), object), code_of.get(None, -1))

    @classmethod
    def join(cls, columns: Sequence["Column"]) -> "Column":
        """Concatenate columns. If any holds text, all become text."""
        if all(column.labels is None for column in columns):
            return cls(np.concatenate([column.values for column in columns]))
        texts = [column.as_text() for column in columns]
        groups = [text.groups() for text in texts]
        distinct = [text.take(first) for text, (_, first) in zip(texts, groups, strict=True)]
        merged = cls.of_objects([label for labels in distinct for label in labels])
        starts = np.cumsum([0, *map(len, distinct)])
        rows = [codes + start for (codes, _), start in zip(groups, starts, strict=False)]
        return merged[np.concatenate(rows)]


def joint_groups(columns: Sequence[Column], length: int) -> np.ndarray:
    """Each row's group, from 0 up. Rows are in one group if they are equal in every column."""
    joint = np.zeros(length, np.int64)
    for number, column in enumerate(columns):
        codes, first = column.groups()
        joint = np.unique(joint * len(first) + codes, return_inverse=True)[1] if number else codes
    return joint

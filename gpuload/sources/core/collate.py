"""What a user's function gave for each sample, and how that becomes a batch."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate


class Failure:
    """Stands for a sample that is to be replaced."""


@dataclass
class Results:
    """A result that is not a mapping becomes the entry "value"."""

    items: list[Any]
    ragged: tuple[str, ...] = ()

    def take(self, rows: np.ndarray) -> "Results":
        return Results([self.items[row] for row in rows.tolist()], self.ragged)

    @classmethod
    def join(cls, parts: Sequence[Any]) -> "Results":
        return cls([item for part in parts for item in part.items], parts[0].ragged)

    def failed(self) -> list[bool]:
        return [isinstance(item, Failure) for item in self.items]

    def entries(self) -> list[dict[str, Any]]:
        return [
            {str(name): value for name, value in item.items() if name != "index"}
            if isinstance(item, Mapping)
            else {"value": item}
            for item in self.items
        ]

    def collate(self) -> dict[str, Any]:
        samples = self.entries()
        for sample in samples:
            if sample.keys() != samples[0].keys() or not sample.keys() >= set(self.ragged):
                raise ValueError(
                    f"one sample has the entries {list(sample)}, and another or ragged= has "
                    f"{list({*samples[0], *self.ragged})}: all must have the same"
                )
        columns = {name: [sample[name] for sample in samples] for name in samples[0]}
        batch = {name: _stacked(name, v) for name, v in columns.items() if name not in self.ragged}
        if self.ragged:
            lengths = torch.tensor([len(value) for value in columns[self.ragged[0]]])
            for name in self.ragged:
                if [len(value) for value in columns[name]] != lengths.tolist():
                    raise ValueError(
                        f"{name!r} and {self.ragged[0]!r} differ in length in a sample"
                    )
                batch[name] = torch.cat([_tensor(value) for value in columns[name]])
            batch["batch"] = torch.repeat_interleave(lengths)
            batch["ptr"] = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        return batch


def _tensor(value: Any) -> Tensor:
    """NumPy's copy, since torch takes no mirrored, read-only or byte-swapped array."""
    if isinstance(value, Tensor):
        return value
    array = np.asarray(value)
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))


def _stacked(name: str, values: list[Any]) -> Any:
    """As torch collates, except that an object of another kind, such as a mesh, stays in a list."""
    first = values[0]
    if all(isinstance(value, numbers.Number | np.bool_) for value in values):
        return _tensor(values)
    if any(value is None for value in values):
        return values
    if isinstance(first, Tensor) or (isinstance(first, np.ndarray) and first.dtype.kind in "biufc"):
        if len(shapes := {tuple(value.shape) for value in values}) > 1:
            raise ValueError(
                f"{name!r} has the shapes {sorted(shapes)[:2]} in one batch: pad it, or pass "
                f"gl.map(ragged=[{name!r}]) to join it end to end"
            )
        return torch.stack([_tensor(value) for value in values])
    if isinstance(first, list) and any(len(value) != len(first) for value in values):
        return values
    if isinstance(first, list) and all(isinstance(item, numbers.Number) for item in first):
        return _tensor(values)
    try:
        return default_collate(values)
    except TypeError:
        return values

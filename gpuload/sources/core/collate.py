"""Make a batch of the separate samples that a user's function or dataset gives."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from gpuload.common.dtypes import check_exact

# The entries that describe a ragged batch, as functions of the samples' lengths.
RAGGED_LAYOUT = {
    "batch": lambda lengths: np.repeat(np.arange(len(lengths)), lengths),  # each item's sample
    "ptr": lambda lengths: np.append(0, np.cumsum(lengths)),  # where each sample starts
}


class Failure:
    """Stands for a sample that is to be replaced."""


@dataclass
class Uncollated:
    """One result for each sample. A result that is not a mapping becomes the entry "value"."""

    items: list[Any]
    ragged: tuple[str, ...] = ()  # the entries that are concatenated, and not stacked

    def take(self, rows: np.ndarray) -> "Uncollated":
        return Uncollated([self.items[row] for row in rows.tolist()], self.ragged)

    @classmethod
    def join(cls, batches: Sequence[Any]) -> "Uncollated":
        return cls([item for batch in batches for item in batch.items], batches[0].ragged)

    def failed(self) -> list[bool]:
        return [isinstance(item, Failure) for item in self.items]

    def as_dicts(self) -> list[dict[str, Any]]:
        return [
            {str(name): value for name, value in item.items() if name != "index"}
            if isinstance(item, Mapping)
            else {"value": item}
            for item in self.items
        ]

    def collate(self) -> dict[str, Any]:
        samples = self.as_dicts()
        for sample in samples:
            if sample.keys() != samples[0].keys() or not sample.keys() >= set(self.ragged):
                raise ValueError(
                    f"one sample has the entries {list(sample)}, and another or ragged= has "
                    f"{list({*samples[0], *self.ragged})}: all must have the same"
                )
        lists = {name: [sample[name] for sample in samples] for name in samples[0]}
        batch = {name: _stack(name, lists[name]) for name in lists if name not in self.ragged}
        if not self.ragged:
            return batch
        lengths = [len(value) for value in lists[self.ragged[0]]]
        for name in self.ragged:
            if [len(value) for value in lists[name]] != lengths:
                raise ValueError(f"{name!r} and {self.ragged[0]!r} differ in length in a sample")
            batch[name] = torch.cat([to_tensor(value) for value in lists[name]])
        return batch | {name: torch.from_numpy(f(lengths)) for name, f in RAGGED_LAYOUT.items()}


def to_tensor(value: Any) -> Tensor:
    """NumPy makes a copy, since torch takes no reversed, read-only or byte-swapped array."""
    if isinstance(value, Tensor):
        return value
    array = np.asarray(value)
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))


def _stack_numbers(name: str, values: list[Any]) -> Tensor:
    array = np.asarray(values)
    if array.dtype.kind == "f" and (np.abs(array.astype(float)) >= 2**53).any():
        integers = [int(value) for value in values if isinstance(value, numbers.Integral)]
        if len(integers) == len(values) and min(integers) >= 0:
            return to_tensor(np.array(integers, np.uint64))
        for integer in integers:
            check_exact(name, np.array(integer), array.dtype)
    return to_tensor(array)


def _stack(name: str, values: list[Any]) -> Any:
    """Collate as torch does, except that other objects, such as meshes, stay in a list."""
    first = values[0]
    if all(isinstance(value, numbers.Number | np.bool_) for value in values):
        return _stack_numbers(name, values)
    if any(value is None for value in values):
        return values
    if isinstance(first, Tensor) or (isinstance(first, np.ndarray) and first.dtype.kind in "biufc"):
        if len(shapes := {tuple(value.shape) for value in values}) > 1:
            raise ValueError(
                f"{name!r} has the shapes {sorted(shapes)[:2]} in one batch: pad it, or pass "
                f"gl.map(ragged=[{name!r}]) to concatenate it"
            )
        return torch.stack([to_tensor(value) for value in values])
    if isinstance(first, list) and any(len(value) != len(first) for value in values):
        return values
    if isinstance(first, list) and all(isinstance(item, numbers.Number) for item in first):
        return to_tensor(values)
    try:
        return default_collate(values)
    except TypeError:
        return values

"""Select from, join and finish the entries of a batch, while sources pass them to each other.

Until it is finished, an entry has one item for each sample. It is an array, a tensor, a list,
`UnreadPatches`, `Uncollated`, or one of the classes here.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuload.common.dtypes import as_signed
from gpuload.common.segments import run_positions, starts
from gpuload.reading.reader import Reader
from gpuload.runtime.device import Cuda
from gpuload.sources.core.collate import RAGGED_LAYOUT, Failure, Uncollated
from gpuload.sources.core.unread import UnreadPatches, read_all

Entries = dict[str, Any]


@dataclass
class Ragged:
    """Items of different lengths, concatenated."""

    values: np.ndarray | Tensor
    lengths: np.ndarray


@dataclass
class Derived:
    """An entry such as `ptr`: a function of one number for each sample of the finished batch."""

    function: Callable[[np.ndarray], np.ndarray]
    values: np.ndarray


def ragged_layout(lengths: np.ndarray) -> Entries:
    return {name: Derived(function, lengths) for name, function in RAGGED_LAYOUT.items()}


def rows_by_value(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct value, in ascending order, with the rows that hold it."""
    order = values.argsort(kind="stable")
    distinct, firsts = np.unique(values[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, firsts[1:]), strict=True)


def take(entry: Any, rows: np.ndarray, gpu: Cuda | None) -> Any:
    """A copy of some samples' items."""
    if isinstance(entry, np.ndarray):
        return entry.take(rows, 0)
    if isinstance(entry, Tensor):
        index = torch.from_numpy(rows)
        index = gpu.upload(index) if gpu and gpu.holds(entry) else index
        return as_signed(entry).index_select(0, index).view(entry.dtype)
    if isinstance(entry, Ragged):
        lengths = entry.lengths[rows]
        items = run_positions(starts(entry.lengths)[rows], lengths)
        return Ragged(take(entry.values, items, gpu), lengths)
    if isinstance(entry, Derived):
        return Derived(entry.function, entry.values[rows])
    if isinstance(entry, UnreadPatches | Uncollated):
        return entry.take(rows)
    return [entry[row] for row in rows.tolist()]


def describe(entry: Any) -> str:
    """An item's shape and dtype. Entries can be joined only if these agree."""
    if isinstance(entry, np.ndarray | Tensor):
        return f"{tuple(entry.shape[1:])} {str(entry.dtype).removeprefix('torch.')}"
    if isinstance(entry, Ragged):
        return f"ragged {describe(entry.values)}"
    if isinstance(entry, UnreadPatches):
        return f"{entry.shape} {entry.dtype}"
    return "a list" if isinstance(entry, list) else type(entry).__name__


def _join(entries: Sequence[Any], gpu: Cuda | None) -> Any:
    first = entries[0]
    if all(isinstance(entry, np.ndarray) for entry in entries):
        return np.concatenate(entries)
    if isinstance(first, np.ndarray | Tensor):
        tensors = [_finish_entry(entry) for entry in entries]
        if gpu and any(map(gpu.holds, tensors)):
            tensors = [each if gpu.holds(each) else gpu.upload(each) for each in tensors]
        return torch.cat(tensors)
    if isinstance(first, Ragged):
        lengths = np.concatenate([entry.lengths for entry in entries])
        return Ragged(_join([entry.values for entry in entries], gpu), lengths)
    if isinstance(first, Derived):
        return Derived(first.function, np.concatenate([entry.values for entry in entries]))
    if isinstance(first, UnreadPatches | Uncollated):
        return first.join(entries)
    return [item for entry in entries for item in entry]


def merge(batches: Sequence[Entries], order: np.ndarray, gpu: Cuda | None) -> Entries:
    """Concatenate batches, and take the samples in `order`."""
    return {name: take(_join([b[name] for b in batches], gpu), order, gpu) for name in batches[0]}


def _read_patches(entries: Entries, reader: Reader) -> Entries:
    unread = {name: entry for name, entry in entries.items() if isinstance(entry, UnreadPatches)}
    if not unread:
        return entries
    return entries | dict(zip(unread, read_all(list(unread.values()), reader), strict=True))


def _finish_entry(entry: Any) -> Any:
    if isinstance(entry, Derived):
        entry = entry.function(entry.values)
    elif isinstance(entry, Ragged):
        entry = entry.values
    return torch.from_numpy(entry) if isinstance(entry, np.ndarray) else entry


def finish(entries: Entries, reader: Reader) -> dict[str, Any]:
    """The batch as users get it. It takes over the memory of the entries."""
    batch = {}
    for name, entry in _read_patches(entries, reader).items():
        if isinstance(entry, Uncollated):  # its name is a prefix, such as "anchor_" or ""
            batch.update({name + suffix: value for suffix, value in entry.collate().items()})
        else:
            batch[name] = _finish_entry(entry)
    return batch


def separate(entries: Entries, reader: Reader) -> list[Any]:
    """A dict for each sample, or a `Failure`."""
    samples: list[dict[str, Any]] = [{} for _ in entries["index"]]
    for name, entry in _read_patches(entries, reader).items():
        if isinstance(entry, Uncollated):
            for sample, result in zip(samples, entry.as_dicts(), strict=True):
                sample.update({name + suffix: value for suffix, value in result.items()})
        elif not isinstance(entry, Derived):
            items = _finish_entry(entry)
            items = items.split(entry.lengths.tolist()) if isinstance(entry, Ragged) else items
            for sample, item in zip(samples, items, strict=True):
                sample[name] = item
    return [
        Failure() if any(isinstance(value, Failure) for value in sample.values()) else sample
        for sample in samples
    ]

"""The entries of a batch while sources pass them to each other: selected, joined and finished.

A part has one item for each sample. It is an array or a tensor, a list of text, `Cutouts`, or one
of the classes here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuload.common.segments import run_positions, starts
from gpuload.reading.reader import Reader
from gpuload.runtime.device import Cuda
from gpuload.sources.core import cutouts
from gpuload.sources.core.collate import Failure, Results
from gpuload.sources.core.cutouts import Cutouts

Parts = dict[str, Any]
_BITS = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


@dataclass
class Ragged:
    """Items of differing lengths, end to end."""

    values: np.ndarray | Tensor
    lengths: np.ndarray


@dataclass
class Derived:
    """An entry that describes the whole batch, made of a number for each sample."""

    function: Callable[[np.ndarray], np.ndarray]
    values: np.ndarray


def _owners(lengths: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(lengths)), lengths)


def _pointers(lengths: np.ndarray) -> np.ndarray:
    return np.append(0, np.cumsum(lengths))


def ragged_layout(lengths: np.ndarray) -> Parts:
    return {"batch": Derived(_owners, lengths), "ptr": Derived(_pointers, lengths)}


def take(part: Any, rows: np.ndarray, gpu: Cuda | None) -> Any:
    """A copy of some items."""
    if isinstance(part, np.ndarray):
        return part.take(rows, 0)
    if isinstance(part, Tensor):
        index = torch.from_numpy(rows)
        index = gpu.upload(index) if gpu and gpu.holds(part) else index
        # torch has few kernels for its unsigned types.
        return part.view(_BITS.get(part.dtype, part.dtype)).index_select(0, index).view(part.dtype)
    if isinstance(part, Ragged):
        lengths = part.lengths[rows]
        return Ragged(
            take(part.values, run_positions(starts(part.lengths)[rows], lengths), gpu), lengths
        )
    if isinstance(part, Derived):
        return Derived(part.function, part.values[rows])
    if isinstance(part, Cutouts | Results):
        return part.take(rows)
    return [part[row] for row in rows.tolist()]


def _shape(part: Any) -> Any:
    """What must agree for parts to be joined."""
    if isinstance(part, np.ndarray | Tensor):
        return f"{tuple(part.shape[1:])} {str(part.dtype).removeprefix('torch.')}"
    if isinstance(part, Ragged):
        return f"ragged {_shape(part.values)}"
    if isinstance(part, Cutouts):
        return f"{part.shape} {part.origins[0][0].dtype}"
    return "text" if isinstance(part, list) else type(part).__name__


def _join(parts: Sequence[Any], gpu: Cuda | None) -> Any:
    first = parts[0]
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts)
    if isinstance(first, np.ndarray | Tensor):
        tensors = [torch.from_numpy(p) if isinstance(p, np.ndarray) else p for p in parts]
        if gpu and any(map(gpu.holds, tensors)):
            tensors = [each if gpu.holds(each) else gpu.upload(each) for each in tensors]
        return torch.cat(tensors)
    if isinstance(first, Ragged):
        return Ragged(_join([p.values for p in parts], gpu), _join([p.lengths for p in parts], gpu))
    if isinstance(first, Derived):
        return Derived(first.function, np.concatenate([part.values for part in parts]))
    if isinstance(first, Cutouts | Results):
        return first.join(parts)
    return [item for part in parts for item in part]


def outline(parts: Parts) -> dict[str, Any]:
    return {name: _shape(part) for name, part in parts.items()}


def merge(pieces: Sequence[Parts], order: np.ndarray, gpu: Cuda | None) -> Parts:
    """Join pieces end to end, and take the items in `order`."""
    return {name: take(_join([p[name] for p in pieces], gpu), order, gpu) for name in pieces[0]}


def _read(parts: Parts, reader: Reader) -> Parts:
    waiting = {name: part for name, part in parts.items() if isinstance(part, Cutouts)}
    if not waiting:
        return parts
    return parts | dict(zip(waiting, cutouts.read_all(list(waiting.values()), reader), strict=True))


def _finished(part: Any) -> Any:
    if isinstance(part, Derived):
        part = part.function(part.values)
    part = part.values if isinstance(part, Ragged) else part
    return torch.from_numpy(part) if isinstance(part, np.ndarray) else part


def finish(parts: Parts, reader: Reader) -> dict[str, Any]:
    """The batch. It takes over the memory of the parts."""
    batch = {}
    for name, part in _read(parts, reader).items():
        if isinstance(part, Results):  # its name is a prefix
            batch.update({name + key: value for key, value in part.collate().items()})
        else:
            batch[name] = _finished(part)
    return batch


def separate(parts: Parts, reader: Reader) -> list[Any]:
    """A dict for each sample, or a `Failure`."""
    samples: list[dict[str, Any]] = [{} for _ in parts["index"]]
    for name, part in _read(parts, reader).items():
        if isinstance(part, Results):
            for sample, entries in zip(samples, part.entries(), strict=True):
                sample.update({name + key: value for key, value in entries.items()})
        elif not isinstance(part, Derived):
            items = _finished(part)
            items = items.split(part.lengths.tolist()) if isinstance(part, Ragged) else items
            for sample, item in zip(samples, items, strict=True):
                sample[name] = item
    failed = [any(isinstance(value, Failure) for value in each.values()) for each in samples]
    return [Failure() if bad else each for each, bad in zip(samples, failed, strict=True)]

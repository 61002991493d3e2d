"""Find and replace the tensors in a batch, however it is nested."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuload.runtime.device import Cuda

_LEAVES = frozenset([str, int, float, type(None)])  # common, and slow to rule out otherwise


def map_tensors(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    """A batch of the same structure with `function` applied to each tensor.

    Numeric NumPy arrays are copied into tensors first. Other objects stay as they are.
    """
    if type(batch) in _LEAVES:
        return batch
    if isinstance(batch, np.ndarray) and batch.dtype.kind in "biufc":
        batch = torch.from_numpy(np.array(batch, batch.dtype.newbyteorder("="), order="C"))
    if isinstance(batch, Tensor):
        return function(batch)
    if isinstance(batch, Mapping):
        items = {key: map_tensors(function, value) for key, value in batch.items()}
        if not isinstance(batch, MutableMapping):
            return items
        result = copy.copy(batch)
        result.update(items)
        return result
    if isinstance(batch, list | tuple):
        values = [map_tensors(function, value) for value in batch]
        return type(batch)(*values) if hasattr(batch, "_fields") else type(batch)(values)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            value = map_tensors(function, getattr(batch, field.name))
            object.__setattr__(record, field.name, value)  # works on frozen ones too
        return record
    return batch


def tensors(batch: Any) -> list[Tensor]:
    """Every tensor in a batch."""
    if isinstance(batch, Tensor):
        return [batch]
    if type(batch) in _LEAVES:
        return []
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    elif dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        batch = [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    return [t for value in batch for t in tensors(value)] if isinstance(batch, list | tuple) else []


def to_device(batch: Any, gpu: Cuda | None) -> tuple[Any, int]:
    """Queue the batch's upload on the current stream; None is the CPU. Also returns its bytes."""
    nbytes = 0

    def move(tensor: Tensor) -> Tensor:
        nonlocal nbytes
        if tensor.layout == torch.strided:  # a sparse tensor has no `nbytes`
            nbytes += tensor.nbytes
        if gpu is None:
            return tensor.cpu()
        return tensor if gpu.holds(tensor) else gpu.upload(tensor)

    return map_tensors(move, batch), nbytes

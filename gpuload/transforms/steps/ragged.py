"""Entries that hold the rows of all samples joined, as from `gl.map(ragged=)` and `gl.rows`.

Two entries give their layout: "batch" has each row's sample, and "ptr" where each sample starts.
A view may have a layout of its own, such as "anchor_batch" and "anchor_ptr".
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gpuload.transforms.steps.entries import Batch
from gpuload.transforms.steps.step import Roles

_PER_SAMPLE = ("index", "file_index")  # the sources write these


def layouts(batch: Mapping[Any, Any]) -> list[str]:
    """The prefix of each layout in a batch, such as "" or "anchor_"."""
    found = [name[:-3] for name in batch if isinstance(name, str) and name.endswith("ptr")]
    return [p for p in found if _is_vector(batch[p + "ptr"]) and _is_vector(batch.get(p + "batch"))]


def _is_vector(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 1


def layout_of(batch: Batch, name: str, size: int) -> str | None:
    """The prefix of the layout that would describe an entry, in a batch of `size` samples."""
    prefixes = sorted([prefix for prefix in layouts(batch) if name.startswith(prefix)])
    return prefixes[-1] if prefixes and batch[prefixes[-1] + "ptr"].shape[0] == size + 1 else None


def owners(batch: Batch, name: str, roles: Roles, size: int) -> Tensor | None:
    """Each row's sample, (total,), if an entry is ragged. It is None for any other entry."""
    value, prefix = batch[name], layout_of(batch, name, size)
    if prefix is None or not isinstance(value, Tensor) or not value.ndim:
        return None
    samples = batch[prefix + "batch"]
    total = samples.shape[0]
    known = _is_known_as_ragged(name, value, roles)
    if known is not None:
        if known and value.shape[0] != total:
            raise ValueError(
                f"{name!r} has {value.shape[0]} rows, but the batch's ragged entries have {total}: "
                "list only those in T.compose(ragged=)"
            )
        return samples if known else None
    if value.shape[0] != total:
        return None
    if total == size:
        raise ValueError(
            f"cannot tell whether {name!r} is ragged, since this batch has as many ragged rows as "
            "samples: list all ragged entries in T.compose(ragged=), as in the source"
        )
    return samples


def _is_known_as_ragged(name: str, value: Tensor, roles: Roles) -> bool | None:
    """None if only its length can tell."""
    if roles.ragged is not None:
        return name in roles.ragged
    if name in (roles.points or ()):
        return True if value.ndim == 2 else None
    if name in (roles.boxes or ()):
        return True if value.ndim == 3 else None
    return False if name in (*roles.listed(), *_PER_SAMPLE) else None


def side_by_side(copies: Sequence[Batch], roles: Roles, size: int) -> Batch:
    """The ragged entries and layouts of the batch that has each sample's copies in a row."""
    first, count = copies[0], len(copies)
    result = {}
    for prefix in layouts(first):
        batch, ptr = prefix + "batch", prefix + "ptr"
        if layout_of(first, ptr, size) is None:
            continue
        samples = torch.cat([copy[batch] * count + i for i, copy in enumerate(copies)])
        result[batch], order = samples.sort(stable=True)
        lengths = torch.stack([copy[ptr].diff() for copy in copies], 1).flatten()
        result[ptr] = torch.cat([first[ptr][:1], lengths.cumsum(0)])
        for name in first:
            is_described = name not in (batch, ptr) and layout_of(first, name, size) == prefix
            if is_described and owners(first, name, roles, size) is not None:
                result[name] = torch.cat([copy[name] for copy in copies])[order]
    return result

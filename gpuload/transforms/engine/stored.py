"""Entries that a loader has left at their stored voxel size, for the first warp to resample.

Such an entry has its final spatial shape, but no channels. Two more entries hold its voxels, and
where its grid lies in those. The warp removes both.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpuload.transforms.engine.entries import Batch
from gpuload.transforms.functional.tensors import append_axes

_VOXELS, _GRID = " as stored", " grid as stored"


def as_entries(name: str, voxels: Tensor, grid: Any, shape: Sequence[int]) -> Batch:
    """`grid` is (B, axes, 5): the first position, the step, the range that is inside, the fill."""
    empty = torch.empty((len(voxels), 0, *shape), dtype=voxels.dtype, device="cpu")
    return {name: empty, name + _VOXELS: voxels, name + _GRID: grid}


def is_part(name: Any) -> bool:
    return isinstance(name, str) and name.endswith(_VOXELS)


class Stored(NamedTuple):
    voxels: Tensor
    grid: Tensor

    def _column(self, axis: int, column: int) -> Tensor:
        return append_axes(self.grid[:, axis, column], self.voxels.ndim - 1)

    def ratios(self) -> Tensor:
        """Stored voxels for each of the entry's: (B, axes)."""
        return self.grid[:, :, 1]

    def positions(self, coords: Sequence[Tensor]) -> list[Tensor]:
        return [self._column(axis, 0) + self._column(axis, 1) * c for axis, c in enumerate(coords)]

    def inside(self, coords: Sequence[Tensor]) -> Tensor:
        """Whether the image has these positions: bool, (B, 1, *out)."""
        result = torch.ones((), dtype=torch.bool, device=self.grid.device)
        for axis, c in enumerate(coords):
            result = result & (c + 0.5 >= self._column(axis, 2)) & (c + 0.5 < self._column(axis, 3))
        return result.unsqueeze(1)

    def fill(self) -> Tensor:
        return self._column(0, 4).unsqueeze(1)


def take(batch: Batch, name: str) -> Stored | None:
    """Remove an entry's stored voxels from the batch, if it has any."""
    if name + _VOXELS not in batch:
        return None
    return Stored(batch.pop(name + _VOXELS), batch.pop(name + _GRID))

"""Bring patches from their stored voxel size to the one that was asked for, on their device.

Images are smoothed and interpolated as `T.resize` does it. Masks take the nearest voxel.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from gpuload.common.dtypes import as_signed

Upload = Callable[[np.ndarray], Tensor]
_TIE = 1e-4  # a position halfway between two voxels goes to the later, whatever the rounding


class Grids(NamedTuple):
    """Where each sample's output lies in the window that is read. Arrays are (B, axes) or (B,)."""

    sizes: np.ndarray  # of the window
    first: np.ndarray  # the position of the first output voxel
    ratios: np.ndarray  # the distance between output voxels
    low: np.ndarray  # output voxels before `low`, and from `high` on, take `fill`
    high: np.ndarray
    fill: np.ndarray
    nearest: np.ndarray

    def take(self, rows: np.ndarray | list[int]) -> "Grids":
        return Grids(*[each[rows] for each in self])

    @classmethod
    def join(cls, parts: Sequence["Grids"]) -> "Grids":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @classmethod
    def unchanged(cls, count: int, size: Sequence[int]) -> "Grids":
        sizes = np.tile(size, (count, 1))
        ones = np.ones(sizes.shape)
        return cls(sizes, 0 * ones, ones, 0 * sizes, sizes, np.zeros(count), np.ones(count, bool))

    def kinds(self) -> list[tuple[float, ...]]:
        """Equal for samples that are resampled together."""
        return list(map(tuple, np.column_stack([self.ratios, self.nearest]).tolist()))


def _radii(ratios: np.ndarray, nearest: bool) -> np.ndarray:
    """Of the Gaussian, whose sigma is `(ratio - 1) / 2`, at four sigmas."""
    return np.zeros(ratios.shape, np.int64) if nearest else (2 * ratios - 1.5).clip(0).astype(int)


def window_sizes(size: Sequence[int], ratios: np.ndarray, nearest: bool) -> np.ndarray:
    """How many stored voxels a patch needs, wherever it lies."""
    needed = (
        np.ceil(np.subtract(size, 1) * ratios).astype(np.int64) + 2 + 2 * _radii(ratios, nearest)
    )
    return np.where(ratios == 1, size, needed)


def locate(corners: np.ndarray, ratios: np.ndarray, nearest: bool) -> tuple[np.ndarray, np.ndarray]:
    """For patches at these output voxels: where their windows start, and `Grids.first`."""
    position = (corners + 0.5) * ratios - 0.5 + (_TIE if nearest else 0)
    starts = np.floor(position).astype(np.int64) - _radii(ratios, nearest)
    return starts, position - starts


def resample(
    windows: Tensor, grids: Grids, size: Sequence[int], dtype: np.dtype, upload: Upload
) -> Tensor:
    """(B, C, *size) of `dtype`, from windows that are all of one kind."""
    ratios, nearest = grids.ratios[0], bool(grids.nearest[0])
    result = as_signed(windows) if nearest else windows.float()
    for axis in _order(ratios):
        positions = grids.first[:, axis, None] + np.arange(size[axis]) * ratios[axis]
        if nearest:
            result = _take(result, axis, upload(np.floor(positions + 0.5).astype(np.int64)))
        else:
            result = _interpolate(result, axis, positions, ratios[axis], upload)
    if nearest:
        result = result.view(windows.dtype)
    elif dtype.kind in "iu":
        result = result.round()
    return _fill_outside(result.to(getattr(torch, dtype.name)), grids, dtype, upload)


def _order(ratios: np.ndarray) -> list[int]:
    """The axes that change, with what shrinks most first.

    The last axis is by far the slowest. It goes where the volume is smallest: after all others
    that shrink, and before all that grow.
    """
    ranks = [*ratios[:-1], 1]
    return [axis for axis in np.argsort(ranks)[::-1].tolist() if ratios[axis] != 1]


def _along(values: Tensor, axis: int, ndim: int) -> Tensor:
    """(B, n), shaped to broadcast along one spatial axis of (B, C, ...)."""
    return values.view(len(values), 1, *[-1 if a == axis else 1 for a in range(ndim - 2)])


def _take(values: Tensor, axis: int, indices: Tensor) -> Tensor:
    """The voxels at `indices`, (B, n), along one spatial axis."""
    shape = _resized(values, axis, indices.shape[1])
    if axis == values.ndim - 3:
        return values.gather(-1, _along(indices, axis, values.ndim).expand(shape))
    rows, numbers = _as_rows(values, axis, indices[..., None])
    return rows.index_select(0, numbers.flatten()).view(shape)


def _resized(values: Tensor, axis: int, length: int) -> list[int]:
    return [length if a == axis else n for a, n in enumerate(values.shape, -2)]


def _as_rows(values: Tensor, axis: int, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Rows of all that follows `axis`, which are faster to copy than voxels, and their numbers.

    `indices` are (B, n, taps). The numbers are (B, all that precedes `axis`, n, taps).
    """
    rows = values.reshape(math.prod(values.shape[: axis + 3]), -1)
    starts = torch.arange(0, len(rows), values.shape[axis + 2], device=values.device)
    return rows, starts.view(len(values), -1, 1, 1) + indices[:, None]


def _interpolate(
    values: Tensor, axis: int, positions: np.ndarray, ratio: float, upload: Upload
) -> Tensor:
    """The Gaussian and the linear interpolation make one short kernel for each output voxel."""
    radius = int(_radii(np.array(ratio), nearest=False))
    bell = np.exp(-0.5 * (np.arange(-radius, radius + 1) / max((ratio - 1) / 2, 1e-3)) ** 2)
    bell = np.pad(bell / bell.sum(), 1)[:, None, None]
    floor = np.floor(positions)
    weights = bell[1:] * (1 - positions + floor) + bell[:-1] * (positions - floor)
    taps = floor + np.arange(-radius, radius + 2)[:, None, None]
    taps = np.where(weights > 0, taps, floor)  # a voxel with no weight must not pass on its NaN
    return _blend(values, axis, upload(taps.astype(np.int64)), upload(weights.astype(np.float32)))


def _blend(values: Tensor, axis: int, indices: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum over taps. `indices` and `weights` are (taps, B, n)."""
    if axis < values.ndim - 3:
        rows, numbers = _as_rows(values, axis, indices.permute(1, 2, 0))
        factors = weights.permute(1, 2, 0)[:, None].expand_as(numbers).flatten(0, 2)
        sums = embedding_bag(numbers.flatten(0, 2), rows, mode="sum", per_sample_weights=factors)
        return sums.view(_resized(values, axis, indices.shape[2]))
    result = _take(values, axis, indices[0]).mul_(_along(weights[0], axis, values.ndim))
    for index, weight in zip(indices[1:], weights[1:], strict=True):
        result.addcmul_(_take(values, axis, index), _along(weight, axis, values.ndim))
    return result


def _fill_outside(values: Tensor, grids: Grids, dtype: np.dtype, upload: Upload) -> Tensor:
    result = as_signed(values)
    for axis, length in enumerate(values.shape[2:]):
        voxels = np.arange(length)
        outside = (voxels < grids.low[:, axis, None]) | (voxels >= grids.high[:, axis, None])
        if outside.any():
            fill = _along(as_signed(upload(grids.fill.astype(dtype)[:, None])), axis, values.ndim)
            result = torch.where(_along(upload(outside), axis, values.ndim), fill, result)
    return result.view(values.dtype)

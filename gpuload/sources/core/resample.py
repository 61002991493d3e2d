"""Bring patches from their stored voxel size to the one that was asked for, on their device.

Images are smoothed and interpolated as `T.resize` does it. Masks take the nearest voxel.
This module places the grids. The kernel is in `transforms/functional/separable.py`,
which is imported at first use so that `import gpuload` stays quick.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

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
    from gpuload.transforms.functional import separable

    ratios, nearest = grids.ratios[0], bool(grids.nearest[0])
    result = as_signed(windows) if nearest else windows.float()
    for axis in _order(ratios):
        positions = grids.first[:, axis, None] + np.arange(size[axis]) * ratios[axis]
        if nearest:
            result = separable.take(
                result, axis, upload(np.floor(positions + 0.5).astype(np.int64))
            )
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


def _interpolate(
    values: Tensor, axis: int, positions: np.ndarray, ratio: float, upload: Upload
) -> Tensor:
    """The taps are few, so the CPU computes them."""
    from gpuload.transforms.functional import separable

    sigma = torch.from_numpy(np.array([max((ratio - 1) / 2, 0)]))
    size, radius = values.shape[axis + 2], int(_radii(np.array(ratio), nearest=False))
    taps = separable.smoothing_taps(torch.from_numpy(positions), size, sigma, radius)
    return separable.sum_rows(values, axis, *[upload(table.numpy()) for table in taps])


def _fill_outside(values: Tensor, grids: Grids, dtype: np.dtype, upload: Upload) -> Tensor:
    from gpuload.transforms.functional import separable

    result = as_signed(values)
    for axis, length in enumerate(values.shape[2:]):
        voxels = np.arange(length)
        outside = (voxels < grids.low[:, axis, None]) | (voxels >= grids.high[:, axis, None])
        if outside.any():
            fill = separable.along(
                as_signed(upload(grids.fill.astype(dtype)[:, None])), axis, values
            )
            result = torch.where(separable.along(upload(outside), axis, values), fill, result)
    return result.view(values.dtype)

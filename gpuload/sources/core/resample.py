"""Bring patches from their stored voxel size to the one that was asked for, on their device.

Images are smoothed and interpolated as `T.resize` does it. Masks take the nearest voxel.
This module places the grids. The kernel is in `transforms/functional/separable.py`,
which is imported at first use so that `import gpuload` stays quick. On a CPU, the C core does
the commonest case: planes that become float32.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuload.common.dtypes import as_signed
from gpuload.common.padding import folded
from gpuload.reading.host import planes
from gpuload.runtime.buffers import OUTPUTS
from gpuload.runtime.device import Cuda

Upload = Callable[[np.ndarray], Tensor]
_TIE = 1e-4  # a position halfway between two voxels goes to the later, whatever the rounding
_VALUES_AT_ONCE = 3 << 20  # on a CPU. Larger temporaries get fresh pages, at three times the cost


class Grids(NamedTuple):
    """Where each sample's output lies in the window that is read. Arrays are (B, axes) or (B,)."""

    sizes: np.ndarray  # of the window. Along an axis that is taken as it is, that of the output
    first: np.ndarray  # the position of the first output voxel
    ratios: np.ndarray  # the distance between output voxels
    low: np.ndarray  # output voxels before `low`, and from `high` on, are padded
    high: np.ndarray
    mode: np.ndarray  # NumPy's name for that padding. With "", they are not
    fill: np.ndarray
    nearest: np.ndarray

    def take(self, rows: np.ndarray | list[int] | slice) -> "Grids":
        return Grids(*[each[rows] for each in self])

    @classmethod
    def join(cls, parts: Sequence["Grids"]) -> "Grids":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @classmethod
    def unchanged(cls, count: int, size: Sequence[int]) -> "Grids":
        sizes = np.tile(size, (count, 1))
        ones, mode = np.ones(sizes.shape), np.full(count, "")
        nearest = np.ones(count, bool)
        return cls(sizes, 0 * ones, ones, 0 * sizes, sizes, mode, np.zeros(count), nearest)

    def kinds(self) -> list[tuple[float, ...]]:
        """Equal for samples that are resampled together."""
        return list(map(tuple, np.column_stack([self.sizes, self.ratios, self.nearest]).tolist()))

    def voxels(self, axis: int, length: int) -> np.ndarray:
        """The output voxel whose value each one takes, (B, length). Only padding mirrors them."""
        voxels = np.tile(np.arange(length), (len(self.mode), 1))
        for mode in set(self.mode.tolist()) - {"", "constant"}:
            rows = self.mode == mode
            low, high = self.low[rows, axis, None], self.high[rows, axis, None]
            voxels[rows] = low + folded(voxels[rows] - low, high - low, mode)
        return voxels


def _radii(ratios: np.ndarray) -> np.ndarray:
    """Of the Gaussian, whose sigma is `(ratio - 1) / 2`, at four sigmas."""
    return (2 * ratios - 1.5).clip(0).astype(np.int64)


def window_sizes(
    size: Sequence[int], ratios: np.ndarray, exact: np.ndarray, nearest: np.ndarray
) -> np.ndarray:
    """How many stored voxels a patch needs, wherever it lies. `exact` axes are not resampled."""
    reach = np.ceil(np.subtract(size, 1) * ratios).astype(np.int64)
    return np.where(exact, size, reach + 2 + 2 * _radii(ratios) * ~nearest[:, None])


def locate(grids: Grids, size: Sequence[int]) -> tuple[np.ndarray, Grids]:
    """From positions in the arrays: where the windows start, and the positions in those."""
    nearest = grids.nearest[:, None]
    first = grids.first + _TIE * nearest
    lowest = np.column_stack([grids.voxels(axis, n).min(axis=1) for axis, n in enumerate(size)])
    starts = np.floor(first + lowest * grids.ratios).astype(np.int64)
    starts -= _radii(grids.ratios) * ~nearest
    return starts, grids._replace(first=first - starts)


def resample(
    windows: Tensor, grids: Grids, size: Sequence[int], dtype: np.dtype, gpu: Cuda | None
) -> Tensor:
    """(B, C, *size) of `dtype`, from windows that are all of one kind."""
    if gpu is not None:
        return _resample(windows, grids, size, dtype, lambda a: gpu.upload(torch.from_numpy(a)))
    shape = (*windows.shape[:2], *size)
    memory = OUTPUTS.take(math.prod(shape) * dtype.itemsize)
    result = torch.from_numpy(memory.view(dtype).reshape(shape))
    as_stored = all(_is_unchanged(grids, size, axis) for axis in range(len(size)))
    if as_stored and grids.nearest[0] and np.can_cast(windows.numpy().dtype, dtype):
        np.copyto(result.numpy(), windows.numpy())  # torch's threads would compete with decoding
        return _fill_outside(result, grids, dtype, torch.from_numpy)
    if _only_in_plane(grids, size) and planes.can_resample(windows.numpy().dtype, dtype):
        _resample_planes(windows.numpy(), grids, size, result.numpy())
        return _fill_outside(result, grids, dtype, torch.from_numpy)
    step = max(_VALUES_AT_ONCE // max(windows[0].numel(), result[0].numel()), 1)
    for first in range(0, len(result), step):
        rows = slice(first, first + step)
        result[rows] = _resample(windows[rows], grids.take(rows), size, dtype, torch.from_numpy)
    return result


def _resample(
    windows: Tensor, grids: Grids, size: Sequence[int], dtype: np.dtype, upload: Upload
) -> Tensor:
    from gpuload.transforms.functional import separable

    ratios, nearest = grids.ratios[0], bool(grids.nearest[0])
    result = as_signed(windows) if nearest else windows.float()
    for axis in _order(ratios):
        if _is_unchanged(grids, size, axis):
            continue
        positions = _positions(grids, size, axis)
        if nearest or _is_exact(grids, size, axis):
            indices = np.floor(positions + 0.5).astype(np.int64)
            result = separable.take(result, axis, upload(indices))
        else:
            taps = [upload(table.numpy()) for table in _taps(grids, positions, axis)]
            result = separable.sum_rows(result, axis, *taps)
    if nearest:
        result = result.view(windows.dtype)
    elif dtype.kind in "iu":
        result = result.round()
    return _fill_outside(result.to(getattr(torch, dtype.name)), grids, dtype, upload)


def _order(ratios: np.ndarray) -> list[int]:
    """The axes, with what shrinks most first.

    The last axis is by far the slowest. It goes where the volume is smallest: after all others
    that shrink, and before all that grow.
    """
    return np.argsort([*ratios[:-1], 1])[::-1].tolist()


def _is_exact(grids: Grids, size: Sequence[int], axis: int) -> bool:
    """Whether output voxels are stored ones along an axis."""
    return grids.ratios[0, axis] == 1 and grids.sizes[0, axis] == size[axis]


def _is_unchanged(grids: Grids, size: Sequence[int], axis: int) -> bool:
    in_order = (grids.voxels(axis, size[axis]) == np.arange(size[axis])).all()
    return _is_exact(grids, size, axis) and bool(in_order)


def _only_in_plane(grids: Grids, size: Sequence[int]) -> bool:
    """Whether the last two axes are interpolated, and no others."""
    if len(size) < 2 or grids.nearest[0]:
        return False
    *others, y, x = range(len(size))
    is_interpolated = not (_is_exact(grids, size, y) or _is_exact(grids, size, x))
    return is_interpolated and all(_is_exact(grids, size, axis) for axis in others)


def _positions(grids: Grids, size: Sequence[int], axis: int) -> np.ndarray:
    return grids.first[:, axis, None] + grids.voxels(axis, size[axis]) * grids.ratios[0, axis]


def _taps(grids: Grids, positions: np.ndarray, axis: int) -> tuple[Tensor, Tensor]:
    """They are few, so the CPU computes them."""
    from gpuload.transforms.functional import separable

    ratio = grids.ratios[0, axis]
    sigma = torch.from_numpy(np.array([max((ratio - 1) / 2, 0)]))
    size, radius = int(grids.sizes[0, axis]), int(_radii(np.array(ratio)))
    return separable.smoothing_taps(torch.from_numpy(positions), size, sigma, radius)


def _resample_planes(
    windows: np.ndarray, grids: Grids, size: Sequence[int], target: np.ndarray
) -> None:
    *others, y, x = range(len(size))
    for axis in others:
        if not _is_unchanged(grids, size, axis):  # padding mirrors its planes
            indices = np.floor(_positions(grids, size, axis) + 0.5).astype(np.int64)
            windows = np.stack([w.take(i, axis + 1) for w, i in zip(windows, indices, strict=True)])
    planes.resample(windows, _plane_taps(grids, size, y), _plane_taps(grids, size, x), target)


def _plane_taps(grids: Grids, size: Sequence[int], axis: int) -> planes.Taps:
    from gpuload.transforms.functional import separable

    indices, weights = _taps(grids, _positions(grids, size, axis), axis)
    return separable.weighted_only(indices, weights).mT.numpy(), weights.mT.numpy()


def _fill_outside(values: Tensor, grids: Grids, dtype: np.dtype, upload: Upload) -> Tensor:
    """In place. It writes only the layers that lie outside, since most patches have none."""
    for axis, length in enumerate(values.shape[2:]):
        voxels = np.arange(length)
        outside = (voxels < grids.low[:, axis, None]) | (voxels >= grids.high[:, axis, None])
        samples, layers = np.nonzero(outside & (grids.mode[:, None] == "constant"))
        if len(samples):
            fill = grids.fill[samples].astype(dtype).reshape(-1, *[1] * (values.ndim - 2))
            where = upload(samples.copy()), upload(layers.copy())
            as_signed(values).movedim(axis + 2, 1).index_put_(where, as_signed(upload(fill)))
    return values

"""Resample one axis at a time, for positions that vary along their own axis alone.

That serves resized crops, and the sources' `spacing=`. Warps mix the axes, and use `resampling.py`.
An `axis` counts among the spatial ones, from 0.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from gpuload.common.inductor import materialize
from gpuload.transforms.functional.filters import gaussian, mirrored
from gpuload.transforms.functional.resampling import Tap, grid, linear_taps, weighted_sum


def resample_by_axis(
    image: Tensor, coords: Sequence[Tensor], sigmas: Tensor, radii: Sequence[int]
) -> Tensor:
    """`blur`, and then `resample` with border padding, computed only where the result needs it.

    `sigmas`, (B, axes), and `radii` give every axis.
    """
    result = image
    for axis, (position, radius) in enumerate(zip(coords, radii, strict=True)):
        size = image.shape[axis + 2]
        taps: list[list[Tap]] = [[(i, None)] for i in grid(result.shape[2:], image.device)]
        if radius:
            tables = smoothing_taps(position.flatten(1).float(), size, sigmas[:, axis], radius)
            indices, weights = [table.unflatten(2, position.shape[1:]) for table in tables]
            taps[axis] = list(zip(indices.unbind(1), weights.unbind(1), strict=True))
        else:
            taps[axis] = linear_taps(position, size)
        result = weighted_sum(result, taps)
        result = materialize(result) if radius else result
    return result


def smoothing_taps(
    positions: Tensor, size: int, sigma: Tensor, radius: int
) -> tuple[Tensor, Tensor]:
    """One short kernel for each position, which is both `blur` and the linear interpolation.

    Args:
        positions: (B or 1, n), floating point, along an axis of `size` voxels. Borders repeat.
        sigma: (B or 1,).

    Returns:
        The voxels' indices and their float32 weights, each (B or 1, 2 * radius + 2, n).
    """
    (low, _), (_, fraction) = linear_taps(positions[:, None], size)
    assert fraction is not None
    bell = torch.nn.functional.pad(gaussian(sigma, radius), (1, 1))[..., None]
    weights = bell[:, 1:] * (1 - fraction) + bell[:, :-1] * fraction
    offsets = torch.arange(-radius, radius + 2, dtype=torch.int32, device=low.device)
    return materialize(mirrored(low + offsets[:, None], size)), materialize(weights.float())


def weighted_only(indices: Tensor, weights: Tensor) -> Tensor:
    """A voxel with no weight must not pass on its NaN, so the middle tap is read in its place."""
    middle = indices[:, indices.shape[1] // 2 - 1, None]
    return torch.where(weights > 0, indices, middle).long()


def sum_rows(image: Tensor, axis: int, indices: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum over `smoothing_taps` for each sample, where nothing is compiled: float32.

    It is ten times faster there than `weighted_sum`, and rounds differently.
    """
    indices = weighted_only(indices, weights)
    image = image.float()
    if axis < image.ndim - 3:
        rows, numbers = _as_rows(image, axis, indices.mT)
        factors = weights.mT[:, None].expand_as(numbers).flatten(0, 2)
        sums = embedding_bag(numbers.flatten(0, 2), rows, mode="sum", per_sample_weights=factors)
        return sums.view(_resized(image, axis, indices.shape[2]))
    result = take(image, axis, indices[:, 0]).mul_(along(weights[:, 0], axis, image))
    for tap in range(1, indices.shape[1]):
        result.addcmul_(take(image, axis, indices[:, tap]), along(weights[:, tap], axis, image))
    return result


def take(image: Tensor, axis: int, indices: Tensor) -> Tensor:
    """The voxels at `indices`, which are int64, (B, n)."""
    shape = _resized(image, axis, indices.shape[1])
    if axis == image.ndim - 3:
        return image.gather(-1, along(indices, axis, image).expand(shape))
    rows, numbers = _as_rows(image, axis, indices[..., None])
    return rows.index_select(0, numbers.flatten()).view(shape)


def along(values: Tensor, axis: int, image: Tensor) -> Tensor:
    """(B, n), shaped to broadcast along one axis of `image`."""
    lengths = [values.shape[1] if a == axis else 1 for a in range(image.ndim - 2)]
    return values.reshape(values.shape[0], 1, *lengths)


def _resized(image: Tensor, axis: int, length: int) -> list[int]:
    return [length if a == axis else n for a, n in enumerate(image.shape, -2)]


def _as_rows(image: Tensor, axis: int, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Rows of all that follows `axis`, which are faster to copy than voxels, and their numbers.

    `indices` are (B, n, taps). The numbers are (B, all that precedes `axis`, n, taps).
    """
    rows = image.flatten(0, axis + 2).flatten(1)
    starts = torch.arange(0, rows.shape[0], image.shape[axis + 2], device=image.device)
    before = math.prod(image.shape[1 : axis + 2])
    return rows, starts.view(image.shape[0], before, 1, 1) + indices[:, None]

"""Where a prediction lies that is smaller than its tile: a score, a coarser map, a centre slice."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gpuload.sources.patches.aligned import AlignedImages


def with_tile_axes(predictions: Tensor, size: Sequence[int], read_size: Sequence[int]) -> Tensor:
    """Predictions as (B, C, *spatial). One that is as large as what was read is cut to `size`."""
    result, sized = predictions, len(size)
    if result.ndim == sized + 1 and (sized < 3 or result.shape[1] in (size[0], read_size[0])):
        result = result[:, None]
    elif result.ndim in (1, 2):  # scores
        result = result.reshape(len(result), -1, *[1] * sized)
    elif sized == 3 and result.ndim in (3, 4):  # a plane
        result = result.reshape(len(result), -1, 1, *result.shape[-2:])
    if result.ndim == sized + 2 and result.shape[-2:] == tuple(read_size[-2:]):
        for axis, (length, read) in enumerate(zip(size, read_size, strict=True), 2):
            if result.shape[axis] == read > length:
                result = result.narrow(axis, (read - length) // 2, length)
    return result


class Cells(NamedTuple):
    """The result's voxels, along each axis of a tile."""

    sizes: tuple[int, ...]  # in the tile's voxels
    repeats: tuple[int, ...]  # cells for each voxel of a prediction
    starts: tuple[int, ...]  # where in its tile a prediction starts

    def corners(self, corners: np.ndarray) -> np.ndarray:
        """Only the last tile of an image can start within a cell. It moves to the next."""
        return -(-(corners + self.starts) // self.sizes)

    def lengths(self, lengths: Sequence[int]) -> list[int]:
        return [math.ceil(n / size) for n, size in zip(lengths, self.sizes, strict=True)]

    def spread(self, tile: np.ndarray) -> np.ndarray:
        for axis, count in enumerate(self.repeats, 1):
            tile = tile.repeat(count, axis) if count > 1 else tile
        return tile


def cells_for(
    aligned: AlignedImages, image: np.ndarray, corners: np.ndarray, shape: Sequence[int]
) -> Cells:
    """The largest cells on whose edges the tiles lie, for predictions of `shape`."""
    size = np.array(list(aligned.size.values()))
    factors = size // shape
    starts = np.zeros_like(size)
    if len(size) == 3 and shape[0] == 1 and max(shape[1:]) > 1:
        factors[0], starts[0] = 1, (size[0] - 1) // 2
    is_last = corners + size == aligned.lengths(image)[:, : len(size)]
    sizes = np.gcd(np.gcd.reduce(np.where(is_last, 0, corners)), factors)
    return Cells(*[tuple(each.tolist()) for each in (sizes, factors // sizes, starts)])

"""A mask that tells foreground from background, at the images' resolution or a coarser one."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpuload.runtime import turns
from gpuload.sources.images import scan
from gpuload.sources.images.collection import Image, Images, images
from gpuload.sources.patches.aligned import AlignedImages

ForegroundTest = Callable[[np.ndarray], np.ndarray]
_ASPECT_TOLERANCE = 0.05


class ForegroundMask:
    """`mask` is the name of a field, or anything that `gl.images` takes or returns."""

    def __init__(self, aligned: AlignedImages, mask: Any, test: ForegroundTest | None) -> None:
        self._aligned = aligned
        self._test = test
        if isinstance(mask, str) and mask in aligned.fields:
            mask = aligned.fields[mask]
        elif isinstance(mask, str) and not set("./*") & set(mask):  # it is no path either
            raise ValueError(
                f"there is no field {mask!r} to use as a mask, only {list(aligned.fields)}"
            )
        self._images = mask if isinstance(mask, Images) else images(mask)
        self.identity = self._images.identity()
        self._partners = aligned.pair("the mask", self._images)
        aligned.check_axis_order("the mask", self._images[0])
        self.lengths(0)

    def image(self, number: int) -> Image:
        return self._images[self._partners[number]]

    def lengths(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """The lengths of a mask, and those of its image."""
        axes = self._aligned.axes
        mask = self.image(number)
        coarse = np.array([mask.lengths.get(axis, 1) for axis in axes])
        full = self._aligned.lengths(np.array([number]))[0]
        fits = mask.lengths.keys() <= set(axes)
        if fits and {"y", "x"} <= mask.lengths.keys():
            y, x = axes.index("y"), axes.index("x")
            expected = coarse[x] * full[y] / full[x]
            fits = abs(coarse[y] - expected) <= _ASPECT_TOLERANCE * expected + 1 + full[y] / full[x]
        if not fits:
            raise ValueError(
                f"the mask {mask.array.name} is {mask.lengths}, which is no scaled copy of its "
                f"image, {dict(zip(axes, full.tolist(), strict=True))}: check axes="
            )
        return coarse, full

    def scaled(self, number: int, low: Any, high: Any, axis: Any = slice(None)) -> tuple[Any, Any]:
        """A range of the image's coordinates, in the mask's. It is never empty."""
        coarse, full = (lengths[axis] for lengths in self.lengths(number))
        first = np.clip(low * coarse // full, 0, coarse - 1)
        return first, np.clip(-(-high * coarse // full), first + 1, coarse)

    def _is_foreground(self, values: np.ndarray) -> np.ndarray:
        """A boolean for each voxel of (C, ...). By default, 0 and NaN are background."""
        if self._test is None:
            result = values != 0
            result = result & ~np.isnan(values) if values.dtype.kind == "f" else result
        else:
            turns.await_turn()
            result = np.asarray(self._test(values))
        if result.dtype != bool or result.shape not in (values.shape, values.shape[1:]):
            raise TypeError(
                f"test gave {result.dtype} {result.shape} for values of {values.shape}: it must "
                "give a boolean for each voxel, as `lambda rgb: rgb.mean(axis=0) < 220` does"
            )
        if result.ndim < values.ndim:
            return result
        return result[0] if len(result) == 1 else result.any(axis=0)

    def fractions(self, numbers: Sequence[int], corners: np.ndarray) -> np.ndarray:
        """The fraction of each patch that is foreground."""
        patches = [
            (self.image(number), *self.scaled(number, corner, corner + self._aligned.extent))
            for number, corner in zip(numbers, corners, strict=True)
        ]
        masks = map(self._is_foreground, scan.read_patches(patches, self._aligned.axes))
        return np.array([np.count_nonzero(mask) / mask.size for mask in masks])

    def blocks(self, number: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The part of a mask that `within` allows, block by block: its corner, and its booleans."""
        axes = self._aligned.axes
        low, high = self._aligned.bounds(np.array([number]))
        for block in scan.blocks(self.image(number), axes, *self.scaled(number, low[0], high[0])):
            yield block[1], self._is_foreground(scan.read_patches([block], axes)[0])

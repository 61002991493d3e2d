"""A mask that tells foreground from background, at the images' resolution or a coarser one."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from gpuload.runtime.lru import Lru
from gpuload.runtime.turns import Turn
from gpuload.sources.core.unread import array_version
from gpuload.sources.images import grids, scan
from gpuload.sources.images.collection import Images, images
from gpuload.sources.images.discover import ImagesLike
from gpuload.sources.images.image import Image
from gpuload.sources.patches.aligned import AlignedImages

MaskLike = Images | ImagesLike  # a string may also name a field
ForegroundTest = Callable[[np.ndarray], np.ndarray]
_ASPECT_TOLERANCE = 0.05
_MAX_WHOLE_VALUES = 1 << 27  # of a mask that is given to `test` at once
_WHOLE_CACHE_BYTES = 1 << 30
_PROBED_VOXELS = 1 << 16


class ForegroundMask:
    """`mask` is the name of a field, or anything that `gl.images` takes or returns.

    A test such as Otsu's depends on all the values that it gets, so it gets each mask whole.
    Once a test has proved to judge each voxel alone, it gets only the parts that are needed.
    """

    _is_voxelwise: bool | None = None  # None until a mask has had foreground and background

    def __init__(self, aligned: AlignedImages, mask: Any, test: ForegroundTest | None) -> None:
        self._aligned = aligned
        self._test = test
        self._wholes = Lru(_WHOLE_CACHE_BYTES)
        self._placed: dict[int, Image] = {}  # each mask on its image, once it has been used
        self.refresh()
        if isinstance(mask, str) and mask in aligned.fields:
            mask = aligned.fields[mask]
        elif isinstance(mask, str) and not set("./*") & set(mask):  # it is no path either
            raise ValueError(
                f"there is no field {mask!r} to use as a mask, only {list(aligned.fields)}"
            )
        else:
            mask = (mask if isinstance(mask, Images) else images(mask)).as_masks()
        self._images: Images = mask
        self.identity = self._images.identity()
        self._partners = aligned.pair("the mask", self._images)
        aligned.check_axis_order("the mask", self._images[0])
        self.lengths(0)

    @property
    def images(self) -> Images:
        return self._images

    @property
    def runs_user_code(self) -> bool:
        return self._test is not None or self._images[0].array.runs_user_code

    def image(self, number: int) -> Image:
        if number not in self._placed:
            mask = self._images[self._partners[number]]
            self._placed[number] = grids.at_own_size(mask, self._aligned.reference(number))
        return self._placed[number]

    def refresh(self) -> None:
        """Check each mask for changes at its next use."""
        self._cache_keys: dict[int, Hashable] = {}

    def cache_key(self, number: int) -> Hashable:
        """For what is kept of a mask. After `refresh`, it differs if the mask may have changed."""
        keys = self._cache_keys
        if number not in keys:
            version = array_version(self._images[self._partners[number]].array)
            keys.setdefault(number, (number, object() if version is None else version))
        return keys[number]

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
            result = np.asarray(self._test(values))
        if result.dtype != bool or result.shape not in (values.shape, values.shape[1:]):
            raise TypeError(
                f"test gave {result.dtype} {result.shape} for values of {values.shape}: it must "
                "give a boolean for each voxel, as `lambda rgb: rgb.mean(axis=0) < 220` does"
            )
        if result.ndim < values.ndim:
            return result
        return result[0] if len(result) == 1 else result.any(axis=0)

    def _probe(self, values: np.ndarray, result: np.ndarray) -> None:
        """Find out whether the test judges the foreground alone, and the background, as before."""
        if self._test is None or self._is_voxelwise is not None or result.all() or not result.any():
            return
        for side in (True, False):
            where = np.flatnonzero(result == side)
            where = where[:: -(-len(where) // _PROBED_VOXELS)]
            alone = values.reshape(len(values), -1)[:, where]
            try:
                again = self._is_foreground(alone.reshape(*alone.shape, *[1] * (result.ndim - 1)))
            except Exception:  # it needs a whole picture
                again = np.array(not side)
            if (again != side).any():
                self._is_voxelwise = False
                return
        self._is_voxelwise = True

    def _whole(self, number: int) -> np.ndarray | None:
        """The test's result for a whole mask. None if parts will do, or if it is too large."""
        if self._test is None or self._is_voxelwise:
            return None
        lengths = self.lengths(number)[0]
        if lengths.prod() * len(self.image(number).channels) > _MAX_WHOLE_VALUES:
            return None
        key = self.cache_key(number)
        if (result := self._wholes.get(key)) is None:
            patch = (self.image(number), np.zeros_like(lengths), lengths)
            values = scan.read_patches([patch], self._aligned.axes)[0]
            result = self._is_foreground(values)
            self._probe(values, result)
            result = self._without_unscanned(patch, result)
            if not self._is_voxelwise:
                self._wholes.put(key, result, result.nbytes)
        return result

    def _test_part(self, patch: scan.Patch, values: np.ndarray) -> np.ndarray:
        result = self._is_foreground(values)
        self._probe(values, result)
        if self._is_voxelwise is False:
            raise ValueError(
                "the result of test= depends on all the values that it gets, but "
                f"{patch[0].array.name} is too large to be tested whole: pass a coarser mask=, "
                "such as gl.images(slides, level=-1), or use a fixed threshold"
            )
        return self._without_unscanned(patch, result)

    def _without_unscanned(self, patch: scan.Patch, result: np.ndarray) -> np.ndarray:
        """Tiles that a slide scanner left out read as black, which a test would take for tissue."""
        image, low, high = patch
        if self._test is None or (scanned := image.array.scanned()) is None:
            return result
        patch = (image._replace(array=scanned), low, high)
        return result & scan.read_patches([patch], self._aligned.axes)[0].all(axis=0)

    def fractions(self, numbers: Sequence[int], corners: np.ndarray, turn: Turn) -> np.ndarray:
        """The fraction of each patch that is foreground."""
        arrays = [self._images[self._partners[number]].array for number in set(numbers)]
        if self._test is not None or any(array.runs_user_code for array in arrays):
            turn.wait_for_earlier()
        result = np.empty(len(numbers))
        unread = {}
        for row, (number, corner) in enumerate(zip(numbers, corners, strict=True)):
            low, high = self.scaled(number, corner, corner + self._aligned.extent)
            if (whole := self._whole(number)) is None:
                unread[row] = (self.image(number), low, high)
            else:
                result[row] = whole[tuple(map(slice, low, high))].mean()
        parts = scan.read_patches(list(unread.values()), self._aligned.axes)
        for row, mask in zip(unread, map(self._test_part, unread.values(), parts), strict=True):
            result[row] = np.count_nonzero(mask) / mask.size
        return result

    def blocks(self, number: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The part of a mask that `within` allows, block by block: its corner, and its booleans."""
        axes = self._aligned.axes
        low, high = self._aligned.bounds(np.array([number]))
        whole = self._whole(number)
        for block in scan.blocks(self.image(number), axes, *self.scaled(number, low[0], high[0])):
            _, start, end = block
            if whole is None:
                yield start, self._test_part(block, scan.read_patches([block], axes)[0])
            else:
                yield start, whole[tuple(map(slice, start, end))]

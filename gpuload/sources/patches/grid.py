"""`gl.grid`: tiles that cover each image."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np

from gpuload.common.fingerprint import digest
from gpuload.common.options import check_choice, check_fraction, check_int
from gpuload.common.progress import progress
from gpuload.common.segments import starts
from gpuload.runtime.turns import Turn
from gpuload.sources.patches.aligned import AlignedImages, by_axis
from gpuload.sources.patches.foreground_mask import ForegroundMask, ForegroundTest, MaskLike
from gpuload.sources.patches.placement import PatchCorners, Placement, Places

Border = Literal["shift", "pad", "drop"]


class GridPlaces(Places):
    """Tiles are numbered by image, then by the axes that `size` leaves out, then by its own."""

    def __init__(self, aligned: AlignedImages, text: str, overlap: Any, border: str) -> None:
        self.aligned = aligned
        self._text = text
        every_image = np.arange(len(aligned))
        self._low, high = aligned.bounds(every_image)
        room = np.maximum(high - self._low - aligned.extent, 0)
        self._step = _steps(aligned, overlap, room.any(axis=0))
        self._counts = -(-room // self._step) + 1  # the tiles along each axis: (images, axes)
        if border == "drop":
            self._counts = np.maximum((high - self._low - aligned.extent) // self._step + 1, 0)
        # What lies beyond `within` is data and not padding, so the last tile always shifts there.
        shifted = (border == "shift") | (high < aligned.lengths(every_image))
        self._last = self._low + np.where(shifted, room, (self._counts - 1) * self._step)
        self._order = np.roll(np.arange(len(aligned.axes)), -len(aligned.size))
        tiles = self._counts.prod(axis=1)
        self._starts = starts(tiles)
        self._total = int(tiles.sum())
        if not self._total:
            raise ValueError(f"no image has room for a whole tile of {aligned.size}")
        self._kept: np.ndarray | None = None  # the tiles that a mask has kept

    def __len__(self) -> int:
        return self._total if self._kept is None else len(self._kept)

    def __repr__(self) -> str:
        skipped = "" if self._kept is None else f", and {self._total - len(self):,} skipped"
        return f"{self._text}: {len(self):,} tiles{skipped}"

    def identity(self) -> Any:
        return {"tiles": digest(self._step, self._counts, self._last, self._kept)}

    def corners(self, indices: np.ndarray, keys: np.ndarray, turn: Turn) -> PatchCorners:
        tile = indices if self._kept is None else self._kept[indices]
        image = self._starts.searchsorted(tile, "right") - 1
        rest = tile - self._starts[image]
        counts = self._counts[image]
        steps = np.empty_like(counts)
        for axis in self._order[::-1]:
            rest, steps[:, axis] = np.divmod(rest, counts[:, axis])
        corner = self._low[image] + steps * self._step
        return PatchCorners(image, np.minimum(corner, self._last[image]))

    def skip_background(self, mask: ForegroundMask, least: float) -> None:
        kept = []
        for number in progress(range(len(self.aligned)), "finding foreground", "image"):
            fractions = self._foreground_fractions(mask, number).transpose(self._order)
            enough = (fractions >= least) & (fractions > 0)
            kept.append(self._starts[number] + np.flatnonzero(enough))
        self._kept = np.concatenate(kept)
        if not len(self._kept):
            raise ValueError(f"none of {self._total:,} tiles has min_share={least} of foreground")

    def _foreground_fractions(self, mask: ForegroundMask, number: int) -> np.ndarray:
        """For each tile of an image. The mask's blocks are summed along one axis at a time."""
        ranges = []  # for each axis, where the tiles start and end in the mask
        for axis, count in enumerate(self._counts[number]):
            low = self._low[number, axis] + np.arange(count) * self._step[axis]
            low = np.minimum(low, self._last[number, axis])
            ranges.append(mask.scaled(number, low, low + self.aligned.extent[axis], axis))
        totals = np.zeros(self._counts[number])
        for corner, sums in mask.blocks(number):
            touched = []
            for axis, (low, high) in enumerate(ranges):
                start, end = corner[axis], corner[axis] + sums.shape[axis]
                tiles = slice(high.searchsorted(start, "right"), low.searchsorted(end))
                touched.append(tiles)
                sums = _range_sums(sums, axis, low[tiles] - start, high[tiles] - start)
            totals[tuple(touched)] += sums
        for axis, (low, high) in enumerate(ranges):
            totals /= (high - low).reshape(-1, *[1] * (len(ranges) - axis - 1))
        return totals


def _range_sums(values: np.ndarray, axis: int, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The sum over each range along an axis. Ranges may overlap, and may leave the array."""
    low, high = (each.clip(0, values.shape[axis]) for each in (low, high))
    cuts = np.unique(np.concatenate([[0, values.shape[axis]], low, high]))
    running = np.add.reduceat(values, cuts[:-1], axis, np.int64).cumsum(axis)
    running = np.insert(running, 0, 0, axis)
    return running.take(cuts.searchsorted(high), axis) - running.take(cuts.searchsorted(low), axis)


def _steps(aligned: AlignedImages, overlap: Any, has_room: np.ndarray) -> np.ndarray:
    """The distance between tiles. A single overlap applies to the axes with several tiles."""
    size = aligned.size
    if isinstance(overlap, Mapping):
        overlaps = by_axis(overlap)
    elif isinstance(overlap, Sequence):
        overlaps = dict(zip(size, overlap, strict=False))
    else:
        overlaps = {axis: overlap for axis, room in zip(size, has_room, strict=False) if room}
    miscounted = isinstance(overlap, Sequence) and len(overlap) != len(size)
    if miscounted or not overlaps.keys() <= size.keys():
        raise ValueError(f"overlap={overlap!r} must have a value for the axes of {size}")
    steps = aligned.extent.copy()
    for axis, value in overlaps.items():
        is_fraction = isinstance(value, numbers.Real) and 0 < float(value) < 1
        voxels = int(value * size[axis]) if is_fraction else check_int("overlap", value, 0)
        if voxels >= size[axis]:
            raise ValueError(
                f"overlap={value} must be less than the patch, whose {axis!r} is {size[axis]}: "
                "give each axis its own, as in overlap={'y': 32, 'x': 32}"
            )
        steps[aligned.axes.index(axis)] -= voxels
    return steps


def grid(
    overlap: float | Sequence[float] | Mapping[str, float] = 0,
    *,
    border: Border = "shift",
    mask: MaskLike | None = None,
    min_share: float = 0.0,
    test: ForegroundTest | None = None,
) -> Placement:
    """Tiles that cover every pixel of every image, at every position on the other axes.

    To count the tiles, `gl.patches` reads each image's metadata and scans each mask at once.

    Args:
        overlap: Between neighbours, in voxels or as a fraction below 1. Give one for all axes, or
            one for each.
        border: The last tile on an axis may "shift" inward, or hang over and "pad". "drop"
            leaves out the tiles that would hang over.
        mask: Skip the tiles that are background here. It is the name of a field, or separate
            images. Those may be coarser, such as `gl.images(slides, level=-1)`.
        min_share: The least fraction of foreground in a tile that is kept. It must have some.
        test: Takes the mask's values as (C, ...), and returns True for foreground. By default,
            foreground is whatever is not 0. It may depend on the whole mask, as Otsu's does.
    """
    check_choice("border", border, get_args(Border))
    fraction = check_fraction("min_share", min_share)
    text = f"grid(overlap={overlap})"
    if mask is None and (min_share or test):
        raise ValueError("min_share and test need mask=")

    def bind(aligned: AlignedImages) -> Places:
        if border == "pad" and not aligned.padded:
            raise ValueError("border='pad' needs a value: pass pad= to gl.patches")
        places = GridPlaces(aligned, text, overlap, border)
        if mask is not None:
            places.skip_background(ForegroundMask(aligned, mask, test), fraction)
        return places

    return Placement(text, bind)

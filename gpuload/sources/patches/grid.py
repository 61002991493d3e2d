"""`gl.grid`: patches that cover each image."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpuload.common.fingerprint import digest
from gpuload.common.options import check_choice, check_fraction, check_int
from gpuload.common.progress import progress
from gpuload.common.segments import starts
from gpuload.sources.images.collection import axis_names
from gpuload.sources.patches.aligned import Scene
from gpuload.sources.patches.foreground_mask import Mask, Test
from gpuload.sources.patches.placement import Placement, Places, Spots


class _Grid(Places):
    """Tiles are numbered by image, then by the axes outside `size`, then by its own."""

    def __init__(self, scene: Scene, text: str, overlap: Any, shifted: bool) -> None:
        self.scene, self._text = scene, text
        self._low, high = scene.region(np.arange(len(scene)))
        room = np.maximum(high - self._low - scene.extent, 0)
        self._step = _steps(scene, overlap, room.any(axis=0))
        self._counts = -(-room // self._step) + 1
        # What lies beyond `within` is data, so no tile hangs over there.
        inward = shifted | (high < scene.lengths(np.arange(len(scene))))
        self._last = self._low + np.where(inward, room, (self._counts - 1) * self._step)
        self._order = np.roll(np.arange(len(scene.axes)), -len(scene.size))
        tiles = self._counts.prod(axis=1)
        self._starts, self._total = starts(tiles), int(tiles.sum())
        self._kept: np.ndarray | None = None

    def __len__(self) -> int:
        return self._total if self._kept is None else len(self._kept)

    def __repr__(self) -> str:
        skipped = f", and {self._total - len(self):,} skipped" * (self._kept is not None)
        return f"{self._text}: {len(self):,} tiles{skipped}"

    def identity(self) -> Any:
        return {"tiles": digest(self._step, self._counts, self._last, self._kept)}

    def place(self, indices: np.ndarray, keys: np.ndarray) -> Spots:
        tile = indices if self._kept is None else self._kept[indices]
        image = self._starts.searchsorted(tile, "right") - 1
        rest, counts = tile - self._starts[image], self._counts[image]
        steps = np.empty_like(counts)
        for axis in self._order[::-1]:
            rest, steps[:, axis] = np.divmod(rest, counts[:, axis])
        return Spots(image, np.minimum(self._low[image] + steps * self._step, self._last[image]))

    def keep(self, mask: Mask, min_share: float) -> None:
        kept = []
        for number in progress(range(len(self.scene)), "finding foreground", "image"):
            shares = self._shares(mask, number).transpose(self._order)
            kept.append(self._starts[number] + np.flatnonzero((shares >= min_share) & (shares > 0)))
        self._kept = np.concatenate(kept)
        if not len(self._kept):
            raise ValueError(
                f"none of {self._total:,} tiles has min_share={min_share} of foreground"
            )

    def _shares(self, mask: Mask, number: int) -> np.ndarray:
        """Each tile's share of foreground, summed one axis at a time over the mask's blocks."""
        spans = []
        for axis, count in enumerate(self._counts[number]):
            low = self._low[number, axis] + np.arange(count) * self._step[axis]
            low = np.minimum(low, self._last[number, axis])
            spans.append(mask.scaled(number, low, low + self.scene.extent[axis], axis))
        totals = np.zeros(self._counts[number])
        for corner, found in mask.scan(number):
            touched, sums = [], found
            for axis, (low, high) in enumerate(spans):
                end = corner[axis] + found.shape[axis]
                tiles = slice(high.searchsorted(corner[axis], "right"), low.searchsorted(end))
                touched.append(tiles)
                sums = _sums(sums, axis, low[tiles] - corner[axis], high[tiles] - corner[axis])
            totals[tuple(touched)] += sums
        for axis, (low, high) in enumerate(spans):
            totals /= (high - low).reshape(-1, *[1] * (len(spans) - axis - 1))
        return totals


def _sums(values: np.ndarray, axis: int, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The sum over each range along an axis. Ranges may overlap, and may leave the array."""
    low, high = (each.clip(0, values.shape[axis]) for each in (low, high))
    cuts = np.unique(np.concatenate([[0, values.shape[axis]], low, high]))
    running = np.add.reduceat(values, cuts[:-1], axis, np.int64).cumsum(axis)
    running = np.insert(running, 0, 0, axis)
    return running.take(cuts.searchsorted(high), axis) - running.take(cuts.searchsorted(low), axis)


def _steps(scene: Scene, overlap: Any, moving: np.ndarray) -> np.ndarray:
    size = scene.size
    if isinstance(overlap, Mapping):
        given = dict(zip(axis_names(overlap), overlap.values(), strict=True))
    elif isinstance(overlap, Sequence):
        given = dict(zip(size, overlap, strict=True)) if len(overlap) == len(size) else {"": 0}
    else:
        given = {axis: overlap for axis, moves in zip(size, moving, strict=False) if moves}
    if not given.keys() <= size.keys():
        raise ValueError(f"overlap={overlap!r} must have a value for the axes of {size}")
    steps = scene.extent.copy()
    for axis, value in given.items():
        fraction = isinstance(value, numbers.Real) and 0 < float(value) < 1
        voxels = int(value * size[axis]) if fraction else check_int("overlap", value, 0)
        if voxels >= size[axis]:
            raise ValueError(
                f"overlap={value} must be less than the patch, whose {axis!r} is {size[axis]}: "
                "give each axis its own, as in overlap={'y': 32, 'x': 32}"
            )
        steps[scene.axes.index(axis)] -= voxels
    return steps


def grid(
    overlap: float | Sequence[float] | Mapping[str, float] = 0,
    *,
    border: str = "shift",
    mask: Any = None,
    min_share: float = 0.0,
    test: Test | None = None,
) -> Placement:
    """Tiles that cover every pixel of every image, at every position on the other axes.

    Each image's metadata is read now, and each mask is scanned, since the count depends on them.

    Args:
        overlap: Of neighbours, in voxels or as a share below 1; for all axes, or for each.
        border: The last tile on an axis may "shift" inward, or hang over and "pad".
        mask: Skip background by this: the name of a field, or images of its own, which may be
            coarser, such as `gl.images(slides, level=-1)`.
        min_share: The least share of foreground in a tile that is kept. It must have some.
        test: Tells foreground, given the mask's values as (C, ...). By default it is what is not 0.
    """
    shifted = check_choice("border", border, ("shift", "pad")) == "shift"
    share, text = check_fraction("min_share", min_share), f"grid(overlap={overlap})"
    if mask is None and (min_share or test):
        raise ValueError("min_share and test need mask=")

    def bind(scene: Scene) -> Places:
        if not (shifted or scene.padded):
            raise ValueError("border='pad' needs a value: pass pad= to gl.patches")
        places = _Grid(scene, text, overlap, shifted)
        if mask is not None:
            places.keep(Mask(scene, mask, test), share)
        return places

    return Placement(text, bind)

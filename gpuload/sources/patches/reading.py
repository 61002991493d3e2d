"""From the corners of patches to what must be read of one field."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuload.common.padding import folded, pad_mode
from gpuload.reading.plan.windows import Pad, padding
from gpuload.sources.core import resample
from gpuload.sources.core.unread import UnreadPatches
from gpuload.sources.images.image import Grid, Image


class FieldReading(NamedTuple):
    """How a field is delivered. `axes` names a corner's coordinates, and starts with the size's."""

    axes: tuple[str, ...]
    size: tuple[int, ...]
    pad: Pad
    dtype: np.dtype
    is_mask: bool
    at_spacing: bool

    def unread(
        self, images: Sequence[Image], rows: list[int], corners: np.ndarray
    ) -> UnreadPatches:
        """Sample `i` comes from `images[rows[i]]`. Corners between voxels are floats."""
        shape = (len(images[0].channels), *self.size)
        if self.at_spacing or not all(map(self._reader_can_pad, images)):
            return self._resampled(images, rows, corners, shape)
        inputs = [(image.array, image.windows(self.axes, self.size)) for image in images]
        pads = [0 if _has_own_extent(image) else self.pad for image in images]
        return UnreadPatches(
            [inputs[row] for row in rows], corners, shape, [pads[row] for row in rows], self.dtype
        )

    @property
    def _mode(self) -> str:
        """NumPy's name for the padding, or "" for none."""
        if isinstance(self.pad, str):
            return pad_mode(self.pad) or ""
        return "" if self.pad is None else "constant"

    def _reader_can_pad(self, image: Image) -> bool:
        """It pads at an array's own border, and -1 may fit only the delivered dtype."""
        if _has_own_extent(image):
            return self.pad is None
        if image.array.dtype != self.dtype:
            try:
                padding(self.pad, image.array.dtype)
            except ValueError:
                return False
        return True

    def _resampled(
        self, images: Sequence[Image], rows: list[int], corners: np.ndarray, shape: tuple[int, ...]
    ) -> UnreadPatches:
        axes = self.axes[: len(self.size)]
        own, outer = corners[:, : len(axes)], corners[:, len(axes) :].astype(np.int64)
        grids = [image.grid or Grid(image.lengths, {}, {}) for image in images]
        lines = np.array([[grid.line(axis) for axis in axes] for grid in grids], float)
        # The reader flips, and shifts by whole voxels. The rest is left to resample.
        offsets, ratios = lines[..., 0] * np.sign(lines[..., 1]) % 1, abs(lines[..., 1])
        exact = (ratios == 1) & (offsets == 0) & (own.dtype.kind == "i")
        nearest = exact.all(axis=1) | self.is_mask
        sizes = resample.window_sizes(self.size, ratios, exact, nearest)
        windows = [
            e.windows(self.axes, tuple(n)) for e, n in zip(images, sizes.tolist(), strict=True)
        ]

        inside = np.array([[self._inside(grid, axis) for axis in axes] for grid in grids])
        low, high = np.ceil(inside[rows] - own[..., None] - 0.5).astype(np.int64).transpose(2, 0, 1)
        outer, is_filled = self._padded_planes(grids, rows, outer)
        high[is_filled] = low[is_filled]
        modes, pads = zip(*map(self._paddings, images), strict=True)
        fill = np.full(len(rows), 0 if isinstance(self.pad, str | None) else self.pad)
        first = (own + 0.5) * ratios[rows] + offsets[rows] - 0.5
        sampling = resample.Grids(
            sizes[rows], first, ratios[rows], low, high, np.array(modes)[rows], fill, nearest[rows]
        )
        starts, sampling = resample.locate(sampling, self.size)
        return UnreadPatches(
            [(images[row].array, windows[row]) for row in rows],
            np.column_stack([starts, outer]),
            shape,
            [pads[row] for row in rows],
            self.dtype,
            sampling,
        )

    def _padded_planes(
        self, grids: list[Grid], rows: list[int], planes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A field may also end early along an axis that `size` leaves out, such as z.

        Returns:
            The planes to read in place of these, and which samples are all the constant `pad`.
        """
        is_filled = np.zeros(len(rows), bool)
        for at, axis in enumerate(self.axes[len(self.size) :]):
            if not any(axis in grid.spans for grid in grids):
                continue
            low, high = np.array([self._inside(grid, axis) for grid in grids])[rows].T
            if self._mode == "constant":
                is_filled |= (planes[:, at] < low) | (planes[:, at] >= high)
            elif self._mode:
                planes[:, at] = low + folded(planes[:, at] - low, high - low, self._mode)
        return planes, is_filled

    def _inside(self, grid: Grid, axis: str) -> tuple[int, int]:
        """The range that is not padded. A mask is 0 where only the first field has voxels."""
        if axis in grid.repeated or axis not in grid.lengths:
            return -(2**31), 2**31
        length = grid.lengths[axis]
        if self.is_mask or axis not in grid.spans:
            return 0, length
        low, high = grid.spans[axis]
        return max(low, 0), max(min(high, length), low + 1)

    def _paddings(self, image: Image) -> tuple[str, Pad]:
        """The mode of padding that follows resampling, and how the reader pads before it.

        A constant follows, or it would blur into the image. A field of another extent must be
        mirrored where the first field is, and not at its own border.
        """
        mode = self._mode
        if not _has_own_extent(image):
            return (mode, "edge") if mode in ("", "constant") else ("", self.pad)
        if mode == "wrap":
            raise ValueError(
                f"{image.array.name} does not end where the first field does, so it cannot take "
                f"pad={self.pad!r}: pass another mode, or a number"
            )
        return mode, 0 if self.is_mask else "edge"


def _has_own_extent(image: Image) -> bool:
    return image.grid is not None and bool(image.grid.spans)

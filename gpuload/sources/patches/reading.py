"""From the corners of patches to what must be read of one field."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuload.reading.plan.windows import Pad, padding
from gpuload.sources.core import resample
from gpuload.sources.core.unread import UnreadPatches
from gpuload.sources.images.image import Image


class FieldReading(NamedTuple):
    """How a field is delivered. `axes` names a corner's coordinates, and starts with the size's."""

    axes: tuple[str, ...]
    size: tuple[int, ...]
    pad: Pad
    dtype: np.dtype
    is_mask: bool

    def unread(
        self, images: Sequence[Image], rows: list[int], corners: np.ndarray
    ) -> UnreadPatches:
        """Sample `i` comes from `images[rows[i]]`."""
        shape = (len(images[0].channels), *self.size)
        if any(image.scaling or not self._can_pad(image) for image in images):
            return self._resampled(images, rows, corners, shape)
        inputs = [(image.array, image.windows(self.axes, self.size)) for image in images]
        pads = [0 if _is_cutout(image) and not self._is_constant else self.pad for image in images]
        return UnreadPatches(
            [inputs[row] for row in rows], corners, shape, [pads[row] for row in rows], self.dtype
        )

    @property
    def _is_constant(self) -> bool:
        return not (self.pad is None or isinstance(self.pad, str))

    def _can_pad(self, image: Image) -> bool:
        """Whether the reader can. A constant such as -1 may fit only the delivered dtype."""
        if image.array.dtype != self.dtype:
            try:
                padding(self.pad, image.array.dtype)
            except ValueError:
                return False
        return True

    def ratios(self, image: Image) -> list[float]:
        ratios = image.scaling.ratios if image.scaling else {}
        return [ratios.get(axis, 1.0) for axis in self.axes[: len(self.size)]]

    def _resampled(
        self, images: Sequence[Image], rows: list[int], corners: np.ndarray, shape: tuple[int, ...]
    ) -> UnreadPatches:
        sized = len(self.size)
        nearest = self.is_mask or not any(image.scaling for image in images)
        ratios = np.array([self.ratios(image) for image in images])
        sizes = resample.window_sizes(self.size, ratios, nearest)
        windows = [
            e.windows(self.axes, tuple(n)) for e, n in zip(images, sizes.tolist(), strict=True)
        ]
        starts, first = resample.locate(corners[:, :sized], ratios[rows], nearest)
        low, high = np.zeros_like(starts), np.tile(self.size, (len(rows), 1))
        if self._is_constant:
            lengths = np.array([[e.lengths.get(a, 1) for a in self.axes[:sized]] for e in images])
            low = np.maximum(low, -corners[:, :sized])
            high = np.minimum(high, lengths[rows] - corners[:, :sized])
        fill = np.full(len(rows), self.pad if self._is_constant else 0)
        kind = np.full(len(rows), nearest)
        grids = resample.Grids(sizes[rows], first, ratios[rows], low, high, fill, kind)
        pads = [self._stored_pad(image) for image in images]
        return UnreadPatches(
            [(images[row].array, windows[row]) for row in rows],
            np.column_stack([starts, corners[:, sized:]]),
            shape,
            [pads[row] for row in rows],
            self.dtype,
            grids,
        )

    def _stored_pad(self, image: Image) -> Pad:
        """A constant is filled in after resampling, so that it does not blur into the image."""
        if image.overlay is not None and image.overlay.shift:
            if self._is_constant and self._can_pad(image):
                return self.pad
            if image.is_label:
                return 0
        return self.pad if isinstance(self.pad, str) else "edge"


def _is_cutout(image: Image) -> bool:
    """Where a translated label does not cover its image, it is 0 unless `pad` is a number."""
    return bool(image.is_label and image.overlay is not None and image.overlay.shift)

"""A mask that tells foreground from background, at the images' resolution or a coarser one."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpuload.runtime import turns
from gpuload.sources.images import scan as boxes
from gpuload.sources.images.collection import Image, Images, images
from gpuload.sources.patches.aligned import Scene

Test = Callable[[np.ndarray], np.ndarray]
_ASPECT_TOLERANCE = 0.05


class Mask:
    """`which` is the name of a field, or images of its own."""

    def __init__(self, scene: Scene, which: Any, test: Test | None) -> None:
        self._scene, self._test = scene, test
        if isinstance(which, str) and which not in scene.fields and not set("./*") & set(which):
            raise ValueError(
                f"there is no field {which!r} to use as a mask, only {list(scene.fields)}"
            )
        field = scene.fields.get(which) if isinstance(which, str) else None
        self._images = field or (which if isinstance(which, Images) else images(which))
        self.identity = self._images.identity()
        self._partners = scene.pair("the mask", self._images)
        scene.check_order("the mask", self._images[0])
        self.lengths(0)

    def image(self, number: int) -> Image:
        return self._images[self._partners[number]]

    def lengths(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """The mask's and the image's, along the scene's axes."""
        scene, mask = self._scene, self.image(number)
        own = np.array([mask.lengths.get(axis, 1) for axis in scene.axes])
        full = scene.lengths(np.array([number]))[0]
        fits = mask.lengths.keys() <= set(scene.axes)
        if {"y", "x"} <= mask.lengths.keys() and fits:
            y, x = scene.axes.index("y"), scene.axes.index("x")
            expected = own[x] * full[y] / full[x]
            fits = abs(own[y] - expected) <= _ASPECT_TOLERANCE * expected + 1 + full[y] / full[x]
        if not fits:
            raise ValueError(
                f"the mask {mask.array.name} is {mask.lengths}, which is no scaled copy of its "
                f"image, {dict(zip(scene.axes, full.tolist(), strict=True))}: check axes="
            )
        return own, full

    def scaled(self, number: int, low: Any, high: Any, axis: Any = slice(None)) -> tuple[Any, Any]:
        """The part of the mask under a part of the image. It is never empty."""
        own, full = (lengths[axis] for lengths in self.lengths(number))
        first = np.clip(low * own // full, 0, own - 1)
        return first, np.clip(-(-high * own // full), first + 1, own)

    def _judge(self, values: np.ndarray) -> np.ndarray:
        if self._test is None:
            found = values != 0
            found = found & (values == values) if values.dtype.kind == "f" else found
        else:
            turns.await_turn()
            found = np.asarray(self._test(values))
        if found.dtype != bool or found.shape not in (values.shape, values.shape[1:]):
            raise TypeError(
                f"test gave {found.dtype} {found.shape} for values of {values.shape}: it must give "
                "a truth value for each voxel, as `lambda rgb: rgb.mean(axis=0) < 220` does"
            )
        if found.ndim < values.ndim:
            return found
        return found[0] if len(found) == 1 else found.any(axis=0)

    def shares(self, numbers: Sequence[int], corners: np.ndarray) -> np.ndarray:
        """How much of each patch is foreground."""
        wanted = [
            (self.image(number), *self.scaled(number, corner, corner + self._scene.extent))
            for number, corner in zip(numbers, corners, strict=True)
        ]
        found = map(self._judge, boxes.read_boxes(wanted, self._scene.axes))
        return np.array([np.count_nonzero(each) / each.size for each in found])

    def scan(self, number: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The usable part of a mask, block by block: where each starts, and its truth values."""
        axes, (low, high) = self._scene.axes, self._scene.region(np.array([number]))
        for box in boxes.blocks(self.image(number), axes, *self.scaled(number, low[0], high[0])):
            yield box[1], self._judge(boxes.read_boxes([box], axes)[0])

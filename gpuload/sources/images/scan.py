"""Read patches of any size from images into NumPy arrays, to look at the data before training."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from gpuload.reading.reader import Reader
from gpuload.sources.core.unread import UnreadPatches, read_all
from gpuload.sources.images.image import Image

Patch = tuple[Image, np.ndarray, np.ndarray]  # with where it starts and ends
_BLOCK_VALUES = 1 << 23


def read_patches(patches: Sequence[Patch], axes: tuple[str, ...]) -> list[np.ndarray]:
    """Each as (C, *lengths along `axes`). An axis that an image lacks goes from 0 to 1."""
    unread = []
    for image, low, high in patches:
        size = tuple((high - low).tolist())
        inputs = [(image.array, image.windows(axes, size))]
        shape = (len(image.channels), *size)
        pad = None if image.grid is None else 0
        unread.append(UnreadPatches(inputs, low[None], shape, [pad], image.array.dtype))
    return [each.numpy()[0] for each in read_all(unread, Reader(None), together=True)]


def blocks(
    image: Image, axes: tuple[str, ...], low: np.ndarray, high: np.ndarray
) -> Iterator[Patch]:
    """Cut a patch into blocks of bounded size, of whole chunks where those are small enough."""
    array, budget = image.array, max(_BLOCK_VALUES // len(image.channels), 1)
    stored = [(a, n) for a, n in zip(image.axes, array.chunks, strict=True) if a != "c"]
    step = {axis: min(n, image.lengths[axis]) if array.chunked else 1 for axis, n in stored}
    for axis in step:
        while step[axis] > 1 and math.prod(step.values()) > 8 * budget:
            step[axis] = -(-step[axis] // 2)
    for axis in reversed(step):
        more = max(budget // math.prod(step.values()), 1)
        step[axis] = min(step[axis] * more, image.lengths[axis])
    steps = np.array([step.get(axis, 1) for axis in axes])
    for corner in itertools.product(*map(range, low - low % steps, high, steps)):
        yield image, np.maximum(corner, low), np.minimum(corner + steps, high)

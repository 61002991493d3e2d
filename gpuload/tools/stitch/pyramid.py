"""Make the levels of a pyramid from zarr arrays, chunk by chunk."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numcodecs
import numpy as np
import zarr

from gpuload.tools.stitch.draft import Draft
from gpuload.tools.stitch.outputs import CODEC


class Transposed:
    """Lets a canvas write (*outer, C, *spatial) into an array whose axes have another order."""

    def __init__(self, array: Any, stored: Sequence[str], given: Sequence[str], sized: int) -> None:
        self._array, self.dtype = array, array.dtype
        self._order = [given.index(axis) for axis in stored]
        self._dropped = tuple(
            n for n, axis in enumerate(given) if axis not in stored
        )  # a label's "c"
        self._outer = len(given) - sized - 1

    def __setitem__(self, key: tuple[Any, ...], values: np.ndarray) -> None:
        window = [slice(at, at + 1) for at in key[: self._outer]] + list(key[self._outer :])
        values = values[(None,) * self._outer].transpose([*self._order, *self._dropped])
        values = values.reshape(values.shape[: len(self._order)])
        self._array[tuple(window[axis] for axis in self._order)] = values


def new_level(
    draft: Draft,
    name: str,
    axes: Sequence[str],
    shape: Sequence[int],
    chunks: Sequence[int],
    dtype: Any,
) -> Any:
    options: dict[str, Any] = {"compressors": CODEC, "dimension_names": axes}
    if draft.version == 2:
        nested = {"name": "v2", "separator": "/"}
        options = {"compressors": numcodecs.Blosc("zstd", 1), "chunk_key_encoding": nested}
    chunks = [min(step, length) for step, length in zip(chunks, shape, strict=True)]
    return draft.create_array(
        name, shape=shape, chunks=tuple(chunks), dtype=dtype, fill_value=0, **options
    )


def _windows(array: zarr.Array) -> Iterator[tuple[slice, ...]]:
    axes = zip(array.shape, array.chunks, strict=True)
    return itertools.product(
        *[[slice(i, min(i + step, n)) for i in range(0, n, step)] for n, step in axes]
    )


def copy_nearest(source: Any, target: Any, steps: Sequence[float]) -> None:
    """`steps` are the source's voxels for each of the target's. Both start at the same corner."""
    for window in _windows(target):
        axes = zip(window, steps, source.shape, strict=True)
        centres = [((np.arange(at.start, at.stop) + 0.5) * step, n) for at, step, n in axes]
        indices = [(each + 1e-6).astype(np.int64).clip(max=n - 1) for each, n in centres]
        block = source[tuple(slice(each[0], each[-1] + 1) for each in indices)]
        if block.any():
            target[window] = block[np.ix_(*[each - each[0] for each in indices])]


def copy_means(source: Any, target: Any, steps: Sequence[int]) -> None:
    for window in _windows(target):
        block = source[
            tuple(slice(w.start * n, w.stop * n) for w, n in zip(window, steps, strict=True))
        ]
        if not block.any():
            continue
        block = block.astype(np.float64)
        for axis, step in enumerate(steps):
            if step > 1:
                starts = np.arange(0, block.shape[axis], step)
                counts = np.diff(starts, append=block.shape[axis])
                block = np.add.reduceat(block, starts, axis)
                block /= counts.reshape(-1, *[1] * (block.ndim - axis - 1))
        target[window] = block if target.dtype.kind == "f" else block.round()

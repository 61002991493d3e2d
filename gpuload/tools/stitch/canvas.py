"""One output array, filled chunk by chunk. A chunk is written once its last tile has come."""

import collections
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gpuload.tools.stitch.outputs import ArraySpec

Index = tuple[int, ...]


class Pending:
    """Unfinished chunks. Past a budget, the least recently used wait in `folder`, if any."""

    def __init__(self, folder: Path | None, budget: int) -> None:
        self._folder = folder
        self._budget = budget
        self._nbytes = 0
        self._held: dict[Index, tuple[np.ndarray, np.ndarray]] = {}

    def _path(self, key: Index) -> Path:
        assert self._folder is not None
        return self._folder / f"{'_'.join(map(str, key))}.npz"

    def pop(self, key: Index) -> tuple[np.ndarray, np.ndarray] | None:
        if (found := self._held.pop(key, None)) is not None:
            self._nbytes -= found[0].nbytes + found[1].nbytes
        elif self._folder and (path := self._path(key)).exists():
            with np.load(path) as file:
                found = file["values"], file["weights"]
            os.remove(path)
        return found

    def put(self, key: Index, values: np.ndarray, weights: np.ndarray) -> None:
        self._held[key] = values, weights
        self._nbytes += values.nbytes + weights.nbytes
        while self._folder and self._nbytes > self._budget:
            oldest = next(iter(self._held))
            values, weights = self.pop(oldest) or (values, weights)
            np.savez(self._path(oldest), values=values, weights=weights)


class Canvas:
    """`array` is (*outer, C, *spatial). Corners are (*outer, *spatial).

    Corners and tiles are mirrored along the coordinates that `flipped` marks.

    Attributes:
        due: How many tiles each unfinished chunk still waits for.
    """

    def __init__(
        self,
        spec: ArraySpec,
        array: Any,
        corners: np.ndarray,
        weights: np.ndarray,
        flipped: np.ndarray,
    ) -> None:
        self._number = spec.number
        self._array = array
        self._weights = weights
        self._outer = corners.shape[1] - weights.ndim
        self._shape = spec.shape[-weights.ndim :]
        self._chunks = spec.chunks[-weights.ndim :]
        self._flipped = flipped
        tile_lengths = [*[1] * self._outer, *weights.shape]
        self._last_corner = np.delete(spec.shape, self._outer) - tile_lengths
        self.due = collections.Counter(c for e in self._mirrored(corners) for c in self._touched(e))

    def _mirrored(self, corners: Any) -> Any:
        return np.where(self._flipped, self._last_corner - corners, corners).tolist()

    def _touched(self, corner: list[int]) -> Iterator[Index]:
        """The chunks that a tile at this corner overlaps."""
        outer, spatial = corner[: self._outer], corner[self._outer :]
        axes = zip(spatial, self._weights.shape, self._shape, self._chunks, strict=True)
        ranges = [range(max(at, 0) // c, (min(at + n, end) - 1) // c + 1) for at, n, end, c in axes]
        return itertools.product(*[[at] for at in outer], *ranges)

    def _overlap(self, chunk: Index, corner: list[int]) -> Iterator[tuple[slice, slice, slice]]:
        """For each axis: the chunk in the array, and the overlap in the tile and in the chunk."""
        spatial = chunk[self._outer :], corner[self._outer :], self._weights.shape
        for i, at, n, end, step in zip(*spatial, self._shape, self._chunks, strict=True):
            start, stop = i * step, min((i + 1) * step, end)
            low, high = max(at, start), min(at + n, stop)
            yield slice(start, stop), slice(low - at, high - at), slice(low - start, high - start)

    def add(self, corner: list[int], tile: np.ndarray, pending: Pending) -> None:
        corner = self._mirrored(corner)
        tile = np.flip(tile, tuple(1 + np.flatnonzero(self._flipped[self._outer :])))
        for chunk in self._touched(corner):
            window, in_tile, in_chunk = zip(*self._overlap(chunk, corner), strict=True)
            shape = [each.stop - each.start for each in window]
            values, weights = pending.pop((self._number, *chunk)) or (
                np.zeros((len(tile), *shape), tile.dtype),
                np.zeros(shape, np.float32),
            )
            new_weights = self._weights[in_tile]
            _blend(values[:, *in_chunk], weights[in_chunk], tile[:, *in_tile], new_weights)
            self.due[chunk] -= 1
            if self.due[chunk]:
                pending.put((self._number, *chunk), values, weights)
                continue
            del self.due[chunk]
            if tile.dtype.kind == "f":
                np.divide(values, weights, out=values, where=weights > 0)
                values = self._converted(values)
            self._array[*chunk[: self._outer], :, *window] = values

    def _converted(self, values: np.ndarray) -> np.ndarray:
        dtype = np.dtype(self._array.dtype)
        if dtype.kind == "b":
            return values > 0.5
        if dtype.kind not in "iu":
            return values
        if np.isnan(values).any():
            raise ValueError(f"predictions of inf and -inf overlap, and {dtype} cannot hold NaN")
        limits = np.iinfo(dtype)
        rounded = np.rint(values).clip(min=float(limits.min))
        # As a float, the largest integer may round up and wrap. The power of two above it is exact.
        too_large = rounded >= float(limits.max + 1)
        rounded[too_large] = 0
        result = rounded.astype(dtype)
        result[too_large] = limits.max
        return result


def _blend(values: Any, weights: Any, new: np.ndarray, new_weights: np.ndarray) -> None:
    """Add `new` to `values` in place. Labels cannot be averaged, so there the heaviest wins."""
    if new.dtype.kind == "f":
        values += new * new_weights
        weights += new_weights
    else:  # ties go to the greater label, so that the tiles' order does not matter
        wins = (new_weights > weights) | ((new_weights == weights) & (new > values))
        np.copyto(values, new, where=wins)
        np.maximum(weights, new_weights, out=weights)

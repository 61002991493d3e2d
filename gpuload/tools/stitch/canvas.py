"""One output array, filled chunk by chunk. A chunk is written once its last tile has come."""

import collections
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

Index = tuple[int, ...]


class Pending:
    """Unfinished chunks. Past a budget, the least recently used wait on disk."""

    def __init__(self, folder: Path, budget: int) -> None:
        self._folder, self._budget, self._nbytes = folder, budget, 0
        self._held: dict[Index, tuple[np.ndarray, np.ndarray]] = {}

    def _path(self, key: Index) -> Path:
        return self._folder / f"{'_'.join(map(str, key))}.npz"

    def pop(self, key: Index) -> tuple[np.ndarray, np.ndarray] | None:
        if (found := self._held.pop(key, None)) is not None:
            self._nbytes -= found[0].nbytes + found[1].nbytes
        elif (path := self._path(key)).exists():
            with np.load(path) as file:
                found = file["values"], file["weights"]
            os.remove(path)
        return found

    def put(self, key: Index, values: np.ndarray, weights: np.ndarray) -> None:
        self._held[key] = values, weights
        self._nbytes += values.nbytes + weights.nbytes
        while self._nbytes > self._budget:
            oldest = next(iter(self._held))
            values, weights = self.pop(oldest) or (values, weights)
            np.savez(self._path(oldest), values=values, weights=weights)


class Canvas:
    """`array` is zarr's, (*outer, C, *spatial). Corners are (*outer, *spatial).

    Attributes:
        due: How many tiles each unfinished chunk still waits for.
    """

    def __init__(self, number: int, array: Any, corners: np.ndarray, weights: np.ndarray) -> None:
        self._number, self._array, self._weights = number, array, weights
        self._outer = corners.shape[1] - weights.ndim
        self._shape, self._chunks = array.shape[-weights.ndim :], array.chunks[-weights.ndim :]
        self.due = collections.Counter(
            c for corner in corners.tolist() for c in self._touched(corner)
        )

    def _touched(self, corner: list[int]) -> Iterator[Index]:
        axes = zip(
            corner[self._outer :], self._weights.shape, self._shape, self._chunks, strict=True
        )
        ranges = [range(max(at, 0) // c, (min(at + n, end) - 1) // c + 1) for at, n, end, c in axes]
        return itertools.product(*[[at] for at in corner[: self._outer]], *ranges)

    def add(self, corner: list[int], tile: np.ndarray, pending: Pending) -> None:
        for chunk in self._touched(corner):
            region, source, target = [], [], []
            spatial = chunk[self._outer :], corner[self._outer :], self._weights.shape
            for i, at, n, end, step in zip(*spatial, self._shape, self._chunks, strict=True):
                start, stop = i * step, min((i + 1) * step, end)
                low, high = max(at, start), min(at + n, stop)
                region.append(slice(start, stop))
                source.append(slice(low - at, high - at))
                target.append(slice(low - start, high - start))
            shape = [each.stop - each.start for each in region]
            values, weights = pending.pop((self._number, *chunk)) or (
                np.zeros((len(tile), *shape), tile.dtype),
                np.zeros(shape, np.float32),
            )
            new, weight = tile[:, *source], self._weights[*source]
            if tile.dtype.kind == "f":
                values[:, *target] += new * weight
                weights[*target] += weight
            else:  # labels cannot be averaged. Ties go to the greater, so order does not matter
                old, best = values[:, *target], weights[*target]
                np.copyto(old, new, where=(weight > best) | ((weight == best) & (new > old)))
                np.maximum(best, weight, out=best)
            self.due[chunk] -= 1
            if self.due[chunk]:
                pending.put((self._number, *chunk), values, weights)
                continue
            del self.due[chunk]
            if tile.dtype.kind == "f":
                np.divide(values, weights, out=values, where=weights > 0)
                values = self._converted(values)
            self._array[*chunk[: self._outer], :, *region] = values

    def _converted(self, values: np.ndarray) -> np.ndarray:
        dtype = np.dtype(self._array.dtype)
        if dtype.kind in "iu":
            return np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
        return values

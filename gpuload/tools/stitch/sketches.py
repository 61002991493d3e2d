"""Tell whether a tile's second prediction equals its first, without keeping the first."""

import math
import zlib

import numpy as np

_PROJECTIONS = 3


class Sketches:
    """A few numbers for each tile: a checksum of integers, or random projections of floats.

    A model's floats depend a little on the rest of the batch, so they need only be close.
    """

    def __init__(self, count: int, shape: tuple[int, ...]) -> None:
        """`shape` is a prediction's, (C, *size)."""
        rng = np.random.default_rng(0)
        self._of_voxels = rng.random((_PROJECTIONS, math.prod(shape[1:])), np.float32) * 2 - 1
        self._of_channels = rng.uniform(0.5, 1.5, (_PROJECTIONS, shape[0]))
        self._of_channels *= rng.choice([-1, 1], self._of_channels.shape)
        self._kept = np.zeros((count, _PROJECTIONS))

    def _sketch(self, tile: np.ndarray) -> np.ndarray:
        if tile.dtype.kind != "f":
            return np.full(_PROJECTIONS, zlib.crc32(tile.tobytes()))
        flat = tile.reshape(len(tile), -1)
        sketch = self._project(flat)
        return sketch if np.isfinite(sketch).all() else self._project(_finite(flat))

    def _project(self, flat: np.ndarray) -> np.ndarray:
        by_channel = np.einsum("pv,cv->pc", self._of_voxels, flat)
        return np.einsum("pc,pc->p", by_channel, self._of_channels)

    def keep(self, index: int, tile: np.ndarray) -> None:
        self._kept[index] = self._sketch(tile)

    def matches(self, index: int, tile: np.ndarray, tolerance: float) -> bool:
        """`tolerance` is for floats, as a fraction of the prediction's norm."""
        allowed = tolerance * np.linalg.norm(_finite(tile)) if tile.dtype.kind == "f" else 0
        return bool(np.abs(self._sketch(tile) - self._kept[index]).max() <= allowed)


def _finite(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(values.astype(np.float64), nan=0.5, posinf=2, neginf=-2)

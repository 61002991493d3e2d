"""Exact percentiles in bounded memory, from histograms of the values' bits.

A first pass counts the upper half of each value's 32 bits, which settles 8- and 16-bit integers.
For other types, a second pass counts the lower half within the few buckets that hold a percentile.
"""

import math

import numpy as np

PERCENTILES = (1, 5, 25, 50, 75, 95, 99)
BUCKETS = 1 << 16
_SIGN = np.uint32(1 << 31)
_LOWEST = 1 << 15


def is_short(dtype: np.dtype) -> bool:
    return dtype.kind in "biu" and dtype.itemsize <= 2


def sortable(values: np.ndarray) -> np.ndarray:
    """The finite values as uint32 codes in the same order. Wide types are rounded to float32."""
    if is_short(values.dtype):
        shifted = values.ravel().astype(np.int32) + _LOWEST * (values.dtype.kind == "i")
        return shifted.view(np.uint32) << 16
    bits = values[np.isfinite(values)].astype(np.float32).view(np.uint32)
    return bits ^ ((bits.view(np.int32) >> 31).view(np.uint32) | _SIGN)


def histogram(values: np.ndarray) -> np.ndarray:
    return np.bincount(sortable(values) >> 16, minlength=BUCKETS)


class Quantiles:
    """Made from the first pass's histogram. Only during `refine` does it take much memory."""

    def __init__(self, counts: np.ndarray, dtype: np.dtype) -> None:
        self._dtype = dtype
        ends = np.cumsum(counts)
        self._empty = not ends[-1]
        places = np.array(PERCENTILES) / 100 * max(ends[-1] - 1, 0)
        ranks = np.array([np.floor(places), np.ceil(places)], np.int64)
        self._between = places % 1
        self.buckets = np.minimum(ends.searchsorted(ranks, "right"), BUCKETS - 1)
        self._ranks = ranks - (ends - counts)[self.buckets]
        self._fine: dict[int, np.ndarray] = {}

    def refine(self, codes: np.ndarray) -> None:
        upper = codes >> 16
        for bucket in np.unique(self.buckets).tolist():
            counts = np.bincount(codes[upper == bucket] & 0xFFFF, minlength=BUCKETS)
            self._fine[bucket] = self._fine.get(bucket, 0) + counts

    def finish(self) -> dict[int, float]:
        """By NumPy's linear rule."""
        if self._empty:
            return dict.fromkeys(PERCENTILES, math.nan)
        if is_short(self._dtype):
            values = self.buckets - _LOWEST * (self._dtype.kind == "i")
        else:
            pairs = zip(self.buckets.ravel().tolist(), self._ranks.ravel(), strict=True)
            codes = [b << 16 | self._fine[b].cumsum().searchsorted(r, "right") for b, r in pairs]
            bits = np.array(codes, np.uint32).reshape(2, -1)
            values = np.where(bits & _SIGN, bits ^ _SIGN, ~bits).view(np.float32)
        low, high = values.astype(np.float64)
        self._fine = {}
        return dict(zip(PERCENTILES, (low + (high - low) * self._between).tolist(), strict=True))

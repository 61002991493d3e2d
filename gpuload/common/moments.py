"""Statistics of more values than fit in memory."""

import math

import numpy as np


class Moments:
    """The count, mean, deviation and extremes of the finite values so far."""

    def __init__(self) -> None:
        self.count, self.mean, self.squares = 0, 0.0, 0.0  # of the differences from the mean
        self.least, self.most = math.inf, -math.inf

    def add(self, values: np.ndarray) -> None:
        if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            values = values[finite]
        if values.size:
            wide, part = values.astype(np.float64).ravel(), Moments()
            part.count, part.mean = wide.size, float(wide.mean())
            part.least, part.most = float(values.min()), float(values.max())
            wide -= part.mean
            part.squares = float(np.einsum("i,i", wide, wide))
            self.merge(part)

    def merge(self, other: "Moments") -> None:
        if total := self.count + other.count:
            step = other.mean - self.mean
            self.squares += other.squares + step**2 * self.count * other.count / total
            self.count, self.mean = total, self.mean + step * other.count / total
            self.least, self.most = min(self.least, other.least), max(self.most, other.most)

    def summary(self) -> dict[str, float]:
        """The deviation is the population's. With no values, all are NaN."""
        values = self.least, self.most, self.mean, math.sqrt(self.squares / max(self.count, 1))
        names = "min", "max", "mean", "std"
        return {n: v if self.count else math.nan for n, v in zip(names, values, strict=True)}

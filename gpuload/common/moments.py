"""Running statistics, for more values than fit in memory."""

import dataclasses
import math

import numpy as np


@dataclasses.dataclass
class Moments:
    """The count, mean, standard deviation and extremes of the finite values so far."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # the sum of the squared differences from the mean
    low: float = math.inf
    high: float = -math.inf

    def add(self, values: np.ndarray) -> None:
        if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            values = values[finite]
        if values.size:
            wide = values.astype(np.float64).ravel()
            wide -= (mean := float(wide.mean()))
            squares = float(np.einsum("i,i", wide, wide))
            self.merge(Moments(wide.size, mean, squares, float(values.min()), float(values.max())))

    def merge(self, other: "Moments") -> None:
        if total := self.count + other.count:
            delta = other.mean - self.mean
            self.squares += other.squares + delta**2 * self.count * other.count / total
            self.mean += delta * other.count / total
            self.low, self.high = min(self.low, other.low), max(self.high, other.high)
            self.count = total

    def summary(self) -> dict[str, float]:
        """`std` is the population's. With no values, all are NaN."""
        std = math.sqrt(self.squares / max(self.count, 1))
        values = {"min": self.low, "max": self.high, "mean": self.mean, "std": std}
        return values if self.count else dict.fromkeys(values, math.nan)

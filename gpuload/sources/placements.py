"""Where patches are taken: the values for `gl.patches(at=)`."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpuload import random

# Given image numbers, how many positions a patch can have along each axis: (B, axes).
Room = Callable[[np.ndarray], np.ndarray]


class Placement:
    def __len__(self) -> int:
        raise NotImplementedError

    def place(
        self, indices: np.ndarray, keys: np.ndarray, image_count: int, room: Room
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's image, (B,), and its first index along each axis, (B, axes)."""
        raise NotImplementedError


@dataclass(frozen=True)
class _Anywhere(Placement):
    n: int
    fixed: bool
    seed: int

    def __len__(self) -> int:
        return self.n

    def __repr__(self) -> str:
        return f"anywhere({self.n}{f', fixed=True, seed={self.seed}' * self.fixed})"

    def place(
        self, indices: np.ndarray, keys: np.ndarray, image_count: int, room: Room
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.fixed:
            keys = random.fold(random.key_of(self.seed), indices)
        image = random.below(keys, image_count)
        limits = room(image)
        return image, random.below(random.fold(keys[:, None], np.arange(limits.shape[1])), limits)


def anywhere(n: int, fixed: bool = False, *, seed: int = 0) -> Placement:
    """`n` patches an epoch, each from an equally likely image and a uniformly drawn position.

    Args:
        fixed: Take the same patches in every epoch and under any loader, as for validation.
        seed: Chooses those fixed patches.
    """
    if not isinstance(n, numbers.Integral) or n < 1:
        raise ValueError(f"n={n!r} must be a whole number of patches, at least 1")
    return _Anywhere(int(n), bool(fixed), seed)

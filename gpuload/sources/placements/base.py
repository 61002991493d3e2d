"""What a placement is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpuload.sources.parts import Parts
from gpuload.sources.scene import Scene
from gpuload.tables.column import Column

RESERVED = ("index", "image_index", "origin", "row", "source_index")  # entries of a batch


class Spots(NamedTuple):
    image: np.ndarray  # (B,)
    corner: np.ndarray  # (B, axes), int64
    channel: list[Any] | None = None  # the one that each sample takes of the first field


class Places:
    """The patches of one scene."""

    listed = True  # each sample has an image and a place in its plane, whatever its key
    settled = True  # and a place on every other axis too
    scene: Scene

    def __len__(self) -> int:
        raise NotImplementedError

    def place(self, indices: np.ndarray, keys: np.ndarray) -> Spots:
        """The images are open afterwards, and so known to suit the scene."""
        raise NotImplementedError

    def identity(self) -> Any:
        raise NotImplementedError

    def entries(self, indices: np.ndarray) -> Parts:
        """What else the batch holds."""
        return {}

    def column(self, name: str) -> Column:
        known = ["image_index", *self.scene.axes]
        if not self.listed or name not in known:
            has = f"it has {known}" if self.listed else "its patches are drawn anew in each epoch"
            raise ValueError(f"{self} has no column {name!r}: {has}")
        everything = np.arange(len(self))
        image, corner, _ = self.place(everything, np.zeros_like(everything))
        return Column(image if name == "image_index" else corner[:, self.scene.axes.index(name)])

    def divide(self, shares: np.ndarray, by: tuple[str, ...], seed: int) -> list["Places"] | None:
        return None


@dataclass(frozen=True, repr=False)
class Placement:
    """A rule for placing patches, which `gl.patches` applies to its images."""

    text: str
    bind: Callable[[Scene], Places]

    def __repr__(self) -> str:
        return self.text

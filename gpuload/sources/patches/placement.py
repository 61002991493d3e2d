"""What a placement is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from gpuload.sources.patches.aligned import Scene
from gpuload.tables.column import Column

RESERVED = ("index", "image_index", "origin", "row", "source_index")  # entries of a batch


class Spots(NamedTuple):
    image: np.ndarray  # (B,)
    corner: np.ndarray  # (B, axes), int64
    channel: list[Any] | None = None  # the one that each sample takes of the first field


class Places:
    """The patches of one scene."""

    scene: Scene
    columns: Mapping[str, Column] = MappingProxyType({})  # what else the batch holds

    def __len__(self) -> int:
        raise NotImplementedError

    def place(self, indices: np.ndarray, keys: np.ndarray) -> Spots:
        """The images are open afterwards, and so known to suit the scene."""
        raise NotImplementedError

    def identity(self) -> Any:
        raise NotImplementedError

    def unkeyed(self, indices: np.ndarray) -> Spots:
        """The places outside any epoch. What a key would draw is arbitrary here."""
        return self.place(indices, np.zeros_like(indices))

    def is_settled(self) -> bool:
        """Whether each sample has one place, whatever its key."""
        return True

    def column(self, name: str) -> Column:
        if name not in (known := ["image_index", *self.scene.axes]):
            raise ValueError(f"{self} has no column {name!r}, only {known}")
        image, corner, _ = self.unkeyed(np.arange(len(self)))
        return Column(image if name == "image_index" else corner[:, self.scene.axes.index(name)])


@dataclass(frozen=True, repr=False)
class Placement:
    """A rule for placing patches, which `gl.patches` applies to its images."""

    text: str
    bind: Callable[[Scene], Places]
    picks_channel: bool = False

    def __repr__(self) -> str:
        return self.text

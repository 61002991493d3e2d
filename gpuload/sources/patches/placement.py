"""A `Placement` is a rule such as `gl.grid()`. Applied to images, it gives `Places`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from gpuload.runtime.turns import ALONE, Turn
from gpuload.sources.core.details import Details
from gpuload.sources.patches.aligned import AlignedImages
from gpuload.tables.column import Column, joint_groups
from gpuload.tables.table import Table

# The names of a batch's own entries.
RESERVED = ("index", "image_index", "origin", "stored_origin", "row", "source_index")


class PatchCorners(NamedTuple):
    """Where each patch of a batch starts."""

    image: np.ndarray  # (B,)
    corner: np.ndarray  # (B, axes), int64
    channel: list[Any] | None = None  # the one channel that each patch takes of the first field


class Places:
    """Where the patches of one source lie.

    Attributes:
        columns: Further entries for the batch, from a table.
        pool: The images to draw from, if a sample's image is random. None if each has its own.
    """

    aligned: AlignedImages
    columns: Mapping[str, Column] = MappingProxyType({})
    pool: np.ndarray | None = None

    def __len__(self) -> int:
        raise NotImplementedError

    def corners(self, indices: np.ndarray, keys: np.ndarray, turn: Turn) -> PatchCorners:
        """This also opens the images, and so checks them."""
        raise NotImplementedError

    def identity(self) -> Any:
        raise NotImplementedError

    def details(self) -> Details:
        return {}

    def restricted_to(self, kept: np.ndarray) -> "Places":
        """The places in only some images of `pool`, given as a mask."""
        raise NotImplementedError

    def corners_without_keys(self, indices: np.ndarray) -> PatchCorners:
        """The corners outside any epoch. A coordinate that a key would draw is arbitrary."""
        return self.corners(indices, np.zeros_like(indices), ALONE)

    def is_fixed(self) -> bool:
        """Whether each sample has one place, whatever its key."""
        return True

    def column(self, name: str) -> Column:
        axes = self.aligned.axes
        if name not in (known := ["image_index", *axes]):
            raise ValueError(f"{self} has no column {name!r}, only {known}")
        image, corner, _ = self.corners_without_keys(np.arange(len(self)))
        return Column(image if name == "image_index" else corner[:, axes.index(name)])

    @property
    def table(self) -> Table | None:
        """Its own table, if it has one."""
        return None

    @property
    def runs_user_code(self) -> bool:
        """Whether `corners` may."""
        return False

    def refresh(self) -> None:
        """As a source's `_refresh`."""

    def has_column(self, name: str) -> bool:
        """Whether its own table has it. That comes before a column of the images."""
        return False

    def images_like(self, name: str) -> np.ndarray:
        """For each sample, an image that has the sample's value in this column of the images."""
        return self.column("image_index").values

    def stratified(self, classes: np.ndarray) -> "Places":
        """The places in `pool`, with each sample kept to one class. Each image has a class."""
        raise NotImplementedError

    def all_rows(self, names: tuple[str, ...]) -> list[Column] | None:
        """These columns of its table, with the rows that have no patch. None if it lacks one."""
        return None

    def chunk_ids(self) -> np.ndarray | None:
        """A number for the chunk under each patch's centre."""
        image, corner, _ = self.corners_without_keys(np.arange(len(self)))
        chunk = (corner + self.aligned.extent // 2) // self.aligned.chunks(image)
        return joint_groups([Column(image), *map(Column, chunk.T)], len(self))


@dataclass(frozen=True, repr=False)
class Placement:
    """A rule for placing patches, which `gl.patches` applies to its images."""

    text: str
    bind: Callable[[AlignedImages], Places]
    picks_channel: bool = False

    def __repr__(self) -> str:
        return self.text

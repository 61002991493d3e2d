"""The images that patches are cut from: how their fields pair up, and where a patch fits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuload.runtime import threads
from gpuload.sources.images import overlay
from gpuload.sources.images.collection import Images
from gpuload.sources.images.image import Image, axis_names
from gpuload.sources.patches import spacing
from gpuload.tables.column import Column


class PatchTooLarge(ValueError):
    """A patch does not fit in an image. `problem` is the message without the advice to pad."""

    @property
    def problem(self) -> str:
        return self.args[0]

    def __str__(self) -> str:
        return f"{self.problem}, or pass pad="


def by_axis(option: Mapping[str, Any]) -> dict[str, Any]:
    """A user's dict, with the axes' names spelled as the images spell them."""
    return dict(zip(axis_names(option), option.values(), strict=True))


def _own_lengths(image: Image) -> dict[str, int]:
    """Without the axes along which a label is repeated."""
    repeated = image.overlay.repeated if image.overlay else ()
    return {axis: length for axis, length in image.lengths.items() if axis not in repeated}


@dataclass(eq=False, repr=False)
class AlignedImages:
    """The fields of `gl.patches`. Each image is opened and checked when it is first needed.

    Attributes:
        lead, lead_name: The first field. Images are numbered as they are there.
        axes: The coordinates of a corner: the axes of `size`, then all others but the channels'.
        extent: A patch's length along each of `axes`. It is 1 for those that `size` leaves out.
    """

    fields: dict[str, Images]
    size: dict[str, int]
    within: dict[str, tuple[int, int | None]]
    padded: bool  # whether a patch may leave its image
    spacing: dict[str, float] | None = None  # in micrometres. All lengths are then at that spacing
    unit: str | None = None  # in which the user gave it

    def __post_init__(self) -> None:
        self.lead_name, self.lead = next(iter(self.fields.items()))
        self._partners = {name: self.pair(name, field) for name, field in self.fields.items()}
        self._overlaid: dict[tuple[str, int], Image] = {}  # those that are not read as stored
        first = {name: self.image(name, 0) for name in self.fields}
        stored_axes = [axis for image in first.values() for axis in image.lengths]
        self.axes = tuple(dict.fromkeys([*self.size, *stored_axes]))
        self.extent = np.array([self.size.get(axis, 1) for axis in self.axes])
        if unknown := self.within.keys() - set(self.axes):
            raise ValueError(f"within names the axis {unknown.pop()!r}, but there are {self.axes}")
        bounds = [self.within.get(axis, (0, None)) for axis in self.axes]
        self._low = np.array([low for low, _ in bounds])
        self._high = np.array([2**62 if high is None else high for _, high in bounds])
        self._lengths = np.zeros((len(self.lead), len(self.axes)), np.int64)
        self._chunks = np.zeros_like(self._lengths)
        self._known = np.zeros(len(self.lead), bool)
        for name, image in first.items():
            self.check_axis_order(name, image)
        self._open(0)

    def __len__(self) -> int:
        return len(self.lead)

    def pair(self, name: str, field: Images) -> Sequence[int]:
        """Which image of `field` goes with each of the first field's."""
        return self.lead.partners(self.lead_name, field, name)

    def check_axis_order(self, name: str, image: Image) -> None:
        """Refuse to assume (y, x) for an image with unnamed axes, if another one is (x, y)."""
        for other in (self.image(field, 0) for field in self.fields):
            plane = [axis for axis in other.axes if axis in ("x", "y")]
            if plane == ["x", "y"] and image.implied:
                raise ValueError(
                    f"nothing names the axes of {name!r} ({image.array.name}), and "
                    f"{other.array.name} has x before y: pass axes='xy' or axes='yx' to gl.images"
                )

    def image(self, name: str, number: int) -> Image:
        return self._overlaid.get((name, number)) or self._stored(name, number)

    def _stored(self, name: str, number: int) -> Image:
        return self.fields[name][self._partners[name][number]]

    def lengths(self, numbers: np.ndarray) -> np.ndarray:
        """The lengths of these images: (n, axes)."""
        if not (known := self._known[numbers]).all():
            threads.map_lookups(self._open, np.unique(numbers[~known]).tolist())
        return self._lengths[numbers]

    def chunks(self, numbers: np.ndarray) -> np.ndarray:
        """The first field's chunk shape in these images: (n, axes)."""
        self.lengths(numbers)
        return self._chunks[numbers]

    def is_open(self, numbers: np.ndarray) -> np.ndarray:
        return self._known[numbers]

    def bounds(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the part of each image that `within` allows starts and ends."""
        high = np.minimum(self.lengths(numbers), self._high)
        return np.broadcast_to(self._low, high.shape), high

    def corner_limits(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest corner. A patch larger than its image contains all of it."""
        low, high = self.bounds(numbers)
        return np.minimum(low, high - self.extent), np.maximum(low, high - self.extent)

    def _open(self, number: int) -> None:
        """Check that an image's fields agree, and record its lengths and chunks."""
        images = self._overlay(number)
        owners: dict[str, str] = {}  # the first field that has each axis
        if self.spacing:
            images = self._resample(number, images, self.spacing)
        self._overlaid |= {(n, number): e for n, e in images.items() if e.overlay or e.scaling}
        for name, image in images.items():
            self._check_patch_fits(name, image)
            for axis, length in _own_lengths(image).items():
                other = images[owners.setdefault(axis, name)]
                if other.lengths[axis] != length:
                    raise ValueError(
                        f"the fields differ in size along {axis!r}: {owners[axis]!r} "
                        f"({other.array.name}) is {other.array.shape} {other.lengths}, but "
                        f"{name!r} ({image.array.name}) is {image.array.shape} {image.lengths}. "
                        "Choose levels of equal size with level="
                    )
        lead = images[self.lead_name]
        chunks = dict(zip(lead.axes, lead.array.chunks, strict=True))
        ratios = lead.scaling.ratios if lead.scaling else {}
        chunks |= {a: max(round(chunks[a] / r), 1) for a, r in ratios.items() if a in chunks}
        lengths = {axis: images[name].lengths[axis] for axis, name in owners.items()}
        self._chunks[number] = [chunks.get(axis, 1) for axis in self.axes]
        self._lengths[number] = [lengths.get(axis, 1) for axis in self.axes]
        self._known[number] = True

    def _overlay(self, number: int) -> dict[str, Image]:
        """An image's fields, in the coordinates of the first."""
        lead = self._stored(self.lead_name, number)
        images = {name: overlay.lay_over(self._stored(name, number), lead) for name in self.fields}
        longest: dict[str, int] = {}
        for image in images.values():
            longest |= {axis: max(n, longest.get(axis, 0)) for axis, n in image.lengths.items()}
        for name, image in images.items():
            images[name] = image = overlay.repeat_planes(image, longest)
            if not (image.is_label or self.padded or overlay.covers(image)):
                raise ValueError(
                    f"by its translation, {name!r} ({image.array.name}) covers only a part of "
                    f"{lead.array.name}: pass pad= for the rest, or make {name!r} the first field"
                )
        return images

    def _resample(
        self, number: int, images: dict[str, Image], sizes: dict[str, float]
    ) -> dict[str, Image]:
        lead = images[self.lead_name]
        if self.unit is None:
            lead.space.check_micrometres(sizes, lead.array.name)
        grid = spacing.target_grid(lead, sizes)
        return {
            name: spacing.at_best_level(
                image, self.fields[name].coarser_levels(self._partners[name][number]), lead, grid
            )
            for name, image in images.items()
        }

    def voxels_per_voxel(self, number: int) -> dict[str, float]:
        """How many voxels of the first field, as it is stored, make one of a patch."""
        return spacing.target_grid(self.lead[number], self.spacing or {}).ratios

    def column(self, name: str) -> Column | None:
        """A value for each image, from the first field that has one."""
        for field, images in self.fields.items():
            if (column := images.column(name)) is not None:
                return column[np.asarray(self._partners[field])]
        return None

    def table_entries(self) -> dict[str, Column]:
        """The columns of the fields' tables, with a row for each image."""
        return {
            name: column[np.asarray(self._partners[field])]
            for field, images in reversed(self.fields.items())
            for name, column in images.table_entries().items()
        }

    def _check_patch_fits(self, name: str, image: Image) -> None:
        lengths = image.lengths
        where = f"{name!r} ({image.array.name})"
        for axis, wanted in self.size.items():
            if image.overlay and axis in image.overlay.repeated:
                continue
            if axis not in lengths:
                raise ValueError(
                    f"size names the axis {axis!r}, but {where} has only {lengths}: use those "
                    "names, or rename them with gl.images(axes=)"
                )
            if wanted > lengths[axis] and not self.padded:
                raise PatchTooLarge(
                    f"a patch of {self.size} is larger than {where}, which is {lengths}: make "
                    f"{axis!r} at most {lengths[axis]}"
                )
        for axis, length in _own_lengths(image).items():
            if axis not in self.axes or length == 0:
                raise ValueError(
                    f"{where} is {lengths}, and its axis {axis!r} is empty or missing from the "
                    f"first image, which has {list(self.axes)}: give it a source of its own"
                )
            low, high = self.within.get(axis, (0, None))
            if axis in self.within and low + self.size.get(axis, 1) > min(length, high or length):
                raise ValueError(
                    f"within[{axis!r}]={self.within[axis]} leaves no room for a patch of "
                    f"{self.size} in {where}, which is {lengths}"
                )

"""The images that patches are cut from: how their fields pair up, and where a patch fits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuload.runtime import threads
from gpuload.sources.images import grids
from gpuload.sources.images.collection import Images
from gpuload.sources.images.image import Image, axis_names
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
    repeated = image.grid.repeated if image.grid else ()
    return {axis: length for axis, length in image.lengths.items() if axis not in repeated}


@dataclass(eq=False, repr=False)
class AlignedImages:
    """The fields of `gl.patches`. Each image is opened and checked when it is first needed.

    Attributes:
        lead, lead_name: The first field. Images are numbered as they are there.
        spacing: The first field's. Corners and lengths count voxels of that size.
        axes: The coordinates of a corner: the axes of `size`, then all others but the channels'.
        extent: A patch's length along each of `axes`. It is 1 for those that `size` leaves out.
    """

    fields: dict[str, Images]
    size: dict[str, int]
    within: dict[str, tuple[int, int | None]]
    padded: bool  # whether a patch may leave its image
    masks: frozenset[str]
    spacings: dict[str, dict[str, float]]  # by field, in micrometres. Empty without `spacing=`
    unit: str | None  # in which the user gave them

    def __post_init__(self) -> None:
        self.lead_name, self.lead = next(iter(self.fields.items()))
        self._partners = {name: self.pair(name, field) for name, field in self.fields.items()}
        self.spacing = self.spacings.get(self.lead_name, {})
        self._regridded: dict[tuple[str, int], Image] = {}  # by field, of each open image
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
        self._ratios = {name: np.ones(self._lengths.shape) for name in self.fields}
        self._stored_axes = np.zeros((*self._lengths.shape, 3), np.int64)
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
        return self._regridded.get((name, number)) or self._stored(name, number)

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
        reference = self.reference(number)
        images = self._on_grids(number, reference)
        self._regridded |= {(name, number): image for name, image in images.items()}
        owners: dict[str, str] = {}  # the first field that has each axis
        for name, image in images.items():
            self._check_patch_fits(name, image)
            has_own_grid = self.spacings.get(name, {}) != self.spacing
            for axis, length in _own_lengths(image).items():
                other = images[owners.setdefault(axis, name)]
                if other.lengths[axis] != length and not (has_own_grid and axis in self.size):
                    raise ValueError(
                        f"the fields differ in size along {axis!r}: {owners[axis]!r} "
                        f"({other.array.name}) is {other.array.shape} {other.lengths}, but "
                        f"{name!r} ({image.array.name}) is {image.array.shape} {image.lengths}"
                    )
        lead = images[self.lead_name]
        chunks = dict(zip(lead.axes, lead.array.chunks, strict=True))
        for axis, line in lead.grid.lines.items() if lead.grid else ():
            chunks[axis] = max(round(chunks[axis] / abs(line.ratio)), 1)
        lengths = {axis: images[name].lengths[axis] for axis, name in owners.items()}
        self._chunks[number] = [chunks.get(axis, 1) for axis in self.axes]
        self._lengths[number] = [lengths.get(axis, 1) for axis in self.axes]
        for at, axis in enumerate(self.axes):
            stored, flipped = reference.space.stored.get(axis, (axis, False))
            length = reference.lengths.get(axis, 1)
            self._stored_axes[number, at] = self.axes.index(stored), flipped, length
        self._known[number] = True

    def reference(self, number: int) -> Image:
        """The image whose voxels the coordinates count, before any spacing.

        That is the first field's. If it has no map, a NIfTI scan of its shape lends it one.
        """
        lead = self.lead[number]
        if lead.space.translation is None:
            for image in (self._stored(name, number) for name in self.fields):
                stored = {image.space.stored.get(a, (a,))[0]: n for a, n in image.lengths.items()}
                if image.space.stored and stored == lead.lengths:
                    return image
        return lead

    def _on_grids(self, number: int, reference: Image) -> dict[str, Image]:
        """An image's fields, on the voxels that they are delivered as."""
        if self.spacings and self.unit is None:
            reference.space.check_micrometres(self.spacing, reference.array.name)
        levels = {
            name: self.fields[name].coarser_levels(self._partners[name][number])
            for name in self.spacings
        }
        images, longest = {}, dict[str, int]()
        for name in self.fields:
            ratios = {}
            if name in self.spacings:
                ratios = grids.ratios_at(reference, levels[self.lead_name], self.spacings[name])
                self._ratios[name][number] = [ratios.get(axis, 1) for axis in self.axes]
            image = self._stored(name, number)
            try:
                images[name] = image = grids.on_grid(image, reference, ratios, levels.get(name, ()))
            except ValueError as error:
                raise ValueError(f"for {name!r}, {error}") from None
            longest |= {axis: max(n, longest.get(axis, 0)) for axis, n in image.lengths.items()}
            if not (name in self.masks or self.padded or grids.covers(image)):
                raise ValueError(
                    f"by its translation, {name!r} ({image.array.name}) covers only a part of "
                    f"{reference.array.name}: pass pad= for the rest, list it in masks=, or make "
                    f"{name!r} the first field"
                )
        return {name: grids.repeat_planes(image, longest) for name, image in images.items()}

    def ratios(self, numbers: np.ndarray, name: str | None = None) -> np.ndarray:
        """The first field's finest voxels for each voxel of a field: (n, axes)."""
        self.lengths(numbers)
        return self._ratios[name or self.lead_name][numbers]

    def stored_axes(self, numbers: np.ndarray) -> np.ndarray:
        """Three tables of (n, axes): which axis each is in the file, if flipped, and its length."""
        self.lengths(numbers)
        return self._stored_axes[numbers].transpose(2, 0, 1)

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
            if image.grid and axis in image.grid.repeated:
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

"""`gl.patches`: aligned patches from one or more collections of images."""

import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gpuload.common.names import RELATIVE_SPACING
from gpuload.formats.space import Unit
from gpuload.reading.plan.windows import Pad
from gpuload.reading.reader import Reader
from gpuload.runtime.turns import ALONE
from gpuload.sources.core import tree
from gpuload.sources.core.batch import Entries
from gpuload.sources.core.builtin import BuiltinSource, Partition, Population, numeric
from gpuload.sources.core.details import Details, hash_columns
from gpuload.sources.core.unread import UnreadPatches
from gpuload.sources.images.cohort import check_complete
from gpuload.sources.images.collection import Images, images
from gpuload.sources.images.discover import ImagesLike
from gpuload.sources.patches import arguments, stored_order
from gpuload.sources.patches.aligned import AlignedImages, by_axis
from gpuload.sources.patches.placement import RESERVED, PatchCorners, Placement, Places
from gpuload.sources.patches.reading import FieldReading
from gpuload.tables.column import Column, joint_groups

Spacing = float | Sequence[float] | Mapping[str, float]


class Patches(BuiltinSource):
    """See `gl.patches`."""

    _reads_storage = True
    _reads_only_patches = True

    def __init__(
        self,
        aligned: AlignedImages,
        places: Places,
        pads: dict[str, Pad],
        read_sizes: dict[str, tuple[int, ...]],
    ) -> None:
        self._read_sizes = read_sizes
        self._of_images = _table_entries(aligned, places)
        self._aligned = aligned
        self._places = places
        self._places_by_user_code = places.runs_user_code
        self._collections = aligned.fields
        self._size = aligned.size
        self._pads = pads
        self._at_spacing = bool(aligned.spacing)
        self._other_axes = aligned.axes[len(self._size) :]
        self._extents_differ = _extents_differ(aligned, read_sizes)

    def __len__(self) -> int:
        return len(self._places)

    def _refresh(self) -> None:
        self._places.refresh()
        for table in (self._places.table, *[field.table for field in self._collections.values()]):
            if table is not None:
                table._check_files()

    def __repr__(self) -> str:
        fields = "".join(f"\n    {name}: {field}" for name, field in self._collections.items())
        spacing = f" and spacing {self._aligned.spacing} µm" if self._aligned.spacing else ""
        return f"patches of size {self._size}{spacing} at {self._places}{fields}"

    def identity(self) -> dict[str, Any]:
        return {
            "kind": "patches",
            "size": [list(pair) for pair in self._size.items()],
            "within": {axis: list(bounds) for axis, bounds in self._aligned.within.items()},
            "at": self._places.identity(),
            "fields": {name: field.identity() for name, field in self._collections.items()},
        }

    def _details(self) -> Details:
        pads = {name: str(pad) for name, pad in sorted(self._pads.items())}
        return self._places.details() | {
            "images": lambda: [
                self._collections[name].describe() for name in sorted(self._collections)
            ],
            "padding": lambda: pads,
            "voxels": lambda: tree.probe_voxels(self),
            "spacing": self._describe_spacing,
            "read size": lambda: sorted(self._read_sizes.items()),
            "image table": self._hash_image_table,
        }

    def _describe_spacing(self) -> Any:
        aligned = self._aligned
        others = sorted(pair for pair in aligned.spacings.items() if pair[1] != aligned.spacing)
        return (aligned.spacing, sorted(aligned.masks), *others) if aligned.spacing else None

    def _hash_image_table(self) -> list[str]:
        """Without the images' names, which change when the data moves."""
        naming = {name for field in self._collections.values() for name in field.naming_columns}
        return hash_columns({n: each for n, each in self._of_images.items() if n not in naming})

    def _gather_entries(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Entries:
        at = self._places.corners(indices, keys, reader.turn)
        entries: Entries = {}
        for name in self._collections:
            entries |= self._field_entries(name, at)
        for name in self._collections if self._extents_differ else ():
            entries[name + RELATIVE_SPACING] = self._relative_spacing(name, at).astype(np.float32)
        entries["origin"] = at.corner[:, : len(self._size)].copy()
        if self._at_spacing:
            entries["stored_origin"] = stored_order.stored_corners(self._aligned, at)
        entries["image_index"] = at.image.astype(np.int64)
        for i, axis in enumerate(self._other_axes, len(self._size)):
            entries[axis] = at.corner[:, i].copy()
        entries |= {name: each.take(at.image) for name, each in self._of_images.items()}
        return entries | {name: each.take(indices) for name, each in self._places.columns.items()}

    def _patches_to_read(self, indices: np.ndarray, keys: np.ndarray) -> list[UnreadPatches]:
        at = self._places.corners(indices, keys, ALONE)
        return [self._field_entries(name, at)[name] for name in self._collections]

    def _field_entries(self, name: str, at: PatchCorners) -> Entries:
        """A field's unread patches, and the stored statistics that come with them."""
        aligned = self._aligned
        count = len(at.image)
        channels = at.channel if name == aligned.lead_name else None
        # A choice is an image's number and a channel. Each distinct one is looked up once.
        choices = list(zip(at.image.tolist(), channels or [None] * count, strict=True))
        chosen = {(n, c): aligned.image(name, n).pick(c) for n, c in dict.fromkeys(choices)}
        positions = {choice: position for position, choice in enumerate(chosen)}
        reading = self._reading(name)
        corners = self._corners(name, reading.size, at)
        rows = [positions[choice] for choice in choices]
        entries: Entries = {name: reading.unread(list(chosen.values()), rows, corners)}
        if statistics := self._collections[name].statistic_names:
            has_time = "t" in self._other_axes
            times = at.corner[:, aligned.axes.index("t")] if has_time else [0] * count
            values = [chosen[c].statistics_at(t) for c, t in zip(choices, times, strict=True)]
            for statistic, row in zip(statistics, np.stack(values, 1), strict=True):
                entries[f"{name}_{statistic}"] = row
        return entries

    def _relative_spacing(self, name: str, at: PatchCorners) -> np.ndarray:
        ratios = self._aligned.ratios(at.image, name) / self._aligned.ratios(at.image)
        return ratios[:, : len(self._size)]

    def _corners(self, name: str, size: tuple[int, ...], at: PatchCorners) -> np.ndarray:
        """Where a field's patches of `size` start in its own voxels, to share the centre."""
        placed = np.array(list(self._size.values()))
        own, outer = at.corner[:, : len(size)], at.corner[:, len(size) :]
        if self._aligned.spacings.get(name, {}) != self._aligned.spacing:
            own = (own + placed / 2) / self._relative_spacing(name, at) - np.divide(size, 2)
        elif name in self._read_sizes:  # rounded so that `T.center_crop` takes the smaller one
            margins = size - placed
            own = own - np.sign(margins) * (abs(margins) // 2)
        else:
            return at.corner
        return np.column_stack([own, outer])

    def _reading(self, name: str) -> FieldReading:
        field, is_mask = self._collections[name], name in self._aligned.masks
        size = self._read_sizes.get(name) or tuple(self._size.values())
        at_spacing = self._at_spacing
        interpolated = at_spacing and not is_mask and field[0].dtype is None
        dtype = np.dtype(np.float32) if interpolated else field.dtype
        return FieldReading(self._aligned.axes, size, self._pads[name], dtype, is_mask, at_spacing)

    def column(self, name: str) -> Column:
        if self._places.has_column(name) or (of_images := self._aligned.column(name)) is None:
            return self._places.column(name)
        return of_images[self._places.images_like(name)]

    def _image_columns(self, names: tuple[str, ...]) -> list[Column] | None:
        """These columns with a row for each image. None unless all describe images."""
        found = {n: None if self._places.has_column(n) else self._aligned.column(n) for n in names}
        lead = self._aligned.lead
        columns = [
            check_complete(c, name, lead.names) for name, c in found.items() if c is not None
        ]
        return columns if names and len(columns) == len(names) else None

    def _stratified(self, names: tuple[str, ...]) -> BuiltinSource:
        known = tuple(name for name in names if self._aligned.column(name) is not None)
        if self._places.pool is None or (columns := self._image_columns(known)) is None:
            return self
        return self._at(self._places.stratified(joint_groups(columns, len(self._aligned))))

    def _at(self, places: Places) -> "Patches":
        return Patches(self._aligned, places, self._pads, self._read_sizes)

    def _numeric_columns(self) -> Iterator[tuple[str, np.ndarray]]:
        return itertools.chain(numeric(self._places.columns), numeric(self._of_images))

    def _chunk_ids(self) -> np.ndarray | None:
        return self._places.chunk_ids()

    def _fixed_tiles(self, indices: np.ndarray) -> tuple["Patches", np.ndarray] | None:
        return (self, indices) if self._places.is_fixed() else None

    def _population(self, by: tuple[str, ...]) -> Population | None:
        if (columns := self._image_columns(by)) is None:
            columns = self._places.all_rows(by)
            return None if columns is None else Population(columns, None)
        pool = self._places.pool
        numbers = np.arange(len(self._aligned)) if pool is None else pool
        return Population(
            [each[numbers] for each in columns], self._aligned.lead.identities()[numbers]
        )

    def _partition(self, by: tuple[str, ...]) -> Partition:
        places = self._places
        if places.pool is None:
            return super()._partition(by)
        if (columns := self._image_columns(by)) is None:
            raise ValueError(
                f"{places} draws its patches at random, so it is split only by image, by well, by "
                "plate, or by a column of gl.images(table=)"
            )
        units = [each[places.pool] for each in columns]
        return Partition(units, lambda kept: self._at(places.restricted_to(kept)))


def _extents_differ(aligned: AlignedImages, read_sizes: dict[str, tuple[int, ...]]) -> bool:
    """A single plane beside a volume does not count, since a warp keeps it apart anyway."""
    sizes = np.array([read_sizes.get(name, [*aligned.size.values()]) for name in aligned.fields])
    other_sizes = any(len(set(lengths) - {1}) > 1 for lengths in sizes.T.tolist())
    return other_sizes or any(each != aligned.spacing for each in aligned.spacings.values())


def _table_entries(aligned: AlignedImages, places: Places) -> dict[str, Column]:
    """The columns of the images' tables whose names the batch does not use already."""
    taken = {*RESERVED, *aligned.fields, *aligned.axes[len(aligned.size) :]}
    naming = {name for field in aligned.fields.values() for name in field.naming_columns}
    columns = aligned.table_entries()
    if hidden := sorted((columns.keys() & taken) - naming):
        warnings.warn(
            f"the batch has an entry {hidden[0]!r} already, so it lacks that column of the "
            "images' table: rename the column or the field",
            stacklevel=1,
        )
    return {name: each for name, each in columns.items() if name not in {*taken, *places.columns}}


def patches(
    fields: Mapping[str, Images | ImagesLike] | Images | ImagesLike,
    size: Mapping[str, int] | Sequence[int],
    at: Placement,
    *,
    within: Mapping[str, int | tuple[int, int | None] | slice | range] | None = None,
    pad: Pad | Mapping[str, Pad] = None,
    read_size: Sequence[int] | Mapping[str, int | Sequence[int] | Mapping[str, int]] | None = None,
    spacing: Spacing | Mapping[str, Spacing] | None = None,
    unit: Unit | None = None,
    masks: str | Sequence[str] | None = None,
) -> Patches:
    """Patches that lie at the same place in every field.

    A batch holds each field as (B, C, *size) in its stored dtype, whatever the stored axis order.
    It also holds `origin` (B, len(size)), `image_index`, `index`, and the coordinate on each axis
    that `size` leaves out, such as `t`. A field that lacks such an axis is the same all along it.

    Args:
        fields: Collections from `gl.images`, by name. A single collection is named "image".
        size: The length along each axis, in output order. A tuple means (y, x) or (z, y, x).
        at: Where to take patches, such as `gl.anywhere(n)` or `gl.centers(table)`.
        within: The range to stay in on some axes, such as `{"z": (15, 45)}`, or one position.
        pad: What lies outside an image, as in `gl.read`. A dict gives each field its own. Without
            it, an image that is smaller than a patch raises.
        read_size: Place a patch of `size`, but deliver this much around its centre, for a warp
            and a `T.center_crop` to follow. A dict by field gives each its own.
        spacing: Resample every image to this voxel size, such as `{"y": 0.5, "x": 0.5}`. Each is
            read at its best level. Images become float32, unless they have a `dtype=`. A dict by
            field gives concentric patches of several magnifications. The batch gains
            `stored_origin`: the patch's corner in the voxels of the finest level.
        unit: Of `spacing`: "um", "nm" or "mm". It is needed unless the files are in micrometres.
        masks: The fields that take the nearest voxel, and are 0 where they have none. OME-Zarr
            labels always do. `spacing` needs it for any further field but "mask" or "label".
    """
    given = dict(fields) if isinstance(fields, Mapping) else {"image": fields}
    if not given:
        raise ValueError("fields is empty: give at least one, such as {'image': gl.images(path)}")
    if not isinstance(at, Placement):
        raise TypeError(f"at={at!r} must say where patches lie, such as gl.anywhere(1000)")
    lengths = arguments.parse_size(size)
    ranges = {
        axis: arguments.parse_range(axis, each) for axis, each in by_axis(within or {}).items()
    }
    collections = {name: v if isinstance(v, Images) else images(v) for name, v in given.items()}
    nearest = arguments.parse_masks(masks, collections, spacing is not None)
    collections |= {name: collections[name].as_masks() for name in nearest}
    if at.picks_channel:
        lead = next(iter(collections))
        collections[lead] = collections[lead].unaligned()
    pads = arguments.parse_pads(pad, collections)
    read_sizes = arguments.parse_read_sizes(read_size, lengths, pads)
    spacings = arguments.parse_spacings(spacing, unit, lengths, pads)
    aligned = AlignedImages(collections, lengths, ranges, pad is not None, nearest, spacings, unit)
    if taken := collections.keys() & {*RESERVED, *aligned.axes[len(lengths) :]}:
        raise ValueError(f"a field cannot be named {taken.pop()!r}: the batch uses that name")
    for name, field in collections.items():
        if field.statistics == "timepoint" and "t" in lengths:
            raise ValueError(f"{name!r} has statistics by timepoint, but a patch spans several")
    return Patches(aligned, at.bind(aligned), pads, read_sizes)

"""`gl.patches`: aligned patches from one or more collections of images."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gpuload.common.options import check_int
from gpuload.formats.array import Array
from gpuload.reading.plan.windows import Pad, padding
from gpuload.reading.reader import Reader
from gpuload.sources.core.batch import Entries
from gpuload.sources.core.builtin import BuiltinSource, Partition, Population
from gpuload.sources.core.details import Details
from gpuload.sources.core.unread import UnreadPatches
from gpuload.sources.images.collection import Image, Images, images
from gpuload.sources.patches.aligned import AlignedImages, by_axis
from gpuload.sources.patches.placement import RESERVED, PatchCorners, Placement, Places
from gpuload.tables.column import Column


class Patches(BuiltinSource):
    """See `gl.patches`."""

    reads_storage = True

    def __init__(self, aligned: AlignedImages, places: Places, pads: dict[str, Pad]) -> None:
        self.aligned = aligned
        self.places = places
        self.fields = aligned.fields
        self.size = aligned.size
        self._pads = pads
        self._other_axes = aligned.axes[len(self.size) :]

    def __len__(self) -> int:
        return len(self.places)

    def __repr__(self) -> str:
        fields = "".join(f"\n    {name}: {field}" for name, field in self.fields.items())
        return f"patches of size {self.size} at {self.places}{fields}"

    def identity(self) -> dict[str, Any]:
        return {
            "kind": "patches",
            "size": [list(pair) for pair in self.size.items()],
            "within": {axis: list(bounds) for axis, bounds in self.aligned.within.items()},
            "at": self.places.identity(),
            "fields": {name: field.identity() for name, field in self.fields.items()},
        }

    def details(self) -> Details:
        pads = {name: str(pad) for name, pad in sorted(self._pads.items())}
        return self.places.details() | {
            "images": lambda: [self.fields[name].describe() for name in sorted(self.fields)],
            "padding": lambda: pads,
            "voxels": self._probe_patches,
        }

    def gather_entries(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Entries:
        at = self.places.corners(indices, keys)
        entries: Entries = {}
        for name in self.fields:
            entries |= self._field_entries(name, at)
        entries["origin"] = at.corner[:, : len(self.size)].copy()
        entries["image_index"] = at.image.astype(np.int64)
        for i, axis in enumerate(self._other_axes, len(self.size)):
            entries[axis] = at.corner[:, i].copy()
        return entries | {name: each.take(indices) for name, each in self.places.columns.items()}

    def patches_to_read(self, indices: np.ndarray, keys: np.ndarray) -> list[UnreadPatches]:
        at = self.places.corners(indices, keys)
        return [self._field_entries(name, at)[name] for name in self.fields]

    def _field_entries(self, name: str, at: PatchCorners) -> Entries:
        """A field's unread patches, and the stored statistics that come with them."""
        aligned = self.aligned
        size = tuple(self.size.values())
        count = len(at.image)
        channels = at.channel if name == aligned.lead_name else None
        # A choice is an image's number and a channel. Each distinct one is looked up once.
        choices = list(zip(at.image.tolist(), channels or [None] * count, strict=True))
        chosen = {(n, c): aligned.image(name, n).pick(c) for n, c in set(choices)}
        inputs = {c: (each.array, each.windows(aligned.axes, size)) for c, each in chosen.items()}
        shape = (len(chosen[choices[0]].channels), *size)
        pads = [_pad_of(chosen[choice], self._pads[name]) for choice in choices]
        dtype = self.fields[name].dtype
        unread = UnreadPatches([inputs[c] for c in choices], at.corner, shape, pads, dtype)
        entries: Entries = {name: unread}
        if statistics := self.fields[name].statistic_names:
            has_time = "t" in self._other_axes
            times = at.corner[:, aligned.axes.index("t")] if has_time else [0] * count
            values = [chosen[c].statistics_at(t) for c, t in zip(choices, times, strict=True)]
            for statistic, row in zip(statistics, np.stack(values, 1), strict=True):
                entries[f"{name}_{statistic}"] = row
        return entries

    def arrays(self) -> Iterator[tuple[Array, float]]:
        for field in self.fields.values():
            for image in map(field.__getitem__, range(len(field))):
                fraction = 1.0
                if "c" in image.axes:
                    axis = image.axes.index("c")
                    count, step = image.array.shape[axis], image.array.chunks[axis]
                    used = {channel // step for channel in image.channels}
                    fraction = sum(min(step, count - i * step) for i in used) / count
                yield image.array, fraction

    def column(self, name: str) -> Column:
        if name == "image":
            return self._image_ids(self.places.column("image_index").values)
        return self.places.column(name)

    def _image_ids(self, numbers: np.ndarray) -> Column:
        """Unlike an image's number, its id is the same in every source that has it."""
        return Column.of_objects(self.aligned.lead.identities().tolist())[numbers]

    def table_entries(self) -> Mapping[str, Column]:
        return self.places.columns

    def chunk_ids(self) -> np.ndarray | None:
        return self.places.chunk_ids()

    def fixed_tiles(self, indices: np.ndarray) -> tuple["Patches", np.ndarray] | None:
        return (self, indices) if self.places.is_fixed() else None

    def population(self, by: tuple[str, ...]) -> Population | None:
        if by != ("image",):
            columns = self.places.all_rows(by)
            return None if columns is None else Population(columns, None)
        pool = self.places.pool
        numbers = np.arange(len(self.aligned)) if pool is None else pool
        return Population([self._image_ids(numbers)], self.aligned.lead.identities()[numbers])

    def partition(self, by: tuple[str, ...]) -> Partition:
        places = self.places
        if places.pool is None:
            return super().partition(by)
        if by != ("image",):
            raise ValueError(f"{places} draws its patches at random, so it is split only by image")
        return Partition(
            [self._image_ids(places.pool)],
            lambda kept: Patches(self.aligned, places.restricted_to(kept), self._pads),
        )


def _pad_of(image: Image, pad: Pad) -> Pad:
    """Where a translated label does not cover its image, it is 0 unless `pad` is a number."""
    is_cutout = image.is_label and image.overlay is not None and image.overlay.shift
    return 0 if is_cutout and (pad is None or isinstance(pad, str)) else pad


def _parse_size(size: Any) -> dict[str, int]:
    if not isinstance(size, Mapping):
        if not isinstance(size, Sequence) or len(size) not in (2, 3):
            raise TypeError(f"size={size!r} must name its axes, such as {{'y': 256, 'x': 256}}")
        size = dict(zip("zyx"[-len(size) :], size, strict=True))
    lengths = by_axis(size)
    if not size or len(lengths) != len(size) or "c" in lengths:
        raise ValueError(
            f"size={size} must name each axis once, and not 'c': use channels= for that"
        )
    return {axis: check_int(f"size[{axis!r}]", n) for axis, n in lengths.items()}


def _parse_range(axis: str, bounds: Any) -> tuple[int, int | None]:
    option = f"within[{axis!r}]"
    if isinstance(bounds, numbers.Integral):
        bounds = (bounds, int(bounds) + 1)
    elif isinstance(bounds, slice | range) and bounds.step in (None, 1):
        bounds = (bounds.start or 0, bounds.stop)
    if not isinstance(bounds, Sequence) or len(bounds) != 2 or isinstance(bounds, range):
        raise TypeError(f"{option}={bounds!r} must be (start, stop), or one position")
    start = check_int(f"the start of {option}", bounds[0], 0)
    if bounds[1] is None:
        return start, None
    return start, check_int(f"the stop of {option}", bounds[1], start + 1)


def _parse_pads(pad: Any, fields: dict[str, Images]) -> dict[str, Pad]:
    pads = dict(pad) if isinstance(pad, Mapping) else dict.fromkeys(fields, pad)
    if pads.keys() != fields.keys() or (isinstance(pad, Mapping) and None in pads.values()):
        raise ValueError(f"pad={pad} must give a value or a mode for each of {list(fields)}")
    for name, each in pads.items():
        try:
            padding(each, fields[name][0].array.dtype)
        except ValueError as error:
            raise ValueError(f"for {name!r}, {error}") from None
    return pads


def patches(
    fields: Mapping[str, Any] | Images,
    size: Mapping[str, int] | Sequence[int],
    at: Placement,
    *,
    within: Mapping[str, Any] | None = None,
    pad: Pad | Mapping[str, Pad] = None,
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
    """
    given = dict(fields) if isinstance(fields, Mapping) else {"image": fields}
    if not given:
        raise ValueError("fields is empty: give at least one, such as {'image': gl.images(path)}")
    if not isinstance(at, Placement):
        raise TypeError(f"at={at!r} must say where patches lie, such as gl.anywhere(1000)")
    lengths = _parse_size(size)
    ranges = {axis: _parse_range(axis, each) for axis, each in by_axis(within or {}).items()}
    collections = {name: v if isinstance(v, Images) else images(v) for name, v in given.items()}
    if at.picks_channel:
        lead = next(iter(collections))
        collections[lead] = collections[lead].unaligned()
    pads = _parse_pads(pad, collections)
    aligned = AlignedImages(collections, lengths, ranges, pad is not None)
    if taken := collections.keys() & {*RESERVED, *aligned.axes[len(lengths) :]}:
        raise ValueError(f"a field cannot be named {taken.pop()!r}: the batch uses that name")
    for name, field in collections.items():
        if field.statistics == "timepoint" and "t" in lengths:
            raise ValueError(f"{name!r} has statistics by timepoint, but a patch spans several")
    return Patches(aligned, at.bind(aligned), pads)

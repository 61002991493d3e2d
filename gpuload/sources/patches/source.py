"""`gl.patches`: aligned boxes from one or more collections of images."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gpuload.common.options import check_int
from gpuload.formats.array import Array
from gpuload.reading.plan.windows import Pad, padding
from gpuload.reading.reader import Reader
from gpuload.sources.core.batch import Parts
from gpuload.sources.core.cutouts import Cutouts, Template, template
from gpuload.sources.core.source import Source
from gpuload.sources.images.collection import Images, axis_names, images
from gpuload.sources.patches.aligned import Scene
from gpuload.sources.patches.anywhere import Drawn
from gpuload.sources.patches.placement import RESERVED, Placement, Places, Spots
from gpuload.tables.column import Column, joint_groups


class Patches(Source):
    """See `gl.patches`."""

    reads_storage = True

    def __init__(self, scene: Scene, places: Places, pads: dict[str, Pad]) -> None:
        self.scene, self.places, self._pads = scene, places, pads
        self.fields, self.size = scene.fields, scene.size
        self._others = scene.axes[len(self.size) :]

    def __len__(self) -> int:
        return len(self.places)

    def __repr__(self) -> str:
        fields = "".join(f"\n    {name}: {field}" for name, field in self.fields.items())
        return f"patches of size {self.size} at {self.places}{fields}"

    def identity(self) -> dict[str, Any]:
        return {
            "kind": "patches",
            "size": [list(pair) for pair in self.size.items()],
            "within": {axis: list(bounds) for axis, bounds in self.scene.within.items()},
            "at": self.places.identity(),
            "fields": {name: field.identity() for name, field in self.fields.items()},
        }

    def gather(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Parts:
        spots = self.places.place(indices, keys)
        found: Parts = {}
        for name in self.fields:
            found |= self._field(name, spots)
        found["origin"] = spots.corner[:, : len(self.size)].copy()
        found["image_index"] = spots.image.astype(np.int64)
        for i, axis in enumerate(self._others, len(self.size)):
            found[axis] = spots.corner[:, i].copy()
        return found | {name: each.take(indices) for name, each in self.places.columns.items()}

    def _field(self, name: str, spots: Spots) -> Parts:
        scene, size = self.scene, tuple(self.size.values())
        picks = spots.channel if name == scene.lead_name else None
        wanted = list(zip(spots.image.tolist(), picks or [None] * len(spots.image), strict=True))
        chosen = {key: scene.image(name, key[0]).pick(key[1]) for key in set(wanted)}
        origins: dict[Any, tuple[Array, Template]] = {
            key: (image.array, template(image.axes, image.channels, scene.axes, size))
            for key, image in chosen.items()
        }
        shape = (len(chosen[wanted[0]].channels), *size)
        pads = [self._pads[name]] * len(wanted)
        found: Parts = {name: Cutouts([origins[key] for key in wanted], spots.corner, shape, pads)}
        if names := self.fields[name].statistic_names:
            times = (
                spots.corner[:, scene.axes.index("t")] if "t" in self._others else [0] * len(wanted)
            )
            values = np.stack(
                [chosen[key].statistics_at(t) for key, t in zip(wanted, times, strict=True)], 1
            )
            found |= {f"{name}_{each}": row for each, row in zip(names, values, strict=True)}
        return found

    def arrays(self) -> Iterator[tuple[Array, float]]:
        for field in self.fields.values():
            for image in map(field.__getitem__, range(len(field))):
                array, fraction = image.array, 1.0
                if "c" in image.axes:
                    axis = image.axes.index("c")
                    count, step = array.shape[axis], array.chunks[axis]
                    used = {channel // step for channel in image.channels}
                    fraction = sum(min(step, count - i * step) for i in used) / count
                yield array, fraction

    def column(self, name: str) -> Column:
        if name == "image":
            return self._images(self.places.column("image_index").values)
        return self.places.column(name)

    def _images(self, numbers: np.ndarray) -> Column:
        return Column.of_objects(self.scene.lead.identities().tolist())[numbers]

    def table_entries(self) -> Mapping[str, Column]:
        return self.places.columns

    def homes(self) -> np.ndarray | None:
        if isinstance(self.places, Drawn):
            return None
        image, corner, _ = self.places.unkeyed(np.arange(len(self)))
        cells = (corner + self.scene.extent // 2) // self.scene.chunks(image)
        return joint_groups([Column(image), *map(Column, cells.T)], len(self))

    def units(self, by: tuple[str, ...]) -> list[Column]:
        if not isinstance(self.places, Drawn):
            return super().units(by)
        if by not in (("image",), ("image_index",)):
            raise ValueError(f"{self.places} draws its patches anew, so it is split only by image")
        return [self._images(self.places.pool) if by == ("image",) else Column(self.places.pool)]

    @property
    def unit_count(self) -> int:
        return len(self.places.pool) if isinstance(self.places, Drawn) else len(self)

    def part(self, kept: np.ndarray) -> Source | None:
        if not isinstance(self.places, Drawn):
            return None
        return Patches(self.scene, self.places.among(kept), self._pads)


def _size(size: Any) -> dict[str, int]:
    if not isinstance(size, Mapping):
        if not isinstance(size, Sequence) or len(size) not in (2, 3):
            raise TypeError(f"size={size!r} must name its axes, such as {{'y': 256, 'x': 256}}")
        size = dict(zip("zyx"[-len(size) :], size, strict=True))
    lengths = dict(zip(axis_names(size), size.values(), strict=True))
    if not size or len(lengths) != len(size) or "c" in lengths:
        raise ValueError(
            f"size={size} must name each axis once, and not 'c': use channels= for that"
        )
    return {axis: check_int(f"size[{axis!r}]", n) for axis, n in lengths.items()}


def _range(axis: str, bounds: Any) -> tuple[int, int | None]:
    if isinstance(bounds, numbers.Integral):
        bounds = (bounds, int(bounds) + 1)
    elif isinstance(bounds, slice | range) and bounds.step in (None, 1):
        bounds = (bounds.start or 0, bounds.stop)
    if not isinstance(bounds, Sequence) or len(bounds) != 2 or isinstance(bounds, range):
        raise TypeError(f"within[{axis!r}]={bounds!r} must be (start, stop), or one position")
    low = check_int(f"the start of within[{axis!r}]", bounds[0], 0)
    stop = f"the stop of within[{axis!r}]"
    return low, None if bounds[1] is None else check_int(stop, bounds[1], low + 1)


def _pads(pad: Any, fields: dict[str, Images]) -> dict[str, Pad]:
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
    With them come `origin` (B, len(size)), `image_index`, `index`, and the coordinate on each axis
    that `size` leaves out, such as `t`. A field that lacks such an axis is the same all along it.

    Args:
        fields: Collections from `gl.images`, by name. One collection alone is named "image".
        size: The length along each axis, in output order. A tuple means (y, x) or (z, y, x).
        at: Where to take patches, such as `gl.anywhere(n)` or `gl.centers(table)`.
        within: For an axis, the range to keep to, such as `{"z": (15, 45)}`; or one position.
        pad: What lies outside an image, as in `gl.read`; or a dict with that for each field.
            Without it, an image that is smaller than a patch raises.
    """
    named = dict(fields) if isinstance(fields, Mapping) else {"image": fields}
    if not named:
        raise ValueError("fields is empty: give at least one, such as {'image': gl.images(path)}")
    if not isinstance(at, Placement):
        raise TypeError(f"at={at!r} must say where patches lie, such as gl.anywhere(1000)")
    lengths, within = _size(size), within or {}
    ranges = {a: _range(a, b) for a, b in zip(axis_names(within), within.values(), strict=True)}
    collections = {name: v if isinstance(v, Images) else images(v) for name, v in named.items()}
    if at.picks_channel:
        lead = next(iter(collections))
        collections[lead] = collections[lead].unaligned()
    pads = _pads(pad, collections)
    scene = Scene(collections, lengths, ranges, pad is not None)
    if taken := collections.keys() & {*RESERVED, *scene.axes[len(lengths) :]}:
        raise ValueError(f"a field cannot be named {taken.pop()!r}: the batch uses that name")
    for name, field in collections.items():
        if field.statistics == "timepoint" and "t" in lengths:
            raise ValueError(f"{name!r} has statistics by timepoint, but a patch spans several")
    return Patches(scene, at.bind(scene), pads)

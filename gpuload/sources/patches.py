"""`gl.patches`: aligned boxes from one or more collections of images."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuload.formats.array import Array
from gpuload.reading.reader import Reader
from gpuload.reading.tables import c_strides, changes
from gpuload.reading.windows import Windows
from gpuload.sources.images import Image, Images, axis_names, images
from gpuload.sources.placements import Placement
from gpuload.sources.source import Source

_RESERVED = ("index", "image_index", "origin")


class _Template(NamedTuple):
    """The windows of a patch at the origin of one array: one for each run of adjacent channels."""

    array: Array
    windows: Windows
    follows: np.ndarray  # like `windows.origin`: which coordinate moves each axis; -1 for none


class _Fit(NamedTuple):
    """How patches lie in one image."""

    room: list[int]
    templates: dict[str, _Template]


class Patches(Source):
    """See `gl.patches`."""

    def __init__(self, fields: dict[str, Images], size: dict[str, int], at: Placement) -> None:
        self.fields, self.size, self.at = fields, size, at
        self._partners = _pair(fields)
        first = [self._image(name, 0) for name in fields]
        others = dict.fromkeys(
            axis for image in first for axis in image.lengths if axis not in size
        )
        self._axes = [*size, *others]
        if taken := fields.keys() & {*_RESERVED, *others}:
            raise ValueError(f"a field cannot be named {taken.pop()!r}: the batch uses that name")
        self._fits: dict[int, _Fit] = {}
        self._fit(0)

    def __len__(self) -> int:
        return len(self.at)

    def __repr__(self) -> str:
        fields = "".join(f"\n    {name}: {field}" for name, field in self.fields.items())
        return f"patches of size {self.size} at {self.at}{fields}"

    def load(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> dict[str, Any]:
        def room(numbers: np.ndarray) -> np.ndarray:
            return np.array([self._fit(number).room for number in numbers.tolist()])

        count = len(next(iter(self.fields.values())))
        image, corner = self.at.place(indices, keys, count, room)
        batch = {name: self._read(name, image, corner, reader) for name in self.fields}
        columns = {
            "origin": corner[:, : len(self.size)],
            "image_index": image,
            **{axis: corner[:, i] for i, axis in enumerate(self._axes) if axis not in self.size},
            "index": indices,
        }
        return batch | {name: torch.from_numpy(column.copy()) for name, column in columns.items()}

    def _read(
        self, name: str, image: np.ndarray, corner: np.ndarray, reader: Reader
    ) -> torch.Tensor:
        distinct, which = np.unique(image, return_inverse=True)
        templates = [self._fit(number).templates[name] for number in distinct.tolist()]
        chosen = [templates[i] for i in which.tolist()]
        windows = Windows.join([template.windows for template in chosen])
        follows = np.concatenate([template.follows for template in chosen])
        sample = np.repeat(np.arange(len(image)), [len(template.follows) for template in chosen])
        shape = (len(self._image(name, 0).channels), *self.size.values())
        windows.array = which[sample]
        windows.origin += corner[sample[:, None], follows] * (follows >= 0)
        windows.target += sample * math.prod(shape)
        return reader.read(
            [template.array for template in templates], windows, (len(image), *shape)
        )

    def _image(self, name: str, number: int) -> Image:
        return self.fields[name][self._partners[name][number]]

    def _fit(self, number: int) -> _Fit:
        if number not in self._fits:
            found = {name: self._image(name, number) for name in self.fields}
            lengths = self._lengths(found)
            room = [lengths.get(axis, 1) - self.size.get(axis, 1) + 1 for axis in self._axes]
            self._fits[number] = _Fit(room, {name: self._template(i) for name, i in found.items()})
        return self._fits[number]

    def _lengths(self, found: dict[str, Image]) -> dict[str, int]:
        """The length of each axis, on which all fields that have it must agree."""
        owners: dict[str, str] = {}
        for name, image in found.items():
            lengths, where = image.lengths, f"{name!r} ({image.array.name})"
            for axis, wanted in self.size.items():
                if axis not in lengths:
                    raise ValueError(
                        f"size names the axis {axis!r}, but {where} has only {lengths}: use those "
                        "names, or rename them with gl.images(axes=)"
                    )
                if wanted > lengths[axis]:
                    raise ValueError(
                        f"a patch of {self.size} is larger than {where}, which is {lengths}: "
                        f"make {axis!r} at most {lengths[axis]}"
                    )
            for axis, length in lengths.items():
                if axis not in self._axes or length == 0:
                    raise ValueError(
                        f"{where} is {lengths}, and its axis {axis!r} is empty or missing from the "
                        f"first image, which has {self._axes}: give it a source of its own"
                    )
                other = found[owners.setdefault(axis, name)]
                if other.lengths[axis] != length:
                    raise ValueError(
                        f"the fields differ in size along {axis!r}: {owners[axis]!r} "
                        f"({other.array.name}) is {other.array.shape} {other.lengths}, but {where} "
                        f"is {image.array.shape} {lengths}. Choose levels of equal size with level="
                    )
        return {axis: found[name].lengths[axis] for axis, name in owners.items()}

    def _template(self, image: Image) -> _Template:
        axes = [""] * (len(self._axes) + 1 - len(image.axes)) + list(image.axes)
        steps = c_strides(np.array([1, *self.size.values()]))
        strides = dict(zip(("c", *self.size), steps.tolist(), strict=True))
        channels = np.array(image.channels)
        heads = np.flatnonzero(changes(channels - np.arange(len(channels))))
        is_channel = np.array(axes) == "c"

        def rows(values: list[int]) -> np.ndarray:
            return np.tile(values, (len(heads), 1))

        # With no channel axis, channel 0 can only be repeated, and each repeat is a run of one.
        run = np.diff(heads, append=len(channels))[:, None]
        windows = Windows(
            array=np.zeros_like(heads),
            origin=channels[heads, None] * is_channel,
            extent=np.where(is_channel, run, [self.size.get(axis, 1) for axis in axes]),
            target=heads * strides["c"],
            stride=rows([strides.get(axis, 0) for axis in axes]),
        )
        follows = [self._axes.index(axis) if axis in self._axes else -1 for axis in axes]
        return _Template(image.array, windows, rows(follows))


def _pair(fields: dict[str, Images]) -> dict[str, Sequence[int]]:
    """Which image of each field goes with each of the first's: by well in plates, else in order."""
    (lead_name, lead), *_ = fields.items()
    partners: dict[str, Sequence[int]] = {}
    for name, field in fields.items():
        if len(field) != len(lead):
            raise ValueError(
                f"{lead_name!r} has {len(lead)} images, but {name!r} has {len(field)}: each field "
                "needs one for every image"
            )
        partners[name] = range(len(field))
        if all(field.places) and all(lead.places) and field.places != lead.places:
            positions = {place: i for i, place in enumerate(field.places)}
            if positions.keys() != set(lead.places) or len(positions) != len(field):
                ours, theirs = next(
                    p for p in zip(lead.places, field.places, strict=True) if p[0] != p[1]
                )
                raise ValueError(
                    f"{lead_name!r} and {name!r} hold different wells, such as {ours} against "
                    f"{theirs}: to pair them in order all the same, give lists of image paths"
                )
            partners[name] = [positions[place] for place in lead.places]
    return partners


def patches(
    fields: Mapping[str, Any] | Images, size: Mapping[str, int] | Sequence[int], at: Placement
) -> Patches:
    """Patches that lie at the same place in every field.

    A batch holds each field as (B, C, *size) in its stored dtype, whatever the stored axis order.
    With them come `origin` (B, len(size)), `image_index`, `index`, and the coordinate on each axis
    that `size` leaves out, such as `t`. A field that lacks such an axis is the same all along it.

    Args:
        fields: Collections from `gl.images`, by name. One collection alone is named "image".
        size: The length along each axis, in output order. A tuple means (y, x) or (z, y, x).
        at: Where to take patches, such as `gl.anywhere(n)`.
    """
    named = dict(fields) if isinstance(fields, Mapping) else {"image": fields}
    if not named:
        raise ValueError("fields is empty: give at least one, such as {'image': gl.images(path)}")
    if not isinstance(at, Placement):
        raise TypeError(f"at={at!r} must say where patches lie, such as gl.anywhere(1000)")
    if not isinstance(size, Mapping):
        if not isinstance(size, Sequence) or len(size) not in (2, 3):
            raise TypeError(f"size={size!r} must name its axes, such as {{'y': 256, 'x': 256}}")
        size = dict(zip("zyx"[-len(size) :], size, strict=True))
    lengths = dict(zip(axis_names(size), size.values(), strict=True))
    if not size or len(lengths) != len(size) or "c" in lengths:
        raise ValueError(
            f"size={size} must name each axis once, and not 'c': use channels= for that"
        )
    for axis, length in lengths.items():
        if not isinstance(length, numbers.Integral) or length < 1:
            raise ValueError(f"size has {axis}={length!r}, which must be a whole number above 0")
    collections = {name: v if isinstance(v, Images) else images(v) for name, v in named.items()}
    return Patches(collections, {axis: int(length) for axis, length in lengths.items()}, at)

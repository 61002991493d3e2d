"""Write predictions as OME-Zarr 0.5: an image, a plate, or a group of those."""

import collections
import copy
import posixpath
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpuload.formats.zarr import ome
from gpuload.sources.patches.aligned import AlignedImages
from gpuload.storage.location import Location
from gpuload.tools.stitch import pyramid
from gpuload.tools.stitch.outputs import ArraySpec, ZarrOutput

_ORDER = "tczyx"
_TYPES = {"t": "time", "c": "channel"}
_SMALLEST_LEVEL = 256  # a level is halved until Y and X are at most this long


def _ome(**entries: Any) -> dict[str, Any]:
    return {"ome": {"version": "0.5", **entries}}


class OmeOutput(ZarrOutput):
    has_map = True

    def __init__(
        self, path: Path, aligned: AlignedImages, overwrite: bool, channels: Sequence[str] | None
    ) -> None:
        if not {"y", "x"} <= set(aligned.axes) <= set(_ORDER):
            raise ValueError(
                f"OME-Zarr has the axes y and x, and perhaps t and z, but these images have "
                f"{aligned.axes}: rename them with gl.images(axes=)"
            )
        super().__init__(path, aligned, overwrite)
        self._channels = channels
        self._images: dict[str, tuple[ArraySpec, Any]] = {}  # finest levels, by the image's path

    def check(self, channels: int, dtype: np.dtype) -> None:
        if self._channels is not None and len(self._channels) != channels:
            raise ValueError(
                f"channels={self._channels} must name the {channels} that are predicted"
            )

    def _place(self, spec: ArraySpec) -> str:
        """Its row, well and field, if it is from a plate."""
        place = self._aligned.lead.places[spec.number] or ""
        return place if place.count("/") == 2 else ""

    def create(self, spec: ArraySpec) -> Any:
        name = spec.name or self._place(spec)
        axes = [axis for axis in _ORDER if axis in spec.axes]
        shape, chunks = (
            [each[spec.axes.index(a)] for a in axes] for each in (spec.shape, spec.chunks)
        )
        dtype = np.uint8 if spec.dtype == bool else spec.dtype
        array = pyramid.new_level(self._draft, f"{name}/0", axes, shape, chunks, dtype)
        self._images[name] = spec, array
        return pyramid.Transposed(array, axes, spec.axes, len(spec.voxels))

    def _finish(self) -> None:
        plates: dict[str, dict[str, Location]] = collections.defaultdict(dict)
        for name, (spec, finest) in sorted(
            self._images.items(), key=lambda pair: pair[1][0].number
        ):
            self._describe(name, spec, finest)
            if (place := self._place(spec)) and name.endswith(place):
                source = self._aligned.lead._refs[spec.number].where
                plates[name.removesuffix(place).strip("/")][place] = source
        for name, sources in plates.items():
            for well, attributes in _plate_metadata(sources).items():
                self._draft.create_group(f"{name}/{well}".strip("/"), _ome(**attributes))

    def _describe(self, name: str, spec: ArraySpec, finest: Any) -> None:
        """Add an image's coarser levels, and its metadata."""
        axes = [axis for axis in _ORDER if axis in spec.axes]
        steps = [2 if axis in "yx" else 1 for axis in axes]
        levels = [finest]
        while max(levels[-1].shape[-2:]) > _SMALLEST_LEVEL:
            finer = levels[-1]
            shape = [-(-n // step) for n, step in zip(finer.shape, steps, strict=True)]
            level = pyramid.new_level(
                self._draft, f"{name}/{len(levels)}", axes, shape, finer.chunks, finer.dtype
            )
            (pyramid.copy_means if spec.is_averaged else pyramid.copy_nearest)(finer, level, steps)
            levels.append(level)
        image = self._aligned.reference(spec.number)
        units = dict.fromkeys(image.spacing, "micrometer")
        units |= {"t": image.space.units["t"]} if "t" in image.space.units else {}
        sizes = np.array([image.spacing.get(a) or image.space.scale.get(a, 1) for a in axes])
        starts = [image.offset.get(a, (image.space.translation or {}).get(a, 0)) for a in axes]
        scale = sizes * [spec.voxels.get(axis, 1) for axis in axes]
        scales = [scale * np.power(steps, number) for number in range(len(levels))]
        multiscale = {
            "name": spec.name or self.path.name,
            "axes": [
                {"name": a, "type": _TYPES.get(a, "space")}
                | ({"unit": units[a]} if a in units else {})
                for a in axes
            ],
            "datasets": [
                _dataset(n, each, starts + (each - sizes) / 2) for n, each in enumerate(scales)
            ],
        }
        channels = _channels(self._channels, levels[-1], axes.index("c"))
        self._draft.create_group(name, _ome(multiscales=[multiscale], omero={"channels": channels}))


def _dataset(number: int, scale: np.ndarray, translation: np.ndarray) -> dict[str, Any]:
    # Twelve digits, so that 32 µm is not written as 31.999999999999996.
    steps = [
        {"type": kind, kind: [float(f"{value:.12g}") for value in values.tolist()]}
        for kind, values in (("scale", scale), ("translation", translation))
    ]
    return {"path": str(number), "coordinateTransformations": steps}


def _channels(names: Sequence[str] | None, coarsest: Any, axis: int) -> list[dict[str, Any]]:
    """A viewer's contrast starts from the range of the coarsest level, at its middle timepoint."""
    result = []
    for number in range(coarsest.shape[axis]):
        values = coarsest[*[n // 2 for n in coarsest.shape[:axis]], number]
        finite = values[np.isfinite(values)]
        low, high = float(finite.min(initial=0)), float(finite.max(initial=0)) or 1.0
        label = names[number] if names else f"prediction {number}"
        window = {"min": low, "max": high, "start": low, "end": high}
        result.append({"label": label, "color": "FFFFFF", "active": True, "window": window})
    return result


def _plate_metadata(sources: dict[str, Location]) -> dict[str, dict[str, Any]]:
    """That of the source, less the wells and fields that were not stitched.

    `sources` has each image that was read, by its place. The result is by well; "" is the plate.
    """
    fields: dict[str, dict[str, Location]] = collections.defaultdict(dict)
    for place, source in sources.items():
        well, field = posixpath.split(place)
        fields[well][field] = source
    plate = _stated(next(iter(sources.values())), 3, "plate")
    plate["wells"] = _entries(plate.get("wells", ()), fields)
    for entry in plate["wells"]:
        for axis, name in zip(("row", "column"), entry["path"].split("/"), strict=True):
            if f"{axis}Index" not in entry:  # as before OME-Zarr 0.4
                entry[f"{axis}Index"] = _index(plate.setdefault(f"{axis}s", []), name)
    result = {"": {"plate": plate}}
    for well, images in fields.items():
        stated = _stated(next(iter(images.values())), 1, "well")
        result[well] = {"well": stated | {"images": _entries(stated.get("images", ()), images)}}
    return result


def _stated(image: Location, above: int, key: str) -> dict[str, Any]:
    """A copy of what the source says of an image's well or plate."""
    for _ in range(above):
        image = image.parent() or image
    return copy.deepcopy(ome.attributes(image).get(key, {})) | {"version": "0.5"}


def _entries(stated: Sequence[dict[str, Any]], paths: Collection[str]) -> list[dict[str, Any]]:
    """An entry for each path, with whatever the source says of it."""
    by_path = {str(entry["path"]): entry for entry in stated}
    return [by_path.get(path, {}) | {"path": path} for path in paths]


def _index(lines: list[dict[str, Any]], name: str) -> int:
    """The position of a row or column. It is added if the plate lacks it."""
    names = [str(line["name"]) for line in lines]
    if name not in names:
        lines.append({"name": name})
    return [*names, name].index(name)

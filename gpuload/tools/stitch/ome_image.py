"""Write predictions as OME-Zarr 0.5: an image, a plate, or a group of those."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from gpuload.sources.patches.aligned import AlignedImages
from gpuload.tools.stitch import pyramid
from gpuload.tools.stitch.outputs import ArraySpec, ZarrOutput

_ORDER = "tczyx"
_TYPES = {"t": "time", "c": "channel"}
_SMALLEST_LEVEL = 256  # a level is halved until Y and X are at most this long


def _ome(**entries: Any) -> dict[str, Any]:
    return {"ome": {"version": "0.5", **entries}}


class OmeOutput(ZarrOutput):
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
        self._specs: dict[str, ArraySpec] = {}  # by the image's path in the store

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
        self._specs[name] = spec
        axes = [axis for axis in _ORDER if axis in spec.axes]
        shape, chunks = (
            [each[spec.axes.index(a)] for a in axes] for each in (spec.shape, spec.chunks)
        )
        group = zarr.open_group(self._root, path=name, mode="a")
        dtype = np.uint8 if spec.dtype == bool else spec.dtype
        array = pyramid.new_level(group, "0", axes, shape, chunks, dtype)
        return pyramid.Transposed(array, axes, spec.axes, len(spec.voxels))

    def _finish(self) -> None:
        root = zarr.open_group(self._root, mode="a")
        plates: dict[str, list[str]] = collections.defaultdict(list)
        for name, spec in sorted(self._specs.items(), key=lambda pair: pair[1].number):
            self._describe(root[name] if name else root, spec)
            if (place := self._place(spec)) and name.endswith(place):
                plates[name.removesuffix(place).strip("/")].append(place)
        for name, places in plates.items():
            _describe_plate(root[name] if name else root, places)

    def _describe(self, group: Any, spec: ArraySpec) -> None:
        """Add an image's coarser levels, and its metadata."""
        axes = [axis for axis in _ORDER if axis in spec.axes]
        steps = [2 if axis in "yx" else 1 for axis in axes]
        levels = [group["0"]]
        while max(levels[-1].shape[-2:]) > _SMALLEST_LEVEL:
            finer = levels[-1]
            shape = [-(-n // step) for n, step in zip(finer.shape, steps, strict=True)]
            level = pyramid.new_level(
                group, str(len(levels)), axes, shape, finer.chunks, finer.dtype
            )
            (pyramid.copy_means if spec.is_averaged else pyramid.copy_nearest)(finer, level, steps)
            levels.append(level)
        image = self._aligned.lead[spec.number]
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
        group.update_attributes(_ome(multiscales=[multiscale], omero={"channels": channels}))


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


def _describe_plate(plate: Any, places: list[str]) -> None:
    fields = collections.defaultdict(list)
    for place in places:
        row, column, field = place.split("/")
        fields[row, column].append({"path": field})
    rows, columns = (
        sorted(set(names), key=lambda n: (len(n), n)) for names in zip(*fields, strict=True)
    )
    wells = []
    for (row, column), images in fields.items():
        plate[f"{row}/{column}"].update_attributes(_ome(well={"version": "0.5", "images": images}))
        indices = {"rowIndex": rows.index(row), "columnIndex": columns.index(column)}
        wells.append({"path": f"{row}/{column}", **indices})
    named = {"rows": [{"name": n} for n in rows], "columns": [{"name": n} for n in columns]}
    plate.update_attributes(_ome(plate={"version": "0.5", **named, "wells": wells}))

"""OME-Zarr metadata, versions 0.1 to 0.5: which images a group holds, and their levels."""

import math
import os
from typing import Any, NamedTuple

from gpuload.errors import ReadError
from gpuload.formats.zarr_array import node_kind, read_json

_OLDEST_AXES = ("t", "c", "z", "y", "x")  # before 0.3, these were implied
_SCALE_TOLERANCE = 0.02  # writers round, and derive scales from lengths that do not halve evenly


class Level(NamedTuple):
    name: str
    path: str
    scale: dict[str, float]  # by axis; empty before 0.4


class Multiscale(NamedTuple):
    """An image or a label image."""

    path: str
    axes: tuple[str, ...]
    levels: list[Level]
    channel_names: tuple[str, ...]


def attributes(path: str) -> dict[str, Any]:
    found = read_json(f"{path}/zarr.json").get("attributes") or read_json(f"{path}/.zattrs")
    return found.get("ome", found)


def _inside(root: str, name: Any) -> str:
    path = os.path.normpath(os.path.join(root, str(name)))
    if not path.startswith(root + os.sep):
        raise ReadError(f"the metadata of {root} names {name!r}, which is not inside it")
    return path


def _malformed(path: str, error: Exception) -> ReadError:
    return ReadError(f"the OME-Zarr metadata of {path} is malformed: {error!r}")


def find_images(path: str) -> list[str]:
    """The image groups of an image, a well, a plate or a bioformats2raw container."""
    found = attributes(path)
    if "multiscales" in found:
        return [path]
    try:
        if "plate" in found:
            members = [well["path"] for well in found["plate"]["wells"]]
        elif "well" in found:
            return [_inside(path, image["path"]) for image in found["well"]["images"]]
        else:
            members = sorted((name for name in os.listdir(path) if name.isdigit()), key=int)
            members = [name for name in members if "multiscales" in attributes(f"{path}/{name}")]
    except (KeyError, TypeError) as error:
        raise _malformed(path, error) from error
    if not members:
        raise ValueError(
            f"{path} holds no OME-Zarr image: give an image, a well or a plate, or the path of "
            f"an array inside it. It contains {sorted(os.listdir(path))[:8]}"
        )
    for member in members:
        if node_kind(_inside(path, member)) != "group":
            raise ReadError(f"{path} lists the well {member!r}, but it is not there")
    return [image for member in members for image in find_images(_inside(path, member))]


def multiscale(path: str) -> Multiscale:
    found = attributes(path)
    if "multiscales" not in found:
        raise ReadError(f"{path} should be an OME-Zarr image, but has no `multiscales` metadata")
    try:
        entry = found["multiscales"][0]
        axes = tuple(map(_axis_name, entry.get("axes") or _OLDEST_AXES))
        common = _scale(entry)
        levels = []
        for dataset in entry["datasets"]:
            scale = dict(zip(axes, _scale(dataset), strict=False))
            scale |= {a: scale[a] * s for a, s in zip(scale, common, strict=False)}
            levels.append(Level(str(dataset["path"]), _inside(path, dataset["path"]), scale))
        channels = (found.get("omero") or {}).get("channels") or ()
        return Multiscale(path, axes, levels, tuple(str(c.get("label", "")) for c in channels))
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise _malformed(path, error) from error


def _axis_name(axis: Any) -> str:
    if isinstance(axis, str):
        return axis.lower()
    return "c" if axis.get("type") == "channel" else axis["name"].lower()


def _scale(entry: dict[str, Any]) -> list[float]:
    steps = entry.get("coordinateTransformations") or ()
    return next((step["scale"] for step in steps if "scale" in step), [])


def pick_level(image: Multiscale, level: int | str | None) -> Level:
    """A level by its position in the list, or as text by its path. None is the finest."""
    names = [each.name for each in image.levels]
    position = names.index(level) if isinstance(level, str) and level in names else level or 0
    if isinstance(position, str) or not -len(names) <= position < len(names):
        raise ValueError(
            f"{image.path} has no level={level!r}: give a position from 0 to {len(names) - 1}, "
            f"or one of the paths {names}"
        )
    return image.levels[position]


def label_names(path: str) -> list[str]:
    return [str(name) for name in attributes(f"{path}/labels").get("labels") or ()]


def label_of(image: Multiscale, name: str) -> Multiscale:
    path = _inside(f"{image.path}/labels", name)
    if not os.path.isdir(path):
        names = label_names(image.path)
        raise ValueError(f"{image.path} has no label {name!r}: its labels are {names}")
    return multiscale(path)


def same_scale(first: Level, second: Level) -> bool:
    spatial = (first.scale.keys() & second.scale.keys()) - {"t", "c"}
    close = (
        math.isclose(first.scale[a], second.scale[a], rel_tol=_SCALE_TOLERANCE) for a in spatial
    )
    return bool(spatial) and all(close)

"""OME-Zarr metadata, versions 0.1 to 0.5: which images a group holds, and their levels."""

import math
from typing import Any, NamedTuple

from gpuload.errors import ReadError
from gpuload.formats.zarr.nodes import members, read_node
from gpuload.runtime import threads
from gpuload.storage.location import Location

_OLDEST_AXES = ("t", "c", "z", "y", "x")  # before 0.3, these were implied
_MAX_SERIES = 10_000
_SCALE_TOLERANCE = 0.02  # writers round, and derive scales from lengths that do not halve evenly


class Level(NamedTuple):
    name: str
    path: Location
    scale: dict[str, float]  # by axis; empty before 0.4


class Multiscale(NamedTuple):
    """An image or a label image."""

    path: Location
    axes: tuple[str, ...]
    levels: list[Level]
    channel_names: tuple[str, ...]


def attributes(path: Location) -> dict[str, Any]:
    node = read_node(path)
    found = node.attributes if node else {}
    return found["ome"] if isinstance(found.get("ome"), dict) else found


def _malformed(path: Location, error: Exception) -> ReadError:
    return ReadError(f"the OME-Zarr metadata of {path} is malformed: {error!r}")


def find_images(path: Location) -> dict[str, Location]:
    """The images of a well, a plate or a bioformats2raw container by place; "" for an image."""
    found = attributes(path)
    if "multiscales" in found:
        return {"": path}
    try:
        if "plate" in found:
            wells = [str(well["path"]) for well in found["plate"]["wells"]]
            workers = threads.REQUESTS_A_CALL if path.remote else 1
            fields = threads.map_all(lambda well: _fields(path, well), wells, workers)
            places = [place for each in fields for place in each]
        elif "well" in found:
            places = [str(image["path"]) for image in found["well"]["images"]]
        else:
            places = _series(path)
    except (KeyError, TypeError) as error:
        raise _malformed(path, error) from error
    if not places:
        raise ValueError(
            f"{path} holds no OME-Zarr image: give an image, a well or a plate, or the path of "
            f"an array inside it. It contains {members(path)[:8]}"
        )
    return {place: path / place for place in places}


def _fields(plate: Location, well: str) -> list[str]:
    found = attributes(plate / well)
    if "multiscales" in found:
        return [well]
    if "well" in found:
        return [f"{well}/{image['path']}" for image in found["well"]["images"]]
    if fields := _series(plate / well):
        return [f"{well}/{field}" for field in fields]
    raise ReadError(f"{plate} lists the well {well!r}, but it is not there")


def _series(path: Location) -> list[str]:
    """Images that are numbered. A web server cannot list them, so there they are counted."""
    if numbers := sorted(filter(str.isdigit, members(path)), key=int):
        return [name for name in numbers if "multiscales" in attributes(path / name)]
    while len(numbers) < _MAX_SERIES and "multiscales" in attributes(path / len(numbers)):
        numbers.append(str(len(numbers)))
    return numbers


def multiscale(path: Location) -> Multiscale:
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
            levels.append(Level(str(dataset["path"]), path / dataset["path"], scale))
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
    if isinstance(level, str) and level in names:
        return image.levels[names.index(level)]
    # VisCy lists a mask after the numbered levels, as if it were the coarsest.
    levels = [each for each in image.levels if each.name.isdigit() or not names[0].isdigit()]
    position = level or 0
    if isinstance(position, str) or not -len(levels) <= position < len(levels):
        raise ValueError(
            f"{image.path} has no level={level!r}: give a position from 0 to {len(levels) - 1}, "
            f"or one of the paths {names}"
        )
    return levels[position]


def label_names(path: Location) -> list[str]:
    return [str(name) for name in attributes(path / "labels").get("labels") or ()]


def label_of(image: Multiscale, name: str) -> Multiscale:
    path = image.path / "labels" / name
    if read_node(path) is None:
        names = label_names(image.path)
        raise ValueError(
            f"{image.path} has no label {name!r}: its labels are {names}"
            + f". Pass level={name!r}" * any(each.name == name for each in image.levels)
        )
    return multiscale(path)


def same_scale(first: Level, second: Level) -> bool:
    spatial = (first.scale.keys() & second.scale.keys()) - {"t", "c"}
    close = (
        math.isclose(first.scale[a], second.scale[a], rel_tol=_SCALE_TOLERANCE) for a in spatial
    )
    return bool(spatial) and all(close)

"""OME-Zarr metadata, versions 0.1 to 0.5: which images a group holds, and their levels."""

import math
from typing import Any, NamedTuple

from gpuload.errors import ReadError
from gpuload.formats.zarr.nodes import members, read_node
from gpuload.runtime import threads
from gpuload.storage.location import NAMES_SHOWN, Location

_OLDEST_AXES = ("t", "c", "z", "y", "x")  # before 0.3, these were implied
_MAX_SERIES = 10_000
_SCALE_TOLERANCE = 0.02  # writers round, and derive scales from lengths that do not halve evenly


class Level(NamedTuple):
    name: str
    path: Location
    scale: dict[str, float]  # by axis; empty before 0.4


class Multiscale(NamedTuple):
    """An image or a label image, with its pyramid."""

    path: Location
    axes: tuple[str, ...]
    levels: list[Level]
    channel_names: tuple[str, ...]


def attributes(path: Location) -> dict[str, Any]:
    """A group's OME attributes, which 0.5 nests under "ome"."""
    node = read_node(path)
    found = node.attributes if node else {}
    return found["ome"] if isinstance(found.get("ome"), dict) else found


def is_image(path: Location) -> bool:
    return "multiscales" in attributes(path)


def _malformed(path: Location, error: Exception) -> ReadError:
    return ReadError(f"the OME-Zarr metadata of {path} is malformed: {error!r}")


def find_images(path: Location) -> dict[str, Location]:
    """The images of a well, a plate or a bioformats2raw container by path; "" for an image."""
    found = attributes(path)
    try:
        if "plate" in found and "multiscales" not in found:
            wells = [str(well["path"]) for well in found["plate"]["wells"]]
            workers = threads.REQUESTS_A_CALL if path.remote else 1
            by_well = threads.map_all(lambda well: _well_images(path, well), wells, workers)
            names = [name for each in by_well for name in each]
        else:
            names = _images_in(path, found)
    except (KeyError, TypeError) as error:
        raise _malformed(path, error) from error
    if not names:
        raise ValueError(
            f"{path} holds no OME-Zarr image: give an image, a well or a plate, or the path of "
            f"an array inside it. It contains {members(path)[:NAMES_SHOWN]}"
        )
    return {"": path} if "multiscales" in found else {name: path / name for name in names}


def _well_images(plate: Location, well: str) -> list[str]:
    found = attributes(plate / well)
    names = _images_in(plate / well, found)
    if not names and "well" not in found:
        raise ReadError(f"{plate} lists the well {well!r}, but it is not there")
    return [f"{well}/{name}" if name else well for name in names]


def _images_in(path: Location, found: dict[str, Any]) -> list[str]:
    """The images of a group with the attributes `found`: itself, a well's, or numbered ones."""
    if "multiscales" in found:
        return [""]
    if "well" in found:
        return [str(image["path"]) for image in found["well"]["images"]]
    if numbers := sorted(filter(str.isdigit, members(path)), key=int):
        return [name for name in numbers if is_image(path / name)]
    while len(numbers) < _MAX_SERIES and is_image(path / len(numbers)):  # a web server cannot list
        numbers.append(str(len(numbers)))
    return numbers


def multiscale(path: Location) -> Multiscale:
    found = attributes(path)
    if "multiscales" not in found:
        raise ReadError(f"{path} should be an OME-Zarr image, but has no `multiscales` metadata")
    try:
        pyramid = found["multiscales"][0]
        axes = tuple(map(_axis_name, pyramid.get("axes") or _OLDEST_AXES))
        levels = []
        for dataset in pyramid["datasets"]:
            scale = dict(zip(axes, _scale(dataset), strict=False))
            scale |= {a: scale[a] * s for a, s in zip(scale, _scale(pyramid), strict=False)}
            levels.append(Level(str(dataset["path"]), path / dataset["path"], scale))
        channels = (found.get("omero") or {}).get("channels") or ()
        return Multiscale(path, axes, levels, tuple(str(c.get("label", "")) for c in channels))
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise _malformed(path, error) from error


def _axis_name(axis: Any) -> str:
    if isinstance(axis, str):
        return axis.lower()
    return "c" if axis.get("type") == "channel" else axis["name"].lower()


def _scale(metadata: dict[str, Any]) -> list[float]:
    transformations = metadata.get("coordinateTransformations") or ()
    return next((each["scale"] for each in transformations if "scale" in each), [])


def pick_level(image: Multiscale, level: int | str | None) -> Level:
    """An integer is a position in the pyramid, and text is a level's path. None is the finest."""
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
        labels = label_names(image.path)
        hint = f". Pass level={name!r}" if any(each.name == name for each in image.levels) else ""
        raise ValueError(f"{image.path} has no label {name!r}: its labels are {labels}{hint}")
    return multiscale(path)


def same_scale(first: Level, second: Level) -> bool:
    spatial = (first.scale.keys() & second.scale.keys()) - {"t", "c"}
    pairs = [(first.scale[axis], second.scale[axis]) for axis in spatial]
    return bool(pairs) and all(math.isclose(*pair, rel_tol=_SCALE_TOLERANCE) for pair in pairs)

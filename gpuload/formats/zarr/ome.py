"""OME-Zarr metadata, versions 0.1 to 0.6: which images a group holds, and their levels."""

import json
import math
from typing import Any, NamedTuple

from gpuload.errors import ReadError
from gpuload.formats.space import Space
from gpuload.formats.zarr.nodes import members, read_node
from gpuload.runtime import threads
from gpuload.storage.location import NAMES_SHOWN, Location

_MAX_SERIES = 10_000
_SCALE_TOLERANCE = 0.02  # writers round, and derive scales from lengths that do not halve evenly


class Level(NamedTuple):
    name: str
    path: Location
    space: Space  # empty before 0.4


class Multiscale(NamedTuple):
    """An image or a label image, with its pyramid."""

    path: Location
    axes: tuple[str, ...]  # empty before 0.3
    levels: list[Level]
    channel_names: tuple[str, ...]
    is_label: bool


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
    if "bioformats2raw.layout" in found and (series := attributes(path / "OME").get("series")):
        return [str(name) for name in series]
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
        axes = _axes(pyramid)
        levels = [
            Level(str(dataset["path"]), path / dataset["path"], _space(pyramid, dataset, axes))
            for dataset in pyramid["datasets"]
        ]
        channels = (found.get("omero") or {}).get("channels") or ()
        names = tuple(str(channel.get("label", "")) for channel in channels)
        return Multiscale(path, tuple(map(_axis_name, axes)), levels, names, "image-label" in found)
    except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
        raise _malformed(path, error) from error


def _axes(pyramid: dict[str, Any]) -> list[dict[str, Any]]:
    """From 0.6 on, they are those of the coordinate system that the levels lead to."""
    axes = pyramid.get("axes") or []
    if not axes and (systems := pyramid.get("coordinateSystems")):
        output = pyramid["datasets"][0]["coordinateTransformations"][-1].get("output")
        name = output.get("name") if isinstance(output, dict) else output
        axes = next((each for each in systems if each["name"] == name), systems[0])["axes"]
    return [{"name": axis} if isinstance(axis, str) else axis for axis in axes]


def _axis_name(axis: dict[str, Any]) -> str:
    return "c" if axis.get("type") == "channel" else axis["name"].lower()


def _space(pyramid: dict[str, Any], dataset: dict[str, Any], axes: list[dict[str, Any]]) -> Space:
    """A level's own transformations come first, and then those of the whole pyramid."""
    names = list(map(_axis_name, axes))
    scale: dict[str, float] = {}
    translation: dict[str, float] = {}
    further = []
    for step in _steps(dataset) + _steps(pyramid):
        if len(step.get("scale", ())) == len(names) > 0:
            factors = dict(zip(names, map(float, step["scale"]), strict=True))
            scale = {axis: scale.get(axis, 1) * factors[axis] for axis in names}
            translation = {axis: start * factors[axis] for axis, start in translation.items()}
        elif len(step.get("translation", ())) == len(names) > 0:
            moves = zip(names, map(float, step["translation"]), strict=True)
            translation = {axis: translation.get(axis, 0) + move for axis, move in moves}
        elif step.get("type") not in ("identity", "scale"):  # a scale may be of the wrong length
            further.append({k: v for k, v in step.items() if k not in ("input", "output", "name")})
    units = {name: axis["unit"] for name, axis in zip(names, axes, strict=True) if axis.get("unit")}
    return Space(scale, translation, units, json.dumps(further) if further else "")


def _steps(owner: dict[str, Any]) -> list[dict[str, Any]]:
    listed = owner.get("coordinateTransformations") or owner.get("transformations") or ()
    nested = [_steps(step) if step.get("type") == "sequence" else [step] for step in listed]
    return [step for steps in nested for step in steps]


def pyramid(image: Multiscale) -> list[Level]:
    """VisCy lists a mask after the numbered levels, as if it were the coarsest."""
    is_numbered = image.levels[0].name.isdigit()
    return [each for each in image.levels if each.name.isdigit() or not is_numbered]


def pick_level(image: Multiscale, level: int | str | None) -> Level:
    """An integer is a position in the pyramid, and text is a level's path. None is the finest."""
    names = [each.name for each in image.levels]
    if isinstance(level, str) and level in names:
        return image.levels[names.index(level)]
    levels = pyramid(image)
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
        if name in labels:
            raise FileNotFoundError(
                f"{image.path} lists the label {name!r}, but it is not there: it was deleted, or "
                "is unfinished because gl.stitch was killed. Write it again"
            )
        hint = f". Pass level={name!r}" if any(each.name == name for each in image.levels) else ""
        raise ValueError(f"{image.path} has no label {name!r}: its labels are {labels}{hint}")
    return multiscale(path)._replace(is_label=True)


def same_scale(first: Level, second: Level) -> bool:
    ours, theirs = first.space.scale, second.space.in_units_of(first.space).scale
    pairs = [(ours[axis], theirs[axis]) for axis in (ours.keys() & theirs.keys()) - {"t", "c"}]
    return bool(pairs) and all(math.isclose(*pair, rel_tol=_SCALE_TOLERANCE) for pair in pairs)

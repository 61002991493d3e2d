"""Lay one image over another: a label that is translated, or that has length 1 in t or z."""

import math

from gpuload.formats.space import Space
from gpuload.sources.images.image import Image, Overlay

_SCALE_TOLERANCE = 0.02  # writers round, and derive scales from lengths that do not halve evenly
_EXTENT_TOLERANCE = 0.05
_AS_THEY_ARE = "To pair their voxels as they are, give the arrays' own paths, such as 'a.zarr/0'"


def lay_over(image: Image, lead: Image) -> Image:
    """`image` in the coordinates of `lead`. If it needs no moving, this is the image itself."""
    shift = _shift(image, lead)
    if not shift:
        return image
    lengths = image.lengths
    for axis, voxels in shift.items():
        if not -lengths[axis] < voxels < lead.lengths[axis]:
            raise ValueError(
                f"by its translation, {image.array.name} starts at the voxel {shift} of "
                f"{lead.array.name}, so the two do not overlap. {_AS_THEY_ARE}"
            )
    covered = {a: lead.lengths.get(a, n) if n > 1 or a in shift else n for a, n in lengths.items()}
    return image._replace(overlay=Overlay(covered, shift))


def repeat_planes(label: Image, lengths: dict[str, int]) -> Image:
    """In OME-Zarr, a label of length 1 along an axis such as t or z holds all along that axis."""
    own = label.lengths
    axes = tuple(a for a, n in own.items() if n == 1 < lengths[a] and a not in ("y", "x"))
    if not (label.is_label and axes):
        return label
    return label._replace(overlay=(label.overlay or Overlay(own, {}))._replace(repeated=axes))


def covers(image: Image) -> bool:
    """Whether an image that was laid over another has a voxel for each of the other's."""
    if image.overlay is None:
        return True
    stored = dict(zip(image.axes, image.array.shape, strict=True))
    starts = {axis: image.overlay.shift.get(axis, 0) for axis in image.lengths}
    return all(s <= 0 and s + stored[a] >= image.lengths[a] for a, s in starts.items())


def _shift(image: Image, lead: Image) -> dict[str, int]:
    """The voxel of `lead` at which `image` starts, on each axis where that is not 0."""
    if image.space == lead.space or not (image.space.scale and lead.space.scale):
        return {}
    if image.space.further != lead.space.further:
        raise ValueError(
            f"{image.array.name} and {lead.array.name} differ in a transformation that gpuload "
            f"does not apply: {image.space.further or lead.space.further}. {_AS_THEY_ARE}"
        )
    space = image.space.in_units_of(lead.space)
    axes = [a for a in image.lengths if a in lead.lengths and a in space.scale and _step(lead, a)]
    long = [
        axis for axis in axes if axis != "t" and min(image.lengths[axis], lead.lengths[axis]) > 1
    ]
    if not all(
        math.isclose(space.scale[a], _step(lead, a), rel_tol=_SCALE_TOLERANCE) for a in long
    ):
        _check_same_orientation(image, lead)
        _check_same_extent(image, space, lead, long)
        return {}
    if space.translation is None or lead.space.translation is None:
        _check_same_orientation(image, lead)
        return {}
    distances = {a: (_start(space, a) - _start(lead.space, a)) / _step(lead, a) for a in axes}
    # Levels of a pyramid start up to half a voxel apart, depending on their writer.
    shift = {axis: round(voxels) for axis, voxels in distances.items() if abs(voxels) > 0.51}
    same_shape = all(image.lengths[axis] == lead.lengths[axis] for axis in long)
    if shift and same_shape and _is_translation_left_out(image, lead):
        _check_same_orientation(image, lead)
        return {}
    return shift


def _check_same_orientation(image: Image, lead: Image) -> None:
    """A mask that was saved without its image's affine would be turned the wrong way."""
    ours, theirs = (each.array.attrs.get("stored_orientation") for each in (image, lead))
    if (
        ours
        and theirs
        and ours != theirs
        and sorted(image.lengths.values()) == sorted(lead.lengths.values())
    ):
        raise ValueError(
            f"{image.array.name} is stored as {ours} and {lead.array.name} as {theirs}, and their "
            "affines put them in different places: save the one with the other's affine"
        )


def _step(image: Image, axis: str) -> float:
    return image.space.scale.get(axis, 0)


def _start(space: Space, axis: str) -> float:
    return (space.translation or {}).get(axis, 0)


def _is_at_origin(image: Image) -> bool:
    return all(abs(_start(image.space, a)) <= abs(_step(image, a)) * 0.51 for a in image.lengths)


def _is_translation_left_out(image: Image, lead: Image) -> bool:
    """Many programs write a label or a prediction without its image's position on the stage."""
    for bare, placed in ((image, lead), (lead, image)):
        if _is_at_origin(bare) and (bare.is_label or not placed.is_label):
            if bare.space.translation or not bare.is_label:
                raise ValueError(
                    f"{placed.array.name} has a translation, but {bare.array.name} has its shape "
                    f"and lies at the origin: give it the right translation. {_AS_THEY_ARE}"
                )
            return True
    return False


def _check_same_extent(image: Image, space: Space, lead: Image, axes: list[str]) -> None:
    """Images of different scales are paired corner to corner, so they must cover the same."""
    for axis in axes:
        voxel = max(abs(space.scale[axis]), abs(_step(lead, axis)))
        distance = abs(_start(space, axis) - _start(lead.space, axis))
        placed = lead.space.translation is not None and not _is_at_origin(image)
        if placed and distance > voxel:
            raise ValueError(
                f"{image.array.name} has another scale and another translation than "
                f"{lead.array.name}, so it covers another place: choose levels of the same scale. "
                f"{_AS_THEY_ARE}"
            )
        extents = image.lengths[axis] * space.scale[axis], lead.lengths[axis] * _step(lead, axis)
        stated = all(axis in e.space.units and _step(e, axis) % 1 for e in (image, lead))
        if stated and not math.isclose(*extents, rel_tol=_EXTENT_TOLERANCE, abs_tol=2 * voxel):
            raise ValueError(
                f"by their scales, {image.array.name} and {lead.array.name} have different "
                f"extents along {axis!r}: resample one. {_AS_THEY_ARE}"
            )

"""Where one image's voxels lie in another, by each one's map from its voxels to the world."""

import math
from typing import NamedTuple

from gpuload.formats.space import level_factor
from gpuload.sources.images.image import Image, Line

AS_THEY_ARE = "To pair OME-Zarr voxels as they are, give the arrays' own paths, such as 'a.zarr/0'"
HALF_VOXEL = 0.51  # writers differ by this much in where they start a pyramid's levels
_EXTENT_TOLERANCE = 0.05


class Relation(NamedTuple):
    """`lines` lead from the first field's voxels to those of `image`, which has its axis names."""

    image: Image
    lines: dict[str, Line]
    is_placed: bool  # by both maps. Otherwise the two are taken to cover the same place


def relate(image: Image, lead: Image) -> Relation:
    if image.space.further != lead.space.further and image.space.scale and lead.space.scale:
        raise ValueError(
            f"{image.array.name} and {lead.array.name} differ in a transformation that gpuload "
            f"does not apply: {image.space.further or lead.space.further}. {AS_THEY_ARE}"
        )
    if _is_placed(image, lead):
        return Relation(image, _by_maps(image, lead), True)
    return _by_corners(image, lead)


def _is_placed(image: Image, lead: Image) -> bool:
    """Many programs write a label or a prediction with no position, or with voxels of 1."""
    pair = image, lead
    if any(each.space.translation is None or not each.space.scale for each in pair):
        return False
    if _is_blank(image) and _is_blank(lead):
        return False
    for bare, other in (pair, pair[::-1]):
        if not bare.space.translation and (bare.is_label or _is_at_origin(other)):
            return False
    if sorted(_long_axes(image).values()) != sorted(_long_axes(lead).values()):
        return True
    same_order = image.space.stored == lead.space.stored
    if same_order and _has_other_scale(image, lead) and not _states_size(image):
        return False
    may_be_bare = [image, lead] if lead.is_label or not lead.space.translation else [image]
    for bare in may_be_bare:
        other = lead if bare is image else image
        is_likelier = bare.is_label or not other.is_label
        if is_likelier and _is_at_origin(bare) and not _is_at_origin(other):
            raise ValueError(
                f"{bare.array.name} has the shape of {other.array.name}, but lies at the origin: "
                f"save it with the other's affine or translation. {AS_THEY_ARE}"
            )
    return True


def _long_axes(image: Image) -> dict[str, int]:
    return {axis: n for axis, n in image.lengths.items() if n > 1 and axis != "t"}


def _is_at_origin(image: Image) -> bool:
    starts, scale = image.space.translation or {}, image.space.scale
    return all(abs(starts.get(a, 0)) <= abs(scale.get(a, 1)) * HALF_VOXEL for a in image.lengths)


def _is_blank(image: Image) -> bool:
    """Whether its map is the identity, which writers put where they know none."""
    return _is_at_origin(image) and all(image.space.scale.get(a, 1) == 1 for a in _long_axes(image))


def _states_size(image: Image) -> bool:
    """An OME-Zarr label's shape counts before its scale, which writers often leave at a default."""
    return bool(image.spacing) and not image.is_label and not _is_blank(image)


def _has_other_scale(image: Image, lead: Image) -> bool:
    ours, theirs = image.space.in_units_of(lead.space).scale, lead.space.scale
    sizes = [(abs(ours.get(a, 1)), abs(theirs.get(a, 1))) for a in _long_axes(image)]
    return not all(math.isclose(*pair, rel_tol=1e-3) for pair in sizes)


def _by_maps(image: Image, lead: Image) -> dict[str, Line]:
    space = image.space.in_units_of(lead.space)
    shared = [a for a in image.lengths if a in lead.lengths and lead.space.scale.get(a)]
    # The sizes of a timepoint and of a lone plane say nothing, so they are taken as equal.
    unsized = set(shared) - (_long_axes(image).keys() & _long_axes(lead).keys())
    scale = {a: (a not in unsized and space.scale.get(a)) or lead.space.scale[a] for a in shared}
    lengths = {axis: image.lengths[axis] for axis in shared}
    space = space._replace(scale=scale)
    if not (space.directions and lead.space.directions):
        # OME-Zarr cannot say that it is oblique. With a scan's corner, it has that scan's axes too.
        alike = space._replace(directions=lead.space.directions)
        starts, _, _ = alike.locate(lead.space, lengths)
        space = alike if all(abs(start) <= HALF_VOXEL for start in starts) else space
    starts, ratios, error = space.locate(lead.space, lengths)
    if error > HALF_VOXEL:
        raise ValueError(
            f"{image.array.name} is rotated against {lead.array.name}, by up to {error:.1f} "
            "voxels, as their affines say: resample one to the other's orientation first"
        )
    lines = dict(zip(shared, map(Line, starts, ratios), strict=True))
    unmoved = {axis for axis in unsized if abs(lines[axis].start) <= HALF_VOXEL}
    return {axis: line for axis, line in lines.items() if axis not in unmoved}


def _by_corners(image: Image, lead: Image) -> Relation:
    """The two files are taken to count their voxels alike, whichever of them gpuload has turned."""
    turned = {stored: (axis, flipped) for axis, (stored, flipped) in lead.space.stored.items()}
    names, flips = {}, {}
    for axis in image.lengths:
        stored, own_flip = image.space.stored.get(axis, (axis, False))
        names[axis], lead_flip = turned.get(stored, (stored, False))
        flips[names[axis]] = own_flip, lead_flip
    axes = tuple(names.get(axis, axis) for axis in image.axes)
    image = image._replace(axes=axes, space=image.space.renamed(names))

    lines = {}
    for axis in _long_axes(image).keys() & lead.lengths.keys():
        length, lead_length = image.lengths[axis], lead.lengths[axis]
        stated = image.spacing.get(axis, 0) / lead.spacing.get(axis, math.inf)
        ratio = 1 / level_factor(lead_length, length, stated) if length != lead_length else 1
        own_flip, lead_flip = flips[axis]
        line = Line(lead_length * ratio, -ratio) if lead_flip else Line(0, ratio)
        lines[axis] = Line(length - line.start, -line.ratio) if own_flip else line
    return Relation(image, lines, False)


def check_same_extent(image: Image, lead: Image, axis: str) -> None:
    """For two images that nothing places. Lengths or voxel sizes must show that they match."""
    length, lead_length = image.lengths[axis], lead.lengths[axis]
    ratio = lead.spacing.get(axis, 0) / image.spacing.get(axis, math.inf)
    if length == lead_length and not (ratio and _states_size(image) and _states_size(lead)):
        return
    if not math.isclose(length, lead_length * ratio, rel_tol=_EXTENT_TOLERANCE, abs_tol=1):
        raise ValueError(
            f"the fields differ in size along {axis!r}: {lead.array.name} is {lead.lengths} at "
            f"{lead.spacing or 'an unknown number of'} µm, but {image.array.name} is "
            f"{image.lengths} at {image.spacing or 'an unknown number of'} µm. They do not both "
            "have a position, so they must cover the same extent: check level=, or give the "
            "voxel sizes in gl.images(spacing=)"
        )

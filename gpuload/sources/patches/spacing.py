"""For `gl.patches(spacing=)`: the level to read of each field, and how it is resampled."""

import math
from collections.abc import Mapping, Sequence

from gpuload.formats.space import level_factor
from gpuload.sources.images.image import Image, Scaling

_LEVEL_TOLERANCE = 1.02  # a level that is this much too coarse is still used
_EXTENT_TOLERANCE = 0.05


def target_grid(lead: Image, spacing: Mapping[str, float]) -> Scaling:
    """The first field's lengths at `spacing`, and its finest voxels for each of those."""
    if unknown := [axis for axis in spacing if axis not in lead.spacing]:
        raise ValueError(
            f"the voxel size of {lead.array.name} along {unknown[0]!r} is unknown, so it cannot be "
            f"read at a spacing: give it, as in gl.images(..., spacing={{{unknown[0]!r}: 0.5}})"
        )
    ratios = {axis: wanted / lead.spacing[axis] for axis, wanted in spacing.items()}
    lengths = {a: max(round(n / ratios.get(a, 1)), 1) for a, n in lead.lengths.items()}
    return Scaling(lengths, ratios)


def at_best_level(image: Image, coarser: Sequence[Image], lead: Image, grid: Scaling) -> Image:
    """The coarsest level that is fine enough, resampled to the grid."""
    ratios = {a: ratio * _finer_than(image, lead, a) for a, ratio in grid.ratios.items()}
    lengths = image.lengths | {axis: grid.lengths[axis] for axis in ratios}
    best, factors = image, dict.fromkeys(image.lengths, 1.0)
    for level in coarser if image.overlay is None else ():
        own = {axis: _factor(image, level, axis) for axis in image.lengths}
        limits = {a: max(ratios[a], 1) * _LEVEL_TOLERANCE if a in ratios else 1 for a in own}
        fine_enough = all(own[axis] <= limits[axis] for axis in own)
        if fine_enough and math.prod(own.values()) > math.prod(factors.values()):
            best, factors = level, own
    ratios = {axis: _snapped(ratio / factors.get(axis, 1)) for axis, ratio in ratios.items()}
    return best._replace(scaling=Scaling(lengths, ratios))


def _snapped(ratio: float) -> float:
    return 1.0 if abs(ratio - 1) < 1e-6 else ratio


def _factor(finest: Image, level: Image, axis: str) -> float:
    if level.lengths[axis] == finest.lengths[axis]:
        return 1
    sizes = (
        level.array.space.scale or level.space.scale,
        finest.array.space.scale or finest.space.scale,
    )
    stated = sizes[0].get(axis, 0) / (sizes[1].get(axis) or math.inf)
    return level_factor(finest.lengths[axis], level.lengths[axis], stated)


def _finer_than(image: Image, lead: Image, axis: str) -> float:
    """How many of a field's voxels make one of the first field's. They cover the same extent."""
    if image.overlay is not None and axis in image.overlay.repeated:
        return 1
    ours, theirs = image.lengths.get(axis, 0), lead.lengths[axis]
    if ours == theirs:
        return 1
    ratio = lead.spacing[axis] / image.spacing.get(axis, math.inf)
    if not ratio or not math.isclose(ours, theirs * ratio, rel_tol=_EXTENT_TOLERANCE, abs_tol=1):
        raise ValueError(
            f"the fields differ in size along {axis!r}: {lead.array.name} is {lead.lengths} at "
            f"{lead.spacing} µm, but {image.array.name} is {image.lengths} at "
            f"{image.spacing or 'an unknown number of'} µm. They must cover the same extent"
        )
    return 1 / level_factor(theirs, ours, 1 / ratio)

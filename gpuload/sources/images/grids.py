"""Give each field the grid of voxels that it is delivered on, and the level to read for it."""

import math
from collections.abc import Mapping, Sequence

from gpuload.formats.space import level_factor
from gpuload.sources.images import maps
from gpuload.sources.images.image import Grid, Image, Line

_LEVEL_TOLERANCE = 0.02  # a voxel size that is this close to the wanted one serves as it is
_ROUNDING = 0.02  # of a voxel, across a whole image


def ratios_at(
    lead: Image, coarser: Sequence[Image], spacing: Mapping[str, float]
) -> dict[str, float]:
    """How many of the first field's finest voxels make one at `spacing`, along each axis of it."""
    if unknown := [axis for axis in spacing if axis not in lead.spacing]:
        raise ValueError(
            f"the voxel size of {lead.array.name} along {unknown[0]!r} is unknown, so it cannot be "
            f"read at a spacing: give it, as in gl.images(..., spacing={{{unknown[0]!r}: 0.5}})"
        )
    wanted = {axis: size / lead.spacing[axis] for axis, size in spacing.items()}
    _, factors = _best_level(lead, coarser, wanted)
    whole = max(round(min(wanted[axis] / factors[axis] for axis in wanted)), 1)
    stored = {axis: factors[axis] * whole for axis in wanted}
    is_close = all(abs(stored[axis] / wanted[axis] - 1) <= _LEVEL_TOLERANCE for axis in wanted)
    return stored if is_close else wanted


def on_grid(
    image: Image, lead: Image, ratios: Mapping[str, float], coarser: Sequence[Image] = ()
) -> Image:
    """`image` on the grid of `lead`, with voxels `ratios` times as large. It may be unchanged."""
    if not ratios and (image.space, image.lengths) == (lead.space, lead.lengths):
        return image
    image, lines, is_placed = maps.relate(image, lead)
    lengths, spans = dict(image.lengths), {}
    for axis, line in lines.items():
        if axis not in ratios:
            line = lines[axis] = _whole_voxels(image, lead, axis, line, is_placed)
        if not is_placed:
            maps.check_same_extent(image, lead, axis)
        elif span := _span(image, lead, axis, line):
            spans[axis] = tuple(math.ceil(end / ratios.get(axis, 1) - 0.5) for end in span)
        lengths[axis] = lead.lengths[axis]

    for axis in [axis for axis in ratios if lengths.get(axis) == lead.lengths[axis]]:
        start, ratio = lines.get(axis, (0, 1))
        lines[axis] = Line(start, ratio * ratios[axis])
        lengths[axis] = max(round(lengths[axis] / ratios[axis]), 1)
    level, factors = _best_level(image, coarser, {a: abs(e.ratio) for a, e in lines.items()})
    lines = {a: _without_rounding(line, factors[a], lengths[a]) for a, line in lines.items()}
    lines = {axis: line for axis, line in lines.items() if line != (0, 1)}
    if not lines and lengths == image.lengths and level is image:
        return image
    return image._replace(array=level.array, grid=Grid(lengths, lines, spans))


def at_own_size(image: Image, lead: Image) -> Image:
    """`image` with its own voxels, cut or extended to the place that `lead` covers."""
    image, lines, is_placed = maps.relate(image, lead)
    lengths = dict(image.lengths)
    for axis, line in lines.items():
        if is_placed and not (line.ratio > 0 and _is_same_place(image, lead, axis, line)):
            lengths[axis] = max(round(lead.lengths[axis] * abs(line.ratio)), 1)
            lines[axis] = line.in_whole_voxels()
        else:
            lines[axis] = Line(0, 1) if line.ratio > 0 else Line(lengths[axis], -1)
    if lengths == image.lengths and all(line == (0, 1) for line in lines.values()):
        return image
    return image._replace(grid=Grid(lengths, lines, {}))


def repeat_planes(label: Image, lengths: dict[str, int]) -> Image:
    """In OME-Zarr, a label of length 1 along an axis such as t or z holds all along that axis."""
    own = label.lengths
    axes = tuple(a for a, n in own.items() if n == 1 < lengths[a] and a not in ("y", "x"))
    if not (label.is_label and axes):
        return label
    return label._replace(grid=(label.grid or Grid(own, {}, {}))._replace(repeated=axes))


def covers(image: Image) -> bool:
    """Whether it reaches the ends of its grid, or misses them by less than one of its voxels."""
    if (grid := image.grid) is None:
        return True
    for axis, (low, high) in grid.spans.items():
        missing = max(low, grid.lengths[axis] - high)
        if missing * abs(grid.line(axis).ratio) > 1 - _ROUNDING:
            return False
    return True


def _whole_voxels(image: Image, lead: Image, axis: str, line: Line, is_placed: bool) -> Line:
    """Without a spacing, each voxel of the first field takes the nearest one."""
    length, lead_length = image.lengths[axis], lead.lengths[axis]
    drift = abs(abs(line.ratio) - 1) * min(length, lead_length)
    if drift > 1 or not (is_placed or length == lead_length):
        raise ValueError(
            f"the fields differ in size or in voxel size along {axis!r}: {lead.array.name} is "
            f"{lead.lengths} with the scale {dict(lead.space.scale)}, but {image.array.name} is "
            f"{image.lengths} with {dict(image.space.scale)}. Pass spacing=, with {axis!r} in "
            f"size, to resample them, or choose equal levels with level=. {maps.AS_THEY_ARE}"
        )
    return Line(0, 1) if abs(line.start) <= maps.HALF_VOXEL else line.in_whole_voxels()


def _span(image: Image, lead: Image, axis: str, line: Line) -> tuple[float, float] | None:
    """Where `image` starts and ends, in the voxels of `lead`. None if they share both ends."""
    low, high = sorted((edge - line.start) / line.ratio for edge in (0, image.lengths[axis]))
    if high <= 0 or low >= lead.lengths[axis]:
        raise ValueError(
            f"by its translation, {image.array.name} lies from the voxel {low:.0f} to {high:.0f} "
            f"of {lead.array.name} along {axis!r}, so the two do not overlap. {maps.AS_THEY_ARE}"
        )
    same_ends = max(abs(low), abs(high - lead.lengths[axis])) <= maps.HALF_VOXEL
    return None if same_ends else (low, high)


def _is_same_place(image: Image, lead: Image, axis: str, line: Line) -> bool:
    """To within a voxel of `image`, as the levels of a pyramid are."""
    end = line.start + lead.lengths[axis] * line.ratio
    return abs(line.start) <= maps.HALF_VOXEL and abs(end - image.lengths[axis]) < 1


def _best_level(
    finest: Image, coarser: Sequence[Image], ratios: Mapping[str, float]
) -> tuple[Image, dict[str, float]]:
    """The coarsest level that is fine enough, and the finest voxels in each of its own."""
    best, factors = finest, dict.fromkeys(finest.lengths, 1.0)
    for level in coarser:
        own = dict(zip(finest.lengths, _factors(finest, level), strict=True))
        limits = {axis: max(ratios.get(axis, 1), 1) * (1 + _LEVEL_TOLERANCE) for axis in own}
        fine_enough = all(own[axis] <= limits[axis] for axis in own)
        if fine_enough and math.prod(own.values()) > math.prod(factors.values()):
            best, factors = level, own
    return best, factors


def _factors(finest: Image, level: Image) -> list[float]:
    """For each axis. All levels share the outer corner, whatever their translations say."""
    ours, theirs = [each.array.space.scale or each.space.scale for each in (level, finest)]
    lengths = zip(level.lengths.items(), finest.lengths.values(), strict=True)
    return [
        1 if n == full else level_factor(full, n, ours.get(a, 0) / (theirs.get(a) or math.inf))
        for (a, n), full in lengths
    ]


def _without_rounding(line: Line, factor: float, length: int) -> Line:
    """In a level's voxels. A line that only the files' rounding keeps off them is put on them."""
    line = Line(line.start / factor, line.ratio / factor)
    whole = line.in_whole_voxels()
    error = abs(line.start - whole.start) + abs(line.ratio - whole.ratio) * length
    return whole if error <= _ROUNDING else line

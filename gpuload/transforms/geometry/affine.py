"""Rotation, scaling, shear and translation. Axes are in array order, and angles in degrees."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gpuload.common.padding import WarpPadMode
from gpuload.transforms.functional import warps
from gpuload.transforms.functional.warps import ANGLES, ORDER
from gpuload.transforms.running.factory import Spec, factory
from gpuload.transforms.steps import options
from gpuload.transforms.steps.options import Interval, Names, Ranges
from gpuload.transforms.steps.step import Draws, Shape, axis_name
from gpuload.transforms.warping.geometric import Coords, Geometric, Shrinking, Values


class _Operation(NamedTuple):
    """A `warps.Operation` whose value is still to be drawn."""

    option: str
    parameter: str  # the range that it draws from, such as "scale" or "scale_z"
    axes: tuple[int, ...]  # two for an angle, and else one

    def draw(self, draws: Draws, shape: Shape) -> Tensor:
        if self.parameter != "translate":
            return draws.draw(self.parameter)
        (axis,) = self.axes  # there is one range, but each axis has its own draw
        shifts = draws.draw_unrecorded("translate", (3,))
        return draws.record(f"translate_{axis_name(axis, shape)}", shifts[:, axis])


@dataclass(frozen=True)
class _Affine(Geometric):
    shrink_bound: float | None  # None for no anti-aliasing

    def _operations(self, shape: Sequence[float]) -> list[_Operation]:
        ndim = len(shape)
        found = []
        for option in ORDER:
            if option in ANGLES and option in self.layout:  # one range, for the last two axes
                found.append(_Operation(option, option, (ndim - 2, ndim - 1)))
                continue
            for axis, parameter in self.axis_ranges(option, shape).items():
                axes = warps.plane_about(axis) if option in ANGLES else (axis,)
                found.append(_Operation(option, parameter, axes))
        return found

    def move(self, coords: Coords, shape: Shape, draws: Draws, forward: bool) -> Coords:
        operations = [
            warps.Operation(each.option, each.axes, each.draw(draws, shape))
            for each in self._operations(shape)
        ]
        spacing = [draws.fixed(f"spacing_{letter}") for letter in "zyx"[-len(shape) :]]
        return warps.move(coords, shape, operations, spacing, forward)

    def mixed_axes(self, shape: Shape) -> Sequence[int]:
        planes = [each.axes for each in self._operations(shape) if each.option in ANGLES]
        return sorted({axis for plane in planes for axis in plane})

    def shrinking(self, shape: Shape, draws: Draws) -> dict[int, Shrinking]:
        return {
            axis: Shrinking(1 / draws.draw(parameter), self.shrink_bound)
            for axis, parameter in self.axis_ranges("scale", shape).items()
            if self.shrink_bound is not None
        }

    def reach(self, half: list[float], values: Values) -> list[float]:
        spacing = np.array([values[f"spacing_{letter}"][0] for letter in "zyx"[-len(half) :]])
        extent = np.array(half) * spacing
        for option, parameter, axes in reversed(self._operations(half)):
            low, high = values[parameter]
            first, second = axes[0], axes[-1]
            if option == "degrees":
                extent[[first, second]] = _rotated_extent(extent[first], extent[second], low, high)
            elif option == "shear":
                extent[second] += math.tan(math.radians(max(-low, high))) * extent[first]
            elif option == "scale":
                extent[first] /= low
            else:
                extent[first] += max(-low, high) * spacing[first]
        return (extent / spacing).tolist()


def _rotated_extent(height: float, width: float, low: float, high: float) -> tuple[float, float]:
    """The largest height and width of a rectangle that is rotated by `low` to `high` degrees."""
    # Each peaks at an end of the range, or where a diagonal meets an axis.
    diagonal = math.degrees(math.atan2(width, height))
    right_angles = np.arange(low // 90 - 1, high // 90 + 2) * 90
    peaks = np.add.outer([diagonal, -diagonal], right_angles)
    angles = np.radians(peaks.ravel().clip(low, high))
    cos, sin = np.abs(np.cos(angles)), np.abs(np.sin(angles))
    return (cos * height + sin * width).max(), (sin * height + cos * width).max()


def _ranges(option: str, value: Ranges | None) -> dict[str, Interval]:
    if value is None:
        return {}
    is_scale = option == "scale"
    ranges = options.intervals(option, value, symmetric=not is_scale, positive=is_scale)
    if option in ANGLES and option not in ranges and len(ranges) != 3:
        raise ValueError(f"{option}={value!r} must be one range, or three: about Z, Y and X")
    if option == "shear" and any(max(-low, high) >= 90 for low, high in ranges.values()):
        raise ValueError(f"shear={value!r} must be under 90 degrees")
    return ranges


def _shrink_bound(scales: dict[str, Interval]) -> float:
    """A power of two, so that most edits of the range share a graph."""
    smallest = min(low for low, _ in scales.values())
    return 2.0 ** max(math.ceil(-math.log2(smallest)), 1)


@factory
def random_affine(
    degrees: Ranges | None = None,
    scale: Ranges | None = None,
    shear: Ranges | None = None,
    translate: Ranges | None = None,
    *,
    spacing: Sequence[float] | None = None,
    antialias: bool = False,
    padding: WarpPadMode = "constant",
    fill: float = 0.0,
    mask_fill: float = 0,
    p: float = 1.0,
    on: Names = None,
) -> Spec:
    """Scale, shear, rotate and translate, in that order, about the centre.

    Axes that no option names are not interpolated, so leaving Z out halves the work of a 3D warp.

    Args:
        degrees: A range, or one number for ± that, in the plane of the last two axes, with the sign
            of `scipy.ndimage.rotate`. A list of three rotates about Z, then Y, then X.
        scale: One range, drawn once for all axes, or a list of ranges for the last axes. Above 1
            enlarges.
        shear: In degrees, given like `degrees`. X slides in proportion to Y; in a list of three,
            also X to Z, and Y to Z.
        translate: In voxels. A range, or one number for ± that, drawn for each axis; or a list.
        spacing: The voxel size along each axis, so that angles are true in anisotropic stacks.
        antialias: Smooth images first, as far as `scale` shrinks them.
        padding: "constant", "border" or "reflection".
        fill, mask_fill: The constant, for images and for masks.
    """
    scales = _ranges("scale", scale)
    bound = _shrink_bound(scales) if antialias and scales else None
    return _Affine(bound, padding=options.padding(padding, mask_fill)), {
        **options.spacing(spacing),
        **scales,
        **_ranges("shear", shear),
        **_ranges("degrees", degrees),
        **_ranges("translate", translate),
        "fill": options.real("fill", fill),
    }


@factory
def random_zoom(
    scale: Ranges = (0.8, 1.25),
    *,
    antialias: bool = True,
    padding: WarpPadMode = "constant",
    fill: float = 0.0,
    mask_fill: float = 0,
    p: float = 1.0,
    on: Names = None,
) -> Spec:
    """`random_affine` with only `scale`, and anti-aliased. The shape stays."""
    scales = _ranges("scale", scale)
    bound = _shrink_bound(scales) if antialias and scales else None
    step = _Affine(bound, padding=options.padding(padding, mask_fill))
    return step, {**options.spacing(None), **scales, "fill": options.real("fill", fill)}

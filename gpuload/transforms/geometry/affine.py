"""Rotation, scaling, shear and translation. Axes are in array order, and angles in degrees."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpuload.common.inductor import materialize
from gpuload.transforms import functional as F
from gpuload.transforms.engine import options
from gpuload.transforms.engine.entries import Batch
from gpuload.transforms.engine.options import Names, Ranges
from gpuload.transforms.engine.step import Draws, Shape, axis_name, last_axes
from gpuload.transforms.engine.transform import Transform, single
from gpuload.transforms.engine.warp import Coords, Geometric, Shrinking
from gpuload.transforms.functional.tensors import spread

# The plane about each axis, counted from the end, so that the first is the same in 2D and 3D.
_PLANES = {"z": (-2, -1), "y": (-3, -1), "x": (-3, -2)}
Part = tuple[str, int, int | None]  # an option, its first number, and the length of its list


@dataclass(frozen=True)
class _Affine(Geometric):
    """Numbers: p, the spacing along Z, Y and X, the parts' ranges, and the fill."""

    optional = True
    parts: tuple[Part, ...]  # in the order in which they act
    most_shrinking: float | None  # None for no anti-aliasing

    def _operations(
        self, shape: Sequence[float]
    ) -> list[tuple[str, str, int, tuple[int, ...], int]]:
        """Each as (option, draw's name, range's number, axes, which of several draws)."""
        found: list[tuple[str, str, int, tuple[int, ...], int]] = []
        for option, at, count in self.parts:
            axes = last_axes(self.name, option, count or len(shape), shape)
            if option in ("degrees", "shear"):
                for i, about in enumerate("z" if count is None else "zyx"):
                    plane = tuple([axis % len(shape) for axis in _PLANES[about]])
                    found.append(
                        (
                            option,
                            option if count is None else f"{option}_{about}",
                            at + 2 * i,
                            plane,
                            -1,
                        )
                    )
                continue
            for i, axis in enumerate(axes):
                shared = option == "scale" and count is None
                name = option if shared else f"{option}_{axis_name(axis, shape)}"
                which = i if count is None and not shared else -1
                found.append((option, name, at if count is None else at + 2 * i, (axis,), which))
        return found

    def _draw(self, draws: Draws, name: str, at: int, which: int) -> Tensor:
        return (
            draws.between(name, at)
            if which < 0
            else draws.note(name, draws.between(name, at, (3,))[:, which])
        )

    def move(
        self, coords: Coords, shape: Shape, draws: Draws, batch: Batch, forward: bool
    ) -> Coords:
        operations, sign = self._operations(shape), 1 if forward else -1
        moving = sorted({axis for operation in operations for axis in operation[3]})
        spacing = [draws.number(4 - len(shape) + axis) for axis in range(len(shape))]
        at = list(coords)
        for axis in moving:
            at[axis] = (coords[axis].float() - (shape[axis] - 1) / 2) * spacing[axis]
        for option, name, number, axes, which in operations[::sign]:
            value, plane = self._draw(draws, name, number, which), (axes[0], axes[-1])
            if option == "degrees":
                angle = value * (sign * math.pi / 180)
                at = F.rotate(
                    at, plane, materialize(torch.cos(angle)), materialize(torch.sin(angle))
                )
            elif option == "shear":
                at = F.shear(at, plane, materialize(torch.tan(value * (sign * math.pi / 180))))
            elif option == "scale":
                at[axes[0]] = at[axes[0]] * spread(value if forward else 1 / value, len(shape) + 1)
            else:
                at[axes[0]] = at[axes[0]] + spread(sign * value * spacing[axes[0]], len(shape) + 1)
        for axis in moving:
            at[axis] = at[axis] / spacing[axis] + (shape[axis] - 1) / 2
        return at

    def mixed_axes(self, shape: Shape) -> Sequence[int]:
        return sorted(
            {axis for *_, axes, _ in self._operations(shape) if len(axes) == 2 for axis in axes}
        )

    def shrinking(self, shape: Shape, draws: Draws) -> dict[int, Shrinking]:
        return {
            axes[0]: Shrinking(1 / self._draw(draws, name, at, which), self.most_shrinking)
            for option, name, at, axes, which in self._operations(shape)
            if option == "scale" and self.most_shrinking is not None
        }

    def reach(self, half: list[float], numbers: list[float]) -> list[float]:
        spacing = np.array(numbers[4 - len(half) : 4])
        box = np.array(half) * spacing
        for option, _, at, axes, _ in reversed(self._operations(half)):
            low, high = numbers[at : at + 2]
            first, second = axes[0], axes[-1]
            if option == "degrees":
                # The extent peaks at an end of the range, or where a diagonal meets an axis.
                diagonal = math.degrees(math.atan2(box[second], box[first]))
                peaks = np.add.outer(
                    [diagonal, -diagonal], np.arange(low // 90 - 1, high // 90 + 2) * 90
                )
                angles = np.radians(peaks.ravel().clip(low, high))
                cos, sin = np.abs(np.cos(angles)), np.abs(np.sin(angles))
                box[[first, second]] = (
                    (cos * box[first] + sin * box[second]).max(),
                    (sin * box[first] + cos * box[second]).max(),
                )
            elif option == "shear":
                box[second] += math.tan(math.radians(max(-low, high))) * box[first]
            elif option == "scale":
                box[first] /= low
            else:
                box[first] += max(-low, high) * spacing[first]
        return (box / spacing).tolist()


def random_affine(
    degrees: Ranges | None = None,
    scale: Ranges | None = None,
    shear: Ranges | None = None,
    translate: Ranges | None = None,
    *,
    spacing: Sequence[float] | None = None,
    antialias: bool = False,
    padding: str = "constant",
    fill: float = 0.0,
    mask_fill: float = 0,
    p: float = 1.0,
    on: Names = None,
) -> Transform:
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
    text = options.describe(random_affine, locals())
    numbers, parts, most = [options.probability(p), *options.spacing(spacing)], [], None
    for option, value in {
        "scale": scale,
        "shear": shear,
        "degrees": degrees,
        "translate": translate,
    }.items():
        if value is None:
            continue
        count, ends = options.intervals(
            option, value, symmetric=option != "scale", positive=option == "scale"
        )
        if option in ("degrees", "shear") and count not in (None, 3):
            raise ValueError(f"{option}={value!r} must be one range, or three: about Z, Y and X")
        if option == "shear" and max(map(abs, ends)) >= 90:
            raise ValueError(f"shear={value!r} must be under 90 degrees")
        if option == "scale" and antialias:
            most = 2.0 ** max(math.ceil(-math.log2(min(ends))), 1)  # in steps, to share graphs
        parts.append((option, len(numbers), count))
        numbers += ends
    step = _Affine(
        "random_affine",
        options.names("on", on),
        options.padding(padding, mask_fill),
        tuple(parts),
        most,
    )
    return single(step, [*numbers, options.fill(fill)], text)


def random_zoom(
    scale: Ranges = (0.8, 1.25),
    *,
    antialias: bool = True,
    padding: str = "constant",
    fill: float = 0.0,
    mask_fill: float = 0,
    p: float = 1.0,
    on: Names = None,
) -> Transform:
    """`random_affine` with only `scale`, and anti-aliased. The shape stays."""
    given = dict(locals())
    affine = random_affine(**given)
    step = dataclasses.replace(affine.stages[0].step, name="random_zoom")
    return single(step, affine.numbers.tolist(), options.describe(random_zoom, given))

"""Elastic deformation.

The displacement is a sum of random plane waves, which looks like smoothed noise. Being a formula,
it can be evaluated wherever the neighbouring steps put a voxel, with no grid to interpolate.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from gpuload.common.inductor import materialize
from gpuload.common.padding import WarpPadMode
from gpuload.transforms import functional as F
from gpuload.transforms.functional.tensors import append_axes
from gpuload.transforms.running.factory import Spec, factory
from gpuload.transforms.steps import options
from gpuload.transforms.steps.options import Names, Range
from gpuload.transforms.steps.step import Draws, Shape, axis_name
from gpuload.transforms.warping.geometric import Coords, Geometric, Values

_WAVES = 8
_ITERATIONS = 10


@dataclass(frozen=True)
class _Elastic(Geometric):
    axes: tuple[int, ...] | None

    def move(self, coords: Coords, shape: Shape, draws: Draws, forward: bool) -> Coords:
        axes = self.spatial_axes(self.axes, shape)
        spacing = [draws.fixed(f"spacing_{axis_name(axis, shape)}") for axis in axes]
        magnitude = append_axes(draws.draw("magnitude"), len(shape) + 1)
        # Each axis is displaced by waves of its own, which run in random directions.
        direction = materialize(draws.normal((len(axes), _WAVES, len(axes))))
        wavelength = append_axes(draws.draw("wavelength"), 4)
        length = (wavelength * direction.square().sum(-1, keepdim=True).sqrt()).clamp(min=1e-20)
        vectors = materialize(2 * math.pi * direction / length * torch.stack(spacing))
        phases = materialize(2 * math.pi * draws.uniform((len(axes), _WAVES), stream=1))

        def displace(by_field_at: Coords, sign: int) -> Coords:
            result = list(coords)
            at = [by_field_at[axis].float() for axis in axes]
            for i, axis in enumerate(axes):
                shift = magnitude / spacing[i] * F.waves(at, vectors[:, i], phases[:, i])
                result[axis] = materialize(coords[axis] + sign * shift)
            return result

        if not forward:
            return displace(coords, 1)
        moved = coords  # solve moved + displacement(moved) = coords
        for _ in range(_ITERATIONS):
            moved = displace(moved, -1)
        return moved

    def bends(self) -> bool:
        return True

    def reach(self, half: list[float], values: Values) -> list[float]:
        farthest = max(values["magnitude"]) * math.sqrt(2 * _WAVES)  # where all waves peak
        result = list(half)
        for axis in self.spatial_axes(self.axes, half):
            result[axis] += farthest / values[f"spacing_{axis_name(axis, half)}"][0]
        return result


@factory
def random_elastic(
    magnitude: Range = (0.0, 2.0),
    wavelength: Range = 64.0,
    *,
    axes: Sequence[int] | None = None,
    spacing: Sequence[float] | None = None,
    padding: WarpPadMode = "constant",
    fill: float = 0.0,
    mask_fill: float = 0,
    p: float = 1.0,
    on: Names = None,
) -> Spec:
    """Displace voxels by a smooth random field.

    Points and `T.invert` solve for the opposite map by iteration. That is good to a hundredth of a
    voxel while `magnitude` is under a thirtieth of `wavelength`; near a tenth, the image folds.

    Args:
        magnitude: The root mean square displacement along each axis, in voxels.
        wavelength: The distance over which the field repeats itself roughly, in voxels.
        axes: The axes that take part. `(-2, -1)` bends every slice alike, and is much cheaper.
        spacing: The voxel size along each axis. `magnitude` and `wavelength` are then in its unit.
        padding, fill, mask_fill: As in `random_affine`.
    """
    chosen = options.optional_integers("axes", axes)
    return _Elastic(chosen, padding=options.padding(padding, mask_fill)), {
        "magnitude": options.interval("magnitude", magnitude, least=0),
        "wavelength": options.interval("wavelength", wavelength, positive=True),
        **options.spacing(spacing),
        "fill": options.real("fill", fill),
    }

"""Elastic deformation.

The displacement is a sum of random plane waves, which looks like smoothed noise. Being a formula,
it can be evaluated wherever the neighbouring steps put a voxel, with no grid to interpolate.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from gpuload.common.inductor import materialize
from gpuload.transforms import functional as F
from gpuload.transforms.engine import options
from gpuload.transforms.engine.entries import Batch
from gpuload.transforms.engine.options import Names, Range
from gpuload.transforms.engine.step import Draws, Shape, distinct_axes
from gpuload.transforms.engine.transform import Transform, single
from gpuload.transforms.engine.warp import Coords, Geometric
from gpuload.transforms.functional.tensors import spread

_WAVES = 8
_ITERATIONS = 10


@dataclass(frozen=True)
class _Elastic(Geometric):
    """Numbers: p, the ranges of magnitude and wavelength, three voxel sizes, and the fill."""

    optional = True
    axes: tuple[int, ...] | None

    def _axes(self, shape: Sequence[float]) -> list[int]:
        return distinct_axes(self.name, self.axes or range(len(shape)), shape)

    def move(
        self, coords: Coords, shape: Shape, draws: Draws, batch: Batch, forward: bool
    ) -> Coords:
        axes = self._axes(shape)
        spacing = [draws.number(8 - len(shape) + axis) for axis in axes]
        magnitude = spread(draws.between("magnitude", 1), len(shape) + 1)
        direction = materialize(draws.normal((len(axes), _WAVES, len(axes))))
        length = (
            spread(draws.between("wavelength", 3), 4)
            * direction.square().sum(-1, keepdim=True).sqrt()
        )
        vectors = materialize(
            2 * math.pi * direction / length.clamp(min=1e-20) * torch.stack(spacing)
        )
        phases = materialize(2 * math.pi * draws.uniform(1, (len(axes), _WAVES)))

        def displace(origin: Coords, at: Coords, sign: int) -> Coords:
            result, field_at = list(origin), [at[axis].float() for axis in axes]
            for i, axis in enumerate(axes):
                shift = magnitude / spacing[i] * F.waves(field_at, vectors[:, i], phases[:, i])
                result[axis] = materialize(origin[axis] + sign * shift)
            return result

        if not forward:
            return displace(coords, coords, 1)
        moved = coords  # solve moved + displacement(moved) = coords
        for _ in range(_ITERATIONS):
            moved = displace(coords, moved, -1)
        return moved

    def reach(self, half: list[float], numbers: list[float]) -> list[float]:
        most, axes = numbers[2] * math.sqrt(2 * _WAVES), self._axes(half)
        return [
            h + most / numbers[8 - len(half) + axis] * (axis in axes) for axis, h in enumerate(half)
        ]


def random_elastic(
    magnitude: Range = (0.0, 2.0),
    wavelength: Range = 64.0,
    *,
    axes: Sequence[int] | None = None,
    spacing: Sequence[float] | None = None,
    padding: str = "constant",
    fill: float = 0.0,
    mask_fill: float = 0,
    p: float = 1.0,
    on: Names = None,
) -> Transform:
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
    text = options.describe(random_elastic, locals())
    numbers = [
        options.probability(p),
        *options.interval("magnitude", magnitude, least=0),
        *options.interval("wavelength", wavelength, positive=True),
        *options.spacing(spacing),
        options.fill(fill),
    ]
    chosen = None if axes is None else options.integers("axes", axes)
    step = _Elastic(
        "random_elastic", options.names("on", on), options.padding(padding, mask_fill), chosen
    )
    return single(step, numbers, text)

"""Geometric steps. Axes are in array order, and angles in degrees."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpuload.fusion import stored
from gpuload.transforms import options
from gpuload.transforms.functional.tensors import spread
from gpuload.transforms.options import Names, Range
from gpuload.transforms.pipeline import Transform, single
from gpuload.transforms.step import Draws, Geometric, Shape


@dataclass(frozen=True)
class _Affine(Geometric):
    """Numbers: p, the range of angles, then the ranges of scale."""

    name = "random_affine"
    scales: int  # how many ranges; one serves every axis

    def pull_back(self, coords: list[Tensor], shape: Shape, draws: Draws) -> list[Tensor]:
        chosen = draws.chosen()

        def per_sample(value: Tensor, otherwise: float) -> Tensor:
            return spread(torch.where(chosen, value, otherwise), len(shape) + 1)

        scaled = self.last_axes("scale", len(shape) if self.scales == 1 else self.scales, shape)
        moving = range(min(scaled.start, len(shape) - 2), len(shape))
        centred = {axis: coords[axis].float() - (shape[axis] - 1) / 2 for axis in moving}
        angle = draws.between(1) * (math.pi / 180)
        cos, sin = per_sample(torch.cos(angle), 1.0), per_sample(torch.sin(angle), 0.0)
        y, x = centred[moving[-2]], centred[moving[-1]]
        centred[moving[-2]], centred[moving[-1]] = cos * y + sin * x, cos * x - sin * y
        for i, axis in enumerate(scaled):
            shrink = 1 / draws.between(3 + 2 * (i % self.scales))
            centred[axis] = centred[axis] * per_sample(shrink, 1.0)
        return [
            stored(centred[axis] + (size - 1) / 2) if axis in centred else coords[axis]
            for axis, size in enumerate(shape)
        ]


def random_affine(
    degrees: Range = 0.0,
    scale: Range | Sequence[Range] | None = None,
    *,
    p: float = 1.0,
    on: Names = None,
) -> Transform:
    """Scale, then rotate, about the centre. What comes from outside the image is 0.

    Args:
        degrees: A range, or one number for ± that. The rotation is in the plane of the last two
            axes, with the sign of `scipy.ndimage.rotate`.
        scale: One range, drawn once for all axes, or a list of ranges for the last axes. Above 1
            enlarges. Leaving Z out spares half the work of a 3D warp.
    """
    text = options.describe(random_affine, locals())
    listed = list(scale) if isinstance(scale, Iterable) else []
    per_axis = len(listed) == 3 or (len(listed) == 2 and not all(map(options.is_number, listed)))
    ranges = [] if scale is None else listed if per_axis else [scale]
    numbers = [options.probability(p), *options.interval("degrees", degrees, symmetric=True)]
    for each in ranges:
        numbers += options.interval("scale", each, positive=True)
    return single(_Affine(options.names("on", on), len(ranges)), numbers, text)


@dataclass(frozen=True)
class _Flip(Geometric):
    name = "random_flip"
    axes: tuple[int, ...] | None

    def pull_back(self, coords: list[Tensor], shape: Shape, draws: Draws) -> list[Tensor]:
        ndim = len(shape)
        axes = range(ndim) if self.axes is None else self.axes
        if len({axis % ndim for axis in axes if -ndim <= axis < ndim}) < len(axes):
            raise ValueError(
                f"random_flip has axes={self.axes}, but needs distinct spatial axes of {shape}: "
                f"from 0 to {ndim - 1}, or from {-ndim} to -1"
            )
        coords = list(coords)
        for axis in axes:
            flipped = spread(draws.chosen(axis % ndim), ndim + 1)
            coords[axis] = torch.where(flipped, shape[axis] - 1 - coords[axis], coords[axis])
        return coords


def random_flip(
    axes: int | Sequence[int] | None = None, *, p: float = 0.5, on: Names = None
) -> Transform:
    """Mirror each of `axes` with probability `p`.

    Axes count among the spatial ones, so -1 is X, and 0 is Z in a volume. None means all.
    """
    step = _Flip(options.names("on", on), None if axes is None else options.integers("axes", axes))
    return single(step, [options.probability(p)], options.describe(random_flip, locals()))


@dataclass(frozen=True)
class _CenterCrop(Geometric):
    name = "center_crop"
    size: int | tuple[int, ...]

    def output_shape(self, shape: Shape) -> Shape:
        size = (self.size,) * len(shape) if isinstance(self.size, int) else self.size
        result = shape[: self.last_axes("size", len(size), shape).start] + size
        if any([wanted > have for wanted, have in zip(result, shape, strict=True)]):  # noqa: C419
            raise ValueError(
                f"{self.name} has size={self.size}, which is larger than the image's {shape}"
            )
        return result

    def offset(self, axis: int, slack: int, draws: Draws) -> Tensor | int:
        return slack // 2

    def pull_back(self, coords: list[Tensor], shape: Shape, draws: Draws) -> list[Tensor]:
        result = []
        for axis, kept in enumerate(self.output_shape(shape)):
            offset = self.offset(axis, shape[axis] - kept, draws)
            result.append(
                coords[axis]
                + (spread(offset, len(shape) + 1) if isinstance(offset, Tensor) else offset)
            )
        return result


@dataclass(frozen=True)
class _RandomCrop(_CenterCrop):
    name = "random_crop"

    def offset(self, axis: int, slack: int, draws: Draws) -> Tensor | int:
        if slack == 0:
            return 0
        drawn = draws.below(slack + 1, axis)
        return torch.where(draws.chosen(), drawn, slack // 2)


def _size(size: int | Sequence[int]) -> int | tuple[int, ...]:
    lengths = options.integers("size", size, least=1)
    return lengths if isinstance(size, Iterable) else lengths[0]


def center_crop(size: int | Sequence[int], *, on: Names = None) -> Transform:
    """Keep the middle, from index `(length - size) // 2`.

    `size` gives the last axes, or as one number all of them.
    """
    step = _CenterCrop(options.names("on", on), _size(size))
    return single(step, (), options.describe(center_crop, locals()))


def random_crop(size: int | Sequence[int], *, p: float = 1.0, on: Names = None) -> Transform:
    """Keep a box at a uniformly drawn place. Samples that are not chosen get `center_crop`."""
    step = _RandomCrop(options.names("on", on), _size(size))
    return single(step, [options.probability(p)], options.describe(random_crop, locals()))

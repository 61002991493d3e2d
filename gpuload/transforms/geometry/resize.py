"""Change the number of voxels. The outer edges of the image stay its outer edges."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpuload.common.inductor import materialize
from gpuload.transforms.functional.tensors import append_axes
from gpuload.transforms.running.factory import Spec, factory
from gpuload.transforms.steps import options
from gpuload.transforms.steps.options import Lengths, Names, Padding, Range
from gpuload.transforms.steps.step import Draws, Shape
from gpuload.transforms.warping.geometric import Coords, Geometric, Shrinking, Values

_BORDER = Padding("border")
_ATTEMPTS = 10  # to draw a rectangle that fits


@dataclass(frozen=True)
class _Resize(Geometric):
    target: float | tuple[float, ...]
    relative: bool  # `target` holds factors, not lengths
    antialias: bool

    def output_shape(self, shape: Shape) -> Shape:
        if not self.relative:
            return self.per_axis("size", self.target, shape, shape)
        factors = self.per_axis("factor", self.target, shape, (1, 1))
        return tuple([max(round(n * factor), 1) for n, factor in zip(shape, factors, strict=True)])

    def move(self, coords: Coords, shape: Shape, draws: Draws, forward: bool) -> Coords:
        result = []
        for c, old, new in zip(coords, shape, self.output_shape(shape), strict=True):
            old, new = (old, new) if forward else (new, old)
            result.append(c if old == new else (c.float() + 0.5) * new / old - 0.5)
        return result

    def shrinking(self, shape: Shape, draws: Draws) -> dict[int, Shrinking]:
        ratios = [old / new for old, new in zip(shape, self.output_shape(shape), strict=True)]
        return {
            axis: Shrinking(draws.numbers.new_full((), ratio, dtype=torch.float32), ratio)
            for axis, ratio in enumerate(ratios)
            if self.antialias and ratio != 1
        }

    def reach(self, half: list[float], values: Values) -> list[float]:
        raise ValueError(f"read_size cannot follow {self.name}: give the steps after it, and scale")

    def inverse(self, shape: Shape | None) -> Geometric:
        return replace(super().inverse(shape), padding=_BORDER)  # nothing was out of view


@factory
def resize(size: Lengths, *, antialias: bool = True, on: Names = None) -> Spec:
    """Resample to `size`, which gives the last axes, or as one number all of them.

    Args:
        antialias: When shrinking, smooth images first, as `skimage.transform.resize` does.
    """
    target = options.lengths("size", size)
    return _Resize(target, relative=False, antialias=bool(antialias), padding=_BORDER), {}


@factory
def zoom(factor: float | Sequence[float], *, antialias: bool = True, on: Names = None) -> Spec:
    """`resize` to `factor` times the size, rounded. It gives the last axes, or all of them."""
    factors = options.positives("factor", factor)
    target = factors if options.is_collection(factor) else factors[0]
    return _Resize(target, relative=True, antialias=bool(antialias), padding=_BORDER), {}


@dataclass(frozen=True)
class _ResizedCrop(Geometric):
    size: tuple[int, ...]  # of Y and X
    antialias: bool
    smooths_by_axis = True

    def output_shape(self, shape: Shape) -> Shape:
        return (*shape[:-2], *self.size)

    def _lengths(self, shape: Shape, draws: Draws) -> list[Tensor]:
        """The height and width of the first attempt that fits, or else of the largest rectangle."""
        height, width = shape[-2:]
        area = draws.draw_unrecorded("area", (_ATTEMPTS,)) * (height * width)
        aspect = draws.draw_unrecorded("log_aspect", (_ATTEMPTS,)).exp()
        tried = [
            materialize((area * each).sqrt().round().clamp(min=1)) for each in (1 / aspect, aspect)
        ]
        fits = (tried[0] <= height) & (tried[1] <= width)
        attempt = torch.arange(_ATTEMPTS, device=fits.device)
        is_first = attempt == torch.where(fits, attempt, _ATTEMPTS).amin(1, keepdim=True)
        low, high = [end.exp() for end in draws.ends("log_aspect")]
        largest = [(width / low).round().clamp(1, height), (height * high).round().clamp(1, width)]
        result = []
        for axis, name in enumerate(("height", "width")):
            length = torch.where(is_first.any(1), (tried[axis] * is_first).sum(1), largest[axis])
            length = torch.where(draws.chosen(), length, shape[axis - 2])
            result.append(draws.record(name, materialize(length)))
        return result

    def move(self, coords: Coords, shape: Shape, draws: Draws, forward: bool) -> Coords:
        result = list(coords)
        for axis, length in zip((-2, -1), self._lengths(shape, draws), strict=True):
            room = shape[axis] - length
            start = torch.minimum((draws.uniform((), axis + 2) * (room + 1)).floor(), room)
            start = append_axes(draws.record(f"start_{'yx'[axis]}", start), len(shape) + 1)
            step = append_axes(length / self.size[axis], len(shape) + 1)
            edge = coords[axis].float() + 0.5
            result[axis] = ((edge - start) / step if forward else start + edge * step) - 0.5
        return result

    def applied(self, draws: Draws) -> None:
        """Every sample is resized. `p` decides only whether it is cropped first."""

    def shrinking(self, shape: Shape, draws: Draws) -> dict[int, Shrinking]:
        return {
            len(shape) + axis: Shrinking(length / self.size[axis], shape[axis] / self.size[axis])
            for axis, length in zip((-2, -1), self._lengths(shape, draws), strict=True)
            if self.antialias
        }

    def reach(self, half: list[float], values: Values) -> list[float]:
        raise ValueError(f"{self.name} never leaves its input, so it needs no read size")


@factory
def random_resized_crop(
    size: Lengths,
    area: Range = (0.08, 1.0),
    aspect: Range = (3 / 4, 4 / 3),
    *,
    antialias: bool = True,
    p: float = 1.0,
    on: Names = None,
) -> Spec:
    """Resize a random rectangle of Y and X to `size`, as torchvision's `RandomResizedCrop` does.

    The rectangle lies within the image, so there is no padding. Samples that are not chosen are
    resized whole.

    Args:
        area: The rectangle's share of the image.
        aspect: Its width over its height, drawn on a logarithmic scale.
    """
    lengths = options.integers("size", size, 1)
    if len(lengths) > 2:
        raise ValueError(f"size={size!r} must give Y and X: for Z, add T.random_crop")
    shares = options.interval("area", area, positive=True)
    options.fraction("area", shares[1])
    aspects = [math.log(end) for end in options.interval("aspect", aspect, positive=True)]
    step = _ResizedCrop((lengths[0], lengths[-1]), bool(antialias), padding=_BORDER)
    return step, {"area": shares, "log_aspect": aspects}

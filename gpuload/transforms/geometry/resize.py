"""Change the number of voxels. The outer edges of the image stay its outer edges."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from gpuload.transforms.engine import options
from gpuload.transforms.engine.factory import Spec, factory
from gpuload.transforms.engine.geometric import Coords, Geometric, Shrinking, Values
from gpuload.transforms.engine.options import Lengths, Names, Padding
from gpuload.transforms.engine.step import Draws, Shape

_BORDER = Padding("border")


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

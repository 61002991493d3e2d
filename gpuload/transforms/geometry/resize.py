"""Change the number of voxels. The outer edges of the image stay its outer edges."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from gpuload.transforms.engine import options
from gpuload.transforms.engine.entries import Batch
from gpuload.transforms.engine.options import Lengths, Names, Padding
from gpuload.transforms.engine.step import Draws, Shape, per_axis
from gpuload.transforms.engine.transform import Transform, single
from gpuload.transforms.engine.warp import Coords, Geometric, Shrinking


@dataclass(frozen=True)
class _Resize(Geometric):
    resizes = True
    stretches = True
    target: float | tuple[float, ...]
    relative: bool
    antialias: bool

    def output_shape(self, shape: Shape) -> Shape:
        if not self.relative:
            return per_axis(self.name, "size", self.target, shape, shape)
        factors = per_axis(self.name, "factor", self.target, shape, (1, 1))
        return tuple([max(round(n * factor), 1) for n, factor in zip(shape, factors, strict=True)])

    def move(
        self, coords: Coords, shape: Shape, draws: Draws, batch: Batch, forward: bool
    ) -> Coords:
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

    def reach(self, half: list[float], numbers: list[float]) -> list[float]:
        raise ValueError(f"read_size cannot follow {self.name}: give the steps after it, and scale")


def resize(size: Lengths, *, antialias: bool = True, on: Names = None) -> Transform:
    """Resample to `size`, which gives the last axes, or as one number all of them.

    Args:
        antialias: When shrinking, smooth images first, as `skimage.transform.resize` does.
    """
    step = _Resize(
        "resize",
        options.names("on", on),
        Padding("border"),
        options.lengths("size", size),
        False,
        bool(antialias),
    )
    return single(step, [0.0], options.describe(resize, locals()))


def zoom(factor: float | Sequence[float], *, antialias: bool = True, on: Names = None) -> Transform:
    """`resize` to `factor` times the size, rounded. It gives the last axes, or all of them."""
    factors = options.positives("factor", factor)
    target = factors if isinstance(factor, Iterable) else factors[0]
    step = _Resize(
        "zoom", options.names("on", on), Padding("border"), target, True, bool(antialias)
    )
    return single(step, [0.0], options.describe(zoom, locals()))

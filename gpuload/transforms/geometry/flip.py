"""Flips, quarter turns and transposes. They are exact. Axes count among the spatial ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from gpuload.transforms.engine import options
from gpuload.transforms.engine.entries import Batch
from gpuload.transforms.engine.options import Names
from gpuload.transforms.engine.step import Draws, Shape, axis_name, distinct_axes
from gpuload.transforms.engine.transform import Transform, single
from gpuload.transforms.engine.warp import Coords, Geometric
from gpuload.transforms.functional.tensors import spread


@dataclass(frozen=True)
class _Flip(Geometric):
    axes: tuple[int, ...] | None

    def move(
        self, coords: Coords, shape: Shape, draws: Draws, batch: Batch, forward: bool
    ) -> Coords:
        result = list(coords)
        for axis in distinct_axes(self.name, self.axes or range(len(shape)), shape):
            flipped = spread(
                draws.chosen(f"flipped_{axis_name(axis, shape)}", axis), len(shape) + 1
            )
            result[axis] = torch.where(flipped, shape[axis] - 1 - coords[axis], coords[axis])
        return result


def random_flip(
    axes: int | Sequence[int] | None = None, *, p: float = 0.5, on: Names = None
) -> Transform:
    """Mirror each of `axes` with probability `p`. -1 is X, 0 is Z in a volume, and None is all."""
    chosen = None if axes is None else options.integers("axes", axes)
    step = _Flip("random_flip", options.names("on", on), None, chosen)
    return single(step, [options.probability(p)], options.describe(random_flip, locals()))


@dataclass(frozen=True)
class _Transpose(Geometric):
    optional = True
    axes: tuple[int, ...]

    def mixed_axes(self, shape: Shape) -> Sequence[int]:
        first, second = distinct_axes(self.name, self.axes, shape)
        if shape[first] != shape[second]:
            raise ValueError(
                f"{self.name} needs axes={self.axes} to be equally long, since a batch has one "
                f"shape, but the image is {shape}: crop or pad it first"
            )
        return first, second

    def move(
        self, coords: Coords, shape: Shape, draws: Draws, batch: Batch, forward: bool
    ) -> Coords:
        (first, second), result = self.mixed_axes(shape), list(coords)
        result[first], result[second] = coords[second], coords[first]
        return result

    def reach(self, half: list[float], numbers: list[float]) -> list[float]:
        axes = distinct_axes(self.name, self.axes, half)
        return [max(half[a] for a in axes) if axis in axes else h for axis, h in enumerate(half)]


@dataclass(frozen=True)
class _QuarterTurn(_Transpose):
    def move(
        self, coords: Coords, shape: Shape, draws: Draws, batch: Batch, forward: bool
    ) -> Coords:
        (first, second), result = self.mixed_axes(shape), list(coords)
        turns = draws.note("turns", draws.below(4))
        turns = spread(turns if forward else (4 - turns) & 3, len(shape) + 1)
        odd, last = (turns & 1) == 1, shape[first] - 1
        a = torch.where(odd, last - coords[second], coords[first])
        b = torch.where(odd, coords[first], coords[second])
        result[first], result[second] = [torch.where(turns >= 2, last - c, c) for c in (a, b)]
        return result


def _plane(axes: Sequence[int]) -> tuple[int, ...]:
    plane = options.integers("axes", axes)
    if len(set(plane)) != 2 or len(plane) != 2:
        raise ValueError(f"axes={axes!r} must be two different axes")
    return plane


def random_quarter_turn(
    axes: Sequence[int] = (-2, -1), *, p: float = 1.0, on: Names = None
) -> Transform:
    """Turn 0 to 3 times, each equally likely, as `numpy.rot90` does. The plane must be square."""
    step = _QuarterTurn("random_quarter_turn", options.names("on", on), None, _plane(axes))
    return single(step, [options.probability(p)], options.describe(random_quarter_turn, locals()))


def random_transpose(
    axes: Sequence[int] = (-2, -1), *, p: float = 0.5, on: Names = None
) -> Transform:
    """Swap two equally long axes. Like a flip, it is a mirroring, so `p` is 0.5 by default."""
    step = _Transpose("random_transpose", options.names("on", on), None, _plane(axes))
    return single(step, [options.probability(p)], options.describe(random_transpose, locals()))

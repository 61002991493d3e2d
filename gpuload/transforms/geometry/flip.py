"""Flips, 90° rotations and transposes. They are exact. Axes count among the spatial ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from gpuload.transforms.functional.tensors import append_axes
from gpuload.transforms.running.factory import Spec, factory
from gpuload.transforms.steps import options
from gpuload.transforms.steps.options import Names
from gpuload.transforms.steps.step import Draws, Shape, axis_name
from gpuload.transforms.warping.geometric import Coords, Geometric, Values


@dataclass(frozen=True)
class _Flip(Geometric):
    axes: tuple[int, ...] | None

    def move(self, coords: Coords, shape: Shape, draws: Draws, forward: bool) -> Coords:
        result = list(coords)
        for axis in self.spatial_axes(self.axes, shape):
            chosen = draws.chosen(f"flipped_{axis_name(axis, shape)}", decision=axis)
            flipped = append_axes(chosen, len(shape) + 1)
            result[axis] = torch.where(flipped, shape[axis] - 1 - coords[axis], coords[axis])
        return result

    def applied(self, draws: Draws) -> None:
        """`p` is decided for each axis, in `move`."""


@factory
def random_flip(
    axes: int | Sequence[int] | None = None, *, p: float = 0.5, on: Names = None
) -> Spec:
    """Mirror each of `axes` with probability `p`. -1 is X, 0 is Z in a volume, and None is all."""
    return _Flip(options.optional_integers("axes", axes)), {}


@dataclass(frozen=True)
class _Transpose(Geometric):
    axes: tuple[int, ...]

    def mixed_axes(self, shape: Shape) -> Sequence[int]:
        first, second = self.spatial_axes(self.axes, shape)
        if shape[first] != shape[second]:
            raise ValueError(
                f"{self.name} needs axes={self.axes} to be equally long, since a batch has one "
                f"shape, but the image is {shape}: crop or pad it first"
            )
        return first, second

    def move(self, coords: Coords, shape: Shape, draws: Draws, forward: bool) -> Coords:
        first, second = self.mixed_axes(shape)
        result = list(coords)
        result[first], result[second] = coords[second], coords[first]
        return result

    def reach(self, half: list[float], values: Values) -> list[float]:
        axes = self.spatial_axes(self.axes, half)
        return [max(half[a] for a in axes) if axis in axes else h for axis, h in enumerate(half)]


@dataclass(frozen=True)
class _QuarterTurn(_Transpose):
    def move(self, coords: Coords, shape: Shape, draws: Draws, forward: bool) -> Coords:
        first, second = self.mixed_axes(shape)
        turns = draws.record("turns", draws.integer(4))
        turns = append_axes(turns if forward else (4 - turns) & 3, len(shape) + 1)
        last = shape[first] - 1
        # Rotate by 90° for an odd count, and then by 180° for a count of 2 or 3.
        odd = (turns & 1) == 1
        row = torch.where(odd, last - coords[second], coords[first])
        column = torch.where(odd, coords[first], coords[second])
        result = list(coords)
        result[first] = torch.where(turns >= 2, last - row, row)
        result[second] = torch.where(turns >= 2, last - column, column)
        return result


def _plane(axes: Sequence[int]) -> tuple[int, ...]:
    plane = options.integers("axes", axes)
    if len(set(plane)) != 2 or len(plane) != 2:
        raise ValueError(f"axes={axes!r} must be two different axes")
    return plane


@factory
def random_quarter_turn(
    axes: Sequence[int] = (-2, -1), *, p: float = 1.0, on: Names = None
) -> Spec:
    """Rotate by 90° 0 to 3 times, each equally likely, as `numpy.rot90`. It needs a square."""
    return _QuarterTurn(_plane(axes)), {}


@factory
def random_transpose(axes: Sequence[int] = (-2, -1), *, p: float = 0.5, on: Names = None) -> Spec:
    """Swap two equally long axes. Like a flip, it is a mirroring, so `p` is 0.5 by default."""
    return _Transpose(_plane(axes)), {}

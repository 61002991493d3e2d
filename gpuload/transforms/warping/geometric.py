"""The base of the steps that move voxels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from gpuload.transforms.steps.options import Padding
from gpuload.transforms.steps.step import Draws, Shape, Step

Coords = list[Tensor]  # positions in voxels: a tensor for each axis, as in `functional.resample`
Values = dict[str, list[float]]  # the numbers of each of a step's parameters


class Shrinking(NamedTuple):
    factor: Tensor  # input voxels per output voxel; (B,) or a scalar
    bound: float  # the largest that it can be


@dataclass(frozen=True, kw_only=True)
class Geometric(Step):
    """A map of coordinates. `fuse.py` joins it with its neighbours and resamples the batch.

    A subclass must define `move`. The other methods suit a step that keeps the shape and the scale.
    """

    padding: Padding | None = None  # None if it never reads outside its input
    # Anti-alias only the voxels that are read. That is faster, but rounds differently.
    smooths_by_axis: ClassVar[bool] = False
    keeps_voxel_size: ClassVar[bool] = False  # though it changes the shape, as a crop does

    def move(self, coords: Coords, shape: Shape, draws: Draws, forward: bool) -> Coords:
        """Map coordinates from the input, of `shape`, to the output if `forward`, or else back."""
        raise NotImplementedError

    def output_shape(self, shape: Shape) -> Shape:
        return shape

    def applied(self, draws: Draws) -> Tensor | None:
        """The samples that are moved, while the others stay as they are. None means all."""
        return draws.chosen() if "p" in self.layout else None

    def fill(self, draws: Draws) -> Tensor:
        """The value of constant padding in images."""
        return draws.fixed("fill")

    def reads_batch(self) -> bool:
        """Whether `move` uses `draws.batch`, so that the steps before it must be applied first."""
        return False

    def bends(self) -> bool:
        """Whether it may bend straight lines, so that a box's corners do not give its extent."""
        return False

    def mixed_axes(self, shape: Shape) -> Sequence[int]:
        """For anti-aliasing: the axes that it may rotate into one another."""
        return ()

    def shrinking(self, shape: Shape, draws: Draws) -> dict[int, Shrinking]:
        """For anti-aliasing: the axes along which the image must be smoothed first."""
        return {}

    def reach(self, half: list[float], values: Values) -> list[float]:
        """For `T.read_size`: how far from the centre it reads, for outputs within `half` of it."""
        return half

    def inverse(self, shape: Shape | None) -> "Geometric":
        """For `T.invert`: the step that undoes it. `shape` is that of its input, if known."""
        may_resize = type(self).output_shape is not Geometric.output_shape
        if may_resize and shape is None:
            raise ValueError(f"{self.name} changes the shape: pass size=, the original input's")
        padding = Padding("constant", revealing=True)
        return Inverse(self, shape, name=self.name, layout=self.layout, padding=padding)

    def spatial_axes(self, axes: Sequence[int] | None, shape: Sequence[float]) -> list[int]:
        """An `axes` option as distinct indices from 0. None means all."""
        ndim = len(shape)
        if axes is None:
            return list(range(ndim))
        result = [axis % ndim for axis in axes if -ndim <= axis < ndim]
        if len(set(result)) < len(axes):
            raise ValueError(
                f"{self.name} has axes={axes}, but needs distinct spatial axes of {shape}: from 0 "
                f"to {ndim - 1}, or from {-ndim} to -1"
            )
        return result


@dataclass(frozen=True)
class Inverse(Geometric):
    original: Geometric
    shape: Shape | None  # of the original's input
    inherits_roles: bool = False  # then a batch need not have every entry that they name

    def move(self, coords: Coords, shape: Shape, draws: Draws, forward: bool) -> Coords:
        return self.original.move(coords, self.shape or shape, draws, not forward)

    def output_shape(self, shape: Shape) -> Shape:
        result = self.shape or shape
        made = self.original.output_shape(result)
        if made != shape:
            raise ValueError(
                f"{self.name} makes {made} of {result}, so it cannot be undone on {shape}: size= "
                "must be the spatial shape of the original input"
            )
        return result

    def applied(self, draws: Draws) -> Tensor | None:
        return self.original.applied(draws)

    def bends(self) -> bool:
        return self.original.bends()

    def fill(self, draws: Draws) -> Tensor:
        return draws.numbers.new_zeros((), dtype=torch.float32)

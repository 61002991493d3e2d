"""Crops and padding. They are exact. A size gives the last axes, or as one number all of them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpuload.common.inductor import materialize
from gpuload.common.padding import WarpPadMode
from gpuload.transforms import functional as F
from gpuload.transforms.functional.tensors import append_axes
from gpuload.transforms.running.factory import Spec, factory
from gpuload.transforms.steps import entries, options
from gpuload.transforms.steps.options import Lengths, Names
from gpuload.transforms.steps.step import Draws, Shape, axis_name
from gpuload.transforms.warping.geometric import Coords, Geometric, Values


@dataclass(frozen=True)
class _Offset(Geometric):
    """It moves the origin by an integer and changes the shape: a crop, or padding."""

    keeps_voxel_size = True
    size: int | tuple[int, ...]

    def starts(self, shape: Shape, draws: Draws) -> list[Tensor | int]:
        """Where the output begins in the input."""
        size = self.output_shape(shape)
        return [(length - kept) // 2 for length, kept in zip(shape, size, strict=True)]

    def move(self, coords: Coords, shape: Shape, draws: Draws, forward: bool) -> Coords:
        result = []
        for c, start in zip(coords, self.starts(shape, draws), strict=True):
            shift = append_axes(start, c.ndim) if isinstance(start, Tensor) else start
            result.append(c - shift if forward else c + shift)
        return result


@dataclass(frozen=True)
class _CenterCrop(_Offset):
    def output_shape(self, shape: Shape) -> Shape:
        result = self.per_axis("size", self.size, shape, shape)
        if any([kept > length for kept, length in zip(result, shape, strict=True)]):
            raise ValueError(
                f"{self.name} has size={self.size}, which is larger than the image's {shape}: "
                "read larger patches, or put T.pad before it"
            )
        return result


@dataclass(frozen=True)
class _RandomCrop(_CenterCrop):
    def draw_starts(self, shape: Shape, size: Shape, draws: Draws) -> list[Tensor]:
        return [draws.integer(shape[axis] - kept + 1, axis) for axis, kept in enumerate(size)]

    def starts(self, shape: Shape, draws: Draws) -> list[Tensor | int]:
        size = self.output_shape(shape)
        result = _Offset.starts(self, shape, draws)
        for axis, start in enumerate(self.draw_starts(shape, size, draws)):
            if size[axis] < shape[axis]:
                chosen = torch.where(draws.chosen(), start, result[axis])
                result[axis] = draws.record(f"start_{axis_name(axis, shape)}", chosen)
        return result

    def applied(self, draws: Draws) -> None:
        """Every sample is cropped. `p` decides only where."""

    def reach(self, half: list[float], values: Values) -> list[float]:
        raise ValueError(
            f"{self.name} can reach any corner, so no read size is enough: give read_size only the "
            "warp, and the size of a center_crop that follows it"
        )


@dataclass(frozen=True)
class _WeightedCrop(_RandomCrop):
    weights: str

    def draw_starts(self, shape: Shape, size: Shape, draws: Draws) -> list[Tensor]:
        weights = entries.entry(draws.batch, self.weights, self.name)
        if weights.shape[-len(shape) :] != shape or weights.ndim - len(shape) not in (1, 2):
            raise ValueError(
                f"{self.name} needs weights={self.weights!r} to have the image's spatial shape "
                f"{shape}, but it is {tuple(weights.shape)}"
            )
        weights = weights.float().nan_to_num(0.0).clamp(min=0)
        summed = weights.reshape(weights.shape[0], -1, *shape).sum(1)
        centre = F.draw_voxel(summed, draws.uniform((len(shape),)))
        return [
            materialize((at - kept // 2).clamp(0, length - kept))
            for at, length, kept in zip(centre, shape, size, strict=True)
        ]

    def reads_batch(self) -> bool:
        return True

    def inverse(self, shape: Shape | None) -> Geometric:
        raise ValueError(f"{self.name} cannot be inverted: its draw depends on the data")


@factory
def center_crop(size: Lengths, *, on: Names = None) -> Spec:
    """Keep the middle, from index `(length - size) // 2`."""
    return _CenterCrop(options.lengths("size", size)), {}


@factory
def random_crop(size: Lengths, *, p: float = 1.0, on: Names = None) -> Spec:
    """Crop at a uniformly drawn position. Samples that are not chosen get `center_crop`."""
    return _RandomCrop(options.lengths("size", size)), {}


@factory
def random_weighted_crop(size: Lengths, weights: str, *, p: float = 1.0, on: Names = None) -> Spec:
    """Crop around a voxel that is drawn by weight, moved inward at the borders.

    It reads the weights as the steps before it leave them, so those steps resample separately.

    Args:
        weights: The name of an entry, summed over its channels. NaN and negative values count as
            0. If all do, every voxel is equally likely.
    """
    if not isinstance(weights, str):
        raise TypeError(f"weights must be an entry's name, not a {type(weights).__name__}")
    return _WeightedCrop(options.lengths("size", size), weights), {}


@dataclass(frozen=True)
class _Pad(_Offset):
    by: int | tuple[int, ...]
    multiple: int | tuple[int, ...]

    def output_shape(self, shape: Shape) -> Shape:
        least = self.per_axis("size", self.size, shape, shape)
        margins = self.per_axis("by", self.by, shape, (0, 0))
        multiples = self.per_axis("multiple", self.multiple, shape, (1, 1))
        lengths = [max(n + 2 * margins[axis], least[axis]) for axis, n in enumerate(shape)]
        return tuple([n + -n % m for n, m in zip(lengths, multiples, strict=True)])

    def starts(self, shape: Shape, draws: Draws) -> list[Tensor | int]:
        size = self.output_shape(shape)
        # Rounded so that `center_crop` gives the input back.
        return [-((padded - length) // 2) for length, padded in zip(shape, size, strict=True)]


@factory
def pad(
    size: Lengths = 1,
    *,
    by: Lengths = 0,
    multiple: Lengths = 1,
    padding: WarpPadMode = "constant",
    fill: float = 0.0,
    mask_fill: float = 0,
    on: Names = None,
) -> Spec:
    """Pad evenly on both sides: `by` so many voxels, to at least `size`, and up to a `multiple`.

    Args:
        padding, fill, mask_fill: As in `random_affine`.
    """
    step = _Pad(
        options.lengths("size", size),
        options.lengths("by", by, least=0),
        options.lengths("multiple", multiple),
        padding=options.padding(padding, mask_fill, revealing=False),
    )
    return step, {"fill": options.real("fill", fill)}

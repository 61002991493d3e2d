"""Crops and padding. They are exact. A size gives the last axes, or as one number all of them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpuload.common.inductor import materialize
from gpuload.transforms import functional as F
from gpuload.transforms.engine import entries, options
from gpuload.transforms.engine.entries import Batch
from gpuload.transforms.engine.options import Lengths, Names
from gpuload.transforms.engine.step import Draws, Shape, axis_name, per_axis
from gpuload.transforms.engine.transform import Transform, single
from gpuload.transforms.engine.warp import Coords, Geometric
from gpuload.transforms.functional.tensors import spread


@dataclass(frozen=True)
class _Frame(Geometric):
    resizes = True
    size: int | tuple[int, ...]

    def starts(self, shape: Shape, draws: Draws, batch: Batch) -> list[Tensor | int]:
        """Where the output begins in the input."""
        return [
            (have - kept) // 2 for have, kept in zip(shape, self.output_shape(shape), strict=True)
        ]

    def move(
        self, coords: Coords, shape: Shape, draws: Draws, batch: Batch, forward: bool
    ) -> Coords:
        result = []
        for c, start in zip(coords, self.starts(shape, draws, batch), strict=True):
            shift = spread(start, c.ndim) if isinstance(start, Tensor) else start
            result.append(c - shift if forward else c + shift)
        return result


@dataclass(frozen=True)
class _CenterCrop(_Frame):
    def output_shape(self, shape: Shape) -> Shape:
        result = per_axis(self.name, "size", self.size, shape, shape)
        if any([wanted > have for wanted, have in zip(result, shape, strict=True)]):
            raise ValueError(
                f"{self.name} has size={self.size}, which is larger than the image's {shape}: "
                "read larger patches, or put T.pad before it"
            )
        return result


@dataclass(frozen=True)
class _RandomCrop(_CenterCrop):
    def draw(self, shape: Shape, size: Shape, draws: Draws, batch: Batch) -> list[Tensor]:
        return [draws.below(shape[axis] - kept + 1, axis) for axis, kept in enumerate(size)]

    def starts(self, shape: Shape, draws: Draws, batch: Batch) -> list[Tensor | int]:
        size, result = self.output_shape(shape), _Frame.starts(self, shape, draws, batch)
        for axis, start in enumerate(self.draw(shape, size, draws, batch)):
            if size[axis] < shape[axis]:
                chosen = torch.where(draws.chosen(), start, result[axis])
                result[axis] = draws.note(f"start_{axis_name(axis, shape)}", chosen)
        return result

    def reach(self, half: list[float], numbers: list[float]) -> list[float]:
        raise ValueError(
            f"{self.name} can reach any corner, so no read size is enough: give read_size only the "
            "warp, and the size of a center_crop that follows it"
        )


@dataclass(frozen=True)
class _WeightedCrop(_RandomCrop):
    reads_batch = True
    weights: str

    def draw(self, shape: Shape, size: Shape, draws: Draws, batch: Batch) -> list[Tensor]:
        weights = entries.entry(batch, self.weights, self.name)
        if weights.shape[-len(shape) :] != shape or weights.ndim - len(shape) not in (1, 2):
            raise ValueError(
                f"{self.name} needs weights={self.weights!r} to have the image's spatial shape "
                f"{shape}, but it is {tuple(weights.shape)}"
            )
        weights = (
            weights.float()
            .nan_to_num(0.0)
            .clamp(min=0)
            .reshape(weights.shape[0], -1, *shape)
            .sum(1)
        )
        centre = F.draw_voxel(weights, draws.uniform(0, (len(shape),)))
        return [
            materialize((at - size[a] // 2).clamp(0, shape[a] - size[a]))
            for a, at in enumerate(centre)
        ]


def center_crop(size: Lengths, *, on: Names = None) -> Transform:
    """Keep the middle, from index `(length - size) // 2`."""
    step = _CenterCrop("center_crop", options.names("on", on), None, options.lengths("size", size))
    return single(step, (), options.describe(center_crop, locals()))


def random_crop(size: Lengths, *, p: float = 1.0, on: Names = None) -> Transform:
    """Keep a box at a uniformly drawn place. Samples that are not chosen get `center_crop`."""
    step = _RandomCrop("random_crop", options.names("on", on), None, options.lengths("size", size))
    return single(step, [options.probability(p)], options.describe(random_crop, locals()))


def random_weighted_crop(
    size: Lengths, weights: str, *, p: float = 1.0, on: Names = None
) -> Transform:
    """Keep a box around a voxel that is drawn by weight, moved inward at the borders.

    It needs the weights where it stands, so geometric steps before it resample separately.

    Args:
        weights: The name of an entry, summed over its channels. NaN and negative values count as
            0. If all do, every voxel is equally likely.
    """
    if not isinstance(weights, str):
        raise TypeError(
            f"weights must be the name of a batch entry, not a {type(weights).__name__}"
        )
    step = _WeightedCrop(
        "random_weighted_crop",
        options.names("on", on),
        None,
        options.lengths("size", size),
        weights,
    )
    return single(step, [options.probability(p)], options.describe(random_weighted_crop, locals()))


@dataclass(frozen=True)
class _Pad(_Frame):
    by: int | tuple[int, ...]
    multiple: int | tuple[int, ...]

    def output_shape(self, shape: Shape) -> Shape:
        least = per_axis(self.name, "size", self.size, shape, shape)
        margins = per_axis(self.name, "by", self.by, shape, (0, 0))
        multiples = per_axis(self.name, "multiple", self.multiple, shape, (1, 1))
        lengths = [max(have + 2 * margins[a], least[a]) for a, have in enumerate(shape)]
        return tuple([-(-n // m) * m for n, m in zip(lengths, multiples, strict=True)])

    def starts(self, shape: Shape, draws: Draws, batch: Batch) -> list[Tensor | int]:
        # Rounded so that `center_crop` gives the input back.
        return [
            -((padded - have) // 2)
            for have, padded in zip(shape, self.output_shape(shape), strict=True)
        ]


def pad(
    size: Lengths = 1,
    *,
    by: Lengths = 0,
    multiple: Lengths = 1,
    padding: str = "constant",
    fill: float = 0.0,
    mask_fill: float = 0,
    on: Names = None,
) -> Transform:
    """Pad evenly on both sides: `by` so many voxels, to at least `size`, and up to a `multiple`.

    Args:
        padding, fill, mask_fill: As in `random_affine`.
    """
    step = _Pad(
        "pad",
        options.names("on", on),
        options.padding(padding, mask_fill, revealing=False),
        options.lengths("size", size),
        options.lengths("by", by, least=0),
        options.lengths("multiple", multiple),
    )
    return single(step, [options.fill(fill)], options.describe(pad, locals()))

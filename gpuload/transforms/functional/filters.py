"""Kernels that combine neighbouring voxels. Images are (B, C, *spatial); results are float32."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor

from gpuload.common.inductor import materialize
from gpuload.common.options import check_choice
from gpuload.transforms.functional.arguments import (
    Axes,
    Value,
    broadcast,
    by_axis,
    check_image,
    check_positive,
    per_sample,
)
from gpuload.transforms.functional.resampling import Tap, grid, linear_taps, weighted_sum
from gpuload.transforms.functional.tensors import append_axes, axis_indices

Projection = Literal["max", "min", "mean", "sum", "center"]
PROJECTIONS = get_args(Projection)
TRUNCATE = 4.0  # a Gaussian ends this many sigmas out, as in SciPy


def blur(image: Tensor, sigma: Axes, radius: int | Sequence[int] | None = None) -> Tensor:
    """`scipy.ndimage.gaussian_filter`, with its default truncation and mirrored edges.

    Args:
        sigma: In voxels: for all axes, or a tuple for the last axes. 0 leaves an axis alone.
        radius: Where the kernel ends at the latest, given like `sigma`. A tensor `sigma` needs it,
            since its values are not read. From `round(4 * sigma)` on, it decides only the cost.
    """
    check_image(image)
    radii = by_axis("radius", radius, image)
    result = image.float()
    for axis, value in by_axis("sigma", sigma, image).items():
        sigmas = per_sample("sigma", value, image)
        check_positive("sigma", value, or_zero=True)
        reach = radii.get(axis)
        if reach is None and not isinstance(value, Tensor):
            reach = int(TRUNCATE * value + 0.5)
        if not isinstance(reach, int) or reach < 0:
            raise ValueError(
                f"radius={radius!r} must be an integer for each axis that is blurred: give "
                "round(4 * sigma), for the largest sigma that can occur"
            )
        if reach:
            result = _convolve(result, axis + 2, gaussian(sigmas, reach))
    return result


def gaussian(sigma: Tensor, radius: int) -> Tensor:
    """The weights of each sample's kernel: (B, 2 * radius + 1)."""
    distance = torch.arange(-radius, radius + 1, device=sigma.device).abs()
    weights = torch.exp(-0.5 * (distance / sigma.clamp(min=1e-3)[:, None]).square())
    weights = torch.where(distance <= TRUNCATE * sigma[:, None] + 0.5, weights, 0.0)
    return materialize(weights / weights.sum(1, keepdim=True))


def mirrored(indices: Tensor, size: int) -> Tensor:
    """Reflect indices about the outer edges of an axis."""
    wrapped = indices % (2 * size)
    return torch.minimum(wrapped, 2 * size - 1 - wrapped)


def _convolve(image: Tensor, axis: int, weights: Tensor) -> Tensor:
    size = image.shape[axis]
    radius = weights.shape[1] // 2
    indices = mirrored(torch.arange(-radius, size + radius, device=image.device), size)
    padded = materialize(image.index_select(axis, materialize(indices)))
    terms = []
    for tap in range(weights.shape[1]):
        weight = append_axes(weights[:, tap], image.ndim)
        # A voxel with no weight must not pass on its NaN.
        terms.append(torch.where(weight > 0, weight * padded.narrow(axis, tap, size), 0.0))
    return sum(terms[1:], terms[0])


def sharpen(
    image: Tensor, amount: Value, sigma: Axes = 1.0, radius: int | Sequence[int] | None = None
) -> Tensor:
    """Unsharp masking: add `amount` times what `blur` removes."""
    amount = broadcast("amount", amount, image)
    image = image.float()
    return image + amount * (image - blur(image, sigma, radius))


def lower_resolution(image: Tensor, lengths: Axes) -> Tensor:
    """Shrink to `lengths`, which are integers, by nearest neighbour, and enlarge again linearly."""
    check_image(image)
    given = by_axis("lengths", lengths, image)
    shape = image.shape[2:]
    taps: list[list[Tap]] = []
    for axis, (index, size) in enumerate(zip(grid(shape, image.device), shape, strict=True)):
        if axis not in given:
            taps.append([(index, None)])
            continue
        check_positive("lengths", given[axis])
        length = per_sample("lengths", given[axis], image, dtype=torch.int32)
        length = append_axes(length, index.ndim)
        coarse = torch.minimum((index + 0.5) * length / size - 0.5, length - 1)
        coarse_taps = linear_taps(materialize(coarse), size)
        nearest = [((2 * i + 1) * size // (2 * length), weight) for i, weight in coarse_taps]
        taps.append([(materialize(i.clamp(0, size - 1)), weight) for i, weight in nearest])
    return weighted_sum(image, taps)


def shift_channels(image: Tensor, shifts: Axes) -> Tensor:
    """Move by whole voxels, and repeat the border. A shift that is (B or 1, C) goes by channel."""
    check_image(image)
    indices = [axis_indices(image, axis) for axis in range(image.ndim)]
    for axis, value in by_axis("shifts", shifts, image).items():
        shift = per_sample("shifts", value, image, axes=2, dtype=torch.int32)
        moved = indices[axis + 2] - append_axes(shift, image.ndim)
        indices[axis + 2] = moved.clamp(0, image.shape[axis + 2] - 1)
    return torch.ops.aten._unsafe_index(image.float(), indices)


def project(image: Tensor, mode: Projection = "max") -> Tensor:
    """Reduce Z to length 1 by "max", "min", "mean", "sum" or its "center" slice."""
    check_choice("mode", mode, PROJECTIONS)
    if image.ndim != 5:
        raise ValueError(f"image must be (B, C, Z, Y, X), but it is {tuple(image.shape)}")
    if mode == "center":
        return image.narrow(2, image.shape[2] // 2, 1).float()
    reduce = {"max": torch.amax, "min": torch.amin, "mean": torch.mean, "sum": torch.sum}[mode]
    return reduce(image.float(), 2, keepdim=True)  # type: ignore[operator]

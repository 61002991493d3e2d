"""Pointwise kernels.

Images are (B, C, *spatial) of any real dtype, and results are float32. A parameter is a number, or
a tensor: (B,) for each sample, (B or 1, C) for each channel, or with a value for each voxel.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpuload import random
from gpuload.common.inductor import materialize
from gpuload.transforms.functional.arguments import (
    Axes,
    Value,
    broadcast,
    by_axis,
    check_image,
    check_positive,
    per_sample,
)
from gpuload.transforms.functional.gradients import needs_gradient, with_gradient_of
from gpuload.transforms.functional.statistics import extremes, mean
from gpuload.transforms.functional.tensors import append_axes, axis_indices

_EXACT_RATE = 6.0
_EXACT_TERMS = 24  # at that rate, a count above 24 has a probability under 1e-8


def rescale(image: Tensor, center: Value, width: Value) -> Tensor:
    """`(image - center) / width`, where a width of 0 counts as 1."""
    center, width = broadcast("center", center, image), broadcast("width", width, image)
    return (image.float() - center) / torch.where(width == 0, 1.0, width)


def gain(image: Tensor, factor: Value) -> Tensor:
    """Multiply."""
    factor = broadcast("factor", factor, image)
    return image.float() * factor


def offset(image: Tensor, amount: Value) -> Tensor:
    """Add."""
    amount = broadcast("amount", amount, image)
    return image.float() + amount


def gamma(image: Tensor, exponent: Value, *, keep_range: bool = False) -> Tensor:
    """Raise magnitudes to a positive power, and keep their signs.

    Args:
        keep_range: Map each channel's minimum and maximum to 0 and 1 first, and back afterwards.
    """
    check_positive("exponent", exponent)
    exponent = broadcast("exponent", exponent, image)
    if keep_range:
        check_image(image)
        low, high = extremes(image)
        return offset(gain(gamma(rescale(image, low, high - low), exponent), high - low), low)
    image = image.float()
    if not needs_gradient(image, exponent):
        return _signed_power(image, exponent)
    # At 0 the logarithm has no gradient. The slope there is 1 for the identity, and else 0.
    is_zero = image == 0
    elsewhere = _signed_power(torch.where(is_zero, 1.0, image), exponent)
    return torch.where(is_zero, image * (exponent == 1), elsewhere)


def _signed_power(image: Tensor, exponent: Tensor) -> Tensor:
    return torch.copysign(torch.exp(torch.log(image.abs()) * exponent), image)


def contrast(image: Tensor, factor: Value) -> Tensor:
    """Scale the distance from each channel's mean, which ignores NaN."""
    check_image(image)
    centre = append_axes(mean(image), image.ndim)
    return centre + gain(image.float() - centre, factor)


def remap(image: Tensor, levels: Sequence[Value] | Tensor) -> Tensor:
    """A piecewise linear curve over each channel's range, from its minimum to its maximum.

    Args:
        levels: K values, or a (B, K) tensor: where K evenly spaced points of the range go, as
            fractions of it.
    """
    check_image(image)
    levels = levels.unbind(-1) if isinstance(levels, Tensor) else levels
    if len(levels) < 2:
        raise ValueError(f"levels has {len(levels)} values, but a curve needs at least 2")
    heights = [broadcast("levels", level, image) for level in levels]
    low, high = extremes(image)
    place = rescale(image, low, high - low) * (len(heights) - 1)
    result = heights[0]
    for i in range(len(heights) - 1):
        result = result + gain((place - i).clamp(0, 1), heights[i + 1] - heights[i])
    return offset(gain(result, high - low), low)


def cutout(image: Tensor, start: Axes, size: Axes, fill: Value = 0.0) -> Tensor:
    """Set a box to `fill`. `start` and `size` are integers. A box spans the axes that they omit."""
    check_image(image)
    starts, sizes = by_axis("start", start, image), by_axis("size", size, image)
    if len(starts) != len(sizes):
        raise ValueError(f"start is for {len(starts)} axes, but size for {len(sizes)}")
    covered: Tensor | bool = True
    for axis in starts:
        first = per_sample("start", starts[axis], image, dtype=torch.int32)
        length = per_sample("size", sizes[axis], image, dtype=torch.int32)
        at = axis_indices(image, axis + 2) - append_axes(first, image.ndim)
        covered = (at >= 0) & (at < append_axes(length, image.ndim)) & covered
    assert isinstance(covered, Tensor)
    return torch.where(covered, broadcast("fill", fill, image), image.float())


def noise(image: Tensor, std: Value, rng: Tensor | torch.Generator | None = None) -> Tensor:
    """Add Gaussian noise, which is independent for every sample, channel and voxel.

    Args:
        rng: Keys, (B,), or a generator, which is advanced. None is torch's global generator.
            Compiled code needs keys.
    """
    check_positive("std", std, or_zero=True)
    std = broadcast("std", std, image)
    keys = random.keys_for(image, rng, "rng")
    return add_noise(image, std, random.normal(keys, image.shape[1:]))


def add_noise(image: Tensor, std: Tensor, normal: Tensor) -> Tensor:
    """`noise`, for standard normal values that are drawn already."""
    return offset(image, gain(normal, std))


def poisson(rate: Tensor, normal: Tensor) -> Tensor:
    """The Poisson count at the same quantile as a standard normal value, element by element.

    Small rates sum the distribution exactly. Larger ones use its Cornish-Fisher expansion, whose
    cumulative distribution is off by less than 0.001. The gradient is that of the mean, `rate`.
    """
    return with_gradient_of(rate, _poisson_counts(rate.detach().float(), normal.detach()))


def _poisson_counts(rate: Tensor, normal: Tensor) -> Tensor:
    small = materialize(rate.clamp(max=_EXACT_RATE))
    quantile = materialize(torch.special.ndtr(normal))
    term = total = torch.exp(-small)
    count = torch.zeros_like(small)
    for k in range(1, _EXACT_TERMS + 1):
        # A quantile that has rounded to 1 is above every total, so the terms say where to stop.
        count = count + ((quantile > total) & ((term > 3e-8) | (k <= small)))
        term = term * small * (1 / k)
        total = total + term
    root = rate.clamp(min=_EXACT_RATE).sqrt()
    square = normal * normal
    large = rate + root * normal + (square + 2) / 6 - normal * (square + 2) / (72 * root)
    return torch.where(rate < _EXACT_RATE, count, large.floor().clamp(min=0))

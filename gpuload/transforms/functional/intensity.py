"""Pointwise kernels.

Images are (B, C, *spatial) of any real dtype, and results are float32. Parameters are (B,) or
(B, C) unless stated.
"""

import torch
from torch import Tensor

from gpuload.common.inductor import materialize
from gpuload.transforms.functional.statistics import extremes, mean
from gpuload.transforms.functional.tensors import append_axes, axis_indices

_EXACT_RATE = 6.0
_EXACT_TERMS = 24  # at that rate, a count above 24 has a probability under 1e-8


def rescale(image: Tensor, center: Tensor, width: Tensor) -> Tensor:
    """`(image - center) / width`, where a width of 0 counts as 1."""
    width = torch.where(width == 0, 1.0, width)
    return (image.float() - append_axes(center, image.ndim)) / append_axes(width, image.ndim)


def gain(image: Tensor, factor: Tensor) -> Tensor:
    """Multiply. `factor` may also have a value for every voxel."""
    return image.float() * append_axes(factor, image.ndim)


def offset(image: Tensor, amount: Tensor) -> Tensor:
    """Add. `amount` may also have a value for every voxel."""
    return image.float() + append_axes(amount, image.ndim)


def gamma(image: Tensor, exponent: Tensor) -> Tensor:
    """Raise magnitudes to a positive power, and keep their signs."""
    image = image.float()
    power = torch.exp(torch.log(image.abs()) * append_axes(exponent, image.ndim))
    return torch.copysign(power, image)


def contrast(image: Tensor, factor: Tensor) -> Tensor:
    """Scale the distance from each channel's mean, which ignores NaN."""
    centre = append_axes(mean(image), image.ndim)
    return centre + gain(image.float() - centre, factor)


def remap(image: Tensor, levels: Tensor) -> Tensor:
    """A piecewise linear curve over each channel's range, from its minimum to its maximum.

    Args:
        levels: (B, K): where K evenly spaced points of the range go, as fractions of it.
    """
    low, high = extremes(image)
    place = rescale(image, low, high - low) * (levels.shape[1] - 1)
    result = append_axes(levels[:, 0], image.ndim)
    for i in range(levels.shape[1] - 1):
        result = result + gain((place - i).clamp(0, 1), levels[:, i + 1] - levels[:, i])
    return offset(gain(result, high - low), low)


def cutout(image: Tensor, start: Tensor, size: Tensor, fill: Tensor) -> Tensor:
    """Set boxes to `fill`. `start` and `size` are integers, (B, boxes, n) for the last n axes."""
    result = image.float()
    for box in range(start.shape[1]):
        covered: Tensor | bool = True
        for axis in range(-start.shape[2], 0):
            at = axis_indices(image, axis) - append_axes(start[:, box, axis], image.ndim)
            covered = (at >= 0) & (at < append_axes(size[:, box, axis], image.ndim)) & covered
        assert isinstance(covered, Tensor)
        result = torch.where(covered, fill, result)
    return result


def poisson(rate: Tensor, normal: Tensor) -> Tensor:
    """The Poisson count at the same quantile as a standard normal value, element by element.

    Small rates sum the distribution exactly. Larger ones use its Cornish-Fisher expansion, whose
    cumulative distribution is off by less than 0.001.
    """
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

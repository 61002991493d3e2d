"""Bring each sample to a common scale, by its own statistics. NaN is ignored, and stays NaN."""

import torch
from torch import Tensor

from gpuload.transforms.functional.arguments import Value, check_image, per_sample
from gpuload.transforms.functional.intensity import rescale
from gpuload.transforms.functional.statistics import aligned_mask, mean_and_std, percentiles


def percentile_normalize(
    image: Tensor,
    lower: Value = 1.0,
    upper: Value = 99.0,
    *,
    clip: bool = False,
    where: Tensor | None = None,
    per_channel: bool = True,
) -> Tensor:
    """Map two exact percentiles of each sample to 0 and 1. If they are equal, it only subtracts.

    Args:
        image: Any real dtype, (B, C, *spatial). The result is float32.
        lower, upper: From 0 to 100. With a value for each sample, samples are taken one by one.
        clip: Limit the result to [0, 1].
        where: A mask, with or without channels. Only voxels under it count, unless it is empty.
        per_channel: If false, the channels share their statistics.
    """
    values, mask = _population(image, where, per_channel)
    first = per_sample("lower", lower, image, dtype=torch.float64)
    second = per_sample("upper", upper, image, dtype=torch.float64)
    are_numbers = not isinstance(lower, Tensor) and not isinstance(upper, Tensor)
    if are_numbers and not 0 <= lower < upper <= 100:
        raise ValueError(f"lower={lower!r} must be below upper={upper!r}, and both from 0 to 100")
    q = torch.stack(torch.broadcast_tensors(first, second), -1)
    low, high = percentiles(values, q[0] if q.shape[0] == 1 else q, mask).unbind(-1)
    return to_unit_range(image, low, high, clip)


def standardize(image: Tensor, *, where: Tensor | None = None, per_channel: bool = True) -> Tensor:
    """Subtract the mean and divide by the population deviation. A constant patch becomes 0.

    The arguments are as in `percentile_normalize`.
    """
    mean, std = mean_and_std(*_population(image, where, per_channel))
    return rescale(image, mean, std)


def to_unit_range(image: Tensor, low: Tensor, high: Tensor, clip: bool) -> Tensor:
    scaled = rescale(image, low, high - low)
    return scaled.clamp(0, 1) if clip else scaled


def _population(
    image: Tensor, where: Tensor | None, per_channel: bool
) -> tuple[Tensor, Tensor | None]:
    """The image and the mask, with one channel for each set of statistics."""
    check_image(image)
    if per_channel:
        return image, where
    mask = None if where is None else aligned_mask(where, image).expand_as(image).unsqueeze(1)
    return image.unsqueeze(1), mask

"""Noise. It is independent for every sample, image, channel and voxel."""

import torch
from torch import Tensor

from gpuload.transforms import functional as F
from gpuload.transforms.functional.intensity import add_noise
from gpuload.transforms.intensity.base import KEEPS_SCALE, Target, amount_units, intensity_step
from gpuload.transforms.running.factory import Spec, factory
from gpuload.transforms.steps import options
from gpuload.transforms.steps.options import Channels, Names, Range
from gpuload.transforms.steps.step import Draws


def _normal(target: Target, draws: Draws) -> Tensor:
    return draws.normal(target.image.shape[1:], target.position)


def _additive(target: Target, draws: Draws) -> Tensor:
    return add_noise(target.image, draws.draw("std"), _normal(target, draws))


@factory
def random_noise(
    std: Range = (0.0, 0.1), *, p: float = 1.0, channels: Channels = None, on: Names = None
) -> Spec:
    """Add Gaussian noise. One number is that exact standard deviation."""
    ends = options.interval("std", std, least=0)
    return intensity_step(_additive, {"std": ends}, amount_units("std", ends))


def _multiplicative(target: Target, draws: Draws) -> Tensor:
    return F.gain(target.image, 1 + F.gain(_normal(target, draws), draws.draw("std")))


@factory
def random_multiplicative_noise(
    std: Range = (0.0, 0.1), *, p: float = 1.0, channels: Channels = None, on: Names = None
) -> Spec:
    """Multiply each voxel by a Gaussian value with mean 1."""
    ends = options.interval("std", std, least=0)
    return intensity_step(_multiplicative, {"std": ends}, KEEPS_SCALE)


def _poisson(target: Target, draws: Draws) -> Tensor:
    image = target.image.float()
    photons = draws.draw("photons")
    counts = F.poisson(F.gain(image.clamp(min=0), photons), _normal(target, draws))
    return torch.where(image > 0, F.rescale(counts, 0.0, photons), image)


@factory
def random_poisson_noise(
    photons: Range = 1.0, *, p: float = 1.0, channels: Channels = None, on: Names = None
) -> Spec:
    """Shot noise: `Poisson(x * photons) / photons`. Negative values are left alone.

    Args:
        photons: How many a value of 1 stands for. The default suits raw counts; after scaling to
            [0, 1], give tens to thousands.
    """
    ends = options.interval("photons", photons, positive=True)
    return intensity_step(_poisson, {"photons": ends}, KEEPS_SCALE)

"""Noise. It is independent for every sample, image, channel and voxel."""

import torch
from torch import Tensor

from gpuload.transforms import functional as F
from gpuload.transforms.engine import options
from gpuload.transforms.engine.options import Channels, Names, Range
from gpuload.transforms.engine.step import Draws
from gpuload.transforms.engine.transform import Transform
from gpuload.transforms.intensity.base import Subject, adjustment


def _normal(subject: Subject, draws: Draws) -> Tensor:
    return draws.normal(subject.image.shape[1:], subject.position)


def _additive(subject: Subject, draws: Draws) -> Tensor:
    return F.offset(subject.image, F.gain(_normal(subject, draws), draws.between("std", 1)))


def random_noise(
    std: Range = (0.0, 0.1), *, p: float = 1.0, channels: Channels = None, on: Names = None
) -> Transform:
    """Add Gaussian noise. One number is that exact deviation."""
    return adjustment(random_noise, locals(), _additive, options.interval("std", std, least=0))


def _multiplicative(subject: Subject, draws: Draws) -> Tensor:
    return F.gain(subject.image, 1 + F.gain(_normal(subject, draws), draws.between("std", 1)))


def random_multiplicative_noise(
    std: Range = (0.0, 0.1), *, p: float = 1.0, channels: Channels = None, on: Names = None
) -> Transform:
    """Multiply each voxel by a Gaussian value with mean 1."""
    ends = options.interval("std", std, least=0)
    return adjustment(random_multiplicative_noise, locals(), _multiplicative, ends)


def _poisson(subject: Subject, draws: Draws) -> Tensor:
    image, photons = subject.image.float(), draws.between("photons", 1)
    counts = F.poisson(F.gain(image.clamp(min=0), photons), _normal(subject, draws))
    return torch.where(image > 0, F.rescale(counts, torch.zeros_like(photons), photons), image)


def random_poisson_noise(
    photons: Range = 1.0, *, p: float = 1.0, channels: Channels = None, on: Names = None
) -> Transform:
    """Shot noise: `Poisson(x * photons) / photons`. Negative values are left alone.

    Args:
        photons: How many a value of 1 stands for. The default suits raw counts; after scaling to
            [0, 1], give tens to thousands.
    """
    ends = options.interval("photons", photons, positive=True)
    return adjustment(random_poisson_noise, locals(), _poisson, ends)

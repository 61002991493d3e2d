"""Random steps that change each voxel by itself. One number in place of a range is that value."""

from dataclasses import dataclass

from torch import Tensor

from gpuload import random
from gpuload.transforms import functional as F
from gpuload.transforms import options
from gpuload.transforms.functional.tensors import spread
from gpuload.transforms.options import Channels, Names, Range
from gpuload.transforms.pipeline import Transform, single
from gpuload.transforms.step import Batch, Draws, Intensity


@dataclass(frozen=True)
class _Gamma(Intensity):
    name = "random_gamma"

    def adjust(self, image: Tensor, draws: Draws, batch: Batch, position: int) -> Tensor:
        return F.gamma(image, draws.between(1))


def random_gamma(
    gamma: Range = (0.7, 1.5), *, p: float = 1.0, channels: Channels = None, on: Names = None
) -> Transform:
    """`sign(x) * |x| ** gamma`. It fixes 0 and 1, so normalize first."""
    numbers = [options.probability(p), *options.interval("gamma", gamma, positive=True)]
    step = _Gamma(options.names("on", on), options.channels(channels))
    return single(step, numbers, options.describe(random_gamma, locals()))


@dataclass(frozen=True)
class _Gain(Intensity):
    name = "random_gain"

    def adjust(self, image: Tensor, draws: Draws, batch: Batch, position: int) -> Tensor:
        return image.float() * spread(draws.between(1), image.ndim)


def random_gain(
    gain: Range = (0.75, 1.25), *, p: float = 1.0, channels: Channels = None, on: Names = None
) -> Transform:
    """Multiply by `gain`."""
    numbers = [options.probability(p), *options.interval("gain", gain)]
    step = _Gain(options.names("on", on), options.channels(channels))
    return single(step, numbers, options.describe(random_gain, locals()))


@dataclass(frozen=True)
class _Noise(Intensity):
    name = "random_noise"

    def adjust(self, image: Tensor, draws: Draws, batch: Batch, position: int) -> Tensor:
        noise = random.normal(random.fold(draws.keys, position), image.shape[1:])
        return image.float() + spread(draws.between(1), image.ndim) * noise


def random_noise(
    std: Range = (0.0, 0.1), *, p: float = 1.0, channels: Channels = None, on: Names = None
) -> Transform:
    """Add Gaussian noise, independent for every sample, image, channel and voxel."""
    numbers = [options.probability(p), *options.interval("std", std, least=0)]
    step = _Noise(options.names("on", on), options.channels(channels))
    return single(step, numbers, options.describe(random_noise, locals()))

"""Steps that scale each sample and channel by its own statistics."""

from dataclasses import dataclass

from torch import Tensor

from gpuload.transforms import functional as F
from gpuload.transforms import options
from gpuload.transforms.options import Channels, Names
from gpuload.transforms.pipeline import Transform, single
from gpuload.transforms.step import Batch, Draws, Intensity, mask_entry


@dataclass(frozen=True)
class _Statistic(Intensity):
    random = False
    where: str | None

    def mask(self, image: Tensor, batch: Batch) -> Tensor | None:
        if self.where is None:
            return None
        mask = mask_entry(batch, self.where, image, self.name)
        if mask.shape[1] not in (1, image.shape[1]):
            raise ValueError(
                f"{self.name} needs where={self.where!r} to have 1 channel or the image's "
                f"{image.shape[1]}, not {mask.shape[1]}"
            )
        return mask


@dataclass(frozen=True)
class _Percentiles(_Statistic):
    name = "percentile_normalize"
    clip: bool

    def adjust(self, image: Tensor, draws: Draws, batch: Batch, position: int) -> Tensor:
        low, high = F.percentiles(image, draws.numbers, self.mask(image, batch)).unbind(-1)
        scaled = F.rescale(image, low, high - low)
        return scaled.clamp(0, 1) if self.clip else scaled


def percentile_normalize(
    lower: float = 1.0,
    upper: float = 99.0,
    clip: bool = False,
    *,
    where: str | None = None,
    channels: Channels = None,
    on: Names = None,
) -> Transform:
    """Map two exact percentiles (0 to 100) to 0 and 1. A constant patch gives 0.

    Args:
        clip: Limit the result to [0, 1].
        where: The name of a mask. Only voxels under it count, unless it is empty.
    """
    bounds = options.number("lower", lower, 0, 100), options.number("upper", upper, 0, 100)
    if lower >= upper:
        raise ValueError(f"lower={lower!r} must be below upper={upper!r}")
    step = _Percentiles(
        options.names("on", on),
        options.channels(channels),
        options.name("where", where),
        bool(clip),
    )
    return single(step, bounds, options.describe(percentile_normalize, locals()))


@dataclass(frozen=True)
class _Standardize(_Statistic):
    name = "standardize"

    def adjust(self, image: Tensor, draws: Draws, batch: Batch, position: int) -> Tensor:
        return F.rescale(image, *F.mean_and_std(image, self.mask(image, batch)))


def standardize(
    *, where: str | None = None, channels: Channels = None, on: Names = None
) -> Transform:
    """Subtract the mean and divide by the population deviation. A constant patch gives 0."""
    step = _Standardize(
        options.names("on", on), options.channels(channels), options.name("where", where)
    )
    return single(step, (), options.describe(standardize, locals()))

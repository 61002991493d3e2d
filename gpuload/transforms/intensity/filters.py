"""Random steps that combine or displace neighbouring voxels of images. Masks stay where they are.

A range is drawn once for all axes, and a list of ranges gives the last axes.
"""

import math

import torch
from torch import Tensor

from gpuload.common.inductor import materialize
from gpuload.transforms import functional as F
from gpuload.transforms.engine import options
from gpuload.transforms.engine.options import Channels, Names, Range, Ranges
from gpuload.transforms.engine.step import Draws, axis_name, last_axes
from gpuload.transforms.engine.transform import Transform
from gpuload.transforms.functional.filters import TRUNCATE
from gpuload.transforms.intensity.base import Subject, adjustment

_LEAST_RADIUS = 4


def _along_axes(subject: Subject, draws: Draws, name: str, count: int | None) -> list[Tensor]:
    shape = subject.image.shape[2:]
    if count is None:
        return [draws.between(name, 1)] * len(shape)
    axes = last_axes(subject.step, name, count, shape)
    return [draws.between(f"{name}_{axis_name(a, shape)}", 1 + 2 * i) for i, a in enumerate(axes)]


def _gaussian(sigma: Ranges) -> tuple[int | None, list[float], int | tuple[int, ...]]:
    """The kernel's radius is structure. It grows by doubling, so that most edits share a graph."""
    count, ends = options.intervals("sigma", sigma, least=0)
    needed = [max(int(TRUNCATE * high + 0.5), _LEAST_RADIUS) for high in ends[1::2]]
    radii = tuple(2 ** math.ceil(math.log2(radius)) for radius in needed)
    return count, ends, radii[0] if count is None else radii


def _blur(
    subject: Subject, draws: Draws, count: int | None, radius: int | tuple[int, ...]
) -> Tensor:
    return F.blur(
        subject.image, torch.stack(_along_axes(subject, draws, "sigma", count), 1), radius
    )


def random_blur(
    sigma: Ranges = (0.25, 1.0), *, p: float = 1.0, channels: Channels = None, on: Names = None
) -> Transform:
    """Gaussian blur, as `scipy.ndimage.gaussian_filter`. `sigma` is in voxels."""
    count, ends, radius = _gaussian(sigma)
    return adjustment(random_blur, locals(), _blur, ends, count, radius)


def _sharpen(
    subject: Subject, draws: Draws, count: int | None, radius: int | tuple[int, ...]
) -> Tensor:
    sigma = torch.stack(_along_axes(subject, draws, "sigma", count), 1)
    return F.sharpen(subject.image, draws.between("amount", 1 + 2 * (count or 1)), sigma, radius)


def random_sharpen(
    amount: Range = (0.5, 2.0),
    sigma: Ranges = 1.0,
    *,
    p: float = 1.0,
    channels: Channels = None,
    on: Names = None,
) -> Transform:
    """Unsharp masking: `x + amount * (x - blur(x, sigma))`."""
    count, ends, radius = _gaussian(sigma)
    numbers = [*ends, *options.interval("amount", amount)]
    return adjustment(random_sharpen, locals(), _sharpen, numbers, count, radius)


def _low_resolution(subject: Subject, draws: Draws, count: int | None) -> Tensor:
    scales = _along_axes(subject, draws, "scale", count)
    sizes = subject.image.shape[-len(scales) :]
    lengths = [
        (scale * size).round().clamp(min=1) for scale, size in zip(scales, sizes, strict=True)
    ]
    return F.lower_resolution(subject.image, materialize(torch.stack(lengths, 1)))


def random_low_resolution(
    scale: Ranges = (0.5, 1.0), *, p: float = 1.0, channels: Channels = None, on: Names = None
) -> Transform:
    """Shrink to `scale` times the size by nearest neighbour, and enlarge again linearly."""
    count, ends = options.intervals("scale", scale, positive=True)
    options.number("scale", max(ends), 0, 1)
    return adjustment(random_low_resolution, locals(), _low_resolution, ends, count)


def _channel_shift(subject: Subject, draws: Draws, count: int | None, per_channel: bool) -> Tensor:
    image, shifts = subject.image, []
    axes = last_axes(subject.step, "shift", count or image.ndim - 2, image.shape[2:])
    drawn = draws.uniform(0, (image.shape[1] if per_channel else 1, len(axes)))
    for i in range(len(axes)):
        low, high = [draws.number(end + 2 * (i if count else 0)) for end in (1, 2)]
        shifts.append(low + (drawn[..., i] * (high - low + 1)).floor())
    return F.shift_channels(image, draws.note("shift", materialize(torch.stack(shifts, -1))))


def random_channel_shift(
    shift: Ranges = 1,
    *,
    per_channel: bool = True,
    p: float = 1.0,
    channels: Channels = None,
    on: Names = None,
) -> Transform:
    """Misregister channels by whole voxels, repeating the border.

    To shift values instead, use `random_offset(per_channel=True)`.

    Args:
        shift: A range, or one number for ± that, drawn for each axis. `[3, 0, 0]` moves only Z.
        per_channel: If false, the channels move together, like a focus error.
    """
    count, ends = options.intervals("shift", shift, symmetric=True)
    if not all(end.is_integer() for end in ends):
        raise ValueError(f"shift={shift!r} must be in whole voxels")
    return adjustment(
        random_channel_shift, locals(), _channel_shift, ends, count, bool(per_channel)
    )

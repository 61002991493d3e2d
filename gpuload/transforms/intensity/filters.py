"""Random steps that combine or displace neighbouring voxels of images. Masks stay where they are.

A range is drawn once for all axes, and a list of ranges gives the last axes.
"""

import math

import torch
from torch import Tensor

from gpuload.common.inductor import materialize
from gpuload.transforms import functional as F
from gpuload.transforms.functional.filters import TRUNCATE
from gpuload.transforms.intensity.base import KEEPS_SCALE, Target, intensity_step
from gpuload.transforms.running.factory import Spec, factory
from gpuload.transforms.steps import options
from gpuload.transforms.steps.options import Channels, Interval, Names, Range, Ranges
from gpuload.transforms.steps.step import Draws

_MIN_RADIUS = 4


def _draw_per_axis(target: Target, draws: Draws, option: str) -> list[Tensor]:
    ranges = draws.step.axis_ranges(option, target.image.shape[2:])
    return [draws.draw(parameter) for parameter in ranges.values()]


def _radius(sigmas: dict[str, Interval]) -> int | tuple[int, ...]:
    """The kernel's radius is structure. It is a power of two, so that most edits share a graph."""
    needed = [max(int(TRUNCATE * high + 0.5), _MIN_RADIUS) for _, high in sigmas.values()]
    radii = tuple(2 ** math.ceil(math.log2(radius)) for radius in needed)
    return radii[0] if "sigma" in sigmas else radii


def _blur(target: Target, draws: Draws, radius: int | tuple[int, ...]) -> Tensor:
    return F.blur(target.image, _draw_per_axis(target, draws, "sigma"), radius)


@factory
def random_blur(
    sigma: Ranges = (0.25, 1.0), *, p: float = 1.0, channels: Channels = None, on: Names = None
) -> Spec:
    """Gaussian blur, as `scipy.ndimage.gaussian_filter`. `sigma` is in voxels."""
    sigmas = options.intervals("sigma", sigma, least=0)
    return intensity_step(_blur, sigmas, KEEPS_SCALE, radius=_radius(sigmas))


def _sharpen(target: Target, draws: Draws, radius: int | tuple[int, ...]) -> Tensor:
    sigma = _draw_per_axis(target, draws, "sigma")
    return F.sharpen(target.image, draws.draw("amount"), sigma, radius)


@factory
def random_sharpen(
    amount: Range = (0.5, 2.0),
    sigma: Ranges = 1.0,
    *,
    p: float = 1.0,
    channels: Channels = None,
    on: Names = None,
) -> Spec:
    """Unsharp masking: `x + amount * (x - blur(x, sigma))`."""
    sigmas = options.intervals("sigma", sigma, least=0)
    ranges = {**sigmas, "amount": options.interval("amount", amount)}
    return intensity_step(_sharpen, ranges, KEEPS_SCALE, radius=_radius(sigmas))


def _low_resolution(target: Target, draws: Draws) -> Tensor:
    scales = _draw_per_axis(target, draws, "scale")
    sizes = target.image.shape[-len(scales) :]
    lengths = [(scale * n).round().clamp(min=1) for scale, n in zip(scales, sizes, strict=True)]
    return F.lower_resolution(target.image, materialize(torch.stack(lengths, 1)).unbind(1))


@factory
def random_low_resolution(
    scale: Ranges = (0.5, 1.0), *, p: float = 1.0, channels: Channels = None, on: Names = None
) -> Spec:
    """Shrink to `scale` times the size by nearest neighbour, and enlarge again linearly."""
    return intensity_step(_low_resolution, options.fraction_intervals("scale", scale), KEEPS_SCALE)


def _channel_shift(target: Target, draws: Draws, per_channel: bool) -> Tensor:
    image = target.image
    ranges = draws.step.axis_ranges("shift", image.shape[2:])
    uniform = draws.uniform((image.shape[1] if per_channel else 1, len(ranges)))
    shifts = []
    for i, parameter in enumerate(ranges.values()):
        low, high = draws.ends(parameter)
        shifts.append(low + (uniform[..., i] * (high - low + 1)).floor())
    drawn = draws.record("shift", materialize(torch.stack(shifts, -1)))
    return F.shift_channels(image, drawn.unbind(-1))


@factory
def random_channel_shift(
    shift: Ranges = 1,
    *,
    per_channel: bool = True,
    p: float = 1.0,
    channels: Channels = None,
    on: Names = None,
) -> Spec:
    """Misregister channels by an integer number of voxels, repeating the border.

    To shift values instead, use `random_offset(per_channel=True)`.

    Args:
        shift: A range, or one number for ± that, drawn for each axis. `[3, 0, 0]` moves only Z.
        per_channel: If false, the channels move together, like a focus error.
    """
    ranges = options.intervals("shift", shift, symmetric=True)
    if not all(end.is_integer() for ends in ranges.values() for end in ends):
        raise ValueError(f"shift={shift!r} must be an integer number of voxels")
    return intensity_step(_channel_shift, ranges, KEEPS_SCALE, per_channel=bool(per_channel))

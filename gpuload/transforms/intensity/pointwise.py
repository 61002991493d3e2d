"""Random steps that change each voxel by itself.

One number in place of a range is that exact value. With `per_channel`, each channel draws its own.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from gpuload.common.inductor import materialize
from gpuload.transforms import functional as F
from gpuload.transforms.functional.tensors import append_axes
from gpuload.transforms.intensity.base import (
    KEEPS_SCALE,
    Target,
    Units,
    amount_units,
    intensity_step,
)
from gpuload.transforms.running.factory import Parameters, Spec, factory
from gpuload.transforms.steps import options
from gpuload.transforms.steps.options import Channels, Interval, Names, Range, Ranges
from gpuload.transforms.steps.step import Draws

Kernel = Callable[..., Tensor]


def _run_kernel(
    target: Target, draws: Draws, kernel: Kernel, name: str, per_channel: bool, **settings: bool
) -> Tensor:
    shape = (target.image.shape[1],) if per_channel else ()
    return kernel(target.image, draws.draw(name, shape), **settings)


def _kernel_step(
    kernel: Kernel, ends: Interval, units: Units, per_channel: bool, **settings: bool
) -> Spec:
    """The step for a kernel that has one parameter, which is named after it."""
    name = kernel.__name__
    shared = {"kernel": kernel, "name": name, "per_channel": bool(per_channel)}
    return intensity_step(_run_kernel, {name: ends}, units, **shared, **settings)


@factory
def random_gamma(
    gamma: Range = (0.7, 1.5),
    *,
    keep_range: bool = False,
    per_channel: bool = False,
    p: float = 1.0,
    channels: Channels = None,
    on: Names = None,
) -> Spec:
    """`sign(x) * |x| ** gamma`. It leaves 0 and 1 as they are, so normalize first.

    Args:
        keep_range: Map each channel's minimum and maximum to 0 and 1 first, and back afterwards, as
            in VisCy and MONAI. The image may then have any scale.
    """
    ends = options.interval("gamma", gamma, positive=True)
    units = KEEPS_SCALE if keep_range else Units()
    return _kernel_step(F.gamma, ends, units, per_channel, keep_range=bool(keep_range))


@factory
def random_gain(
    gain: Range = (0.75, 1.25),
    *,
    per_channel: bool = False,
    p: float = 1.0,
    channels: Channels = None,
    on: Names = None,
) -> Spec:
    """Multiply by `gain`."""
    return _kernel_step(F.gain, options.interval("gain", gain), Units(), per_channel)


@factory
def random_offset(
    offset: Range = (-0.1, 0.1),
    *,
    per_channel: bool = False,
    p: float = 1.0,
    channels: Channels = None,
    on: Names = None,
) -> Spec:
    """Add `offset`."""
    ends = options.interval("offset", offset)
    return _kernel_step(F.offset, ends, amount_units("offset", ends), per_channel)


@factory
def random_contrast(
    contrast: Range = (0.75, 1.25),
    *,
    per_channel: bool = False,
    p: float = 1.0,
    channels: Channels = None,
    on: Names = None,
) -> Spec:
    """Multiply the distance from each channel's mean by `contrast`."""
    ends = options.interval("contrast", contrast, least=0)
    return _kernel_step(F.contrast, ends, KEEPS_SCALE, per_channel)


def _invert(target: Target, draws: Draws) -> Tensor:
    return F.offset(-target.image.float(), draws.fixed("maximum"))


def _solarize(target: Target, draws: Draws) -> Tensor:
    image = target.image.float()
    return torch.where(image < draws.fixed("threshold"), image, _invert(target, draws))


@factory
def random_invert(
    maximum: float = 0.0,
    *,
    threshold: float | None = None,
    p: float = 1.0,
    channels: Channels = None,
    on: Names = None,
) -> Spec:
    """`maximum - x`. The default negates, which suits standardized images.

    Args:
        threshold: Leave the values below this as they are. That is called solarizing.
    """
    parameters = {"maximum": options.number("maximum", maximum)}
    units = Units("kept", "maximum" if maximum == 1 else None)
    if threshold is None:
        return intensity_step(_invert, parameters, units)
    parameters["threshold"] = options.number("threshold", threshold)
    return intensity_step(_solarize, parameters, units)


def _histogram_shift(target: Target, draws: Draws, points: int) -> Tensor:
    place = torch.arange(points, device=target.image.device)
    shift = (draws.uniform((points,)) - 0.5) * draws.fixed("strength")
    is_inner = (place > 0) & (place < points - 1)
    levels = materialize((place + shift * is_inner) / (points - 1))
    return F.remap(target.image, draws.record("levels", levels))


@factory
def random_histogram_shift(
    strength: float = 1.0,
    points: int = 6,
    *,
    p: float = 1.0,
    channels: Channels = None,
    on: Names = None,
) -> Spec:
    """Map values through a random rising curve that keeps each channel's minimum and maximum.

    Args:
        strength: From 0 to 1. At 1, each inner point moves up to halfway to its neighbours.
        points: How many evenly spaced points the curve has, with its ends.
    """
    (points,) = options.integers("points", points, 3)
    parameters = {"strength": options.fraction("strength", strength)}
    return intensity_step(_histogram_shift, parameters, KEEPS_SCALE, points=points)


def _cutout(target: Target, draws: Draws, count: int) -> Tensor:
    shape = target.image.shape[2:]
    places = draws.uniform((count, 3))
    starts, sizes = [], []
    for i, (axis, parameter) in enumerate(draws.step.axis_ranges("fraction", shape).items()):
        fraction = draws.draw_unrecorded(parameter, (count, 3))[..., i]
        sizes.append((fraction * shape[axis]).round().clamp(min=1))
        starts.append((places[..., i] * (shape[axis] - sizes[-1] + 1)).floor())
    start = draws.record("start", materialize(torch.stack(starts, -1).to(torch.int32)))
    size = draws.record("size", materialize(torch.stack(sizes, -1).to(torch.int32)))
    image, fill = target.image, draws.fixed("fill")
    for box in range(count):
        image = F.cutout(image, start[:, box].unbind(1), size[:, box].unbind(1), fill)
    return image


@factory
def random_cutout(
    fraction: Ranges = (0.1, 0.3),
    count: int = 1,
    fill: float = 0.0,
    *,
    p: float = 1.0,
    channels: Channels = None,
    on: Names = None,
) -> Spec:
    """Set `count` boxes, each wholly inside the image, to `fill`.

    Args:
        fraction: A box's length as a fraction of the image's, drawn for each axis. With a list for
            the last axes, boxes span the others.
    """
    (count,) = options.integers("count", count, 1)
    ranges = options.fraction_intervals("fraction", fraction)
    parameters: Parameters = {**ranges, "fill": options.real("fill", fill)}
    return intensity_step(_cutout, parameters, KEEPS_SCALE, count=count)


def _channel_dropout(target: Target, draws: Draws, keep_one: bool) -> Tensor:
    uniform = materialize(draws.uniform(target.image.shape[1:2]))
    dropped = uniform < draws.fixed("rate")
    if keep_one and len(target.channels) == target.channel_count:
        dropped = dropped & (uniform < uniform.amax(1, keepdim=True))
    dropped = append_axes(draws.record("dropped", dropped), target.image.ndim)
    return torch.where(dropped, draws.fixed("fill"), target.image.float())


@factory
def random_channel_dropout(
    rate: float = 0.5,
    fill: float = 0.0,
    *,
    keep_one: bool = True,
    p: float = 1.0,
    channels: Channels = None,
    on: Names = None,
) -> Spec:
    """Set each channel to `fill` with probability `rate`.

    Args:
        keep_one: Keep one channel, where all of the image's channels would be dropped.
    """
    parameters = {"rate": options.fraction("rate", rate), "fill": options.real("fill", fill)}
    return intensity_step(_channel_dropout, parameters, KEEPS_SCALE, keep_one=bool(keep_one))

"""Random steps that change each voxel by itself.

One number in place of a range is that exact value. With `per_channel`, each channel draws its own.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from gpuload.common.inductor import materialize
from gpuload.transforms import functional as F
from gpuload.transforms.engine import options
from gpuload.transforms.engine.options import Channels, Names, Range, Ranges
from gpuload.transforms.engine.step import Draws, last_axes
from gpuload.transforms.engine.transform import Transform
from gpuload.transforms.functional.tensors import spread
from gpuload.transforms.intensity.base import Subject, adjustment

Kernel = Callable[[Tensor, Tensor], Tensor]


def _one_parameter(
    subject: Subject, draws: Draws, kernel: Kernel, name: str, per_channel: bool
) -> Tensor:
    if per_channel:
        return kernel(subject.image, draws.between(name, 1, subject.image.shape[1:2]))
    return kernel(subject.image, draws.between(name, 1))


def random_gamma(
    gamma: Range = (0.7, 1.5),
    *,
    per_channel: bool = False,
    p: float = 1.0,
    channels: Channels = None,
    on: Names = None,
) -> Transform:
    """`sign(x) * |x| ** gamma`. It fixes 0 and 1, so normalize first."""
    ends = options.interval("gamma", gamma, positive=True)
    return adjustment(
        random_gamma, locals(), _one_parameter, ends, F.gamma, "gamma", bool(per_channel)
    )


def random_gain(
    gain: Range = (0.75, 1.25),
    *,
    per_channel: bool = False,
    p: float = 1.0,
    channels: Channels = None,
    on: Names = None,
) -> Transform:
    """Multiply by `gain`."""
    ends = options.interval("gain", gain)
    return adjustment(
        random_gain, locals(), _one_parameter, ends, F.gain, "gain", bool(per_channel)
    )


def random_offset(
    offset: Range = (-0.1, 0.1),
    *,
    per_channel: bool = False,
    p: float = 1.0,
    channels: Channels = None,
    on: Names = None,
) -> Transform:
    """Add `offset`."""
    ends = options.interval("offset", offset)
    return adjustment(
        random_offset, locals(), _one_parameter, ends, F.offset, "offset", bool(per_channel)
    )


def random_contrast(
    contrast: Range = (0.75, 1.25),
    *,
    per_channel: bool = False,
    p: float = 1.0,
    channels: Channels = None,
    on: Names = None,
) -> Transform:
    """Multiply the distance from each channel's mean by `contrast`."""
    ends = options.interval("contrast", contrast, least=0)
    return adjustment(
        random_contrast, locals(), _one_parameter, ends, F.contrast, "contrast", bool(per_channel)
    )


def _invert(subject: Subject, draws: Draws) -> Tensor:
    return F.offset(-subject.image.float(), draws.number(1))


def random_invert(
    maximum: float = 0.0, *, p: float = 1.0, channels: Channels = None, on: Names = None
) -> Transform:
    """`maximum - x`. The default negates, which suits standardized images."""
    return adjustment(random_invert, locals(), _invert, [options.number("maximum", maximum)])


def _histogram_shift(subject: Subject, draws: Draws, points: int) -> Tensor:
    place = torch.arange(points, device=subject.image.device)
    shift = (
        (draws.uniform(0, (points,)) - 0.5) * draws.number(1) * ((place > 0) & (place < points - 1))
    )
    return F.remap(subject.image, draws.note("levels", materialize((place + shift) / (points - 1))))


def random_histogram_shift(
    strength: float = 1.0,
    points: int = 6,
    *,
    p: float = 1.0,
    channels: Channels = None,
    on: Names = None,
) -> Transform:
    """Bend values along a random rising curve that keeps each channel's least and greatest.

    Args:
        strength: From 0 to 1. At 1, each inner point moves up to halfway to its neighbours.
        points: How many evenly spaced points the curve has, with its ends.
    """
    numbers, (count,) = (
        [options.number("strength", strength, 0, 1)],
        options.integers("points", points, 3),
    )
    return adjustment(random_histogram_shift, locals(), _histogram_shift, numbers, count)


def _cutout(subject: Subject, draws: Draws, axes: int | None, boxes: int) -> Tensor:
    shape, starts, sizes = subject.image.shape[2:], [], []
    chosen = last_axes(subject.step, "fraction", axes or len(shape), shape)
    places = draws.uniform(0, (boxes, 3))
    for i, axis in enumerate(chosen):
        fraction = draws._replace(log=None).between("", 1 + 2 * (i if axes else 0), (boxes, 3))[
            ..., i
        ]
        sizes.append((fraction * shape[axis]).round().clamp(min=1))
        starts.append((places[..., i] * (shape[axis] - sizes[-1] + 1)).floor())
    start, size = [materialize(torch.stack(each, -1).to(torch.int32)) for each in (starts, sizes)]
    return F.cutout(
        subject.image, draws.note("start", start), draws.note("size", size), draws.number(-1)
    )


def random_cutout(
    fraction: Ranges = (0.1, 0.3),
    count: int = 1,
    fill: float = 0.0,
    *,
    p: float = 1.0,
    channels: Channels = None,
    on: Names = None,
) -> Transform:
    """Set `count` boxes, each wholly inside the image, to `fill`.

    Args:
        fraction: A box's share of the length, drawn for each axis. With a list for the last axes,
            boxes span the others.
    """
    axes, ends = options.intervals("fraction", fraction, positive=True)
    options.number("fraction", max(ends), 0, 1)
    (boxes,) = options.integers("count", count, 1)
    return adjustment(random_cutout, locals(), _cutout, [*ends, options.fill(fill)], axes, boxes)


def _channel_dropout(subject: Subject, draws: Draws, keep_one: bool) -> Tensor:
    drawn = materialize(draws.uniform(0, subject.image.shape[1:2]))
    dropped = drawn < draws.number(1)
    if keep_one and len(subject.channels) == subject.channel_count:
        dropped = dropped & (drawn < drawn.amax(1, keepdim=True))
    dropped = spread(draws.note("dropped", dropped), subject.image.ndim)
    return torch.where(dropped, draws.number(2), subject.image.float())


def random_channel_dropout(
    rate: float = 0.5,
    fill: float = 0.0,
    *,
    keep_one: bool = True,
    p: float = 1.0,
    channels: Channels = None,
    on: Names = None,
) -> Transform:
    """Set each channel to `fill` with probability `rate`.

    Args:
        keep_one: Spare one, where all of the image's channels would go.
    """
    numbers = [options.number("rate", rate, 0, 1), options.fill(fill)]
    return adjustment(random_channel_dropout, locals(), _channel_dropout, numbers, bool(keep_one))

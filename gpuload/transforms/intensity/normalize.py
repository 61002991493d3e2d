"""Steps that bring values to a common scale. Where the width is 0 they only subtract."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from gpuload.transforms import functional as F
from gpuload.transforms.engine import entries, options
from gpuload.transforms.engine.options import Channels, Names
from gpuload.transforms.engine.step import Draws
from gpuload.transforms.engine.transform import Transform
from gpuload.transforms.intensity.base import Subject, adjustment

Statistic = float | Sequence[float] | str
_Place = str | tuple[int, int]  # an entry's name, or a slice of the numbers


def _population(
    subject: Subject, where: str | None, per_channel: bool
) -> tuple[Tensor, Tensor | None]:
    """The image and the mask, with one channel for each set of statistics."""
    image, mask = subject.image, None
    if where is not None:
        mask = entries.aligned_entry(subject.batch, where, image, subject.step)
        mask = subject.per_channel(mask, f"where={where!r}")
    if per_channel:
        return image, mask
    return image.unsqueeze(1), None if mask is None else mask.expand_as(image).unsqueeze(1)


def _between(image: Tensor, low: Tensor, high: Tensor, clip: bool) -> Tensor:
    scaled = F.rescale(image, low, high - low)
    return scaled.clamp(0, 1) if clip else scaled


def _percentiles(
    subject: Subject, draws: Draws, where: str | None, per_channel: bool, clip: bool
) -> Tensor:
    values, mask = _population(subject, where, per_channel)
    low, high = F.percentiles(values, draws.numbers, mask).unbind(-1)
    return _between(subject.image, low, high, clip)


def percentile_normalize(
    lower: float = 1.0,
    upper: float = 99.0,
    clip: bool = False,
    *,
    where: str | None = None,
    per_channel: bool = True,
    channels: Channels = None,
    on: Names = None,
) -> Transform:
    """Map two exact percentiles (0 to 100) of each sample to 0 and 1. NaN is ignored.

    Args:
        clip: Limit the result to [0, 1].
        where: The name of a mask. Only voxels under it count, unless it is empty.
        per_channel: If false, the channels share their statistics.
    """
    bounds = options.number("lower", lower, 0, 100), options.number("upper", upper, 0, 100)
    if lower >= upper:
        raise ValueError(f"lower={lower!r} must be below upper={upper!r}")
    settings = options.name("where", where), bool(per_channel), bool(clip)
    return adjustment(percentile_normalize, locals(), _percentiles, bounds, *settings)


def _standardize(subject: Subject, draws: Draws, where: str | None, per_channel: bool) -> Tensor:
    return F.rescale(subject.image, *F.mean_and_std(*_population(subject, where, per_channel)))


def standardize(
    *,
    where: str | None = None,
    per_channel: bool = True,
    channels: Channels = None,
    on: Names = None,
) -> Transform:
    """Subtract the mean and divide by the population deviation, as in `percentile_normalize`."""
    settings = options.name("where", where), bool(per_channel)
    return adjustment(standardize, locals(), _standardize, (), *settings)


def _places(**statistics: Statistic) -> tuple[list[float], list[_Place]]:
    numbers: list[float] = []
    places: list[_Place] = []
    for option, value in statistics.items():
        if isinstance(value, str):
            places.append(value)
            continue
        values = [
            options.number(option, v) for v in (value if isinstance(value, Iterable) else [value])
        ]
        places.append((len(numbers), len(numbers) + len(values)))
        numbers += values
    return numbers, places


def _look_up(subject: Subject, draws: Draws, place: _Place) -> Tensor:
    if not isinstance(place, str):
        fixed = draws.numbers[None, place[0] : place[1]].float()
        listed = fixed.shape[1] == len(subject.channels)  # then in the order of `channels`
        return fixed if listed else subject.per_channel(fixed, "values")
    if place not in subject.batch:
        raise KeyError(
            f"{subject.step} needs the entry {place!r}, but the batch has {list(subject.batch)}: "
            "stored statistics come with gl.images(statistics=)"
        )
    values = entries.entry(subject.batch, place, subject.step)
    if values.shape[:1] != subject.image.shape[:1] or any([n != 1 for n in values.shape[2:]]):
        raise ValueError(
            f"{subject.step} needs {place!r} as (B,) or (B, C), not {tuple(values.shape)}"
        )
    return subject.per_channel(values.reshape(values.shape[0], -1).float(), repr(place))


def _normalize(subject: Subject, draws: Draws, center: _Place, width: _Place) -> Tensor:
    return F.rescale(
        subject.image, _look_up(subject, draws, center), _look_up(subject, draws, width)
    )


def normalize(
    center: Statistic, width: Statistic, *, channels: Channels = None, on: Names = None
) -> Transform:
    """`(x - center) / width`: a mean and a deviation, or a median and an interquartile range.

    Each is a number, a number for each channel, or the name of an entry, (B,) or (B, C), that
    holds stored statistics for each sample. A NaN in that entry makes its sample NaN.
    """
    numbers, places = _places(center=center, width=width)
    return adjustment(normalize, locals(), _normalize, numbers, *places)


def _normalize_range(
    subject: Subject, draws: Draws, low: _Place, high: _Place, clip: bool
) -> Tensor:
    return _between(
        subject.image, _look_up(subject, draws, low), _look_up(subject, draws, high), clip
    )


def normalize_range(
    low: Statistic,
    high: Statistic,
    clip: bool = False,
    *,
    channels: Channels = None,
    on: Names = None,
) -> Transform:
    """Map `low` to 0 and `high` to 1. They are given as in `normalize`, such as "p1" and "p99"."""
    numbers, places = _places(low=low, high=high)
    return adjustment(normalize_range, locals(), _normalize_range, numbers, *places, bool(clip))

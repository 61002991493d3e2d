"""Steps that bring values to a common scale. Where the width is 0 they only subtract."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from gpuload.transforms import functional as F
from gpuload.transforms.functional.normalization import to_unit_range
from gpuload.transforms.intensity.base import Target, Units, intensity_step, take_channels
from gpuload.transforms.running.factory import Spec, factory
from gpuload.transforms.steps import entries, options
from gpuload.transforms.steps.options import Channels, Names
from gpuload.transforms.steps.step import Draws

Statistic = float | Sequence[float] | str


def _fit_channels(values: Tensor, target: Target, step: str, what: str) -> Tensor:
    """Fit values, (B or 1, n, ...), to the chosen channels. They may be given for all channels."""
    count = values.shape[1]
    if count == target.channel_count:
        return take_channels(values, target.channels)
    if count not in (1, len(target.channels)):
        wanted = f"for 1 channel or for each of {len(target.channels)}"
        raise ValueError(f"{step} needs {what} {wanted}, not for {count}")
    return values


def _mask(target: Target, draws: Draws, where: str | None) -> Tensor | None:
    if where is None:
        return None
    mask = entries.aligned_entry(draws.batch, where, target.image, draws.step.name)
    return _fit_channels(mask, target, draws.step.name, f"where={where!r}")


def _percentiles(
    target: Target, draws: Draws, where: str | None, per_channel: bool, clip: bool
) -> Tensor:
    lower, upper = draws.vector("percentiles").unbind()
    mask = _mask(target, draws, where)
    return F.percentile_normalize(
        target.image, lower, upper, clip=clip, where=mask, per_channel=per_channel
    )


@factory
def percentile_normalize(
    lower: float = 1.0,
    upper: float = 99.0,
    clip: bool = False,
    *,
    where: str | None = None,
    per_channel: bool = True,
    channels: Channels = None,
    on: Names = None,
) -> Spec:
    """Map two exact percentiles (0 to 100) of each sample to 0 and 1. NaN is ignored.

    Args:
        clip: Limit the result to [0, 1].
        where: The name of a mask. Only voxels under it count, unless it is empty.
        per_channel: If false, the channels share their statistics.
    """
    bounds = options.number("lower", lower, 0, 100), options.number("upper", upper, 0, 100)
    if lower >= upper:
        raise ValueError(f"lower={lower!r} must be below upper={upper!r}")
    settings = {"where": options.name("where", where), "per_channel": bool(per_channel)}
    return intensity_step(_percentiles, {"percentiles": bounds}, **settings, clip=bool(clip))


def _standardize(target: Target, draws: Draws, where: str | None, per_channel: bool) -> Tensor:
    return F.standardize(target.image, where=_mask(target, draws, where), per_channel=per_channel)


@factory
def standardize(
    *,
    where: str | None = None,
    per_channel: bool = True,
    channels: Channels = None,
    on: Names = None,
) -> Spec:
    """Subtract the mean and divide by the population deviation, as in `percentile_normalize`."""
    where = options.name("where", where)
    units = Units("standardized")
    return intensity_step(_standardize, {}, units, where=where, per_channel=bool(per_channel))


def _with_statistics(
    function: Callable[..., Tensor], statistics: dict[str, Statistic], **settings: bool
) -> Spec:
    """Numbers become parameters. `function` gets each statistic's entry name, or else None."""
    names = {option: v if isinstance(v, str) else None for option, v in statistics.items()}
    parameters = {
        option: [options.number(option, each) for each in options.as_list(value)]
        for option, value in statistics.items()
        if names[option] is None
    }
    if [] in parameters.values():
        raise ValueError(f"each of {statistics} needs at least one number")
    centers, widths = parameters.get("center", [math.inf]), parameters.get("width", [math.inf])
    is_for_unit_range = max(map(abs, centers)) <= 1 and max(map(abs, widths)) < 1
    units = Units(for_unit_range="width" if is_for_unit_range else None)
    return intensity_step(function, parameters, units, **names, **settings)


def _statistic(target: Target, draws: Draws, option: str, name: str | None) -> Tensor:
    """The entry `name`, or else the numbers of `option`: float32, (B or 1, C or 1)."""
    step = draws.step.name
    if name is None:
        fixed = draws.vector(option)[None].float()
        if fixed.shape[1] == len(target.channels):
            return fixed  # it is in the order of `channels`
        return _fit_channels(fixed, target, step, "values")
    if name not in draws.batch:
        raise KeyError(
            f"{step} needs the entry {name!r}, but the batch has {list(draws.batch)}: stored "
            "statistics come with gl.images(statistics=)"
        )
    values = entries.entry(draws.batch, name, step)
    if values.shape[:1] != target.image.shape[:1] or any([n != 1 for n in values.shape[2:]]):
        raise ValueError(f"{step} needs {name!r} as (B,) or (B, C), not {tuple(values.shape)}")
    return _fit_channels(values.reshape(values.shape[0], -1).float(), target, step, repr(name))


def _normalize(target: Target, draws: Draws, center: str | None, width: str | None) -> Tensor:
    centers = _statistic(target, draws, "center", center)
    return F.rescale(target.image, centers, _statistic(target, draws, "width", width))


@factory
def normalize(
    center: Statistic, width: Statistic, *, channels: Channels = None, on: Names = None
) -> Spec:
    """`(x - center) / width`: a mean and a deviation, or a median and an interquartile range.

    Each is a number, a number for each channel, or the name of an entry, (B,) or (B, C), that
    holds stored statistics for each sample. A NaN in that entry makes its sample NaN.
    """
    return _with_statistics(_normalize, {"center": center, "width": width})


def _normalize_range(
    target: Target, draws: Draws, low: str | None, high: str | None, clip: bool
) -> Tensor:
    lows, highs = _statistic(target, draws, "low", low), _statistic(target, draws, "high", high)
    return to_unit_range(target.image, lows, highs, clip)


@factory
def normalize_range(
    low: Statistic,
    high: Statistic,
    clip: bool = False,
    *,
    channels: Channels = None,
    on: Names = None,
) -> Spec:
    """Map `low` to 0 and `high` to 1. They are given as in `normalize`, such as "p1" and "p99"."""
    return _with_statistics(_normalize_range, {"low": low, "high": high}, clip=bool(clip))

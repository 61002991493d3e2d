"""Colour steps, for three channels in RGB order; `channels=` picks them from more.

As in torchvision, one number `x` for a factor means from `1 - x` to `1 + x`, and for a shift ± `x`.
Results are clipped at 0, and at `white` where it is given: 255 for unscaled uint8, or 1.
"""

import importlib
import math

from torch import Tensor

from gpuload.transforms import functional as F
from gpuload.transforms.intensity.base import Target, Units, intensity_step
from gpuload.transforms.running.factory import Parameters, Spec, factory
from gpuload.transforms.steps import options
from gpuload.transforms.steps.options import Channels, Interval, Names, Range
from gpuload.transforms.steps.step import Draws


def _factors(**given: Range) -> dict[str, Interval]:
    ranges = {}
    for option, value in given.items():
        if options.is_number(value):
            deviation = options.number(option, value, 0)
            value = max(1 - deviation, 0), 1 + deviation
        ranges[option] = options.interval(option, value, least=0)
    return ranges


def _hue(value: Range) -> Interval:
    low, high = options.interval("hue", value, symmetric=True)
    return options.number("hue", low, -0.5, 0.5), options.number("hue", high, -0.5, 0.5)


def _white(value: float | None) -> Parameters:
    return {"white": math.inf if value is None else options.positives("white", value)[0]}


def _units(white: float | None) -> Units:
    is_for_unit_range = white is not None and white <= 1
    return Units("kept", "white" if is_for_unit_range else None, clips_at_zero=True)


def _rgb(target: Target, draws: Draws) -> Tensor:
    if target.image.shape[1] != 3:
        raise ValueError(
            f"{draws.step.name} needs three channels, but the image is "
            f"{tuple(target.image.shape)}: pick red, green and blue with channels="
        )
    return target.image


def _jitter(target: Target, draws: Draws) -> Tensor:
    names = "brightness", "contrast", "saturation", "hue"
    brightness, contrast, saturation, hue = [draws.draw(name) for name in names]
    white = draws.fixed("white")
    return F.adjust_color(_rgb(target, draws), brightness, contrast, saturation, hue, white)


@factory
def random_color_jitter(
    brightness: Range = 0.0,
    contrast: Range = 0.0,
    saturation: Range = 0.0,
    hue: Range = 0.0,
    *,
    white: float | None = None,
    p: float = 1.0,
    channels: Channels = None,
    on: Names = None,
) -> Spec:
    """torchvision's `ColorJitter`, always in this order. `hue` is a fraction of 360°, up to 0.5."""
    importlib.import_module("kornia.color")  # here, and not in the middle of a compilation
    factors = _factors(brightness=brightness, contrast=contrast, saturation=saturation)
    return intensity_step(_jitter, {**factors, "hue": _hue(hue), **_white(white)}, _units(white))


def _hsv(target: Target, draws: Draws) -> Tensor:
    hue, saturation, value = [draws.draw(name) for name in ("hue", "saturation", "value")]
    return F.adjust_hsv(_rgb(target, draws), hue, saturation, value, draws.fixed("white"))


@factory
def random_hsv(
    hue: Range = 0.0,
    saturation: Range = 0.0,
    value: Range = 0.0,
    *,
    white: float | None = None,
    p: float = 1.0,
    channels: Channels = None,
    on: Names = None,
) -> Spec:
    """Rotate the hue, and multiply HSV's saturation and value."""
    importlib.import_module("kornia.color")
    factors = _factors(saturation=saturation, value=value)
    return intensity_step(_hsv, {"hue": _hue(hue), **factors, **_white(white)}, _units(white))


def _stains(target: Target, draws: Draws) -> Tensor:
    scale, shift = draws.draw("scale", (3,)), draws.draw("shift", (3,))
    return F.adjust_stains(_rgb(target, draws), scale, shift, draws.fixed("white"))


@factory
def random_stain_jitter(
    scale: Range = 0.05,
    shift: Range = 0.05,
    *,
    white: float,
    p: float = 1.0,
    channels: Channels = None,
    on: Names = None,
) -> Spec:
    """H&E jitter: scale and shift the optical density of haematoxylin, eosin and DAB separately.

    Density is `-ln(x / white)`, so `white` is required.
    """
    ranges = _factors(scale=scale) | {"shift": options.interval("shift", shift, symmetric=True)}
    white = options.positives("white", white)[-1]
    return intensity_step(_stains, {**ranges, "white": white}, _units(white))

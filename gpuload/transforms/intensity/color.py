"""Colour steps, for three channels in RGB order; `channels=` picks them from more.

As in torchvision, one number `x` for a factor means from `1 - x` to `1 + x`, and for a shift ± `x`.
Results are clipped at 0, and at `white` where it is given: 255 for unscaled uint8, or 1.
"""

import importlib
import math

from torch import Tensor

from gpuload.transforms import functional as F
from gpuload.transforms.engine import options
from gpuload.transforms.engine.options import Channels, Names, Range
from gpuload.transforms.engine.step import Draws
from gpuload.transforms.engine.transform import Transform
from gpuload.transforms.intensity.base import Subject, adjustment


def _factor(option: str, value: Range) -> tuple[float, float]:
    if not options.is_number(value):
        return options.interval(option, value, least=0)
    reach = options.number(option, value, 0)
    return max(1 - reach, 0), 1 + reach


def _hue(value: Range) -> tuple[float, float]:
    low, high = options.interval("hue", value, symmetric=True)
    return options.number("hue", low, -0.5, 0.5), options.number("hue", high, -0.5, 0.5)


def _white(value: float | None) -> float:
    return math.inf if value is None else options.positives("white", value)[0]


def _rgb(subject: Subject) -> Tensor:
    if subject.image.shape[1] != 3:
        raise ValueError(
            f"{subject.step} needs three channels, but the image is {tuple(subject.image.shape)}: "
            "pick red, green and blue with channels="
        )
    return subject.image


def _draw(draws: Draws, *names: str) -> list[Tensor]:
    return [draws.between(name, 1 + 2 * i) for i, name in enumerate(names)]


def _jitter(subject: Subject, draws: Draws) -> Tensor:
    brightness, contrast, saturation, hue = _draw(
        draws, "brightness", "contrast", "saturation", "hue"
    )
    return F.adjust_color(_rgb(subject), brightness, contrast, saturation, hue, draws.number(-1))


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
) -> Transform:
    """torchvision's `ColorJitter`, always in this order. `hue` is in turns, up to 0.5."""
    importlib.import_module("kornia.color")  # now, and not in the middle of a compilation
    numbers = [*_factor("brightness", brightness), *_factor("contrast", contrast)]
    numbers += [*_factor("saturation", saturation), *_hue(hue), _white(white)]
    return adjustment(random_color_jitter, locals(), _jitter, numbers)


def _hsv(subject: Subject, draws: Draws) -> Tensor:
    hue, saturation, value = _draw(draws, "hue", "saturation", "value")
    return F.adjust_hsv(_rgb(subject), hue, saturation, value, draws.number(-1))


def random_hsv(
    hue: Range = 0.0,
    saturation: Range = 0.0,
    value: Range = 0.0,
    *,
    white: float | None = None,
    p: float = 1.0,
    channels: Channels = None,
    on: Names = None,
) -> Transform:
    """Turn the hue, and multiply HSV's saturation and value."""
    importlib.import_module("kornia.color")
    numbers = [
        *_hue(hue),
        *_factor("saturation", saturation),
        *_factor("value", value),
        _white(white),
    ]
    return adjustment(random_hsv, locals(), _hsv, numbers)


def _stains(subject: Subject, draws: Draws) -> Tensor:
    factor, amount = (
        draws.between("scale", 1, (3,)),
        draws.between("shift", 3, (3,)),
    )
    return F.adjust_stains(_rgb(subject), factor, amount, draws.number(-1))


def random_stain_jitter(
    scale: Range = 0.05,
    shift: Range = 0.05,
    *,
    white: float,
    p: float = 1.0,
    channels: Channels = None,
    on: Names = None,
) -> Transform:
    """H&E jitter: scale and shift the optical density of haematoxylin, eosin and DAB separately.

    Density is `-ln(x / white)`, so `white` is required.
    """
    numbers = [*_factor("scale", scale), *options.interval("shift", shift, symmetric=True)]
    return adjustment(
        random_stain_jitter, locals(), _stains, [*numbers, *options.positives("white", white)]
    )

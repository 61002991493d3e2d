"""Colour kernels. Images are RGB, (B, 3, *spatial), and results are float32.

`white` is the value of full intensity, at which results are clipped. It may be infinite where a
kernel does not need the scale. Each parameter is a number or a (B,) tensor.
"""

import math

import numpy as np
import torch
from torch import Tensor

from gpuload.common.inductor import materialize
from gpuload.transforms.functional.arguments import (
    Value,
    broadcast,
    check_image,
    check_positive,
    per_sample,
)
from gpuload.transforms.functional.intensity import gain, offset
from gpuload.transforms.functional.statistics import mean
from gpuload.transforms.functional.tensors import append_axes, axis_indices, holds_integers

# Optical densities of haematoxylin, eosin and DAB (Ruifrok and Johnston, 2001).
_STAINS = [[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]]
_UNMIXING = np.linalg.inv(_STAINS).tolist()
_DARKEST = 1e-6


def _check_rgb(image: Tensor, white: Value) -> None:
    check_image(image)
    check_positive("white", white)
    if image.shape[1] != 3:
        raise ValueError(f"image must have three channels, but it is {tuple(image.shape)}")
    if holds_integers(image) and not isinstance(white, Tensor) and white <= 1:
        raise ValueError(
            f"white={white!r} suits values from 0 to 1, but the image is {image.dtype}: write "
            "white=255 for uint8"
        )


def _clip(image: Tensor, white: Value) -> Tensor:
    return torch.minimum(image.clamp(min=0), broadcast("white", white, image))


def _gray(image: Tensor) -> Tensor:
    from kornia.color import rgb_to_grayscale

    # kornia takes 2D images; a volume is one with its slices laid end to end.
    return rgb_to_grayscale(image.flatten(2, -2)).view(-1, 1, *image.shape[2:])


def adjust_hsv(
    image: Tensor,
    hue: Value = 0.0,
    saturation: Value = 1.0,
    value: Value = 1.0,
    white: Value = math.inf,
) -> Tensor:
    """Rotate the hue by a fraction of 360°, and multiply saturation and value."""
    from kornia.color import hsv_to_rgb, rgb_to_hsv

    _check_rgb(image, white)
    hue = per_sample("hue", hue, image)
    saturation, value = (
        per_sample("saturation", saturation, image),
        per_sample("value", value, image),
    )
    h, s, v = rgb_to_hsv(image.float().clamp(min=0).flatten(2, -2)).unbind(1)
    h = h + append_axes(hue * (2 * math.pi), 3)
    hsv = torch.stack([h, gain(s, saturation).clamp(0, 1), _clip(gain(v, value), white)], 1)
    return hsv_to_rgb(hsv).view(image.shape)


def adjust_color(
    image: Tensor,
    brightness: Value = 1.0,
    contrast: Value = 1.0,
    saturation: Value = 1.0,
    hue: Value = 0.0,
    white: Value = math.inf,
) -> Tensor:
    """torchvision's four adjustments, in that order, each followed by clipping."""
    _check_rgb(image, white)
    image = _clip(gain(materialize(image), per_sample("brightness", brightness, image)), white)
    level = append_axes(mean(_gray(image)), image.ndim)
    image = _clip(level + gain(image - level, per_sample("contrast", contrast, image)), white)
    gray = _gray(image)
    image = _clip(gray + gain(image - gray, per_sample("saturation", saturation, image)), white)
    return _rotate_hue(image, per_sample("hue", hue, image))


def _rotate_hue(image: Tensor, fraction: Tensor) -> Tensor:
    """What `adjust_hsv` does to the hue, with less arithmetic."""
    red, green, blue = image.split(1, 1)
    value = torch.maximum(torch.maximum(red, green), blue)
    chroma = value - torch.minimum(torch.minimum(red, green), blue)
    rest = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sextant = torch.where(value == red, green - blue, rest) / chroma.clamp(min=1e-30)
    value, chroma, sextant = [materialize(plane) for plane in (value, chroma, sextant)]
    # A channel is full within one sextant of its own hue, and fades out over the next.
    distance = sextant + 6 * append_axes(fraction, image.ndim) - 2 * axis_indices(image, 1)
    distance = (distance - 6 * torch.floor(distance * (1 / 6) + 0.5)).abs()
    return value - chroma * (distance - 1).clamp(0, 1)


def adjust_stains(image: Tensor, factor: Value, amount: Value, white: Value) -> Tensor:
    """Unmix into the optical densities of H, E and DAB, scale and add to them, and mix again.

    `factor` and `amount` may be (B or 1, 3), for each stain. Densities are natural logarithms.
    Negative ones are kept, so neutral parameters return the image.
    """
    _check_rgb(image, white)
    factor = append_axes(per_sample("factor", factor, image, axes=2), 2).expand(-1, 3)
    amount = append_axes(per_sample("amount", amount, image, axes=2), 2).expand(-1, 3)
    white = broadcast("white", white, image)
    density = (-torch.log((image.float() / white).clamp(min=_DARKEST))).split(1, 1)
    channel = axis_indices(image, 1)
    mixed = []
    for i, (red, green, blue) in enumerate(_STAINS):
        terms = [density[c] * _UNMIXING[c][i] for c in range(3)]
        stain = offset(gain(terms[0] + terms[1] + terms[2], factor[:, i]), amount[:, i])
        mixed.append(stain * torch.where(channel == 0, red, torch.where(channel == 1, green, blue)))
    return _clip(white * torch.exp(-(mixed[0] + mixed[1] + mixed[2])), white)

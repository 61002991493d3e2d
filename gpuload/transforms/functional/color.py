"""Colour kernels. Images are RGB, (B, 3, *spatial), and results are float32.

`white` is the value of full intensity, at which results are clipped. It may be infinite where a
kernel does not need the scale. Other parameters are (B,) unless stated.
"""

import math

import numpy as np
import torch
from torch import Tensor

from gpuload.common.inductor import materialize
from gpuload.transforms.functional.intensity import gain, offset
from gpuload.transforms.functional.statistics import mean
from gpuload.transforms.functional.tensors import append_axes, axis_indices

# Optical densities of haematoxylin, eosin and DAB (Ruifrok and Johnston, 2001).
_STAINS = [[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]]
_UNMIXING = np.linalg.inv(_STAINS).tolist()
_DARKEST = 1e-6


def _clip(image: Tensor, white: Tensor) -> Tensor:
    return torch.minimum(image.clamp(min=0), white)


def _gray(image: Tensor) -> Tensor:
    from kornia.color import rgb_to_grayscale

    # kornia takes 2D images; a volume is one with its slices laid end to end.
    return rgb_to_grayscale(image.flatten(2, -2)).view(-1, 1, *image.shape[2:])


def adjust_hsv(
    image: Tensor, hue: Tensor, saturation: Tensor, value: Tensor, white: Tensor
) -> Tensor:
    """Rotate the hue by a fraction of 360°, and multiply saturation and value."""
    from kornia.color import hsv_to_rgb, rgb_to_hsv

    h, s, v = rgb_to_hsv(image.float().clamp(min=0).flatten(2, -2)).unbind(1)
    h = h + append_axes(hue * (2 * math.pi), 3)
    hsv = torch.stack([h, gain(s, saturation).clamp(0, 1), _clip(gain(v, value), white)], 1)
    return hsv_to_rgb(hsv).view(image.shape)


def adjust_color(
    image: Tensor,
    brightness: Tensor,
    contrast: Tensor,
    saturation: Tensor,
    hue: Tensor,
    white: Tensor,
) -> Tensor:
    """torchvision's four adjustments, in that order, each followed by clipping."""
    image = _clip(gain(materialize(image), brightness), white)
    level = append_axes(mean(_gray(image)), image.ndim)
    image = _clip(level + gain(image - level, contrast), white)
    gray = _gray(image)
    image = _clip(gray + gain(image - gray, saturation), white)
    return _rotate_hue(image, hue)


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


def adjust_stains(image: Tensor, factor: Tensor, amount: Tensor, white: Tensor) -> Tensor:
    """Unmix into the optical densities of H, E and DAB, scale and add to them, and mix again.

    `factor` and `amount` are (B, 3). Densities are natural logarithms. Negative ones are kept, so
    neutral parameters return the image.
    """
    density = (-torch.log((image.float() / white).clamp(min=_DARKEST))).split(1, 1)
    channel = axis_indices(image, 1)
    mixed = []
    for i, (red, green, blue) in enumerate(_STAINS):
        terms = [density[c] * _UNMIXING[c][i] for c in range(3)]
        stain = offset(gain(terms[0] + terms[1] + terms[2], factor[:, i]), amount[:, i])
        mixed.append(stain * torch.where(channel == 0, red, torch.where(channel == 1, green, blue)))
    return _clip(white * torch.exp(-(mixed[0] + mixed[1] + mixed[2])), white)

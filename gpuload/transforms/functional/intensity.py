"""Pointwise kernels. Images are (B, C, *spatial) of any real dtype, and results are float32."""

import torch
from torch import Tensor

from gpuload.transforms.functional.tensors import spread


def rescale(image: Tensor, center: Tensor, width: Tensor) -> Tensor:
    """`(image - center) / width`, where a width of 0 counts as 1. Both are (B,) or (B, C)."""
    width = torch.where(width == 0, 1.0, width)
    return (image.float() - spread(center, image.ndim)) / spread(width, image.ndim)


def gamma(image: Tensor, exponent: Tensor) -> Tensor:
    """Raise magnitudes to a positive power, (B,) or (B, C), and keep their signs."""
    image = image.float()
    power = torch.exp(torch.log(image.abs()) * spread(exponent, image.ndim))
    return torch.copysign(power, image)

"""Shape and dtype handling that the kernels share."""

import torch
from torch import Tensor

from gpuload.common.dtypes import as_signed


def append_axes(values: Tensor, ndim: int) -> Tensor:
    """Append axes of length 1, so that (B,) or (B, C) broadcasts against `ndim` axes."""
    return values.reshape(*values.shape, *[1] * (ndim - values.ndim))


def axis_indices(image: Tensor, axis: int) -> Tensor:
    """The indices of one axis of `image`, as int32, shaped to broadcast against it."""
    indices = torch.arange(image.shape[axis], dtype=torch.int32, device=image.device)
    return append_axes(indices, image.ndim - axis % image.ndim)


def holds_integers(image: Tensor) -> bool:
    return not image.is_floating_point() and image.dtype != torch.bool


def select_samples(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """`torch.where` with one condition per sample, for any dtype."""
    picked = torch.where(append_axes(condition, chosen.ndim), as_signed(chosen), as_signed(other))
    return viewed_as(picked, chosen.dtype)


def viewed_as(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Undo `as_signed`. A plain view would lose the gradient, even for the same dtype."""
    return values if values.dtype == dtype else values.view(dtype)

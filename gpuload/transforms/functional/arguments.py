"""Check a kernel's arguments, and turn plain numbers into tensors on the image's device.

Of a tensor only the shape is checked, since compiled code reads no values.
"""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpuload.transforms.functional.tensors import append_axes

Value = float | Tensor  # for the whole batch, or (B,) for each sample
Axes = Value | Sequence[Value]  # for every spatial axis, or one for each of the last axes


def check_image(image: Tensor, name: str = "image") -> None:
    if not isinstance(image, Tensor):
        raise TypeError(f"{name} must be a tensor, not a {type(image).__name__}")
    if image.ndim not in (4, 5):
        raise ValueError(
            f"{name} must be (B, C, Y, X) or (B, C, Z, Y, X), but it is {tuple(image.shape)}: add "
            "the missing batch or channel axis"
        )


def check_positive(name: str, value: Value, *, or_zero: bool = False) -> None:
    if isinstance(value, numbers.Real) and not (value >= 0 if or_zero else value > 0):
        raise ValueError(f"{name}={value!r} must be {'at least' if or_zero else 'above'} 0")


def per_sample(
    name: str, value: Value, image: Tensor, *, axes: int = 1, dtype: torch.dtype = torch.float32
) -> Tensor:
    """(B or 1, ...), on the image's device. A tensor may vary along the image's first `axes`."""
    if not isinstance(image, Tensor):
        raise TypeError(f"image must be a tensor, not a {type(image).__name__}")
    if not isinstance(value, Tensor):
        if not isinstance(value, numbers.Real):
            raise TypeError(
                f"{name}={value!r} must be a number, or a tensor of one for each sample"
            )
        if not dtype.is_floating_point and value % 1:
            raise ValueError(f"{name}={value!r} must be an integer")
        # Unlike `torch.full`, a product lets `torch.compile` take a new number into the same graph.
        return (image.new_ones(1, dtype=dtype) * value).to(dtype)
    wanted = image.shape[:axes]
    lengths = zip(value.shape, wanted, strict=False)
    if value.ndim > len(wanted) or any([n != 1 and n != full for n, full in lengths]):
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, but the image is {tuple(image.shape)}: give a "
            "number, or a tensor of one for each sample"
        )
    return append_axes(value.to(image.device, dtype), 1)


def broadcast(name: str, value: Value, image: Tensor) -> Tensor:
    """float32, with the axes of `image`. A tensor may vary by sample, channel and voxel."""
    return append_axes(per_sample(name, value, image, axes=5), image.ndim)


def by_axis(name: str, values: Any, image: Tensor) -> dict[int, Any]:
    """The values by spatial axis, from 0. One value is for all axes, a sequence for the last."""
    ndim = image.ndim - 2
    if not isinstance(values, (tuple, list)):
        return dict.fromkeys(range(ndim), values)
    if not 0 < len(values) <= ndim:
        raise ValueError(
            f"{name} has {len(values)} values, but the image has the {ndim} spatial axes "
            f"{tuple(image.shape[2:])}"
        )
    return dict(zip(range(ndim - len(values), ndim), values, strict=True))

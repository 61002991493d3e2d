"""Kernels for masks, which are (B, C, *spatial) and keep their dtype unless stated."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpuload.common.dtypes import as_signed
from gpuload.common.inductor import materialize
from gpuload.transforms.functional.arguments import by_axis, check_image, check_positive
from gpuload.transforms.functional.tensors import append_axes, axis_indices, viewed_as


def orderable(mask: Tensor) -> Tensor:
    """The same values in a dtype that torch can compare. uint64 labels must be below 2**63."""
    wider = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}
    return mask.to(wider.get(mask.dtype, mask.dtype))


def one_hot(mask: Tensor, classes: int) -> Tensor:
    """(B, 1, *spatial) to bool (B, classes, *spatial). Other labels belong to no class."""
    check_image(mask, "mask")
    if mask.shape[1] != 1:
        raise ValueError(f"mask must have one channel, but it is {tuple(mask.shape)}")
    labels = mask if mask.is_floating_point() else mask.long()
    return labels == append_axes(torch.arange(classes, device=mask.device), mask.ndim - 1)


def dilate(mask: Tensor, radius: int | Sequence[int] = 1) -> Tensor:
    """The largest label within `radius` voxels along all axes, or along each of the last axes."""
    check_image(mask, "mask")
    result = orderable(mask)
    for spatial_axis, reach in by_axis("radius", radius, mask).items():
        check_positive("radius", reach, or_zero=True)
        axis = spatial_axis + 2
        source = materialize(result)
        index = axis_indices(mask, axis).flatten()
        for shift in range(1, reach + 1):
            for moved in (index - shift, index + shift):
                neighbour = source.index_select(axis, moved.clamp(0, mask.shape[axis] - 1))
                result = torch.maximum(result, neighbour)
    return result.to(mask.dtype)


def downsample(mask: Tensor, factor: int | Sequence[int]) -> Tensor:
    """Nearest neighbour, to the length that a padded strided convolution gives: rounded up."""
    check_image(mask, "mask")
    result = as_signed(mask)
    for axis, stride in by_axis("factor", factor, mask).items():
        check_positive("factor", stride)
        size = mask.shape[axis + 2]
        length = -(-size // stride)
        index = (2 * torch.arange(length, device=mask.device) + 1) * size // (2 * length)
        result = result.index_select(axis + 2, index)
    return viewed_as(result, mask.dtype)

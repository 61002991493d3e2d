"""Refuse a warp that would blend labels, or leave behind an entry that belongs to the image.

The checks read only names, shapes and dtypes, so they also run while a graph is traced.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpuload.common.names import is_mask_name
from gpuload.transforms.steps import ragged
from gpuload.transforms.steps.entries import Batch
from gpuload.transforms.steps.step import Roles

_LABEL_DTYPES = (torch.bool, torch.int32, torch.int64)


def refuse_labels(name: str, value: Tensor, image: Tensor, step: str) -> None:
    """For an entry that is named in `on=` and has no role, so that it would be interpolated."""
    is_odd_one = not value.is_floating_point() and value.dtype != image.dtype
    if value.dtype in _LABEL_DTYPES or is_odd_one or is_mask_name(name):
        raise ValueError(
            f"{step} would interpolate {name!r}, which is {value.dtype} and may hold labels: write "
            f"T.compose(..., masks=[{name!r}]). If it is an image, list it under images="
        )


def refuse_left_behind(
    batch: Batch, moved: Sequence[str], apart: Sequence[str], roles: Roles, image: Tensor, step: str
) -> None:
    """A tensor with more than a vector for each sample must move, or be left on purpose.

    Args:
        apart: Entries that may stay, unless they have the image's spatial shape.
    """
    shape = tuple(image.shape[2:])
    for name, value in batch.items():
        if name in moved or not isinstance(value, Tensor):
            continue
        if value.ndim > len(shape) and tuple(value.shape[-len(shape) :]) == shape:
            raise ValueError(
                f"{name!r} has the image's spatial shape {shape} but would not move with it: "
                "list it under images= or masks= in compose"
            )
        if name not in apart and (value.ndim > 2 or _may_be_positions(batch, name, roles, image)):
            raise ValueError(
                f"{step} moves the image, but not {name!r}, which is {tuple(value.shape)}: list it "
                "under images=, masks=, points= or boxes= in compose. To leave it where it is, "
                "name the entries that move in on="
            )


def _may_be_positions(batch: Batch, name: str, roles: Roles, image: Tensor) -> bool:
    """Whether an entry is ragged, and has the numbers of a point or of a box in each row."""
    value, size, ndim = batch[name], image.shape[0], image.ndim - 2
    if value.ndim != 2 or value.shape[1] not in (ndim, 2 * ndim) or not isinstance(name, str):
        return False
    if (prefix := ragged.layout_of(batch, name, size)) is None:
        return False
    if roles.ragged is not None:
        return name in roles.ragged
    return value.shape[0] != size and value.shape[0] == batch[prefix + "batch"].shape[0]

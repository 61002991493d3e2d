"""Take entries from a batch, and say plainly when they are not what a step needs."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

Batch = dict[str, Any]


def entry(batch: Batch, name: str, user: str) -> Tensor:
    if name not in batch:
        raise KeyError(
            f"{user} needs the entry {name!r}, but the batch has {list(batch)}: name its entries "
            "with compose(images=, masks=) or on="
            + ", or use T.views"
            * (f"anchor_{name}" in batch)
        )
    if not isinstance(batch[name], Tensor):
        raise TypeError(f"{user} needs {name!r} to be a tensor, not {type(batch[name]).__name__}")
    return batch[name]


def image_entry(batch: Batch, name: str, user: str) -> Tensor:
    image = entry(batch, name, user)
    if image.ndim not in (4, 5):
        raise ValueError(
            f"{user} needs {name!r} as (B, C, Y, X) or (B, C, Z, Y, X), but it is "
            f"{tuple(image.shape)}: add the missing batch or channel axis"
        )
    if image.is_complex():
        raise TypeError(f"{name!r} is {image.dtype}: put its two parts in separate channels")
    return image


def aligned_entry(batch: Batch, name: str, image: Tensor, user: str) -> Tensor:
    """An entry that lies over `image`, with a channel axis."""
    mask = entry(batch, name, user)
    result = mask.unsqueeze(1) if mask.ndim == image.ndim - 1 else mask
    if result.shape[2:] != image.shape[2:] or result.shape[0] != image.shape[0]:
        raise ValueError(
            f"{user} needs {name!r} to match the image, but their shapes are {tuple(mask.shape)} "
            f"and {tuple(image.shape)}"
        )
    return result


def mask_entry(batch: Batch, name: str, images: Sequence[str], user: str) -> Tensor:
    """A mask of any size, with a channel axis. An image, if there is one, tells if it lacks it."""
    mask = entry(batch, name, user)
    present = [batch[image] for image in images if isinstance(batch.get(image), Tensor)]
    lacking = mask.ndim < present[0].ndim if present else mask.ndim == 3
    return image_entry({name: mask.unsqueeze(1) if lacking else mask}, name, user)


def like_entry(result: Tensor, before: Tensor, was: Tensor) -> Tensor:
    """Drop the channel axis again if `before` got it only for the step, having been `was`."""
    return result if before.ndim == was.ndim else result.squeeze(1)


def with_untouched_images_float(result: Batch, before: Batch, images: Sequence[str]) -> Batch:
    """Steps get the stored dtype, which some exploit, and convert only what they touch."""
    untouched = [name for name in images if name in before and result.get(name) is before[name]]
    return with_float_images(result, untouched)


def with_float_images(batch: Batch, images: Sequence[str]) -> Batch:
    return {
        name: value.float() if name in images and isinstance(value, Tensor) else value
        for name, value in batch.items()
    }

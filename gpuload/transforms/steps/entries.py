"""Take entries from a batch and check them. `step` is the name that errors give."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

Batch = dict[str, Any]


def entry(batch: Batch, name: str, step: str) -> Tensor:
    if name not in batch:
        hint = ", or use T.views" if f"anchor_{name}" in batch else ""
        raise KeyError(
            f"{step} needs the entry {name!r}, but the batch has {list(batch)}: name its entries "
            f"with compose(images=, masks=) or on={hint}"
        )
    if not isinstance(batch[name], Tensor):
        raise TypeError(f"{step} needs {name!r} to be a tensor, not {type(batch[name]).__name__}")
    return batch[name]


def image_entry(batch: Batch, name: str, step: str) -> Tensor:
    image = entry(batch, name, step)
    if image.ndim not in (4, 5):
        raise ValueError(
            f"{step} needs {name!r} as (B, C, Y, X) or (B, C, Z, Y, X), but it is "
            f"{tuple(image.shape)}: add the missing batch or channel axis"
        )
    if image.is_complex():
        raise TypeError(f"{name!r} is {image.dtype}: put its two parts in separate channels")
    return image


def aligned_entry(batch: Batch, name: str, image: Tensor, step: str) -> Tensor:
    """An entry that must have the batch size and spatial shape of `image`, with a channel axis."""
    mask = entry(batch, name, step)
    result = mask.unsqueeze(1) if mask.ndim == image.ndim - 1 else mask
    if result.shape[2:] != image.shape[2:] or result.shape[0] != image.shape[0]:
        raise ValueError(
            f"{step} needs {name!r} to match the image, but their shapes are {tuple(mask.shape)} "
            f"and {tuple(image.shape)}"
        )
    return result


def mask_entry(batch: Batch, name: str, images: Sequence[str], step: str) -> Tensor:
    """A mask of any size, with a channel axis. It lacks one if it has fewer axes than an image."""
    mask = entry(batch, name, step)
    present = [batch[image] for image in images if isinstance(batch.get(image), Tensor)]
    lacks_channels = mask.ndim < present[0].ndim if present else mask.ndim == 3
    return image_entry({name: mask.unsqueeze(1) if lacks_channels else mask}, name, step)


def restore_axes(result: Tensor, expanded: Tensor, original: Tensor) -> Tensor:
    """Drop the result's channel axis if the entry `original` was `expanded` by one for the step."""
    return result if expanded.ndim == original.ndim else result.squeeze(1)


def with_untouched_images_float(result: Batch, before: Batch, images: Sequence[str]) -> Batch:
    """Convert the images that no step has. Steps get the stored dtype, since some are faster so."""
    untouched = [name for name in images if name in before and result.get(name) is before[name]]
    return with_float_images(result, untouched)


def with_float_images(batch: Batch, images: Sequence[str]) -> Batch:
    return {
        name: value.float() if name in images and isinstance(value, Tensor) else value
        for name, value in batch.items()
    }

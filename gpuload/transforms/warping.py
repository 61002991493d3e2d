"""Apply a run of geometric steps: compose their maps, then resample each entry once."""

from collections.abc import Sequence

from torch import Tensor

from gpuload.transforms import functional as F
from gpuload.transforms.step import Batch, Draws, Geometric, Roles, image_entry, mask_entry


def warp(batch: Batch, roles: Roles, steps: Sequence[tuple[Geometric, Draws]]) -> Batch:
    """The steps have equal `on` and `roles`."""
    first = steps[0][0]
    masks = roles.masks or ()
    names = first.targets(batch, (*(roles.images or ()), *masks))
    if not names:
        return batch
    reference = _reference(
        batch, [n for n in (*names, *(roles.images or ())) if n not in masks], names, first
    )
    shapes = [tuple(reference.shape[2:])]
    if first.on is None:
        _refuse_strays(batch, names, shapes[0])
    for step, _ in steps:
        shapes.append(step.output_shape(shapes[-1]))
    coords = F.grid(shapes[-1], reference.device)
    for i in reversed(range(len(steps))):
        step, draws = steps[i]
        coords = step.pull_back(coords, shapes[i], draws)

    result = dict(batch)
    for name in names:
        if name not in masks:
            image_entry(batch, name, first.name)
        aligned = mask_entry(batch, name, reference, first.name)
        moved = (F.resample_nearest if name in masks else F.resample)(aligned, coords)
        result[name] = moved if batch[name].ndim == aligned.ndim else moved.squeeze(1)
    return result


def _reference(batch: Batch, images: list[str], names: Sequence[str], step: Geometric) -> Tensor:
    """A tensor (B, C, *spatial) with the spatial shape of the entries that move."""
    if not images:
        mask = batch[names[0]]
        return mask.unsqueeze(1) if mask.ndim == 3 else image_entry(batch, names[0], step.name)
    image = image_entry(batch, images[0], step.name)
    if images[0] in names:
        return image
    mask = batch[names[0]]  # only masks move; the image tells whether they have a channel axis
    return mask.unsqueeze(1) if mask.ndim < image.ndim else mask


def _refuse_strays(batch: Batch, names: Sequence[str], shape: tuple[int, ...]) -> None:
    for name, value in batch.items():
        if name in names or not isinstance(value, Tensor) or value.ndim <= len(shape):
            continue
        if tuple(value.shape[-len(shape) :]) == shape:
            raise ValueError(
                f"{name!r} has the image's spatial shape {shape} but would not move with it: "
                "list it under images= or masks= in compose"
            )

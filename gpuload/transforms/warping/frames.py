"""Entries on another grid than the first image's. They share its centre, and mostly its extent."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gpuload.common.names import RELATIVE_SPACING
from gpuload.transforms.functional.tensors import append_axes
from gpuload.transforms.steps import entries
from gpuload.transforms.steps.entries import Batch
from gpuload.transforms.steps.step import Shape
from gpuload.transforms.warping.geometric import Coords


class Frame(NamedTuple):
    """An entry's grid, relative to the first image's."""

    factors: tuple[float, ...]  # its voxels for each of the image's
    planar: bool = False  # it is one plane, beside a volume
    spacing: Tensor | None = None  # its voxel size over the image's, (B, axes), if extents differ

    def scaled(self, shape: Shape) -> Any:
        """A shape of the image in this frame. A length need not be whole."""
        lengths = [n * factor for n, factor in zip(shape, self.factors, strict=True)]
        return tuple([round(n) if abs(n - round(n)) < 1e-6 else n for n in lengths])

    def to_image(self, coords: Coords, shape: Shape) -> Coords:
        """`shape` is the image's."""
        if self.spacing is not None:
            return _about_centres(coords, self.scaled(shape), shape, self.spacing)
        pairs = zip(coords, self.factors, strict=True)
        return [c if factor == 1 else (c + 0.5) / factor - 0.5 for c, factor in pairs]

    def from_image(self, coords: Coords, shape: Shape) -> Coords:
        if self.spacing is not None:
            return _about_centres(coords, shape, self.scaled(shape), 1 / self.spacing)
        pairs = zip(coords, self.factors, strict=True)
        return [c if factor == 1 else (c + 0.5) * factor - 0.5 for c, factor in pairs]


def _about_centres(coords: Coords, old: Shape, new: Shape, scale: Tensor) -> Coords:
    scale = scale[:, -len(coords) :]  # an earlier step may have projected Z away
    return [
        (c - (old[axis] - 1) / 2) * append_axes(scale[:, axis], c.ndim) + (new[axis] - 1) / 2
        for axis, c in enumerate(coords)
    ]


def spacing_of(batch: Batch, name: str, first: str, step: str) -> Tensor | None:
    """An entry's voxel size over that of `first`. None if all entries cover the same extent."""
    if name == first or not any([str(each).endswith(RELATIVE_SPACING) for each in batch]):
        return None
    own, theirs = [f"{each}{RELATIVE_SPACING}" for each in (name, first)]
    if own not in batch or theirs not in batch:
        raise ValueError(
            f"the batch has fields of different extents, but does not say how {name!r} lies on "
            f"{first!r}: put {step} before the step that made or resized either, or name one in on="
        )
    return batch[own] / batch[theirs]


def without_stale_spacings(batch: Batch, resized: Sequence[str]) -> Batch:
    """Relative spacings hold only if all fields are resized together."""
    known = [name for name in batch if str(name).endswith(RELATIVE_SPACING)]
    stale = [f"{name}{RELATIVE_SPACING}" for name in resized]
    if all([name in stale for name in known]):
        return batch
    return {name: value for name, value in batch.items() if name not in stale}


def own_frame(image: Tensor) -> Frame:
    return Frame((1,) * (image.ndim - 2))


def framed_entry(
    batch: Batch, name: str, image: Tensor, step: str, spacing: Tensor | None, *, is_mask: bool
) -> tuple[Tensor, Frame]:
    """An entry with as many axes as `image`, and its frame. A plane gets a Z of length 1."""
    entry = result = entries.entry(batch, name, step)
    if image.ndim == 5 and entry.ndim == 4 and not (is_mask and entry.shape[1] == image.shape[2]):
        result = entry.unsqueeze(2)
    elif is_mask and 3 <= entry.ndim < image.ndim:
        result = entry.reshape(entry.shape[0], *[1] * (image.ndim - entry.ndim), *entry.shape[1:])
    planar = result.ndim == 5 and result.shape[2] == 1 and image.shape[2] > 1
    ours, theirs = result.shape[3 if planar else 2 :], image.shape[3 if planar else 2 :]
    fits = result.ndim == image.ndim and result.shape[0] == image.shape[0]
    if not fits or (spacing is None and not scales(ours, theirs)):
        raise ValueError(
            f"{step} needs {name!r} to match the image, but their shapes are {tuple(entry.shape)} "
            f"and {tuple(image.shape)}. It may lack Z, or be finer or coarser by a whole factor"
        )
    factors = [1 if a == b else a / b for a, b in zip(ours, theirs, strict=True)]
    return result, Frame((1, *factors) if planar else tuple(factors), planar, spacing)


def scales(ours: Sequence[int], theirs: Sequence[int]) -> bool:
    """Whether one length divides the other on each axis, and by the same factor for Y and X."""
    whole = all(
        [a == b or max(a, b) % max(min(a, b), 1) == 0 for a, b in zip(ours, theirs, strict=True)]
    )
    return whole and ours[-1] * theirs[-2] == ours[-2] * theirs[-1]


def with_axes_of(result: Tensor, original: Tensor, framed: Tensor) -> Tensor:
    """Drop the axes that `framed_entry` has added."""
    if result.ndim == original.ndim:
        return result
    if original.ndim == 4 and framed.shape[1] == original.shape[1] and result.shape[2] == 1:
        return result.squeeze(2)
    return result.reshape(result.shape[0], *result.shape[1 - original.ndim :])

"""Steps for masks. They act on every mask, or on the entries named in `on`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpuload.transforms import functional as F
from gpuload.transforms.engine import entries, options
from gpuload.transforms.engine.entries import Batch
from gpuload.transforms.engine.options import Lengths, Names
from gpuload.transforms.engine.step import Draws, Roles, Step, per_axis
from gpuload.transforms.engine.transform import Transform, single


@dataclass(frozen=True)
class _MaskStep(Step):
    def change(self, name: str, mask: Tensor, was: Tensor) -> Batch:
        """`mask` is the entry `was`, with a channel axis."""
        raise NotImplementedError

    def run(self, batch: Batch, roles: Roles, draws: Draws) -> Batch:
        names, result = self.targets(batch, roles.masks), dict(batch)
        if not names:
            raise ValueError(f"{self.name} has no mask to work on: give compose masks=, or it on=")
        for name in names:
            mask = entries.mask_entry(batch, name, roles.images or (), self.name)
            result.update(self.change(name, mask, batch[name]))
        return result


@dataclass(frozen=True)
class _OneHot(_MaskStep):
    classes: int
    dtype: torch.dtype

    def change(self, name: str, mask: Tensor, was: Tensor) -> Batch:
        if mask.shape[1] != 1:
            raise ValueError(f"one_hot needs {name!r} to have one channel, not {mask.shape[1]}")
        return {name: F.one_hot(mask, self.classes).to(self.dtype)}


def one_hot(classes: int, dtype: torch.dtype = torch.float32, *, on: Names = None) -> Transform:
    """Labels to (B, classes, *spatial). A label outside them, such as -1, is 0 in every channel."""
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype={dtype!r} must be torch's, such as torch.uint8")
    step = _OneHot(
        "one_hot", options.names("on", on), options.integers("classes", classes, 1)[0], dtype
    )
    return single(step, (), options.describe(one_hot, locals()))


@dataclass(frozen=True)
class _Dilate(_MaskStep):
    radius: int | tuple[int, ...]

    def change(self, name: str, mask: Tensor, was: Tensor) -> Batch:
        radius = per_axis(self.name, "radius", self.radius, mask.shape[2:], (0, 0))
        return {name: entries.like_entry(F.dilate(mask, radius), mask, was)}


def dilate(radius: Lengths = 1, *, on: Names = None) -> Transform:
    """Grow labels by a box. Where two meet the larger wins; after `one_hot`, each grows alone."""
    step = _Dilate("dilate", options.names("on", on), options.lengths("radius", radius, least=0))
    return single(step, (), options.describe(dilate, locals()))


@dataclass(frozen=True)
class _Pyramid(_MaskStep):
    factors: tuple[int | tuple[int, ...], ...]

    def change(self, name: str, mask: Tensor, was: Tensor) -> Batch:
        result = {}
        for i, factor in enumerate(self.factors):
            small = F.downsample(
                mask, per_axis(self.name, "factors", factor, mask.shape[2:], (1, 1))
            )
            result[f"{name}_{i + 1}"] = entries.like_entry(small, mask, was)
        return result


def mask_pyramid(factors: Sequence[Lengths] = (2, 4), *, on: Names = None) -> Transform:
    """Add smaller copies for deep supervision: "mask_1" for the first factor, and so on.

    Each factor is one number, or one per axis. Put it after all geometric steps.
    """
    if not isinstance(factors, Iterable):
        raise TypeError(f"factors={factors!r} must list a factor for each copy, such as (2, 4)")
    step = _Pyramid(
        "mask_pyramid",
        options.names("on", on),
        tuple(options.lengths("factors", f) for f in factors),
    )
    return single(step, (), options.describe(mask_pyramid, locals()))

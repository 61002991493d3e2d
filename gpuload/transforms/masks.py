"""Steps for masks. They act on every mask, or on the entries named in `on`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpuload.transforms import functional as F
from gpuload.transforms.running.factory import Spec, factory
from gpuload.transforms.steps import entries, options
from gpuload.transforms.steps.entries import Batch
from gpuload.transforms.steps.options import Lengths, Names
from gpuload.transforms.steps.scales import Scales
from gpuload.transforms.steps.step import Draws, Roles, Step


@dataclass(frozen=True)
class _MaskStep(Step):
    def change(self, name: str, mask: Tensor, original: Tensor) -> Batch:
        """The entries to write. `mask` is the entry `original`, with a channel axis."""
        raise NotImplementedError

    def scales_after(self, scales: Scales, roles: Roles) -> Scales:
        return scales

    def run(self, batch: Batch, roles: Roles, draws: Draws) -> Batch:
        names = self.targets(batch, roles.masks)
        if not names:
            raise ValueError(f"{self.name} has no mask to work on: give compose masks=, or it on=")
        result = dict(batch)
        for name in names:
            mask = entries.mask_entry(batch, name, roles.images or (), self.name)
            result.update(self.change(name, mask, batch[name]))
        return result


@dataclass(frozen=True)
class _OneHot(_MaskStep):
    classes: int
    dtype: torch.dtype

    def change(self, name: str, mask: Tensor, original: Tensor) -> Batch:
        if mask.shape[1] != 1:
            raise ValueError(f"one_hot needs {name!r} to have one channel, not {mask.shape[1]}")
        return {name: F.one_hot(mask, self.classes).to(self.dtype)}


@factory
def one_hot(classes: int, dtype: torch.dtype = torch.float32, *, on: Names = None) -> Spec:
    """Labels to (B, classes, *spatial). A label outside them, such as -1, is 0 in every channel."""
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype={dtype!r} must be torch's, such as torch.uint8")
    return _OneHot(options.integers("classes", classes, 1)[0], dtype), {}


@dataclass(frozen=True)
class _Dilate(_MaskStep):
    radius: int | tuple[int, ...]

    def change(self, name: str, mask: Tensor, original: Tensor) -> Batch:
        radius = self.per_axis("radius", self.radius, mask.shape[2:], (0, 0))
        return {name: entries.restore_axes(F.dilate(mask, radius), mask, original)}


@factory
def dilate(radius: Lengths = 1, *, on: Names = None) -> Spec:
    """Grow labels by a box. Where two meet the larger wins; after `one_hot`, each grows alone."""
    return _Dilate(options.lengths("radius", radius, least=0)), {}


@dataclass(frozen=True)
class _Pyramid(_MaskStep):
    factors: tuple[int | tuple[int, ...], ...]

    def change(self, name: str, mask: Tensor, original: Tensor) -> Batch:
        result = {}
        for i, factor in enumerate(self.factors):
            small = F.downsample(mask, self.per_axis("factors", factor, mask.shape[2:], (1, 1)))
            result[f"{name}_{i + 1}"] = entries.restore_axes(small, mask, original)
        return result


@factory
def mask_pyramid(factors: Sequence[Lengths] = (2, 4), *, on: Names = None) -> Spec:
    """Add smaller copies for deep supervision: "mask_1" for the first factor, and so on.

    Each factor is one number, or one per axis. Put it after all geometric steps.
    """
    if not isinstance(factors, Iterable):
        raise TypeError(f"factors={factors!r} must list a factor for each copy, such as (2, 4)")
    return _Pyramid(tuple(options.lengths("factors", factor) for factor in factors)), {}

"""What a step is.

A step holds only its *structure*: the options that decide which code runs. Its *numbers* (ranges
and probabilities) reach it as a tensor, so that equal structures share one compiled graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from gpuload.transforms.functional.tensors import spread

Batch = dict[str, Any]
Shape = tuple[int, ...]
SPARE_DRAWS = 8  # per step, beside one for each of its numbers


class Roles(NamedTuple):
    """Which entries are images and which are masks. None inherits from the enclosing compose."""

    images: tuple[str, ...] | None = None
    masks: tuple[str, ...] | None = None

    def within(self, outer: "Roles") -> "Roles":
        return Roles(
            outer.images if self.images is None else self.images,
            outer.masks if self.masks is None else self.masks,
        )


class Draws(NamedTuple):
    """A step's numbers and its randomness. A random step's first number is its probability."""

    numbers: Tensor
    keys: Tensor  # for draws per voxel
    uniforms: Tensor  # (B, SPARE_DRAWS + at least as many as there are numbers)

    def number(self, at: int) -> Tensor:
        return self.numbers[at].float()

    def chosen(self, axis: int = 0) -> Tensor:
        """Whether each sample gets the step, decided anew for each `axis`: bool, (B,)."""
        return self.uniforms[:, axis] < self.number(0)

    def below(self, limit: int, axis: int = 0) -> Tensor:
        """A draw per sample from 0 to `limit - 1`: int32, (B,)."""
        drawn = self.uniforms[:, SPARE_DRAWS // 2 + axis] * limit
        return drawn.to(torch.int32).clamp(max=limit - 1)

    def between(self, at: int) -> Tensor:
        """A draw per sample from the range in numbers `at` and `at + 1`: float32, (B,)."""
        low, high = self.number(at), self.number(at + 1)
        return low + (high - low) * self.uniforms[:, SPARE_DRAWS + at]


@dataclass(frozen=True)
class Step:
    name: ClassVar[str]
    on: tuple[str, ...] | None

    def run(self, batch: Batch, roles: Roles, draws: Draws) -> Batch:
        """Return a new dict. The tensors of `batch` are never changed."""
        raise NotImplementedError

    def targets(self, batch: Batch, default: Sequence[str] | None) -> tuple[str, ...]:
        names = tuple(default or ()) if self.on is None else self.on
        for name in names:
            entry(batch, name, self.name)
        return names


@dataclass(frozen=True)
class Intensity(Step):
    """Changes values and moves nothing. All its images share a sample's parameters."""

    random: ClassVar[bool] = True
    channels: tuple[int, ...] | None

    def adjust(self, image: Tensor, draws: Draws, batch: Batch, position: int) -> Tensor:
        """`image` has its stored dtype, and `position` is its place among the step's images."""
        raise NotImplementedError

    def run(self, batch: Batch, roles: Roles, draws: Draws) -> Batch:
        result = dict(batch)
        for position, name in enumerate(self.targets(batch, roles.images)):
            if name in (roles.masks or ()):
                raise ValueError(f"{self.name} cannot change {name!r}: it is listed under masks=")
            image = image_entry(batch, name, self.name)
            changed = self.adjust(image, draws, batch, position)
            if self.random:
                changed = torch.where(spread(draws.chosen(), image.ndim), changed, image.float())
            if self.channels is not None:
                changed = torch.where(self._selected(image, name), changed, image.float())
            result[name] = changed
        return result

    def _selected(self, image: Tensor, name: str) -> Tensor:
        count = image.shape[1]
        every = torch.arange(count, device=image.device)
        selected = every < 0
        for channel in self.channels or ():
            if not -count <= channel < count:
                raise ValueError(
                    f"{self.name} has channels={self.channels}, but {name!r} has {count}"
                )
            selected = selected | (every == channel % count)
        return spread(selected, image.ndim - 1)


@dataclass(frozen=True)
class Geometric(Step):
    """Moves voxels. It only maps positions, so that neighbours can resample once between them."""

    def output_shape(self, shape: Shape) -> Shape:
        return shape

    def pull_back(self, coords: list[Tensor], shape: Shape, draws: Draws) -> list[Tensor]:
        """Where in its input, whose spatial shape is `shape`, these output positions come from."""
        raise NotImplementedError

    def last_axes(self, option: str, count: int, shape: Shape) -> range:
        """The axes that an option with `count` values is about."""
        if count > len(shape):
            raise ValueError(
                f"{self.name} has {count} values in {option}=, but the image has only the "
                f"{len(shape)} spatial axes {shape}"
            )
        return range(len(shape) - count, len(shape))


def entry(batch: Batch, name: str, user: str) -> Tensor:
    if name not in batch:
        raise KeyError(
            f"{user} needs the entry {name!r}, but the batch has {list(batch)}: name its entries "
            "with compose(images=, masks=) or on="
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


def mask_entry(batch: Batch, name: str, image: Tensor, user: str) -> Tensor:
    """A mask that lies over `image`, with a channel axis."""
    mask = entry(batch, name, user)
    result = mask.unsqueeze(1) if mask.ndim == image.ndim - 1 else mask
    if result.shape[2:] != image.shape[2:] or result.shape[0] != image.shape[0]:
        raise ValueError(
            f"{user} needs {name!r} to match the image, but their shapes are {tuple(mask.shape)} "
            f"and {tuple(image.shape)}"
        )
    return result

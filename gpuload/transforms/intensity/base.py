"""What all intensity steps share: which entries, channels and samples they change."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gpuload.transforms.functional.tensors import select_samples
from gpuload.transforms.running.factory import Parameters, Spec
from gpuload.transforms.steps.entries import Batch, image_entry
from gpuload.transforms.steps.step import Draws, Roles, Step


class Target(NamedTuple):
    """The image that a step is changing."""

    image: Tensor  # only the chosen channels, in the stored dtype
    position: int  # among the step's images
    channels: tuple[int, ...]
    channel_count: int  # before the choice


@dataclass(frozen=True)
class _Intensity(Step):
    """Changes values and moves nothing. All its images share a sample's parameters."""

    function: Callable[..., Tensor]
    settings: tuple[tuple[str, Hashable], ...]
    channels: tuple[int, ...] | None = None

    def run(self, batch: Batch, roles: Roles, draws: Draws) -> Batch:
        result = dict(batch)
        for position, name in enumerate(self.targets(batch, roles.images)):
            for role in ("masks", "points", "boxes", "valid", "vectors"):
                if name in getattr(roles, role):
                    raise ValueError(f"{self.name} cannot change {name!r}: it is under {role}=")
            image = image_entry(batch, name, self.name)
            count = image.shape[1]
            channels = self._chosen_channels(name, count)
            target = Target(take_channels(image, channels), position, channels, count)
            changed = self.function(target, draws, **dict(self.settings))
            if "p" in self.layout:
                changed = select_samples(draws.chosen(), changed, target.image.float())
            if channels != tuple(range(count)):
                planes = [
                    changed[:, channels.index(c)] if c in channels else image[:, c].float()
                    for c in range(count)
                ]
                changed = torch.stack(planes, 1)
            result[name] = changed
        return result

    def _chosen_channels(self, name: str, count: int) -> tuple[int, ...]:
        if self.channels is None:
            return tuple(range(count))
        found = [c % count for c in self.channels if -count <= c < count]
        if len(set(found)) < len(self.channels):
            raise ValueError(
                f"{self.name} has channels={self.channels}, which must be distinct, and {name!r} "
                f"has {count}"
            )
        return tuple(found)


def take_channels(image: Tensor, channels: tuple[int, ...]) -> Tensor:
    if channels == tuple(range(channels[0], channels[-1] + 1)):
        return image[:, channels[0] : channels[-1] + 1]
    return torch.stack([image[:, c] for c in channels], 1)


def intensity_step(
    function: Callable[..., Tensor], parameters: Parameters, **settings: Hashable
) -> Spec:
    """The step that replaces each image by `function(target, draws, **settings)`, a float32."""
    return _Intensity(function, tuple(settings.items())), parameters

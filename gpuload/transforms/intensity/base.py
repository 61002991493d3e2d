"""What all intensity steps share: which entries, channels and samples they change."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpuload.transforms.engine import options
from gpuload.transforms.engine.entries import Batch, image_entry
from gpuload.transforms.engine.step import Draws, Roles, Step
from gpuload.transforms.engine.transform import Transform, single
from gpuload.transforms.functional.tensors import select


class Subject(NamedTuple):
    """The image that a step is changing."""

    image: Tensor  # only the chosen channels, in the stored dtype
    step: str
    batch: Batch
    position: int  # among the step's images
    channels: tuple[int, ...]
    channel_count: int  # before the choice

    def per_channel(self, values: Tensor, what: str) -> Tensor:
        """Fit values, (B or 1, n, ...), to the chosen channels. They may be given for all."""
        count = values.shape[1]
        if count == self.channel_count:
            return _channels_of(values, self.channels)
        if count not in (1, len(self.channels)):
            raise ValueError(
                f"{self.step} needs {what} for 1 channel or for each of {len(self.channels)}, not "
                f"for {count}"
            )
        return values


@dataclass(frozen=True)
class _Adjustment(Step):
    """Changes values and moves nothing. All its images share a sample's parameters."""

    channels: tuple[int, ...] | None
    random: bool
    function: Callable[..., Tensor]  # (subject, draws, *settings)
    settings: tuple[Hashable, ...]

    def run(self, batch: Batch, roles: Roles, draws: Draws) -> Batch:
        result = dict(batch)
        for position, name in enumerate(self.targets(batch, roles.images)):
            for role in ("masks", "points", "valid"):
                if name in getattr(roles, role):
                    raise ValueError(f"{self.name} cannot change {name!r}: it is under {role}=")
            image = image_entry(batch, name, self.name)
            count = image.shape[1]
            channels = self._chosen_channels(name, count)
            part = _channels_of(image, channels)
            subject = Subject(part, self.name, batch, position, channels, count)
            changed = self.function(subject, draws, *self.settings)
            if self.random:
                changed = select(draws.chosen(), changed, part.float())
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


def _channels_of(image: Tensor, channels: tuple[int, ...]) -> Tensor:
    if channels == tuple(range(channels[0], channels[-1] + 1)):
        return image[:, channels[0] : channels[-1] + 1]
    return torch.stack([image[:, c] for c in channels], 1)


def adjustment(
    factory: Callable[..., Transform],
    given: dict[str, Any],
    function: Callable[..., Tensor],
    numbers: Sequence[float],
    *settings: Hashable,
) -> Transform:
    """Make an intensity step from a factory's arguments. If they have `p`, it is number 0."""
    random = "p" in given
    channels = (
        None if given["channels"] is None else options.integers("channels", given["channels"])
    )
    step = _Adjustment(
        factory.__name__, options.names("on", given["on"]), channels, random, function, settings
    )
    probability = [options.probability(given["p"])] if random else []
    return single(step, [*probability, *numbers], options.describe(factory, given))

"""What all intensity steps share: which entries, channels and samples they change."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from gpuload.transforms.functional.tensors import select_samples
from gpuload.transforms.running.factory import Parameters, Spec
from gpuload.transforms.steps.entries import Batch, image_entry
from gpuload.transforms.steps.options import Interval
from gpuload.transforms.steps.scales import STANDARDIZED, Scales
from gpuload.transforms.steps.step import Draws, Roles, Step


class Target(NamedTuple):
    """The image that a step is changing."""

    image: Tensor  # only the chosen channels, in the stored dtype
    position: int  # among the step's images
    channels: tuple[int, ...]
    channel_count: int  # before the choice


class Units(NamedTuple):
    """What a step needs of the scale of an image's values, and what it does to that scale."""

    result: Literal["kept", "standardized", "unknown"] = "unknown"
    for_unit_range: str | None = None  # an option whose value suits only images from 0 to 1
    clips_at_zero: bool = False


KEEPS_SCALE = Units("kept")
_CHANGES_SCALE = Units()


@dataclass(frozen=True)
class _Intensity(Step):
    """Changes values and moves nothing. All its images share a sample's parameters."""

    function: Callable[..., Tensor]
    settings: tuple[tuple[str, Hashable], ...]
    units: Units
    channels: tuple[int, ...] | None = None

    def run(self, batch: Batch, roles: Roles, draws: Draws) -> Batch:
        result = dict(batch)
        for position, name in enumerate(self.targets(batch, roles.images)):
            for role in ("masks", "points", "boxes", "valid", "vectors"):
                if name in getattr(roles, role):
                    raise ValueError(f"{self.name} cannot change {name!r}: it is under {role}=")
            image = image_entry(batch, name, self.name)
            self._check_scale(name, draws.scales.get(name))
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

    def _check_scale(self, name: str, scale: str | None) -> None:
        option = self.units.for_unit_range
        if scale == STANDARDIZED and self.units.clips_at_zero:
            raise ValueError(
                f"{self.name} clips at 0, so after standardize half of {name!r} would be lost: put "
                "the colour step first"
            )
        if scale not in (None, STANDARDIZED) and option is not None:
            raise ValueError(
                f"{self.name}'s {option}= suits values from 0 to 1, but {name!r} is {scale} and is "
                f"not rescaled: give {option}= in stored units, or put a step such as "
                "T.normalize_range(0, 255) first. If the value is meant, put T.cast() first"
            )

    def scales_after(self, scales: Scales, roles: Roles) -> Scales:
        if self.units.result == "kept":
            return scales
        changed = (roles.images or ()) if self.on is None else self.on
        result = {name: scale for name, scale in scales.items() if name not in changed}
        if self.units.result == STANDARDIZED and self.channels is None:
            result.update(dict.fromkeys(changed, STANDARDIZED))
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


def amount_units(option: str, ends: Interval) -> Units:
    """For an amount that is added. Under a quarter of a count, it is lost on stored integers."""
    is_small = 0 < max(-ends[0], ends[1]) < 0.25
    return Units("kept", option if is_small else None)


def intensity_step(
    function: Callable[..., Tensor],
    parameters: Parameters,
    units: Units = _CHANGES_SCALE,
    /,
    **settings: Hashable,
) -> Spec:
    """The step that replaces each image by `function(target, draws, **settings)`, a float32."""
    return _Intensity(function, tuple(settings.items()), units), parameters

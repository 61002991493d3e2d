"""What a step is, and how it gets its parameters.

A step holds only its *structure*: the options that decide which code runs. Its *parameters* (ranges
and probabilities) reach it in one tensor of `numbers`, so that equal structures share one compiled
graph. The step asks for them by name, through `Draws`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpuload import random
from gpuload.common.inductor import materialize
from gpuload.transforms.steps.entries import Batch, entry
from gpuload.transforms.steps.scales import Scales

Shape = tuple[int, ...]
# The columns of a step's random table. Changing them would change every seeded batch.
FIRST_UNIFORM = 4  # the columns before it are for `Draws.chosen`
FIRST_RANGE = 8  # from here on, there is a column for each of the step's numbers


class Roles(NamedTuple):
    """What each entry is. None inherits from the enclosing compose."""

    images: tuple[str, ...] | None = None
    masks: tuple[str, ...] | None = None
    points: tuple[str, ...] | None = None
    valid: tuple[str, ...] | None = None
    vectors: tuple[str, ...] | None = None
    boxes: tuple[str, ...] | None = None
    ragged: tuple[str, ...] | None = None  # no role of its own. If it stays None, shapes decide

    def listed(self) -> tuple[str, ...]:
        """Every entry that has a role."""
        groups = self.images, self.masks, self.points, self.valid, self.vectors, self.boxes
        return tuple([name for names in groups for name in names or ()])

    def positions(self) -> tuple[str, ...]:
        """The entries that hold coordinates, and not voxels."""
        return (*(self.points or ()), *(self.boxes or ()))

    def within(self, outer: "Roles") -> "Roles":
        return Roles(*[o if mine is None else mine for mine, o in zip(self, outer, strict=True)])


@dataclass(frozen=True, kw_only=True)
class Step:
    """The base of all steps. `factory` fills in these fields."""

    name: str = ""
    on: tuple[str, ...] | None = None
    layout: tuple[str, ...] = ()  # the parameter of each number, such as ("p", "gain", "gain")

    def run(self, batch: Batch, roles: Roles, draws: "Draws") -> Batch:
        """Return a new dict. The tensors of `batch` are never changed."""
        raise NotImplementedError

    def scales_after(self, scales: Scales, roles: Roles) -> Scales:
        """What is still known of the images' values. Geometric steps are not asked."""
        return {}

    def targets(self, batch: Batch, default: Sequence[str] | None) -> tuple[str, ...]:
        """The names in `on`, or else in `default`. Each must be a tensor of the batch."""
        names = tuple(default or ()) if self.on is None else self.on
        for name in names:
            entry(batch, name, self.name)
        return names

    def span(self, parameter: str) -> slice:
        """Where a parameter lies among the step's numbers."""
        places = [i for i, name in enumerate(self.layout) if name == parameter]
        return slice(places[0], places[-1] + 1)

    def axis_ranges(self, option: str, shape: Sequence[float]) -> dict[int, str]:
        """The parameter of each axis, for an option that went through `options.intervals`."""
        if option in self.layout:
            return dict.fromkeys(range(len(shape)), option)
        listed = [f"{option}_{letter}" for letter in "zyx" if f"{option}_{letter}" in self.layout]
        return dict(zip(self.last_axes(option, len(listed), shape), listed, strict=True))

    def last_axes(self, option: str, count: int, shape: Sequence[float]) -> range:
        """The axes that an option with `count` values applies to."""
        if count > len(shape):
            raise ValueError(
                f"{self.name} has {count} values in {option}=, but the image has only the "
                f"{len(shape)} spatial axes {tuple(shape)}"
            )
        return range(len(shape) - count, len(shape))

    def per_axis(self, option: str, values: Any, shape: Shape, rest: Shape) -> tuple[Any, ...]:
        """A value for every axis. A tuple gives the last axes, and `rest` those before them."""
        values = values if isinstance(values, tuple) else (values,) * len(shape)
        return (*rest[: self.last_axes(option, len(values), shape).start], *values)


class Draws(NamedTuple):
    """A step's parameters and random values, for one batch."""

    step: Step
    batch: Batch
    numbers: Tensor  # float64
    keys: Tensor  # (B,)
    bits: Tensor  # (B, columns): the step's random table
    values: Tensor  # (B, columns): those bits as decisions, uniform values and draws from ranges
    log: dict[str, Tensor] | None  # where `T.drawn` collects what is recorded
    scales: Scales  # of `batch`

    def record(self, name: str, value: Tensor) -> Tensor:
        if self.log is not None:
            self.log[name] = value
        return value

    def fixed(self, parameter: str) -> Tensor:
        """A parameter that is one number: float32."""
        return self.numbers[self.step.span(parameter).start].float()

    def vector(self, parameter: str) -> Tensor:
        """All of a parameter's numbers: float64, (n,)."""
        return self.numbers[self.step.span(parameter)]

    def ends(self, parameter: str) -> list[Tensor]:
        """The low and the high end of a range: float32."""
        start = self.step.span(parameter).start
        return [self.numbers[start].float(), self.numbers[start + 1].float()]

    def draw(self, parameter: str, shape: Sequence[int] = ()) -> Tensor:
        """Draw from a range, and record the result: float32, (B, *shape)."""
        return self.record(parameter, self.draw_unrecorded(parameter, shape))

    def draw_unrecorded(self, parameter: str, shape: Sequence[int]) -> Tensor:
        column = FIRST_RANGE + self.step.span(parameter).start
        if not shape:
            return self.values[:, column]
        low, high = self.ends(parameter)
        return materialize(low + (high - low) * self._uniform_array(column, shape))

    def chosen(self, name: str = "applied", decision: int = 0) -> Tensor:
        """True with the probability `p`: bool, (B,). Decisions 0 to 3 are independent."""
        return self.record(name, self.values[:, decision] > 0)

    def uniform(self, shape: Sequence[int] = (), stream: int = 0) -> Tensor:
        """Draw from [0, 1): float32, (B, *shape). Streams 0 to 3 are independent."""
        column = FIRST_UNIFORM + stream
        return self._uniform_array(column, shape) if shape else self.values[:, column]

    def integer(self, limit: int, stream: int = 0) -> Tensor:
        """Draw from 0 to `limit - 1`: int32, (B,)."""
        return (self.uniform((), stream) * limit).to(torch.int32).clamp(max=limit - 1)

    def normal(self, shape: Sequence[int], image: int = 0) -> Tensor:
        """Standard normal draws from stream 0, for each `image` its own: float32, (B, *shape)."""
        return random.to_normal(random.stream(self.bits[:, FIRST_UNIFORM] + (image << 40), shape))

    def _uniform_array(self, column: int, shape: Sequence[int]) -> Tensor:
        return random.to_uniform(random.stream(self.bits[:, column], shape))


def axis_name(axis: int, shape: Sequence[float]) -> str:
    return "zyx"[axis - len(shape)]

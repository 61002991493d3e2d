"""What a step is.

A step holds only its *structure*: the options that decide which code runs. Its *numbers* (ranges
and probabilities) reach it as a tensor, so that equal structures share one compiled graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpuload import random
from gpuload.common.inductor import materialize
from gpuload.transforms.engine.entries import Batch, entry

Shape = tuple[int, ...]
SPARE_DRAWS = 8  # per step, beside one for each of its numbers
DECISIONS = 4  # how many of those are for `chosen`


class Roles(NamedTuple):
    """What each entry is. None inherits from the enclosing compose."""

    images: tuple[str, ...] | None = None
    masks: tuple[str, ...] | None = None
    points: tuple[str, ...] | None = None
    valid: tuple[str, ...] | None = None

    def within(self, outer: "Roles") -> "Roles":
        return Roles(*[o if mine is None else mine for mine, o in zip(self, outer, strict=True)])


class Draws(NamedTuple):
    """A step's numbers and its randomness. A random step's first number is its probability.

    `bits` and `values` are (B, n), with the same columns. The first `DECISIONS` values are 1 with
    that probability and else 0, and the others below `SPARE_DRAWS` are uniform. Then, for each of
    the step's numbers, comes a draw from the range between it and the next.
    """

    numbers: Tensor
    keys: Tensor
    bits: Tensor
    values: Tensor
    log: dict[str, Tensor] | None  # where `T.drawn` collects parameters

    def number(self, at: int) -> Tensor:
        return self.numbers[at].float()

    def note(self, name: str, value: Tensor) -> Tensor:
        if self.log is not None:
            self.log[name] = value
        return value

    def chosen(self, name: str = "applied", decision: int = 0) -> Tensor:
        """Whether each sample gets the step, or one of its independent parts: bool, (B,)."""
        return self.note(name, self.values[:, decision] > 0)

    def between(self, name: str, at: int, shape: Sequence[int] = ()) -> Tensor:
        """Draws from the range in numbers `at` and `at + 1`: float32, (B, *shape)."""
        if not shape:
            return self.note(name, self.values[:, SPARE_DRAWS + at])
        low, drawn = self.number(at), self._many(SPARE_DRAWS + at, shape)
        return self.note(name, materialize(low + (self.number(at + 1) - low) * drawn))

    def uniform(self, purpose: int = 0, shape: Sequence[int] = ()) -> Tensor:
        """Draws from [0, 1) for one of four purposes: float32, (B, *shape)."""
        column = DECISIONS + purpose
        return self._many(column, shape) if shape else self.values[:, column]

    def _many(self, column: int, shape: Sequence[int]) -> Tensor:
        return random.to_uniform(random.stream(self.bits[:, column], shape))

    def below(self, limit: int, purpose: int = 0) -> Tensor:
        """A draw from 0 to `limit - 1`: int32, (B,)."""
        return (self.uniform(purpose) * limit).to(torch.int32).clamp(max=limit - 1)

    def normal(self, shape: Sequence[int], image: int = 0) -> Tensor:
        """Standard normal draws, which differ for each `image`: float32, (B, *shape)."""
        return random.to_normal(random.stream(self.bits[:, DECISIONS] + (image << 40), shape))


@dataclass(frozen=True)
class Step:
    name: str
    on: tuple[str, ...] | None

    def run(self, batch: Batch, roles: Roles, draws: Draws) -> Batch:
        """Return a new dict. The tensors of `batch` are never changed."""
        raise NotImplementedError

    def targets(self, batch: Batch, default: Sequence[str] | None) -> tuple[str, ...]:
        names = tuple(default or ()) if self.on is None else self.on
        for name in names:
            entry(batch, name, self.name)
        return names


def last_axes(user: str, option: str, count: int, shape: Sequence[float]) -> range:
    """The axes that an option with `count` values is about."""
    if count > len(shape):
        raise ValueError(
            f"{user} has {count} values in {option}=, but the image has only the {len(shape)} "
            f"spatial axes {tuple(shape)}"
        )
    return range(len(shape) - count, len(shape))


def per_axis(
    user: str, option: str, values: Any, shape: Sequence[int], rest: Sequence[Any]
) -> tuple[Any, ...]:
    """One value for every axis, or a tuple for the last ones, with `rest` for those before."""
    values = values if isinstance(values, tuple) else (values,) * len(shape)
    return (*rest[: last_axes(user, option, len(values), shape).start], *values)


def distinct_axes(user: str, axes: Sequence[int], shape: Sequence[float]) -> list[int]:
    ndim = len(shape)
    result = [axis % ndim for axis in axes if -ndim <= axis < ndim]
    if len(set(result)) < len(axes):
        raise ValueError(
            f"{user} has axes={axes}, but needs distinct spatial axes of {shape}: from 0 to "
            f"{ndim - 1}, or from {-ndim} to -1"
        )
    return result


def axis_name(axis: int, shape: Sequence[float]) -> str:
    return "zyx"[axis - len(shape)]

"""Questions about a transform: what it drew, how to undo it, and how much it needs to read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpuload.transforms.engine import options, run
from gpuload.transforms.engine.entries import Batch
from gpuload.transforms.engine.options import Names, Padding
from gpuload.transforms.engine.run import Gate, Stage
from gpuload.transforms.engine.step import Draws, Shape
from gpuload.transforms.engine.transform import Transform, checked_keys, leading_tensor
from gpuload.transforms.engine.warp import Coords, Geometric

_RESHAPING = ("views", "project_z")


def _unwrap(transform: Any) -> Transform:
    transform = getattr(transform, "uncompiled", transform)
    if not isinstance(transform, Transform):
        raise TypeError(f"a step or a compose is needed, not a {type(transform).__name__}")
    return transform


def _geometry(transform: Transform, purpose: str) -> list[Stage]:
    for stage in transform.stages:
        if stage.step.name in _RESHAPING:
            raise ValueError(f"{purpose} cannot follow {stage.step.name}: give the steps before it")
    return [stage for stage in transform.stages if isinstance(stage.step, Geometric)]


def drawn(transform: Any, batch: Any, keys: Tensor) -> dict[str, Tensor]:
    """The parameters that `transform(batch, keys)` draws, one row per sample.

    Names are such as "1.random_affine/degrees": the step's position in each enclosing group, its
    name, and the parameter. "applied" tells whether its own `p` chose the sample.
    """
    transform, log = _unwrap(transform), run.Log()
    lead = leading_tensor(batch, transform)
    transform.run(batch, checked_keys(keys, lead), transform.numbers_on(lead.device), log)
    return run.flat_log(transform.stages, log)


@dataclass(frozen=True)
class Inverse(Geometric):
    original: Geometric
    shape: Shape | None  # of the original's input

    @property
    def optional(self) -> bool:  # type: ignore[override]
        return self.original.optional

    def output_shape(self, shape: Shape) -> Shape:
        result = self.shape or shape
        made = self.original.output_shape(result)
        if made != shape:
            raise ValueError(
                f"{self.name} makes {made} of {result}, so it cannot be undone on {shape}: size= "
                "must be the spatial shape of the original input"
            )
        return result

    def move(
        self, coords: Coords, shape: Shape, draws: Draws, batch: Batch, forward: bool
    ) -> Coords:
        return self.original.move(coords, self.shape or shape, draws, batch, not forward)

    def fill(self, draws: Draws) -> Tensor:
        return draws.numbers.new_zeros((), dtype=torch.float32)


def invert(
    transform: Any,
    size: Sequence[int] | None = None,
    *,
    images: Names = None,
    masks: Names = None,
    points: Names = None,
    valid: str | None = None,
) -> Transform:
    """The transform that, given the same keys, moves things back. Only geometric steps are undone.

    What was cropped or turned out of view comes back as 0, and `valid` marks the rest.

    Args:
        size: The spatial shape of the original input. It is needed if any step changes the shape.
        images, masks, points, valid: As in `compose`, for the batch that is to be moved back.
    """
    transform, roles = _unwrap(transform), options.roles(images, masks, points, valid)
    stages = _geometry(transform, "invert")
    if len({stage.step.on for stage in stages}) > 1:
        raise ValueError("invert needs geometric steps that all move the same entries")
    shape = None if size is None else options.integers("size", size, 1)
    undone: list[Stage] = []
    for stage in stages:
        step = stage.step
        assert isinstance(step, Geometric)
        if step.reads_batch:
            raise ValueError(f"{step.name} cannot be inverted: its draw depends on the data")
        if step.resizes and shape is None:
            raise ValueError(f"{step.name} changes the shape: pass size=, the original input's")
        padding = Padding("border") if step.stretches else Padding("constant", revealing=True)
        inverse = Inverse(step.name, None, padding, step, shape)
        undone.insert(0, stage._replace(step=inverse, roles=roles))
        shape = shape and step.output_shape(shape)
    gates = [stage for stage in transform.stages if isinstance(stage.step, Gate)]
    return Transform((*gates, *undone), roles, transform.numbers, f"invert({transform.text})")


def read_size(transform: Any, size: Sequence[int]) -> tuple[int, ...]:
    """The patch size to read, so that a centre crop of `size` after `transform` holds no padding.

    It holds for every draw. `transform` may include that crop. For several rotations in a row it
    is an upper bound.
    """
    transform, lengths = _unwrap(transform), options.integers("size", size, 1)
    if len(lengths) not in (2, 3):
        raise ValueError(f"size={size!r} must give two or three spatial axes")
    half = [(length - 1) / 2 for length in lengths]
    for step, path, _, first, last in reversed(_geometry(transform, "read_size")):
        assert isinstance(step, Geometric)
        needed = step.reach(half, transform.numbers[first:last].tolist())
        gated = any(
            isinstance(s.step, Gate) and path[: len(s.path)] == s.path for s in transform.stages
        )
        skippable = gated or (step.optional and transform.numbers[first] < 1)
        half = list(map(max, half, needed)) if skippable else needed
    sizes = [math.ceil(2 * h + 1 - 1e-6) for h in half]
    # With the crop's parity, the crop is exactly in the centre.
    return tuple(n + (n - length) % 2 for n, length in zip(sizes, lengths, strict=True))

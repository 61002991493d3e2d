"""Questions about a transform: what it drew, how to undo it, and how much it needs to read."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gpuload.transforms.running.factory import recorded
from gpuload.transforms.running.run import Gate, Log, Stage, flat_log
from gpuload.transforms.running.transform import Transform, checked_keys, leading_tensor
from gpuload.transforms.steps import options
from gpuload.transforms.steps.options import Names
from gpuload.transforms.steps.step import Roles
from gpuload.transforms.steps.tuples import as_dict
from gpuload.transforms.warping.geometric import Geometric, Inverse


def _unwrap(transform: Any) -> Transform:
    transform = getattr(transform, "uncompiled", transform)
    if not isinstance(transform, Transform):
        raise TypeError(f"a step or a compose is needed, not a {type(transform).__name__}")
    return transform


def _geometry(transform: Transform, purpose: str) -> list[tuple[Stage, Geometric]]:
    for stage in transform.stages:
        if stage.step.name in ("views", "project_z") or getattr(stage.step, "moves", False):
            raise ValueError(f"{purpose} cannot follow {stage.step.name}: give the steps before it")
    return [(stage, stage.step) for stage in transform.stages if isinstance(stage.step, Geometric)]


def _gates(transform: Transform) -> list[Stage]:
    return [stage for stage in transform.stages if isinstance(stage.step, Gate)]


def drawn(transform: Any, batch: Any, keys: Tensor) -> dict[str, Tensor]:
    """The parameters that `transform(batch, keys)` draws, one row per sample.

    Names are such as "1.random_affine/degrees": the step's position in each enclosing group, its
    name, and the parameter. "applied" tells whether its own `p` chose the sample.
    """
    transform, batch = _unwrap(transform), as_dict(batch)
    lead = leading_tensor(batch, transform)
    log: Log = {}
    transform.run(batch, checked_keys(keys, lead), transform.numbers_on(lead.device), log)
    return flat_log(transform.stages, log)


@recorded
def invert(
    transform: Any,
    size: Sequence[int] | None = None,
    *,
    images: Names = None,
    masks: Names = None,
    points: Names = None,
    valid: str | None = None,
    vectors: Names = None,
) -> Transform:
    """The transform that, given the same keys, moves things back. Only geometric steps are undone.

    What was cropped or rotated out of view comes back as 0, and `valid` marks the rest.

    Args:
        size: The spatial shape of the original input. It is needed if any step changes the shape.
        images, masks, points, valid, vectors: As in `compose`, for the batch that is to be moved
            back. With none but `valid`, it moves "image", and those of `transform`'s entries that
            the batch has.
    """
    transform = _unwrap(transform)
    roles = options.roles(images, masks, points, valid, vectors)
    geometry = _geometry(transform, "invert")
    if len({step.on for _, step in geometry}) > 1:
        raise ValueError("invert needs geometric steps that all move the same entries")
    shape = None if size is None else options.integers("size", size, 1)
    inverses: list[Stage] = []
    for stage, step in geometry:
        inverse, own_roles = step.inverse(shape), roles
        if isinstance(inverse, Inverse) and roles._replace(valid=None) == Roles():
            inverse = dataclasses.replace(inverse, inherits_roles=True)
            own_roles = _inherited_roles(stage, roles.valid or ())
        inverses.insert(0, stage._replace(step=inverse, roles=own_roles))
        if shape is not None:
            shape = step.output_shape(shape)
    stages = (*_gates(transform), *inverses)
    return Transform(stages, roles, transform.numbers, f"invert({transform.text})")


def _inherited_roles(stage: Stage, valid: tuple[str, ...]) -> Roles:
    """The entries that a stage moved, and "image". What it wrote as `valid` goes back as a mask."""
    images, masks, points, written, vectors = [names or () for names in stage.roles]
    masks = (*masks, *written)
    declared = (*images, *masks, *points, *vectors)
    named = declared if stage.step.on is None else stage.step.on
    moved = [name for name in dict.fromkeys(["image", *named]) if name not in valid]
    return Roles(
        tuple(name for name in moved if name not in (*masks, *points, *vectors)),
        tuple(name for name in moved if name in masks),
        tuple(name for name in moved if name in points),
        valid,
        tuple(name for name in moved if name in vectors),
    )


def read_size(transform: Any, size: Sequence[int]) -> tuple[int, ...]:
    """The patch size to read, so that a centre crop of `size` after `transform` holds no padding.

    It holds for every draw. `transform` may include that crop. For several rotations in a row it
    is an upper bound.
    """
    transform = _unwrap(transform)
    lengths = options.integers("size", size, 1)
    if len(lengths) not in (2, 3):
        raise ValueError(f"size={size!r} must give two or three spatial axes")
    half = [(length - 1) / 2 for length in lengths]
    for stage, step in reversed(_geometry(transform, "read_size")):
        numbers = transform.numbers[stage.first : stage.last].tolist()
        values = {name: numbers[step.span(name)] for name in step.layout}
        needed = step.reach(half, values)
        gated = any(gate.encloses(stage) for gate in _gates(transform))
        may_be_skipped = gated or ("p" in values and values["p"][0] < 1)
        half = list(map(max, half, needed)) if may_be_skipped else needed
    sizes = [math.ceil(2 * h + 1 - 1e-6) for h in half]
    # With the crop's parity, the crop is exactly in the centre.
    return tuple(n + (n - length) % 2 for n, length in zip(sizes, lengths, strict=True))

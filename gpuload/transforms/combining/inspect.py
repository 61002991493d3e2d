"""Questions about a transform: what it drew, how to undo it, and how much it needs to read."""

import dataclasses
import math
from collections.abc import Sequence

from torch import Tensor

from gpuload.transforms.running.factory import recorded
from gpuload.transforms.running.run import Gate, Log, Stage, flat_log
from gpuload.transforms.running.transform import (
    AnyBatch,
    AnyStep,
    Keys,
    Transform,
    checked_keys,
    leading_tensor,
    uncompiled,
)
from gpuload.transforms.steps import options
from gpuload.transforms.steps.options import Names
from gpuload.transforms.steps.step import Roles
from gpuload.transforms.steps.tuples import as_dict
from gpuload.transforms.warping.geometric import Geometric, Inverse, Values

# They draw more than their ranges show.
_ALWAYS_RANDOM = ("random_crop", "random_elastic", "random_quarter_turn", "random_resized_crop")


def _unwrap(transform: AnyStep) -> Transform:
    transform = uncompiled(transform)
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


def _values(transform: Transform, stage: Stage) -> Values:
    numbers = transform.numbers[stage.first : stage.last].tolist()
    return {name: numbers[stage.step.span(name)] for name in stage.step.layout}


def _is_random(transform: Transform, stage: Stage) -> bool:
    """Whether the keys decide what a geometric step or a gate does."""
    values = _values(transform, stage)
    if values.get("p", [0]) == [0]:
        return False
    has_range = any(min(ends) < max(ends) for ends in values.values())
    user_map = getattr(stage.step, "to_input", None)
    draws_more = stage.step.name in _ALWAYS_RANDOM or (user_map and "keys" in user_map.takes)
    return values["p"] != [1] or has_range or bool(draws_more)


def drawn(transform: AnyStep, batch: AnyBatch, keys: Keys) -> dict[str, Tensor]:
    """The parameters that `transform(batch, keys)` draws, one row per sample.

    Names are such as "1.random_affine/degrees": the step's position in each enclosing group, its
    name, and the parameter. "applied" tells whether its own `p` chose the sample.
    A generator is advanced, as by the transform itself.
    """
    transform, batch = _unwrap(transform), as_dict(batch)
    lead = leading_tensor(batch, transform)
    keys = checked_keys(keys, lead, transform)
    log: Log = {}
    transform.run(batch, keys, transform.numbers_on(lead.device), log)
    return flat_log(transform.stages, log)


@recorded
def invert(
    transform: AnyStep,
    size: Sequence[int] | None = None,
    *,
    images: Names = None,
    masks: Names = None,
    points: Names = None,
    boxes: Names = None,
    valid: str | None = None,
    vectors: Names = None,
) -> Transform:
    """The transform that, given the same keys, moves things back. Only geometric steps are undone.

    What was cropped or rotated out of view comes back as 0, and `valid` marks the rest.
    The inverse of a random step takes no generator, since that has moved on since the draw.

    Args:
        size: The spatial shape of the original input. It is needed if any step changes the shape.
        images, masks, points, boxes, valid, vectors: As in `compose`, for the batch that is to be
            moved back. With none but `valid`, it moves "image", and those of `transform`'s entries
            that the batch has.
    """
    transform = _unwrap(transform)
    roles = options.roles(
        valid, images=images, masks=masks, points=points, boxes=boxes, vectors=vectors
    )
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
        own_roles = own_roles._replace(ragged=stage.roles.ragged)
        inverses.insert(0, stage._replace(step=inverse, roles=own_roles))
        if shape is not None:
            shape = step.output_shape(shape)
    stages = (*_gates(transform), *inverses)
    result = Transform(stages, roles, transform.numbers, f"invert({transform.text})")
    gates = [gate for gate in _gates(transform) if any(map(gate.encloses, inverses))]
    deciding = [*gates, *[stage for stage, _ in geometry]]
    result.needs_keys = any(_is_random(transform, stage) for stage in deciding)
    return result


def _inherited_roles(stage: Stage, valid: tuple[str, ...]) -> Roles:
    """The entries that a stage moved, and "image". What it wrote as `valid` goes back as a mask."""
    roles = stage.roles
    named = roles.listed() if stage.step.on is None else stage.step.on
    moved = [name for name in dict.fromkeys(["image", *named]) if name not in valid]

    def among(*groups: tuple[str, ...] | None) -> tuple[str, ...]:
        return tuple(name for name in moved if any(name in (names or ()) for names in groups))

    others = among(roles.masks, roles.valid, roles.vectors, roles.positions())
    return Roles(
        images=tuple(name for name in moved if name not in others),
        masks=among(roles.masks, roles.valid),
        points=among(roles.points),
        valid=valid,
        vectors=among(roles.vectors),
        boxes=among(roles.boxes),
    )


def read_size(transform: AnyStep, size: Sequence[int]) -> tuple[int, ...]:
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
        values = _values(transform, stage)
        needed = step.reach(half, values)
        gated = any(gate.encloses(stage) for gate in _gates(transform))
        may_be_skipped = gated or ("p" in values and values["p"][0] < 1)
        half = list(map(max, half, needed)) if may_be_skipped else needed
    sizes = [math.ceil(2 * h + 1 - 1e-6) for h in half]
    # With the crop's parity, the crop is exactly in the centre.
    return tuple(n + (n - length) % 2 for n, length in zip(sizes, lengths, strict=True))

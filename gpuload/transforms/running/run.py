"""Run a sequence of steps: draw for all at once, gate them, and fuse neighbouring geometry."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gpuload import random
from gpuload.common.inductor import materialize
from gpuload.transforms.functional.tensors import select_samples
from gpuload.transforms.steps import ragged
from gpuload.transforms.steps.entries import Batch
from gpuload.transforms.steps.scales import Scales, stored_scales
from gpuload.transforms.steps.step import FIRST_RANGE, FIRST_UNIFORM, Draws, Roles, Step
from gpuload.transforms.warping.fuse import apply_moves
from gpuload.transforms.warping.geometric import Geometric
from gpuload.transforms.warping.moves import Move

DEFAULT_ROLES = Roles(("image",), (), (), (), (), ())
Path = tuple[int, ...]
Log = dict[Path, dict[str, Tensor]]


class Stage(NamedTuple):
    """A step in its place in a pipeline."""

    step: Step
    path: Path  # its position in each enclosing group, outermost first
    roles: Roles
    first: int  # its numbers are `numbers[first:last]`
    last: int

    def encloses(self, other: "Stage") -> bool:
        return other.path[: len(self.path)] == self.path


@dataclass(frozen=True)
class Gate(Step):
    """Decides which samples get the members of a `one_of`, or of a `compose` with `p`."""

    def admits(self, member: int, draws: Draws) -> Tensor:
        if "cumulative_weights" not in self.layout:
            return draws.chosen()
        bounds = draws.vector("cumulative_weights")[:-1].float()
        choice = (draws.uniform()[:, None] >= bounds).sum(1)
        return draws.chosen() & (draws.record("choice", choice) == member)


def run_stages(
    stages: Sequence[Stage],
    batch: Batch,
    inherited: Roles,
    keys: Tensor,
    numbers: Tensor,
    log: Log | None,
    scales: Scales | None = None,
) -> Batch:
    """Apply the stages in order. `log`, if given, is filled with what each draws."""
    tables = _random_tables(stages, keys, numbers)
    moving = _moving_entries(stages, inherited)
    scales = {**(scales or {}), **stored_scales(batch)}
    gates: list[tuple[Stage, Draws]] = []
    moves: list[Move] = []  # geometric steps that wait to be applied together
    for i, stage in enumerate(stages):
        step = stage.step
        roles = stage.roles.within(inherited)
        if moves and not isinstance(step, Gate) and not moves[0].fuses_with(step, roles):
            batch = apply_moves(batch, moves, moving)
            moves = []
        own_keys, bits, values = [table[:, i] for table in tables]
        records = None if log is None else log.setdefault(stage.path, {})
        own_numbers = numbers[stage.first : stage.last]
        draws = Draws(step, batch, own_numbers, own_keys, bits, values, records, scales)
        if isinstance(step, Gate):
            gates.append((stage, draws))
            continue
        enabled = _admitted(stage, gates)
        if isinstance(step, Geometric):
            moves.append(Move(step, roles, draws, enabled))
        else:
            result = step.run(batch, roles, draws)
            batch = result if enabled is None else merge_chosen(step, enabled, result, batch, roles)
            scales = step.scales_after(scales, roles)
    return apply_moves(batch, moves, moving) if moves else batch


def _moving_entries(stages: Sequence[Stage], inherited: Roles) -> list[str]:
    """The entries that any geometric step moves."""
    geometric = [stage for stage in stages if isinstance(stage.step, Geometric)]
    return [n for each in geometric for n in each.step.on or each.roles.within(inherited).listed()]


def _random_tables(stages: Sequence[Stage], keys: Tensor, numbers: Tensor) -> list[Tensor]:
    """Every stage's `Draws.keys`, `bits` and `values`, stacked on axis 1, from one kernel."""
    width = FIRST_RANGE + max([0, *[stage.last - stage.first for stage in stages]])
    folded = keys[:, None, None].expand(-1, len(stages), width)
    row = torch.arange(len(stages), device=keys.device)[:, None].expand_as(folded)
    column = torch.arange(width, device=keys.device)

    def by_stage(values: list[int]) -> Tensor:  # built on the device, since an upload would wait
        result = torch.zeros_like(row)
        for i, value in enumerate(values):
            result = torch.where(row == i, value, result) if value else result
        return materialize(result)

    for level in range(max([0, *[len(stage.path) for stage in stages]])):
        position = by_stage([s.path[level] if level < len(s.path) else -1 for s in stages])
        folded = materialize(torch.where(position < 0, folded, random.fold(folded, position)))
    bits = random.table(folded)
    values = random.to_uniform(bits)
    if len(numbers):
        # A range column draws between its number and the next. For the columns before those, `low`
        # is the step's first number, which is its `p`.
        at = by_stage([stage.first for stage in stages]) + (column - FIRST_RANGE).clamp(min=0)
        low, high = [numbers[i.clamp(0, len(numbers) - 1)].float() for i in (at, at + 1)]
        decided = torch.where(column < FIRST_UNIFORM, (values < low).float(), values)
        values = torch.where(column < FIRST_RANGE, decided, low + (high - low) * values)
    return [folded[..., 0], bits, materialize(values)]


def _admitted(stage: Stage, gates: Sequence[tuple[Stage, Draws]]) -> Tensor | None:
    """The samples that pass every gate around a stage, or None if there is no such gate."""
    result = None
    for gate, draws in gates:
        if isinstance(gate.step, Gate) and gate.encloses(stage):
            admitted = gate.step.admits(stage.path[len(gate.path)], draws)
            result = admitted if result is None else result & admitted
    return result


def merge_chosen(step: Step, enabled: Tensor, after: Batch, before: Batch, roles: Roles) -> Batch:
    """The batch with the step's result for the enabled samples, and its input for the others."""
    result = dict(before)
    for name in [*after, *[name for name in before if name not in after]]:
        new, old = after.get(name), before.get(name)
        if new is old:
            continue
        if isinstance(new, Tensor) and isinstance(old, Tensor):
            if name not in (roles.masks or ()) and new.dtype == torch.float32:
                old = old.float()
            if (new.shape, new.dtype) == (old.shape, old.dtype):
                owners = ragged.owners(before, name, roles, enabled.shape[0])
                result[name] = select_samples(
                    enabled if owners is None else enabled[owners], new, old
                )
                continue
        raise ValueError(
            f"{step.name} adds, removes, reshapes or converts {name!r}, so it cannot be applied to "
            "only some samples: take it out of one_of or compose(p=)"
        )
    return result


def flat_log(stages: Sequence[Stage], log: Log) -> dict[str, Tensor]:
    """Draws by names such as "2.0.random_gain/gain": the step's path, its name, the parameter."""
    return {
        ".".join([*map(str, stage.path), stage.step.name]) + f"/{name}": value
        for stage in stages
        for name, value in log.get(stage.path, {}).items()
    }

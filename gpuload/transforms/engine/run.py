"""Run a sequence of steps: draw for all at once, gate them, and fuse neighbouring geometry."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gpuload import random
from gpuload.common.inductor import materialize
from gpuload.transforms.engine.entries import Batch
from gpuload.transforms.engine.step import DECISIONS, SPARE_DRAWS, Draws, Roles, Step
from gpuload.transforms.engine.warp import Geometric, Move, warp
from gpuload.transforms.functional.tensors import select

OUTERMOST = Roles(("image",), (), (), ())
Log = dict[tuple[int, ...], dict[str, Tensor]]


class Stage(NamedTuple):
    """A step in its place in a pipeline."""

    step: Step
    path: tuple[int, ...]  # its position in each enclosing group, outermost first
    roles: Roles
    first: int  # its numbers are `numbers[first:last]`
    last: int


@dataclass(frozen=True)
class Gate(Step):
    """Decides which samples get the steps whose path starts with its own.

    Numbers: p, then for `one_of` the running totals of the members' shares.
    """

    def admits(self, member: int, draws: Draws) -> Tensor:
        if len(draws.numbers) == 1:
            return draws.chosen()
        choice = (draws.uniform()[:, None] >= draws.numbers[1:-1].float()).sum(1)
        return draws.chosen() & (draws.note("choice", choice) == member)


def run(
    stages: Sequence[Stage],
    batch: Batch,
    roles: Roles,
    keys: Tensor,
    numbers: Tensor,
    log: Log | None,
) -> Batch:
    """`roles` is what the stages inherit. `log`, if given, is filled with what each draws."""
    tables = _draw(stages, keys, numbers)
    gates: list[tuple[Gate, tuple[int, ...], Draws]] = []
    moves: list[Move] = []
    moving = roles
    for i, (step, path, own_roles, first, last) in enumerate(stages):
        notes = None if log is None else log.setdefault(path, {})
        own_keys, bits, values = [table[:, i] for table in tables]
        draws = Draws(numbers[first:last], own_keys, bits, values, notes)
        current = own_roles.within(roles)
        if isinstance(step, Gate):
            gates.append((step, path, draws))
            continue
        enabled = None
        for gate, prefix, gate_draws in gates:
            if path[: len(prefix)] == prefix:
                admitted = gate.admits(path[len(prefix)], gate_draws)
                enabled = admitted if enabled is None else enabled & admitted
        fuses = isinstance(step, Geometric) and not step.reads_batch and current == moving
        if moves and not (fuses and step.on == moves[0].step.on):
            batch, moves = warp(batch, moving, moves), []
        if isinstance(step, Geometric):
            moves.append(Move(step, draws, enabled))
            moving = current
        else:
            result = step.run(batch, current, draws)
            batch = result if enabled is None else _gated(step, enabled, result, batch, current)
    return warp(batch, moving, moves) if moves else batch


def _draw(stages: Sequence[Stage], keys: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For all stages in one kernel: keys, (B, S), and the bits and values of `Draws`, (B, S, n)."""
    width = SPARE_DRAWS + max([0, *[stage.last - stage.first for stage in stages]])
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
        at = by_stage([stage.first for stage in stages]) + (column - SPARE_DRAWS).clamp(min=0)
        low, high = [numbers[i.clamp(0, len(numbers) - 1)].float() for i in (at, at + 1)]
        spare = torch.where(column < DECISIONS, (values < low).float(), values)
        values = torch.where(column < SPARE_DRAWS, spare, low + (high - low) * values)
    return folded[..., 0], bits, materialize(values)


def _gated(step: Step, enabled: Tensor, changed: Batch, before: Batch, roles: Roles) -> Batch:
    result = dict(before)
    for name in [*changed, *[name for name in before if name not in changed]]:
        new, old = changed.get(name), before.get(name)
        if new is old:
            continue
        if isinstance(new, Tensor) and isinstance(old, Tensor):
            old = (
                old.float()
                if name not in (roles.masks or ()) and new.dtype == torch.float32
                else old
            )
            if (new.shape, new.dtype) == (old.shape, old.dtype):
                result[name] = select(enabled, new, old)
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

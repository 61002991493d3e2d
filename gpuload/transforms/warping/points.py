"""Move points and boxes with the geometry, each with its own sample."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gpuload.transforms.functional.tensors import append_axes
from gpuload.transforms.steps import entries, ragged
from gpuload.transforms.steps.entries import Batch
from gpuload.transforms.steps.step import Roles, Shape
from gpuload.transforms.warping.geometric import Coords
from gpuload.transforms.warping.moves import Move

_POINTS_ALONG_AN_EDGE = {2: 65, 3: 17}  # of a box whose edges are bent, by the number of axes


def move_entry(
    batch: Batch, name: str, roles: Roles, moves: Sequence[Move], shapes: Sequence[Shape]
) -> Tensor:
    """The points or boxes `name` after `moves`, as float32."""
    value = entries.entry(batch, name, moves[0].step.name).float()
    size, ndim = moves[0].draws.keys.shape[0], len(shapes[0])
    are_boxes = name in (roles.boxes or ())
    if are_boxes and (value.ndim < 3 or value.shape[-2:] != (2, ndim)):
        raise ValueError(
            f"the boxes {name!r} must be (B, N, 2, {ndim}), not {tuple(value.shape)}: give the "
            "lowest and the highest corner, each in array order, such as (y, x)"
        )
    if value.ndim < 2 or value.shape[-1] != ndim:
        raise ValueError(f"the points {name!r} must be (B, ..., {ndim}), not {tuple(value.shape)}")
    owners = ragged.owners(batch, name, roles, size)
    if owners is None and value.shape[0] != size:
        raise ValueError(
            f"{name!r} has {value.shape[0]} rows for {size} samples. Ragged points and boxes need "
            "the entries 'batch' and 'ptr' beside them, as gl.map(ragged=) and gl.rows give"
        )
    if value.shape[0] == 0:
        return value
    if not are_boxes:
        return _move(value, owners, moves, shapes)
    count = _POINTS_ALONG_AN_EDGE[ndim] if any([move.step.bends() for move in moves]) else 2
    return _bounds(_move(_sides(value, count), owners, moves, shapes))


def _move(
    points: Tensor, owners: Tensor | None, moves: Sequence[Move], shapes: Sequence[Shape]
) -> Tensor:
    ndim = points.shape[-1]
    flat = points.reshape(points.shape[0], math.prod(points.shape[1:-1]), ndim)
    coords = [append_axes(c, ndim + 1) for c in flat.unbind(-1)]
    for move, shape in zip(moves, shapes[:-1], strict=True):
        if owners is None:
            coords = move.map(coords, shape, forward=True)
        else:
            coords = _map_rows(move, coords, shape, owners)
    return torch.stack(coords, -1).view(points.shape)


def _map_rows(move: Move, coords: Coords, shape: Shape, owners: Tensor) -> Coords:
    """Give each row of ragged coordinates the draws of its sample."""
    draws = move.draws
    if move.step.reads_batch():  # it is a crop, so it shifts all points of a sample alike
        origin = coords[0].new_zeros((draws.keys.shape[0], *[1] * len(shape)))
        shifts = move.map([origin] * len(shape), shape, forward=True)
        return [c + shift[owners] for c, shift in zip(coords, shifts, strict=True)]
    keys, bits, values = draws.keys[owners], draws.bits[owners], draws.values[owners]
    by_row = draws._replace(keys=keys, bits=bits, values=values, log=None)
    enabled = None if move.enabled is None else move.enabled[owners]
    return Move(move.step, move.roles, by_row, enabled).map(coords, shape, forward=True)


def _sides(boxes: Tensor, count: int) -> Tensor:
    """A grid on each side of a box: (..., sides, count, ndim), with `count` twice in a volume."""
    ndim = boxes.shape[-1]
    line = torch.arange(count, device=boxes.device).float() / (count - 1)
    grid = torch.meshgrid(*[line] * (ndim - 1), indexing="ij")
    sides = [
        torch.stack([*grid[:axis], torch.full_like(grid[0], end), *grid[axis:]], -1)
        for axis in range(ndim)
        for end in (0, 1)
    ]
    fractions = torch.stack(sides)
    low, high = [c.unflatten(-1, (*[1] * ndim, ndim)) for c in boxes.unbind(-2)]
    return low * (1 - fractions) + high * fractions


def _bounds(sides: Tensor) -> Tensor:
    """The boxes around the moved `_sides`."""
    ndim = sides.shape[-1]
    margin = torch.zeros_like(sides)
    grid_axes = list(range(-ndim, -1))
    for axis in grid_axes if sides.shape[-2] > 2 else ():
        # Between two points, a curve bulges by an eighth of its second difference.
        margin = margin + sides.diff(2, axis).abs().amax(grid_axes, keepdim=True) / 8
    axes = [-ndim - 1, *grid_axes]
    return torch.stack([(sides - margin).amin(axes), (sides + margin).amax(axes)], -2)

"""Apply neighbouring geometric steps together: compose their maps, and resample each entry once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpuload.common.inductor import materialize
from gpuload.transforms import functional as F
from gpuload.transforms.engine import entries
from gpuload.transforms.engine.entries import Batch
from gpuload.transforms.engine.geometric import Coords, Geometric, Inverse
from gpuload.transforms.engine.options import Padding
from gpuload.transforms.engine.step import Draws, Roles, Shape, Step
from gpuload.transforms.functional import resampling
from gpuload.transforms.functional.tensors import append_axes


class Move(NamedTuple):
    """A geometric step with its draws for one batch."""

    step: Geometric
    roles: Roles
    draws: Draws
    enabled: Tensor | None  # the samples that `one_of` or `compose(p=)` admit

    def fuses_with(self, later: Step, roles: Roles) -> bool:
        same_entries = roles == self.roles and later.on == self.step.on
        return isinstance(later, Geometric) and same_entries and not later.reads_batch()

    def applied(self) -> Tensor | None:
        own = self.step.applied(self.draws)
        if own is None:
            return self.enabled
        return own if self.enabled is None else own & self.enabled

    def map(self, coords: Coords, shape: Shape, forward: bool) -> Coords:
        moved = self.step.move(coords, shape, self.draws, forward)
        applied = self.applied()
        if applied is None:
            return moved
        return [
            new if new is old else torch.where(append_axes(applied, new.ndim), new, old)
            for new, old in zip(moved, coords, strict=True)
        ]


class _Edge(NamedTuple):
    """Where the output's voxels lie in an image, or an intermediate one, that has padding."""

    coords: Coords
    shape: Shape
    padding: Padding
    move: Move


def apply_moves(batch: Batch, moves: Sequence[Move]) -> Batch:
    """Apply steps that all have the same `on` and roles."""
    first, roles, _, _ = moves[0]
    if isinstance(first, Inverse) and first.inherits_roles:
        roles = _roles_in(batch, roles)
    images, masks, points, valid = [names or () for names in roles]
    named = first.on if first.on is not None else (*images, *masks, *points, *valid)
    valid = tuple([name for name in valid if name in named])
    names = [name for name in named if name not in valid]
    reference = _reference(batch, [name for name in names if name not in points], roles, first.name)
    if first.on is None:
        _refuse_undeclared(batch, named, tuple(reference.shape[2:]))
    shapes = _shapes(moves, tuple(reference.shape[2:]))
    coords, edges = _input_coords(moves, shapes, reference.device)

    result = dict(batch)
    for name in names:
        if name in points:
            result[name] = _move_points(batch, name, moves, shapes)
        elif name in masks:
            mask = entries.aligned_entry(batch, name, reference, first.name)
            moved = _move_mask(mask, name, coords, edges)
            result[name] = entries.restore_axes(moved, mask, batch[name])
        else:
            entries.image_entry(batch, name, first.name)
            image = entries.aligned_entry(batch, name, reference, first.name)
            result[name] = _move_image(_antialias(image, moves, shapes), coords, edges)
    for name in valid:
        known = reference.new_ones((reference.shape[0], 1, *shapes[-1]), dtype=torch.bool)
        if name in batch:
            before = entries.aligned_entry(batch, name, reference, first.name)
            known = F.resample_nearest(before.bool(), coords, "border")
        for edge in edges:
            known = known & resampling.inside(edge.coords, edge.shape)
        result[name] = known
    return result


def _roles_in(batch: Batch, roles: Roles) -> Roles:
    """Only the entries that the batch has. Images and masks must be as large as the first."""
    images, masks, points = [
        [name for name in names or () if isinstance(batch.get(name), Tensor)] for names in roles[:3]
    ]
    if not images and not masks:
        return roles
    plane = batch[[*images, *masks][0]].shape[-2:]
    images, masks = [[n for n in ns if batch[n].shape[-2:] == plane] for ns in (images, masks)]
    return Roles(tuple(images), tuple(masks), tuple(points), roles.valid)


def _reference(batch: Batch, names: Sequence[str], roles: Roles, step: str) -> Tensor:
    """A tensor (B, C, *spatial) with the spatial shape of the entries that move."""
    for name in names:
        if name not in (roles.masks or ()):
            return entries.image_entry(batch, name, step)
    if not names:
        raise ValueError(f"{step} needs an image or a mask to move")
    return entries.mask_entry(batch, names[0], roles.images or (), step)


def _refuse_undeclared(batch: Batch, declared: Sequence[str], shape: Shape) -> None:
    for name, value in batch.items():
        if name in declared or not isinstance(value, Tensor) or value.ndim <= len(shape):
            continue
        if tuple(value.shape[-len(shape) :]) == shape:
            raise ValueError(
                f"{name!r} has the image's spatial shape {shape} but would not move with it: "
                "list it under images= or masks= in compose"
            )


def _shapes(moves: Sequence[Move], shape: Shape) -> list[Shape]:
    """The spatial shape before each step, and after the last."""
    shapes = [shape]
    for move in moves:
        shapes.append(move.step.output_shape(shapes[-1]))
        if move.enabled is not None and shapes[-1] != shapes[-2]:
            raise ValueError(
                f"{move.step.name} changes the shape {shapes[-2]} to {shapes[-1]}, so it cannot be "
                "applied to only some samples: take it out of one_of or compose(p=)"
            )
    return shapes


def _input_coords(
    moves: Sequence[Move], shapes: Sequence[Shape], device: torch.device
) -> tuple[Coords, list[_Edge]]:
    """Where each output voxel lies in the input, and the edges on its way, the input's first.

    A revealing padding is deferred until an earlier step pads too. So it shows the real voxels that
    an earlier crop or warp would have discarded.
    """
    coords = F.grid(shapes[-1], device)
    edges: list[_Edge] = []

    def add_edge(coords: Coords, shape: Shape, move: Move) -> Coords:
        assert move.step.padding is not None
        coords = [materialize(c) if c.is_floating_point() else c for c in coords]
        edges.insert(0, _Edge(coords, shape, move.step.padding, move))
        return coords

    def pad(coords: Coords, shape: Shape, move: Move) -> Coords:
        return resampling.confine(add_edge(coords, shape, move), shape, edges[0].padding.mode)

    deferred = None
    for i in reversed(range(len(moves))):
        move = moves[i]
        padding = move.step.padding
        if deferred is not None and padding == deferred.step.padding:
            # This step's padding can stand in for the later one's only if their fills agree, and
            # fills are data. Where they do, the edge gets coordinates that are all inside.
            differ = move.step.fill(move.draws) != deferred.step.fill(deferred.draws)
            padded = pad([torch.where(differ, c, 0) for c in coords], shapes[i + 1], deferred)
            coords = [torch.where(differ, p, c) for p, c in zip(padded, coords, strict=True)]
        elif deferred is not None and padding is not None:
            coords = pad(coords, shapes[i + 1], deferred)
        coords = move.map(coords, shapes[i], forward=False)
        if padding is not None and padding.revealing:
            deferred = move
        elif padding is not None:
            deferred = None
            coords = pad(coords, shapes[i], move)
    if deferred is not None:
        coords = add_edge(coords, shapes[0], deferred)  # resampling confines these itself
    return coords, edges


def _move_image(image: Tensor, coords: Coords, edges: Sequence[_Edge]) -> Tensor:
    result = F.resample(image, coords, "border")
    for edge in edges:
        if edge.padding.mode == "constant":
            fill = edge.move.step.fill(edge.move.draws)
            result = resampling.fade_to_fill(result, edge.coords, edge.shape, fill)
    return result


def _move_mask(mask: Tensor, name: str, coords: Coords, edges: Sequence[_Edge]) -> Tensor:
    result = F.resample_nearest(mask, coords, "border")
    for edge in edges:
        if edge.padding.mode == "constant":
            fill = edge.padding.mask_fill
            if not _fits(fill, mask.dtype):
                raise ValueError(
                    f"mask_fill={fill} does not fit {name!r}, which is {mask.dtype}: convert it "
                    f"first, with T.cast(torch.int32, on={name!r})"
                )
            inside = resampling.inside(edge.coords, edge.shape)
            result = resampling.fill_outside(result, inside, fill)
    return result


def _fits(value: float, dtype: torch.dtype) -> bool:
    if dtype.is_floating_point:
        return True
    if dtype == torch.bool:
        return value in (0, 1)
    return isinstance(value, int) and torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max


def _move_points(batch: Batch, name: str, moves: Sequence[Move], shapes: Sequence[Shape]) -> Tensor:
    points = entries.entry(batch, name, moves[0].step.name)
    ndim = len(shapes[0])
    if points.ndim < 2 or points.shape[-1] != ndim:
        raise ValueError(f"the points {name!r} must be (B, ..., {ndim}), not {tuple(points.shape)}")
    flat = points.float().reshape(points.shape[0], -1, ndim)
    coords = [append_axes(c, ndim + 1) for c in flat.unbind(-1)]
    for i, move in enumerate(moves):
        coords = move.map(coords, shapes[i], forward=True)
    return torch.stack(coords, -1).view(points.shape)


def _antialias(image: Tensor, moves: Sequence[Move], shapes: Sequence[Shape]) -> Tensor:
    """Smooth the input by scikit-image's rule: sigma is (input voxels per output voxel - 1) / 2."""
    ndim = image.ndim - 2
    factors = [image.new_ones(image.shape[0], dtype=torch.float32)] * ndim
    bounds = [1.0] * ndim
    for i in reversed(range(len(moves))):
        move = moves[i]
        mixed = move.step.mixed_axes(shapes[i])
        largest_bound = max([1.0, *[bounds[axis] for axis in mixed]])
        if largest_bound > 1:  # any of these axes may end up as the one that shrinks most
            largest_factor = torch.stack([factors[axis] for axis in mixed]).amax(0)
            for axis in mixed:
                factors[axis], bounds[axis] = largest_factor, largest_bound
        for axis, (factor, bound) in move.step.shrinking(shapes[i], move.draws).items():
            applied = move.applied()
            if applied is not None:
                factor = torch.where(applied, factor, 1.0)
            factors[axis] = factors[axis] * factor
            bounds[axis] *= bound
    if max(bounds) <= 1:
        return image
    sigma = ((torch.stack(factors, 1) - 1) / 2).clamp(min=0)
    return F.blur(image, sigma, [max(int(2 * (bound - 1) + 0.5), 0) for bound in bounds])

"""What all geometric steps share: their maps are composed, and each entry is resampled once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from gpuload.common.inductor import materialize
from gpuload.transforms import functional as F
from gpuload.transforms.engine import entries
from gpuload.transforms.engine.entries import Batch
from gpuload.transforms.engine.options import Padding
from gpuload.transforms.engine.step import Draws, Roles, Shape, Step
from gpuload.transforms.functional import resampling
from gpuload.transforms.functional.tensors import spread

Coords = list[Tensor]


class Shrinking(NamedTuple):
    factor: Tensor  # input voxels per output voxel; (B,) or a scalar
    most: float  # an upper bound for it


@dataclass(frozen=True)
class Geometric(Step):
    """Moves voxels. A step with `padding` has its fill value as its last number."""

    optional: ClassVar[bool] = False  # samples that are not chosen stay as they are
    resizes: ClassVar[bool] = False  # its output may have another shape
    stretches: ClassVar[bool] = False  # its output covers exactly its input, at another scale
    reads_batch: ClassVar[bool] = False  # it needs entries as the steps before it leave them
    padding: Padding | None

    def output_shape(self, shape: Shape) -> Shape:
        return shape

    def move(
        self, coords: Coords, shape: Shape, draws: Draws, batch: Batch, forward: bool
    ) -> Coords:
        """Map positions in the input, whose shape is `shape`, to the output, or back."""
        raise NotImplementedError

    def mixed_axes(self, shape: Shape) -> Sequence[int]:
        """The axes that it may turn into one another."""
        return ()

    def shrinking(self, shape: Shape, draws: Draws) -> dict[int, Shrinking]:
        """The axes along which the image must be smoothed first."""
        return {}

    def reach(self, half: list[float], numbers: list[float]) -> list[float]:
        """How far from its input's centre it reads, for outputs within `half` of theirs."""
        return half

    def fill(self, draws: Draws) -> Tensor:
        return draws.number(-1)


class Move(NamedTuple):
    """A step as it runs."""

    step: Geometric
    draws: Draws
    enabled: Tensor | None  # from `one_of`, or `compose(p=)`

    def applied(self) -> Tensor | None:
        if not self.step.optional:
            return self.enabled
        return self.draws.chosen() if self.enabled is None else self.draws.chosen() & self.enabled

    def map(self, coords: Coords, shape: Shape, batch: Batch, forward: bool) -> Coords:
        moved, applied = self.step.move(coords, shape, self.draws, batch, forward), self.applied()
        return [
            new
            if applied is None or new is old
            else torch.where(spread(applied, new.ndim), new, old)
            for new, old in zip(moved, coords, strict=True)
        ]


class _Edge(NamedTuple):
    """Positions in an image that padding surrounds."""

    coords: Coords
    shape: Shape
    padding: Padding
    fill: Tensor


def warp(batch: Batch, roles: Roles, moves: Sequence[Move]) -> Batch:
    """Apply neighbouring steps, which have equal `on` and `roles`."""
    first = moves[0].step
    images, masks, points, valid = [names or () for names in roles]
    valid = tuple([name for name in valid if first.on is None or name in first.on])
    names = first.on if first.on is not None else (*images, *masks, *points)
    names = tuple([name for name in names if name not in valid])
    reference = _reference(batch, [name for name in names if name not in points], roles, first.name)
    shapes = [tuple(reference.shape[2:])]
    if first.on is None:
        _refuse_strays(batch, (*names, *valid), shapes[0])
    for move in moves:
        shapes.append(move.step.output_shape(shapes[-1]))
        if move.enabled is not None and shapes[-1] != shapes[-2]:
            raise ValueError(
                f"{move.step.name} changes the shape {shapes[-2]} to {shapes[-1]}, so it cannot be "
                "applied to only some samples: take it out of one_of or compose(p=)"
            )
    coords, edges = _pull_back(moves, shapes, batch, reference.device)

    result = dict(batch)
    for name in names:
        if name in points:
            result[name] = _push_points(batch, name, moves, shapes)
            continue
        if name not in masks:
            entries.image_entry(batch, name, first.name)
        before = entries.aligned_entry(batch, name, reference, first.name)
        if name in masks:
            result[name] = entries.like_entry(
                _move_mask(before, name, coords, edges), before, batch[name]
            )
        else:
            result[name] = _move_image(_antialias(before, moves, shapes), coords, edges)
    for name in valid:
        known = reference.new_ones((reference.shape[0], 1, *shapes[-1]), dtype=torch.bool)
        if name in batch:
            before = entries.aligned_entry(batch, name, reference, first.name)
            known = F.resample_nearest(before.bool(), coords, "border")
        for edge in edges:
            known = known & resampling.inside(edge.coords, edge.shape)
        result[name] = known
    return result


def _reference(batch: Batch, names: Sequence[str], roles: Roles, user: str) -> Tensor:
    """A tensor (B, C, *spatial) with the spatial shape of the entries that move."""
    for name in names:
        if name not in (roles.masks or ()):
            return entries.image_entry(batch, name, user)
    if not names:
        raise ValueError(f"{user} needs an image or a mask to move")
    return entries.mask_entry(batch, names[0], roles.images or (), user)


def _refuse_strays(batch: Batch, names: Sequence[str], shape: Shape) -> None:
    for name, value in batch.items():
        if name in names or not isinstance(value, Tensor) or value.ndim <= len(shape):
            continue
        if tuple(value.shape[-len(shape) :]) == shape:
            raise ValueError(
                f"{name!r} has the image's spatial shape {shape} but would not move with it: "
                "list it under images= or masks= in compose"
            )


def _pull_back(
    moves: Sequence[Move], shapes: Sequence[Shape], batch: Batch, device: torch.device
) -> tuple[Coords, list[_Edge]]:
    """Where each output voxel lies in the input, and the paddings on its way, nearest first.

    A warp's constant padding is put off as long as possible, so that it shows real voxels which an
    earlier crop or warp would have discarded.
    """
    coords = F.grid(shapes[-1], device)
    edges: list[_Edge] = []

    def add_edge(coords: Coords, shape: Shape, move: Move) -> Coords:
        assert move.step.padding is not None
        coords = [materialize(c) if c.is_floating_point() else c for c in coords]
        edges.insert(0, _Edge(coords, shape, move.step.padding, move.step.fill(move.draws)))
        return coords

    def pad(coords: Coords, shape: Shape, move: Move) -> Coords:
        return resampling.confine(add_edge(coords, shape, move), shape, edges[0].padding.mode)

    put_off = None
    for i in reversed(range(len(moves))):
        move, padding = moves[i], moves[i].step.padding
        if put_off is not None and padding is not None:
            if padding.revealing and padding == put_off.step.padding:
                # This step's padding can stand in for the later one's only if their fills agree,
                # and fills are data. Where they do, the edge gets positions that are all inside.
                differ = move.step.fill(move.draws) != put_off.step.fill(put_off.draws)
                kept = pad([torch.where(differ, c, 0) for c in coords], shapes[i + 1], put_off)
                coords = [torch.where(differ, k, c) for k, c in zip(kept, coords, strict=True)]
            else:
                coords = pad(coords, shapes[i + 1], put_off)
            put_off = None
        coords = move.map(coords, shapes[i], batch, False)
        if padding is not None and padding.revealing:
            put_off = move
        elif padding is not None:
            coords = pad(coords, shapes[i], move)
    # Resampling confines the last positions itself.
    return coords if put_off is None else add_edge(coords, shapes[0], put_off), edges


def _move_image(image: Tensor, coords: Coords, edges: Sequence[_Edge]) -> Tensor:
    result = F.resample(image, coords, "border")
    for edge in edges:
        if edge.padding.mode == "constant":
            result = resampling.fade(result, edge.coords, edge.shape, edge.fill)
    return result


def _move_mask(mask: Tensor, name: str, coords: Coords, edges: Sequence[_Edge]) -> Tensor:
    result = F.resample_nearest(mask, coords, "border")
    for edge in edges:
        if edge.padding.mode == "constant":
            fill = edge.padding.mask_fill
            if not mask.is_floating_point():
                low, high = (
                    (0, 1)
                    if mask.dtype == torch.bool
                    else (torch.iinfo(mask.dtype).min, torch.iinfo(mask.dtype).max)
                )
                if not (isinstance(fill, int) and low <= fill <= high):
                    raise ValueError(
                        f"mask_fill={fill} does not fit {name!r}, which is {mask.dtype}: convert "
                        f"it first, with T.cast(torch.int32, on={name!r})"
                    )
            result = resampling.fill_outside(
                result, resampling.inside(edge.coords, edge.shape), fill
            )
    return result


def _push_points(batch: Batch, name: str, moves: Sequence[Move], shapes: Sequence[Shape]) -> Tensor:
    points, ndim = entries.entry(batch, name, moves[0].step.name), len(shapes[0])
    if points.ndim < 2 or points.shape[-1] != ndim:
        raise ValueError(f"the points {name!r} must be (B, ..., {ndim}), not {tuple(points.shape)}")
    flat = points.float().reshape(points.shape[0], -1, ndim)
    coords = [spread(c, ndim + 1) for c in flat.unbind(-1)]
    for i, move in enumerate(moves):
        coords = move.map(coords, shapes[i], batch, True)
    return torch.stack(coords, -1).view(points.shape)


def _antialias(image: Tensor, moves: Sequence[Move], shapes: Sequence[Shape]) -> Tensor:
    """Smooth the input by scikit-image's rule: sigma is (input voxels per output voxel - 1) / 2."""
    ndim = image.ndim - 2
    factors, most = [image.new_ones(image.shape[0], dtype=torch.float32)] * ndim, [1.0] * ndim
    for i in reversed(range(len(moves))):
        move = moves[i]
        mixed = move.step.mixed_axes(shapes[i])
        if max([1.0, *[most[axis] for axis in mixed]]) > 1:
            largest = (
                torch.stack([factors[axis] for axis in mixed]).amax(0),
                max([most[axis] for axis in mixed]),
            )
            for axis in mixed:
                factors[axis], most[axis] = largest
        for axis, (factor, bound) in move.step.shrinking(shapes[i], move.draws).items():
            applied = move.applied()
            factors[axis] = factors[axis] * (
                factor if applied is None else torch.where(applied, factor, 1.0)
            )
            most[axis] *= bound
    if max(most) <= 1:
        return image
    sigma = ((torch.stack(factors, 1) - 1) / 2).clamp(min=0)
    return F.blur(image, sigma, [max(int(2 * (bound - 1) + 0.5), 0) for bound in most])

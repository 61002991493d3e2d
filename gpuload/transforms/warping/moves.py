"""Compose the maps of neighbouring geometric steps: shapes, coordinates, edges and shrinking."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpuload.common.inductor import materialize
from gpuload.transforms import functional as F
from gpuload.transforms.functional import resampling
from gpuload.transforms.functional.tensors import append_axes
from gpuload.transforms.steps.options import Padding
from gpuload.transforms.steps.step import Draws, Roles, Shape, Step
from gpuload.transforms.warping.frames import Frame
from gpuload.transforms.warping.geometric import Coords, Geometric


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


class Edge(NamedTuple):
    """Where the output's voxels lie in an image, or an intermediate one, that has padding."""

    coords: Coords
    shape: Shape
    padding: Padding
    move: Move


def shapes_of(moves: Sequence[Move], shape: Shape) -> list[Shape]:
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


def input_coords(
    moves: Sequence[Move], shapes: Sequence[Shape], frame: Frame, device: torch.device
) -> tuple[Coords, list[Edge]]:
    """Where each output voxel lies in the input, and the edges on its way, the input's first.

    `shapes` are the first image's. The results are in `frame`.

    A revealing padding is deferred until an earlier step pads too. So it shows the real voxels that
    an earlier crop or warp would have discarded.
    """
    image_shapes, shapes = shapes, [frame.scaled(shape) for shape in shapes]
    coords = F.grid(shapes[-1], device)
    edges: list[Edge] = []

    def add_edge(coords: Coords, shape: Shape, move: Move) -> Coords:
        assert move.step.padding is not None
        coords = [materialize(c) if c.is_floating_point() else c for c in coords]
        edges.insert(0, Edge(coords, shape, move.step.padding, move))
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
        coords = frame.to_image(coords, image_shapes[i + 1])
        moved = move.map(coords, image_shapes[i], forward=False)
        if frame.spacing is not None:
            axes = [axis for axis in range(len(coords)) if moved[axis] is not coords[axis]]
            _check_centred(shapes[0], image_shapes[0], axes, move.step.name)
        coords = frame.from_image(moved, image_shapes[i])
        if padding is not None and padding.revealing:
            deferred = move
        elif padding is not None:
            deferred = None
            coords = pad(coords, shapes[i], move)
    if deferred is not None:
        coords = add_edge(coords, shapes[0], deferred)  # resampling confines these itself
    return coords, edges


def _check_centred(shape: Shape, image_shape: Shape, axes: Sequence[int], step: str) -> None:
    """With an odd margin, one side has a voxel more, and a flip would put it on the other."""
    if any([(shape[axis] - image_shape[axis]) % 2 for axis in axes]):
        raise ValueError(
            f"{step} moves fields of different extents about their centre, but {shape} and "
            f"{image_shape} share none: make their lengths differ by an even number, in read_size="
        )


def shrinking(
    image: Tensor, moves: Sequence[Move], shapes: Sequence[Shape]
) -> tuple[Tensor, list[float]]:
    """Input voxels for each output voxel, (B, axes), and the most that it can be on each axis."""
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
    return torch.stack(factors, 1), bounds

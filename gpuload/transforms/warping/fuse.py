"""Apply neighbouring geometric steps together, so that each entry is resampled once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpuload.transforms import functional as F
from gpuload.transforms.functional import resampling, separable
from gpuload.transforms.steps import entries
from gpuload.transforms.steps.entries import Batch
from gpuload.transforms.steps.step import Roles
from gpuload.transforms.warping import checks, frames, points, vectors
from gpuload.transforms.warping.frames import Frame
from gpuload.transforms.warping.geometric import Coords, Inverse
from gpuload.transforms.warping.moves import Edge, Move, input_coords, shapes_of, shrinking


def apply_moves(batch: Batch, moves: Sequence[Move], apart: Sequence[str]) -> Batch:
    """Apply steps that all have the same `on` and roles.

    Args:
        apart: The entries that other steps of the pipeline move.
    """
    first, roles, _, _ = moves[0]
    if isinstance(first, Inverse):
        roles = _roles_in(batch, roles) if first.inherits_roles else roles
        was_told = not first.inherits_roles or first.original.on is not None  # what to move
        apart = list(batch) if was_told else apart
    masks, turning, positions = roles.masks or (), roles.vectors or (), roles.positions()
    named = roles.listed() if first.on is None else first.on
    valid = [name for name in roles.valid or () if name in named]
    names = [name for name in named if name not in valid]
    grids = [name for name in names if name not in positions]
    reference = reference_of(batch, grids, roles, first.name)
    if first.on is None:
        checks.refuse_left_behind(batch, named, apart, roles, reference, first.name)
    warp = _Warp(moves, reference)

    result = dict(batch)
    for name in names:
        if name in positions:
            result[name] = points.move_entry(batch, name, roles, moves, warp.shapes)
            continue
        if name not in roles.listed():
            checks.refuse_labels(
                name, entries.entry(batch, name, first.name), reference, first.name
            )
        if name not in masks:
            entries.image_entry(batch, name, first.name)
        spacing = frames.spacing_of(batch, name, _reference_name(grids, roles), first.name)
        value, frame = frames.framed_entry(
            batch, name, reference, first.name, spacing, is_mask=name in masks
        )
        if name in masks:
            moved = warp.mask(value, name, frame)
        elif name in turning:
            moved = warp.image(value, name, frame, filled=False)
            moved = vectors.turn(moved, name, moves, warp.shapes, frame)
        else:
            moved = warp.image(value, name, frame, filled=True)
        result[name] = frames.with_axes_of(moved, batch[name], value)
    for name in valid:
        result[name] = warp.valid(batch, name, reference)
    steps = zip(moves, warp.shapes, warp.shapes[1:], strict=False)
    resizes = [before != after and not move.step.keeps_voxel_size for move, before, after in steps]
    return frames.without_stale_spacings(result, grids) if any(resizes) else result


class _Warp:
    """The composed steps. Entries in the same frame share their coordinates."""

    def __init__(self, moves: Sequence[Move], reference: Tensor) -> None:
        self.moves = moves
        self.shapes = shapes_of(moves, tuple(reference.shape[2:]))
        self._device = reference.device
        self._known: list[tuple[Frame, Coords, list[Edge]]] = []

    def coords(self, name: str, frame: Frame) -> tuple[Coords, list[Edge]]:
        for known, coords, edges in self._known:
            same_extent = known.spacing is None and frame.spacing is None
            if same_extent and known.factors == frame.factors and known.planar == frame.planar:
                return coords, edges
        step = self.moves[0].step.name
        if any([length % 1 for length in frame.scaled(self.shapes[-1])]):
            raise ValueError(
                f"{name!r} has another shape than the image, so after {step} it would have "
                f"{frame.scaled(self.shapes[-1])}: make {self.shapes[-1]} a multiple of its voxels"
            )
        coords, edges = input_coords(self.moves, self.shapes, frame, self._device)
        if frame.planar:
            if max(coords[0].shape[2:]) > 1 or coords[1].shape[1] > 1 or coords[2].shape[1] > 1:
                raise ValueError(
                    f"{name!r} is one plane, but {step} or a step next to it tilts or bends the "
                    "planes of the image: keep it to Y and X, as with axes=(-2, -1)"
                )
            coords = _in_plane(coords)
            edges = [Edge(_in_plane(e.coords), (1, *e.shape[1:]), e.padding, e.move) for e in edges]
        self._known.append((frame, coords, edges))
        return coords, edges

    def image(self, image: Tensor, name: str, frame: Frame, *, filled: bool) -> Tensor:
        """Unless `filled`, constant padding is 0 whatever the steps' `fill` is."""
        coords, edges = self.coords(name, frame)
        factors, bounds = shrinking(image, self.moves, self.shapes)
        if max(bounds) > 1 and self._goes_by_axis(coords):
            result = separable.resample_by_axis(image, coords, *_smoothing(factors, bounds))
        else:
            result = F.resample(_antialias(image, factors, bounds), coords, "border")
        for edge in edges:
            if edge.padding.mode == "constant":
                fill = edge.move.step.fill(edge.move.draws) if filled else 0.0
                result = resampling.fade_to_fill(result, edge.coords, edge.shape, fill)
        return _blank_beyond(result, image, frame, coords, edges)

    def _goes_by_axis(self, coords: Coords) -> bool:
        """Whether a step asks for it, and no coordinate depends on another axis."""
        lengths = [n for a, c in enumerate(coords) for i, n in enumerate(c.shape[1:]) if i != a]
        return any([move.step.smooths_by_axis for move in self.moves]) and max(lengths) == 1

    def mask(self, mask: Tensor, name: str, frame: Frame) -> Tensor:
        coords, edges = self.coords(name, frame)
        result = _pad_mask(F.resample_nearest(mask, coords, "border"), name, edges)
        return _blank_beyond(result, mask, frame, coords, edges)

    def valid(self, batch: Batch, name: str, reference: Tensor) -> Tensor:
        coords, edges = self.coords(name, frames.own_frame(reference))
        known = reference.new_ones((reference.shape[0], 1, *self.shapes[-1]), dtype=torch.bool)
        if name in batch:
            before = entries.aligned_entry(batch, name, reference, self.moves[0].step.name)
            known = F.resample_nearest(before.bool(), coords, "border")
        for edge in edges:
            known = known & resampling.inside(edge.coords, edge.shape)
        return known


def _blank_beyond(
    result: Tensor, entry: Tensor, frame: Frame, coords: Coords, edges: Sequence[Edge]
) -> Tensor:
    """A crop has no padding, yet it may leave an entry that covers less than the image."""
    if frame.spacing is None or edges:
        return result
    return resampling.fill_outside(result, resampling.inside(coords, tuple(entry.shape[2:])), 0)


def _in_plane(coords: Coords) -> Coords:
    z = coords[0].new_zeros((1, 1, 1, 1), dtype=torch.int32)
    return [z, coords[1], coords[2]]


def _antialias(image: Tensor, factors: Tensor, bounds: Sequence[float]) -> Tensor:
    if max(bounds) <= 1:
        return image
    sigmas, radii = _smoothing(factors, bounds)
    return F.blur(image, sigmas.unbind(1), radii)


def _smoothing(factors: Tensor, bounds: Sequence[float]) -> tuple[Tensor, list[int]]:
    """Sigmas and radii by scikit-image's rule: sigma is (input voxels per output voxel - 1) / 2."""
    return ((factors - 1) / 2).clamp(min=0), [max(int(2 * (b - 1) + 0.5), 0) for b in bounds]


def _roles_in(batch: Batch, roles: Roles) -> Roles:
    """Only the entries that the batch has. Images and masks must cover the first."""
    present = [[n for n in names or () if isinstance(batch.get(n), Tensor)] for names in roles]
    found = Roles(*[tuple(names) for names in present])
    grids = [*(found.images or ()), *(found.masks or ()), *(found.vectors or ())]
    if not grids:
        return roles
    plane = batch[grids[0]].shape[-2:]
    images, masks, turning = [
        tuple([name for name in names or () if frames.scales(batch[name].shape[-2:], plane)])
        for names in (found.images, found.masks, found.vectors)
    ]
    return Roles(images, masks, found.points, roles.valid, turning, found.boxes, roles.ragged)


def reference_of(batch: Batch, names: Sequence[str], roles: Roles, step: str) -> Tensor:
    """A tensor (B, C, *spatial) with the spatial shape of the entries that move."""
    if not names:
        raise ValueError(f"{step} needs an image or a mask to move")
    name = _reference_name(names, roles)
    if name in (roles.masks or ()):
        return entries.mask_entry(batch, name, roles.images or (), step)
    return entries.image_entry(batch, name, step)


def _reference_name(names: Sequence[str], roles: Roles) -> str:
    """The first image, or else the first mask."""
    images = [name for name in names if name not in (roles.masks or ())]
    return (images or names)[0]


def _pad_mask(mask: Tensor, name: str, edges: Sequence[Edge]) -> Tensor:
    result = mask
    for edge in edges:
        if edge.padding.mode == "constant":
            fill = edge.padding.mask_fill
            if not resampling.fits(fill, mask.dtype):
                raise ValueError(
                    f"mask_fill={fill} does not fit {name!r}, which is {mask.dtype}: convert it "
                    f"first, with T.cast(torch.int32, on={name!r})"
                )
            inside = resampling.inside(edge.coords, edge.shape)
            result = resampling.fill_outside(result, inside, fill)
    return result

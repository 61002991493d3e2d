"""`T.apply`: any tensor-to-tensor function, such as one of kornia's, as a step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpuload.common.names import RELATIVE_SPACING
from gpuload.transforms import functional as F
from gpuload.transforms.functional.resampling import fill_outside
from gpuload.transforms.running.factory import Spec, factory
from gpuload.transforms.running.run import merge_chosen
from gpuload.transforms.running.transform import Identity
from gpuload.transforms.steps import entries, options
from gpuload.transforms.steps.entries import Batch
from gpuload.transforms.steps.options import Names, Ranges
from gpuload.transforms.steps.step import Draws, Roles, Step
from gpuload.transforms.warping.checks import refuse_labels, refuse_left_behind
from gpuload.transforms.warping.fuse import reference_of

Arguments = dict[str, Tensor]


@dataclass(frozen=True)
class Apply(Step):
    user: Identity
    per_slice: bool
    drawn: tuple[tuple[str, tuple[str, ...]], ...] = ()  # each argument, and its parameters
    moves: bool = False

    def run(self, batch: Batch, roles: Roles, draws: Draws) -> Batch:
        arguments = {
            name: draws.draw(name)
            if parts == (name,)
            else torch.stack([draws.draw(p) for p in parts], 1)
            for name, parts in self.drawn
        }
        if self.moves:
            result = self._move(batch, roles, arguments)
        else:
            result = dict(batch)
            for name in self.targets(batch, roles.images):
                value = batch[name].float() if name in (roles.images or ()) else batch[name]
                if self.per_slice:
                    entries.image_entry(batch, name, self.name)
                result[name] = self._call(value, arguments)
        if "p" not in self.layout:
            return result
        return merge_chosen(self, draws.chosen(), result, batch, roles)

    def _call(self, value: Tensor, arguments: Arguments) -> Tensor:
        if not (self.per_slice and value.ndim == 5):
            return self.user.function(value, **{n: each.clone() for n, each in arguments.items()})
        depth = value.shape[2]
        by_slice = {name: each.repeat_interleave(depth, 0) for name, each in arguments.items()}
        slices = self.user.function(value.transpose(1, 2).flatten(0, 1), **by_slice)
        return slices.unflatten(0, (-1, depth)).transpose(1, 2)

    def _move(self, batch: Batch, roles: Roles, arguments: Arguments) -> Batch:
        masks, valid = roles.masks or (), roles.valid or ()
        names = self.targets(batch, [name for name in roles.listed() if name not in valid])
        if stuck := [
            name for name in names if name in (*roles.positions(), *(roles.vectors or ()))
        ]:
            raise ValueError(f"apply cannot move the points, boxes or vectors {stuck}: use T.warp")
        reference = reference_of(batch, names, roles, self.name)
        if self.on is None:
            refuse_left_behind(batch, (*names, *valid), (), roles, reference, self.name)
            self._refuse_other_extents(batch, names)
        result = dict(batch)
        coords, inside = (
            self._positions(reference, arguments) if masks or valid else ([], reference)
        )
        for name in names:
            value = entries.aligned_entry(batch, name, reference, self.name)
            if name not in roles.listed():
                refuse_labels(name, value, reference, self.name)
            if name in masks:
                moved = fill_outside(F.resample_nearest(value, coords, "border"), inside, 0)
            else:
                moved = self._call(value.float(), arguments)
            result[name] = entries.restore_axes(moved, value, batch[name])
        for name in valid if self.on is None else ():
            before = F.resample_nearest(batch[name], coords, "border") if name in batch else True
            result[name] = inside & before
        return result

    def _refuse_other_extents(self, batch: Batch, names: Sequence[str]) -> None:
        """The function counts each entry's own voxels, whatever their size."""
        if len(fields := [name for name in names if name + RELATIVE_SPACING in batch]) > 1:
            raise ValueError(
                f"{fields} were cut with different extents, so apply cannot move them alike: use "
                "T.warp, or name those that cover the same place in on="
            )

    def _positions(self, image: Tensor, arguments: Arguments) -> tuple[list[Tensor], Tensor]:
        """Where each output voxel comes from, and whether that is inside the image.

        The function moves a picture of the coordinates, so labels never pass through it.
        """
        shape = (image.shape[0], *image.shape[2:])
        planes = [each.float().expand(shape) for each in F.grid(shape[1:], image.device)]
        moved = self._call(torch.stack([*planes, torch.ones_like(planes[0])], 1), arguments)
        weight = moved[:, -1:]  # below 1 where zeros from outside were blended in
        return list((moved[:, :-1] / weight.clamp(min=1e-6)).unbind(1)), weight >= 0.5


def _ranges(name: str, value: Any) -> dict[str, options.Interval]:
    items = options.as_list(value)
    if not any(map(options.is_collection, items)):
        return {name: options.interval(f"draw[{name!r}]", value)}
    return {f"{name}_{i}": options.interval(f"draw[{name!r}]", e) for i, e in enumerate(items)}


@factory
def apply(
    fn: Callable[..., Tensor],
    on: Names = None,
    *,
    per_slice: bool = False,
    draw: Mapping[str, Ranges] | None = None,
    moves: bool = False,
    p: float | None = None,
) -> Spec:
    """Make a step of a tensor-to-tensor function, such as one of kornia's.

    It is called on each image, as float32, or on each entry named in `on`. It must leave its
    argument unchanged.

    Args:
        per_slice: Give it a volume as a batch of 2D images, (B * Z, C, Y, X).
        draw: A range for each of its further arguments, such as `{"factor": (0, 0.5)}`. It gets a
            (B,) tensor for a range, and (B, n) for a list of n. All entries share the draw.
        moves: It moves voxels, and changes no value. Masks then follow by nearest neighbour.
        p: The probability that a sample gets it. It must then keep the shape.
    """
    if not callable(fn):
        raise TypeError(f"fn={fn!r} must be a function from a tensor to a tensor")
    if not isinstance(draw, Mapping | None) or "p" in (draw or ()):
        raise TypeError(f"draw={draw!r} must map the function's arguments, other than p, to ranges")
    ranges = {name: _ranges(name, value) for name, value in (draw or {}).items()}
    drawn = tuple((name, tuple(parts)) for name, parts in ranges.items())
    parameters = {name: each for parts in ranges.values() for name, each in parts.items()}
    return Apply(Identity(fn), bool(per_slice), drawn, bool(moves)), parameters

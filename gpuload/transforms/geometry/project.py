"""Reduce volumes to planes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpuload.common.options import check_choice
from gpuload.transforms import functional as F
from gpuload.transforms.functional.filters import PROJECTIONS, Projection
from gpuload.transforms.functional.masks import orderable
from gpuload.transforms.functional.tensors import select_samples
from gpuload.transforms.running.factory import Spec, factory
from gpuload.transforms.steps import entries, options
from gpuload.transforms.steps.entries import Batch
from gpuload.transforms.steps.options import Names
from gpuload.transforms.steps.scales import Scales
from gpuload.transforms.steps.step import Draws, Roles, Step


@dataclass(frozen=True)
class _Projection(Step):
    modes: tuple[Projection, ...]
    center_where: str | None
    keepdim: bool

    def scales_after(self, scales: Scales, roles: Roles) -> Scales:
        return scales

    def run(self, batch: Batch, roles: Roles, draws: Draws) -> Batch:
        images, masks, valid = [names or () for names in (roles.images, roles.masks, roles.valid)]
        written = [name for name in valid if name in batch]
        result = dict(batch)
        for name in self.targets(batch, (*images, *masks, *roles.positions(), *written)):
            if name in roles.positions():
                flat = batch[name][..., 1:].float()
                z = torch.zeros_like(flat[..., :1])
                if name in (roles.boxes or ()):  # it spans the one slice that is left
                    z = torch.cat([z[..., :1, :] - 0.5, z[..., 1:, :] + 0.5], -2)
                result[name] = torch.cat([z, flat], -1) if self.keepdim else flat
                continue
            if self.on is None and _is_plane(
                batch[name], batch[(*images, name)[0]], name in images
            ):
                continue
            is_mask = name in masks or name in valid
            volume = entries.mask_entry(batch, name, images, self.name) if is_mask else batch[name]
            if volume.ndim != 5:
                shape = tuple(batch[name].shape)
                raise ValueError(f"project_z needs a volume, but {name!r} is {shape}")
            centre = volume.narrow(2, volume.shape[2] // 2, 1)
            if not is_mask:
                plane = self._project_image(volume, name)
            elif set(self.modes) == {"center"}:
                plane = centre
            else:
                reduce = torch.amin if name in valid else torch.amax
                plane = reduce(orderable(volume), 2, keepdim=True).to(volume.dtype)
            if self.center_where is not None:
                takes_centre = entries.entry(batch, self.center_where, self.name).bool()
                plane = select_samples(takes_centre, centre.to(plane.dtype), plane)
            plane = plane if self.keepdim else plane.squeeze(2)
            result[name] = entries.restore_axes(plane, volume, batch[name])
        return result

    def _project_image(self, volume: Tensor, name: str) -> Tensor:
        count, channels = len(self.modes), volume.shape[1]
        if count == 1:
            return F.project(volume, self.modes[0])
        if count != channels:
            raise ValueError(f"project_z has {count} modes, but {name!r} has {channels} channels")
        planes = [F.project(volume[:, c : c + 1], mode) for c, mode in enumerate(self.modes)]
        return torch.cat(planes, 1)


def _is_plane(entry: Tensor, first: Tensor, is_image: bool) -> bool:
    """Whether a target beside a volume has no Z to reduce."""
    lacks_z = entry.ndim == 4 and (is_image or entry.shape[1] != first.shape[2])
    return first.ndim == 5 and (lacks_z or entry.ndim == 3)


@factory
def project_z(
    mode: Projection | list[Projection] | tuple[Projection, ...] = "max",
    *,
    center_where: str | None = None,
    keepdim: bool = False,
    on: Names = None,
) -> Spec:
    """Reduce Z. Masks take their largest label, or their centre slice if the images all do.

    Args:
        mode: "max", "min", "mean", "sum" or "center"; or one for each channel.
        center_where: The name of an entry, (B,). Samples where it is true take the centre slice,
            as label-free channels should.
        keepdim: Keep Z, with length 1.
    """
    modes = tuple(check_choice("mode", each, PROJECTIONS) for each in options.as_list(mode))
    return _Projection(modes, options.name("center_where", center_where), bool(keepdim)), {}

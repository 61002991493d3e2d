"""Reduce volumes to planes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpuload.transforms import functional as F
from gpuload.transforms.engine import entries, options
from gpuload.transforms.engine.entries import Batch
from gpuload.transforms.engine.options import Names
from gpuload.transforms.engine.step import Draws, Roles, Step
from gpuload.transforms.engine.transform import Transform, single
from gpuload.transforms.functional.masks import orderable
from gpuload.transforms.functional.tensors import select

_MODES = ("max", "min", "mean", "sum", "center")


@dataclass(frozen=True)
class _Projection(Step):
    modes: tuple[str, ...]
    center_where: str | None
    keepdim: bool

    def run(self, batch: Batch, roles: Roles, draws: Draws) -> Batch:
        images, masks, points, valid = [names or () for names in roles]
        result, present = dict(batch), [name for name in valid if name in batch]
        for name in self.targets(batch, (*images, *masks, *points, *present)):
            if name in points:
                flat = batch[name][..., 1:].float()
                result[name] = torch.nn.functional.pad(flat, (1, 0)) if self.keepdim else flat
                continue
            labels = name in masks or name in valid
            volume = entries.mask_entry(batch, name, images, self.name) if labels else batch[name]
            if volume.ndim != 5:
                raise ValueError(
                    f"project_z needs a volume, but {name!r} is {tuple(batch[name].shape)}"
                )
            centre = volume.narrow(2, volume.shape[2] // 2, 1)
            if not labels:
                plane, centre = self._image(volume, name), centre.float()
            elif set(self.modes) == {"center"}:
                plane = centre
            else:
                plane = (torch.amin if name in valid else torch.amax)(
                    orderable(volume), 2, keepdim=True
                ).to(volume.dtype)
            if self.center_where is not None:
                plane = select(
                    entries.entry(batch, self.center_where, self.name).bool(), centre, plane
                )
            result[name] = entries.like_entry(
                plane if self.keepdim else plane.squeeze(2), volume, batch[name]
            )
        return result

    def _image(self, volume: Tensor, name: str) -> Tensor:
        if len(self.modes) == 1:
            return F.project(volume, self.modes[0])
        if len(self.modes) != volume.shape[1]:
            raise ValueError(
                f"project_z has {len(self.modes)} modes, but {name!r} has "
                f"{volume.shape[1]} channels"
            )
        return torch.cat(
            [F.project(volume[:, c : c + 1], mode) for c, mode in enumerate(self.modes)], 1
        )


def project_z(
    mode: str | Sequence[str] = "max",
    *,
    center_where: str | None = None,
    keepdim: bool = False,
    on: Names = None,
) -> Transform:
    """Reduce Z. Masks take their largest label, or their centre slice if the images all do.

    Args:
        mode: "max", "min", "mean", "sum" or "center"; or one for each channel.
        center_where: The name of an entry, (B,). Samples where it is true take the centre slice,
            as label-free channels should.
        keepdim: Keep Z, with length 1.
    """
    modes = tuple(
        options.choice("mode", m, _MODES)
        for m in (mode if isinstance(mode, list | tuple) else [mode])
    )
    step = _Projection(
        "project_z",
        options.names("on", on),
        modes,
        options.name("center_where", center_where),
        bool(keepdim),
    )
    return single(step, (), options.describe(project_z, locals()))

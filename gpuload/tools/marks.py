"""The points and boxes that `gl.show` draws over its images."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gpuload.common.options import as_names
from gpuload.transforms.steps import ragged
from gpuload.transforms.steps.entries import Batch
from gpuload.transforms.steps.step import Roles

Names = str | Sequence[str] | None
_POINT_COLOUR = "#ff3030"
_BOX_COLOUR = "#30ff60"


class Marks(NamedTuple):
    """One entry's points or boxes."""

    corners: np.ndarray  # (n, 1, ndim) for points, and (n, 2, ndim) for boxes
    samples: np.ndarray  # (n,): whose they are

    def in_slice(self, z: int) -> "Marks":
        """Those that lie in one slice of a volume, or cross it."""
        kept = (self.corners[:, 0, 0] < z + 0.5) & (self.corners[:, -1, 0] >= z - 0.5)
        kept &= (self.corners.shape[1] == 1) | (self.corners[:, -1, 0] > z - 0.5)
        return Marks(self.corners[kept], self.samples[kept])

    def draw(self, axis: Any, sample: int) -> None:
        corners = self.corners[self.samples == sample]
        y, x = corners[..., -2], corners[..., -1]
        if corners.shape[1] == 1:
            axis.plot(x[:, 0], y[:, 0], "+", color=_POINT_COLOUR, markersize=5)
        else:
            around = x[:, [0, 1, 1, 0, 0]].T, y[:, [0, 0, 1, 1, 0]].T
            axis.plot(*around, color=_BOX_COLOUR, linewidth=0.8)


def choose(batch: Batch, roles: Roles, points: Names, boxes: Names) -> Roles:
    """`roles` with the points and boxes to draw. By default, roles and names decide."""
    tensors = {n: v for n, v in batch.items() if isinstance(v, Tensor) and isinstance(n, str)}

    def names(given: Names, role: str, corners: tuple[int, ...]) -> tuple[str, ...]:
        fitting = [name for name, value in tensors.items() if _has_positions(value, corners)]
        if given is None:
            return tuple(
                n for n in fitting if n in (getattr(roles, role) or ()) or n.endswith(role)
            )
        if unfit := [name for name in as_names(given) if name in tensors and name not in fitting]:
            shape = tuple(tensors[unfit[0]].shape)
            raise ValueError(
                f"{role}= lists {unfit[0]!r}, whose shape {shape} is not that of {role}"
            )
        return tuple(name for name in as_names(given) if name in tensors)

    return roles._replace(points=names(points, "points", ()), boxes=names(boxes, "boxes", (2,)))


def _has_positions(value: Tensor, corners: tuple[int, ...]) -> bool:
    return value.ndim > len(corners) + 1 and any(
        value.shape[-len(corners) - 1 :] == (*corners, ndim) for ndim in (2, 3)
    )


def collect(batch: Batch, name: str, roles: Roles, size: int) -> Marks:
    """The marks of an entry that belongs to an image with `size` samples."""
    value = batch[name].detach().float().cpu().numpy()
    owners = ragged.owners(batch, name, roles, size)
    samples = np.arange(len(value)) if owners is None else owners.cpu().numpy()
    corners = value.reshape(-1, 2 if name in (roles.boxes or ()) else 1, value.shape[-1])
    return Marks(corners, np.repeat(samples, len(corners) // max(len(value), 1)))

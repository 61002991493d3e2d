"""Maps on positions, which are lists with one tensor per axis. Parameters are per sample."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gpuload.common.inductor import materialize
from gpuload.transforms.functional.arguments import Value, per_sample
from gpuload.transforms.functional.tensors import append_axes


def rotate_coords(coords: Sequence[Tensor], plane: tuple[int, int], degrees: Value) -> list[Tensor]:
    """Rotate about 0 in a plane, the way that `scipy.ndimage.rotate` moves an image's content."""
    result = list(coords)
    first, second = coords[plane[0]], coords[plane[1]]
    angle = _radians(degrees, first)
    cos = append_axes(materialize(angle.cos()), first.ndim)
    sin = append_axes(materialize(angle.sin()), first.ndim)
    result[plane[0]], result[plane[1]] = cos * first - sin * second, sin * first + cos * second
    return result


def shear_coords(coords: Sequence[Tensor], plane: tuple[int, int], degrees: Value) -> list[Tensor]:
    """Slide along the plane's second axis, in proportion to the position on its first."""
    result = list(coords)
    first, second = coords[plane[0]], coords[plane[1]]
    slope = materialize(_radians(degrees, first).tan())
    result[plane[1]] = second + append_axes(slope, first.ndim) * first
    return result


def _radians(degrees: Value, positions: Tensor) -> Tensor:
    # Positions may be shared by all samples, so they do not tell how many angles there must be.
    angles = degrees if isinstance(degrees, Tensor) else per_sample("degrees", degrees, positions)
    return angles.to(positions.device, torch.float32) * (math.pi / 180)


def waves(coords: Sequence[Tensor], wave_vectors: Tensor, phases: Tensor) -> Tensor:
    """A smooth field whose root mean square is 1: the sum of K plane waves.

    Args:
        wave_vectors: (B, K, len(coords)), in radians per voxel.
        phases: (B, K).
    """
    shape = (phases.shape[0], *[1] * (coords[0].ndim - 1), -1)
    angle = phases.reshape(shape)
    for axis, c in enumerate(coords):
        angle = angle + wave_vectors[..., axis].reshape(shape) * c.unsqueeze(-1)
    return torch.cos(angle).sum(-1) * (2 / phases.shape[1]) ** 0.5


def draw_voxel(weights: Tensor, uniforms: Tensor) -> list[Tensor]:
    """A voxel per sample, with a probability proportional to its weight: int32, (B,) per axis.

    Args:
        weights: (B, *spatial). NaN and negative weights count as 0, and if all do, as equal.
        uniforms: (B, ndim), in [0, 1).
    """
    weights = weights.float().nan_to_num(0.0).clamp(min=0)
    weights = torch.where(append_axes(weights.flatten(1).amax(1) > 0, weights.ndim), weights, 1.0)
    sample = torch.arange(weights.shape[0], device=weights.device)
    result = []
    for axis in range(uniforms.shape[1]):
        marginal = weights.reshape(*weights.shape[:2], -1).sum(2, dtype=torch.float64)
        totals = marginal.cumsum(1)
        is_below = totals <= uniforms[:, axis, None] * totals[:, -1:]
        index = is_below.sum(1).clamp(max=totals.shape[1] - 1)
        result.append(index.to(torch.int32))
        weights = weights[sample, index]
    return result

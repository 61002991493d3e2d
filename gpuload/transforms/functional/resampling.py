"""Read an image at given positions.

Positions are a sequence with one tensor per spatial axis, each broadcastable to (B, *out), in
voxels: 0 is the first voxel's centre. An axis with an integer dtype is not interpolated, so flips
and crops are exact, and a warp within the plane reads four voxels instead of eight. One tensor of
shape (B, *out, ndim) is accepted too.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpuload.transforms.functional.tensors import as_signed, spread

Coords = Sequence[Tensor]
Tap = tuple[Tensor, Tensor]  # an index along one axis, and its weight


def grid(shape: Sequence[int], device: torch.device | None = None) -> list[Tensor]:
    """The position of every voxel of `shape`, as int32."""
    return [
        spread(torch.arange(n, dtype=torch.int32, device=device), len(shape) - axis)[
            (None,) * (axis + 1)
        ]
        for axis, n in enumerate(shape)
    ]


def resample(image: Tensor, coords: Coords | Tensor) -> Tensor:
    """Interpolate linearly; the image is taken to be surrounded by zeros.

    Args:
        image: Any real dtype, (B, C, *spatial).
        coords: Positions in the image; see the module.

    Returns:
        float32, (B, C, *out).
    """
    taps = [_taps(c, size) for c, size in zip(_per_axis(coords), image.shape[2:], strict=True)]
    return _blend(image.float(), taps, [])  # CUDA cannot index uint16; Inductor fuses the cast


def resample_nearest(mask: Tensor, coords: Coords | Tensor) -> Tensor:
    """Take the nearest voxel, or 0 outside. `mask` is (B, C, *spatial) and keeps its dtype."""
    found = [
        _confine(torch.floor(c + 0.5) if c.is_floating_point() else c, size)
        for c, size in zip(_per_axis(coords), mask.shape[2:], strict=True)
    ]
    values = _gather(as_signed(mask), [index for index, _ in found])
    for _, inside in found:
        values = torch.where(inside, values, values.new_zeros(()))
    return values.view(mask.dtype)


def _per_axis(coords: Coords | Tensor) -> list[Tensor]:
    """Each with a channel axis of length 1."""
    return [c.unsqueeze(1) for c in (coords.unbind(-1) if isinstance(coords, Tensor) else coords)]


def _confine(whole: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The nearest index within the axis, and whether the position was inside."""
    clamped = whole.clamp(0, size - 1)
    return clamped.to(torch.int32), clamped == whole


def _taps(position: Tensor, size: int) -> list[Tap]:
    if not position.is_floating_point():
        index, inside = _confine(position, size)
        return [(index, inside.float())]
    floor = torch.floor(position)
    (low, low_inside), (high, high_inside) = _confine(floor, size), _confine(floor + 1, size)
    return [(low, (floor + 1 - position) * low_inside), (high, (position - floor) * high_inside)]


def _blend(image: Tensor, taps: list[list[Tap]], indices: list[Tensor]) -> Tensor:
    """Sum over the taps of the first axis that has no index yet."""
    if len(indices) == len(taps):
        return _gather(image, indices)
    # A voxel with no weight must not pass on its NaN.
    terms = [
        torch.where(weight > 0, weight * _blend(image, taps, [*indices, index]), 0.0)
        for index, weight in taps[len(indices)]
    ]
    return terms[0] if len(terms) == 1 else terms[0] + terms[1]


def _gather(image: Tensor, indices: list[Tensor]) -> Tensor:
    sample = spread(torch.arange(image.shape[0], device=image.device), image.ndim)
    channel = spread(torch.arange(image.shape[1], device=image.device), image.ndim - 1)
    # The indices are clamped, so the bounds checks of plain indexing would only cost time.
    return torch.ops.aten._unsafe_index(image, [sample, channel, *indices])

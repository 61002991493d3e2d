"""Read an image at given positions.

Positions are a sequence with one tensor per spatial axis, each broadcastable to (B, *out), in
voxels: 0 is the first voxel's centre. An axis with an integer dtype is not interpolated, so flips
and crops are exact, and a warp within the plane reads four voxels instead of eight. One tensor of
shape (B, *out, ndim) is accepted too.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gpuload.common.dtypes import as_signed
from gpuload.common.inductor import materialize
from gpuload.common.options import check_choice
from gpuload.common.padding import WarpPadMode, pad_mode
from gpuload.transforms.functional.arguments import Value, broadcast
from gpuload.transforms.functional.gradients import clamp, needs_gradient, with_gradient_of
from gpuload.transforms.functional.tensors import append_axes, viewed_as

_PADDINGS = {"constant": "constant", "edge": "border", "reflect": "reflection"}  # by NumPy's name
Coords = Sequence[Tensor]
Tap = tuple[Tensor, Tensor | None]  # an index along one axis, and its weight unless that is 1


def grid(shape: Sequence[int], device: torch.device | None = None) -> list[Tensor]:
    """The position of every voxel of `shape`, as int32."""
    axes = range(-1, len(shape))  # the batch axis comes first
    ranges = [torch.arange(n, dtype=torch.int32, device=device) for n in shape]
    return [r.view([-1 if a == axis else 1 for a in axes]) for axis, r in enumerate(ranges)]


def resample(
    image: Tensor, coords: Coords | Tensor, padding: WarpPadMode = "constant", fill: Value = 0.0
) -> Tensor:
    """Interpolate linearly.

    Args:
        image: Any real dtype, (B, C, *spatial).
        coords: Positions in the image; see the module.
        padding: What surrounds the image: the "constant" `fill`, its "border", or its "reflection".

    Returns:
        float32, (B, C, *out).
    """
    mode, shape = check_padding(padding), image.shape[2:]
    coords = _checked_coords(coords, image)
    kept = mirror(coords, shape) if mode == "reflection" else coords
    taps = [linear_taps(c, size) for c, size in zip(kept, shape, strict=True)]
    if _pays_to_pack(image, coords):
        result = torch.cat([weighted_sum(plane, taps) for plane in _packed_channels(image)], 1)
    else:
        result = weighted_sum(image, taps)
    if mode != "constant":
        return result
    return fade_to_fill(result, coords, shape, broadcast("fill", fill, result))


def _pays_to_pack(image: Tensor, coords: Coords) -> bool:
    """Packing passes over the whole image, so about as many values must be read from it."""
    if image.dtype != torch.uint8 or not 2 <= image.shape[1] <= 4:
        return False
    if image.device.type != "cpu" or not torch.compiler.is_compiling():
        return False
    lengths = torch.broadcast_shapes(*[c.shape[1:] for c in coords])
    taps = 2 ** sum([c.is_floating_point() for c in coords])
    return taps >= 4 and taps * math.prod(lengths) >= math.prod(image.shape[2:])


def _packed_channels(image: Tensor) -> list[Tensor]:
    """Each channel of a uint8 image, as a byte of one int32 tensor that holds them all.

    Compiled code for a CPU gathers values one by one. Now it gathers all channels at once.
    """
    # By way of int16, Inductor writes a plain loop. Its vector loads of uint8 are slower.
    wide = image.short().int()
    planes = [plane << 8 * c for c, plane in enumerate(wide.split(1, 1))]
    words = materialize(sum(planes[1:], planes[0]))
    return [(words >> 8 * c) & 255 for c in range(len(planes))]


def resample_nearest(
    mask: Tensor, coords: Coords | Tensor, padding: WarpPadMode = "constant", fill: float = 0
) -> Tensor:
    """Take the nearest voxel. `mask` keeps its dtype; the rest is as in `resample`."""
    mode, shape = check_padding(padding), mask.shape[2:]
    coords = _checked_coords(coords, mask)
    if isinstance(fill, Tensor) or not fits(fill, mask.dtype):
        raise ValueError(f"fill={fill!r} must be a number that {mask.dtype} can hold")
    kept = confine(coords, shape, mode)
    indices = [
        torch.floor(c + 0.5).to(torch.int32).clamp(min=0) if c.is_floating_point() else c
        for c in kept
    ]
    result = viewed_as(_gather(as_signed(mask), indices), mask.dtype)
    return fill_outside(result, inside(coords, shape), fill) if mode == "constant" else result


def check_padding(padding: str) -> str:
    """The kernels' name for any spelling of a mode."""
    mode = _PADDINGS.get(pad_mode(str(padding)) or "", padding)
    return check_choice("padding", mode, tuple(_PADDINGS.values()))


def _checked_coords(coords: Coords | Tensor, image: Tensor) -> Coords:
    coords = coords.unbind(-1) if isinstance(coords, Tensor) else coords
    if len(coords) != image.ndim - 2:
        raise ValueError(f"coords has {len(coords)} axes, but the image is {tuple(image.shape)}")
    return coords


def fits(value: float, dtype: torch.dtype) -> bool:
    """Whether a mask of `dtype` can hold the value."""
    if dtype.is_floating_point:
        return True
    if dtype == torch.bool:
        return value in (0, 1)
    return value % 1 == 0 and torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max


def mirror(coords: Coords, shape: Sequence[int]) -> list[Tensor]:
    """Reflect positions about the centres of the outermost voxels, as `numpy.pad` does."""
    result = []
    for c, size in zip(coords, shape, strict=True):
        period = max(2 * size - 2, 1)
        periods = torch.floor(c / period + 0.5).to(c.dtype)
        result.append((c - period * periods).abs().clamp(max=size - 1))
    return result


def confine(coords: Coords, shape: Sequence[int], padding: str) -> list[Tensor]:
    """The positions inside `shape` that padding takes its values from."""
    if padding == "reflection":
        return mirror(coords, shape)
    return [clamp(c, 0, size - 1) for c, size in zip(coords, shape, strict=True)]


def inside(coords: Coords, shape: Sequence[int]) -> Tensor:
    """Whether each position's nearest voxel lies within `shape`: bool, (B, 1, *out)."""
    within = [(c >= -0.5) & (c < size - 0.5) for c, size in zip(coords, shape, strict=True)]
    return functools.reduce(torch.bitwise_and, within).unsqueeze(1)


def fade_to_fill(values: Tensor, coords: Coords, shape: Sequence[int], fill: Value) -> Tensor:
    """Turn values that were read with border padding into those with constant padding."""
    weight: Tensor | float = 1.0
    for c, size in zip(coords, shape, strict=True):
        # Expanded, the product has the shape of the result, and so is computed in its kernel.
        along_axis = torch.minimum(c + 1, size - c).clamp(0, 1).float()
        if needs_gradient(c):  # its slope must end where that between the voxels begins
            along_axis = with_gradient_of(clamp(c, -1, 0) - clamp(c, size - 1, size), along_axis)
        weight = weight * along_axis.unsqueeze(1).expand_as(values)
    assert isinstance(weight, Tensor)
    return _weighted(weight, values) + _weighted(1 - weight, fill)


def fill_outside(mask: Tensor, within: Tensor, fill: float) -> Tensor:
    filler = torch.full((), fill, dtype=mask.dtype, device=mask.device)
    return viewed_as(torch.where(within, as_signed(mask), as_signed(filler)), mask.dtype)


def linear_taps(position: Tensor, size: int) -> list[Tap]:
    """The voxels to either side of positions along one axis, with border padding."""
    position = clamp(position, 0, size - 1)
    if not position.is_floating_point():
        return [(position, None)]
    floor = torch.floor(position)
    low = floor.to(torch.int32)  # from NaN, it is hugely negative
    weight = position - floor
    return [(low.clamp(min=0), 1 - weight), ((low + 1).clamp(0, size - 1), weight)]


def weighted_sum(image: Tensor, taps: Sequence[Sequence[Tap]]) -> Tensor:
    """The weighted sum of voxels over every combination of one tap per axis."""
    return _blend(image.float(), taps, [])  # CUDA cannot index uint16; Inductor fuses the cast


def _weighted(weight: Tensor, values: Tensor | float) -> Tensor:
    """A value with no weight must not pass on its NaN."""
    counts = weight > 0
    if needs_gradient(weight):  # it still decides the slope, at a position that is a whole number
        counts = counts | (weight * values == 0)
    return torch.where(counts, weight * values, 0.0)


def _blend(image: Tensor, taps: Sequence[Sequence[Tap]], indices: list[Tensor]) -> Tensor:
    """Sum over the taps of the first axis that has no index yet."""
    if len(indices) == len(taps):
        return _gather(image, indices)
    terms = []
    for index, weight in taps[len(indices)]:
        values = _blend(image, taps, [*indices, index])
        terms.append(values if weight is None else _weighted(weight.unsqueeze(1), values))
    return sum(terms[1:], terms[0])


def _gather(image: Tensor, indices: list[Tensor]) -> Tensor:
    sample = append_axes(torch.arange(image.shape[0], device=image.device), image.ndim)
    channel = append_axes(torch.arange(image.shape[1], device=image.device), image.ndim - 1)
    # The indices are in range, so the bounds checks of plain indexing would only cost time.
    where = [sample, channel, *[index.unsqueeze(1) for index in indices]]
    return torch.ops.aten._unsafe_index(image, where)

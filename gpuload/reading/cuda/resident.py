"""Cut windows from arrays that are on a GPU already. This needs only torch."""

import numpy as np
import torch
from torch import Tensor

from gpuload.formats.memory import DeviceArray
from gpuload.reading.plan.planner import Plan

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def execute(plan: Plan, out: Tensor) -> None:
    """Queue one copy per window on the current stream."""
    bits = _BITS[out.element_size()]  # torch has few kernels for its unsigned types
    flat = out.view(-1).view(bits)
    for row in range(len(plan.delegated)):
        piece = plan.delegated[row]
        array = plan.arrays[int(piece.array)]
        assert isinstance(array, DeviceArray)
        data = array.tensor.view(bits)[(None,) * (len(piece.origin) - array.ndim)]
        data = data[
            tuple(map(slice, piece.origin.tolist(), (piece.origin + piece.extent).tolist()))
        ]
        if mirrored := np.flatnonzero(piece.stride < 0).tolist():
            data = data.flip(mirrored)
        _strided_view(flat, int(piece.target), piece.extent * piece.repeat, piece.stride).copy_(
            data
        )
    fills = plan.fills
    for row, value in enumerate(torch.from_numpy(fills.value).view(bits).tolist()):
        _strided_view(flat, fills.target[row], fills.extent[row], fills.stride[row]).fill_(value)


def _strided_view(flat: Tensor, target: int, extent: np.ndarray, stride: np.ndarray) -> Tensor:
    """torch has no negative strides, so such an axis is viewed from its other end."""
    lowest = int(target + ((extent - 1) * stride)[stride < 0].sum())
    return flat[lowest:].as_strided(extent.tolist(), np.abs(stride).tolist())

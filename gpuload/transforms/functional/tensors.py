"""Shape and dtype handling that the kernels share."""

import torch
from torch import Tensor


def spread(values: Tensor, ndim: int) -> Tensor:
    """Append axes of length 1, so that (B,) or (B, C) broadcasts against `ndim` axes."""
    return values.reshape(*values.shape, *[1] * (ndim - values.ndim))


def as_signed(values: Tensor) -> Tensor:
    """The same bits in a dtype for which torch has every kernel."""
    signed = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
    return values.view(signed[values.dtype]) if values.dtype in signed else values

"""torch has few kernels for its unsigned dtypes, apart from uint8."""

import torch
from torch import Tensor


def as_signed(values: Tensor) -> Tensor:
    """The same bits in a dtype for which torch has every kernel."""
    signed = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
    return values.view(signed[values.dtype]) if values.dtype in signed else values

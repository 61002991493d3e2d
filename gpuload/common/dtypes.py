"""torch has few kernels for its unsigned dtypes, apart from uint8."""

import numpy as np
import torch
from torch import Tensor


def as_signed(values: Tensor) -> Tensor:
    """The same bits in a dtype for which torch has every kernel."""
    signed = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
    return values.view(signed[values.dtype]) if values.dtype in signed else values


def check_exact(name: str, values: np.ndarray, dtype: np.dtype) -> None:
    """Refuse integers that would be rounded if they joined other values in `dtype`."""
    if dtype.kind == "f" and values.dtype.kind in "iu" and values.dtype.itemsize == 8:
        largest = max(int(values.max(initial=0)), int(values.min(initial=0)), key=abs)
        if abs(largest) > 2**53:
            raise ValueError(
                f"{name!r} holds the integer {largest}, and elsewhere another type. Together they "
                f"would be rounded to {dtype}: give {name!r} one integer type everywhere"
            )

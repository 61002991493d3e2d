"""Arrays that are already in host or device memory."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuload.formats.array import Array


class MemoryArray(Array):
    """A NumPy array. It is not copied, so reads see later changes."""

    def __init__(self, data: np.ndarray) -> None:
        chunks = tuple(max(n, 1) for n in data.shape)
        super().__init__(f"an array of shape {data.shape}", data.shape, data.dtype, chunks)
        self._data = data

    def read_region(self, region: tuple[slice, ...]) -> np.ndarray:
        return np.asarray(self._data[region])


class DeviceArray(Array):
    """A torch tensor or CuPy array on a GPU. Windows are cut there, without leaving it."""

    def __init__(self, data: Any) -> None:
        self.tensor: Tensor = data.detach() if isinstance(data, Tensor) else torch.from_dlpack(data)
        shape = tuple(self.tensor.shape)
        dtype = np.dtype(str(self.tensor.dtype).removeprefix("torch."))
        chunks = tuple(max(n, 1) for n in shape)
        super().__init__(f"a GPU array of shape {shape}", shape, dtype, chunks)

    def read_region(self, region: tuple[slice, ...]) -> np.ndarray:
        return self.tensor[region].cpu().numpy()

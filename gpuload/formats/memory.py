"""Arrays that other libraries hold: in host or device memory, or behind their own indexing."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuload.errors import ReadError
from gpuload.formats.array import Array, ReadMode


class IndexedArray(Array):
    """Anything with a shape, a dtype and slicing. It is not copied, so reads see later changes."""

    mode = ReadMode.BY_WINDOW

    def __init__(self, data: Any) -> None:
        if isinstance(data, np.ma.MaskedArray):
            raise TypeError("a tensor has no mask: pass array.filled(value) for a masked array")
        shape = tuple(map(int, data.shape))
        kind = "an array" if isinstance(data, np.ndarray) else f"a {type(data).__name__}"
        dtype = np.dtype(getattr(data.dtype, "numpy_dtype", data.dtype))  # tensorstore has its own
        chunks = getattr(data, "chunks", None)  # h5py's; dask's are no guide to cost
        regular = isinstance(chunks, tuple) and all(isinstance(n, int) for n in chunks)
        names = getattr(data, "dims", None)  # xarray's
        super().__init__(
            f"{kind} of shape {shape}",
            shape,
            dtype,
            chunks if regular else None,
            axes=tuple(map(str, names)) if isinstance(names, tuple) else None,
        )
        self.data = data

    @property
    def runs_user_code(self) -> bool:  # type: ignore[override]
        return not isinstance(self.data, np.ndarray)

    def read_window(self, region: tuple[slice, ...]) -> np.ndarray:
        try:
            part = self.data[region]
            data = np.asarray(part)
        except OSError as error:
            raise ReadError(f"{self.name} cannot be read at {region}: {error}") from error
        if data.shape != tuple(each.stop - each.start for each in region) or np.ma.is_masked(part):
            raise ReadError(f"{self.name} gave {data.shape}, or masked values, for {region}")
        return data


class DeviceArray(Array):
    """A torch tensor or CuPy array on a GPU. Windows are cut there, without leaving it."""

    mode = ReadMode.BY_WINDOW

    def __init__(self, data: Any) -> None:
        self.tensor: Tensor = data.detach() if isinstance(data, Tensor) else torch.from_dlpack(data)
        shape = tuple(self.tensor.shape)
        dtype = np.dtype(str(self.tensor.dtype).removeprefix("torch."))
        super().__init__(f"a GPU array of shape {shape}", shape, dtype)

    def read_window(self, region: tuple[slice, ...]) -> np.ndarray:
        return self.tensor[region].cpu().numpy()

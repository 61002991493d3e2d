"""Arrays that other libraries hold, in memory or behind their own indexing. They are sliced."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuload.common.optional import require
from gpuload.errors import ReadError
from gpuload.formats.array import Array, ReadMode, replaced
from gpuload.storage.files import File, as_damage
from gpuload.storage.location import Location


class IndexedArray(Array):
    """Anything with a shape, a dtype and slicing. It is not copied, so reads see later changes."""

    mode = ReadMode.BY_WINDOW

    def __init__(self, data: Any) -> None:
        if isinstance(data, np.ma.MaskedArray):
            raise TypeError("a tensor has no mask: pass array.filled(value) for a masked array")
        shape = tuple(map(int, data.shape))
        kind = "an array" if isinstance(data, np.ndarray) else f"a {type(data).__name__}"
        dtype = np.dtype(getattr(data.dtype, "numpy_dtype", data.dtype))  # tensorstore has its own
        chunks = getattr(data, "chunks", None)  # h5py's
        if not (isinstance(chunks, tuple) and all(isinstance(n, int) for n in chunks)):
            chunks = None  # dask's are nested, and no guide to cost
        dims = getattr(data, "dims", None)  # xarray's
        axes = tuple(map(str, dims)) if isinstance(dims, tuple) else None
        super().__init__(f"{kind} of shape {shape}", shape, dtype, chunks, axes=axes)
        self.data = data

    @property
    def runs_user_code(self) -> bool:  # type: ignore[override]
        return not isinstance(self.data, np.ndarray)

    def read_window(self, window: tuple[slice, ...]) -> np.ndarray:
        try:
            part = self.data[window]
            if hasattr(part, "compute"):  # dask would drop a mask on the way to NumPy
                part = part.compute()
            data = np.asarray(part)
        except OSError as error:
            raise ReadError(f"{self.name} cannot be read at {window}: {error}") from error
        if data.shape != tuple(each.stop - each.start for each in window):
            raise ReadError(
                f"{self.name} gave the shape {data.shape} for {window}: it must slice as NumPy does"
            )
        if np.ma.is_masked(part):
            raise ReadError(
                f"{self.name} gave masked values for {window}, and a tensor has no mask: fill "
                "them, or turn its masking off"
            )
        return data if data.dtype == self.dtype else self._as_declared(data)

    def _as_declared(self, data: np.ndarray) -> np.ndarray:
        """Convert a slice of another dtype, if that changes no value beyond float32's rounding."""
        if np.can_cast(data.dtype, self.dtype, "equiv"):  # only the byte order differs
            return data
        if data.dtype.kind in ("biufc" if self.dtype.kind == "c" else "biuf"):
            with np.errstate(all="ignore"):
                converted = data.astype(self.dtype)
                is_float = self.dtype.kind in "fc" and data.dtype.kind in "fc"
                if np.array_equal(converted, data) or (
                    is_float and np.allclose(converted, data, 1e-6, 1e-37, equal_nan=True)
                ):
                    return converted
        raise TypeError(
            f"{self.name} declares the dtype {self.dtype}, but its slices hold {data.dtype} values "
            f"that do not fit it: pass numpy.asarray(array), or an array that declares {data.dtype}"
        )


class DeviceArray(Array):
    """A torch tensor or CuPy array on a GPU. Windows are cut there, without leaving it."""

    mode = ReadMode.BY_WINDOW

    def __init__(self, data: Any) -> None:
        self.tensor: Tensor = data.detach() if isinstance(data, Tensor) else torch.from_dlpack(data)
        shape = tuple(self.tensor.shape)
        dtype = np.dtype(str(self.tensor.dtype).removeprefix("torch."))
        super().__init__(f"a GPU array of shape {shape}", shape, dtype)

    def read_window(self, window: tuple[slice, ...]) -> np.ndarray:
        return self.tensor[window].cpu().numpy()


class SparseArray(Array):
    """A matrix from `scipy.sparse.save_npz`, held in `INDEX_CACHE`. Only windows become dense."""

    mode = ReadMode.BY_WINDOW

    def __init__(self, archive: Location) -> None:
        self._archive = archive
        matrix = archive.find_again().file.parsed(_load_sparse)
        super().__init__(archive.name, tuple(map(int, matrix.shape)), matrix.dtype)

    def read_window(self, window: tuple[slice, ...]) -> np.ndarray:
        matrix = self._archive.find_again().file.parsed(_load_sparse)
        if (matrix.shape, matrix.dtype) != (self.shape, self.dtype):
            raise replaced(self.name)
        return matrix[window].toarray()


def _load_sparse(file: File) -> tuple[Any, int]:
    sparse = require("scipy.sparse", f"read the sparse matrix {file.name}")
    with as_damage(file.name, Exception):  # from zipfile, zlib, NumPy or SciPy
        matrix = sparse.load_npz(file.view())  # it never unpickles
        if hasattr(matrix, "check_format"):
            matrix.check_format()  # SciPy trusts its indices
        matrix = matrix if matrix.format == "csc" else matrix.tocsr()
    return matrix, matrix.data.nbytes + matrix.indices.nbytes + matrix.indptr.nbytes

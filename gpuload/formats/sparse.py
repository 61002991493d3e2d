"""Matrices that `scipy.sparse.save_npz` wrote, such as the masks of slides."""

from typing import Any

import numpy as np

from gpuload.common.optional import require
from gpuload.errors import ReadError
from gpuload.formats.array import Array, ReadMode
from gpuload.storage.files import File, damaged
from gpuload.storage.location import Location


class SparseArray(Array):
    """The matrix lives in the shared cache. Only the windows that are read become dense."""

    mode = ReadMode.BY_WINDOW

    def __init__(self, archive: Location) -> None:
        self._archive = archive
        matrix = self._matrix()
        super().__init__(archive.name, tuple(map(int, matrix.shape)), matrix.dtype)

    def _matrix(self) -> Any:
        extent = self._archive.find()
        if extent is None:
            raise ReadError(f"{self._archive.name} has vanished since it was opened")
        return extent.file.parsed(_load)

    def read_window(self, region: tuple[slice, ...]) -> np.ndarray:
        matrix = self._matrix()
        if (matrix.shape, matrix.dtype) != (self.shape, self.dtype):
            raise damaged(self.name, "another matrix has taken its place: open it again")
        return matrix[region].toarray()


def _load(file: File) -> tuple[Any, int]:
    sparse = require("scipy.sparse", f"read the sparse matrix {file.name}")
    try:
        matrix = sparse.load_npz(file.view())  # it never unpickles
        if hasattr(matrix, "check_format"):
            matrix.check_format()  # SciPy trusts its indices
        matrix = matrix if matrix.format == "csc" else matrix.tocsr()
    except Exception as fault:  # from zipfile, zlib, NumPy or SciPy
        raise damaged(file.name, fault) from fault
    return matrix, matrix.data.nbytes + matrix.indices.nbytes + matrix.indptr.nbytes

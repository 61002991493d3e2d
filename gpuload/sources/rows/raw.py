"""Rows of uncompressed local files. Each is one range of bytes, so no plan is needed.

The files are not memory-mapped, since the process would die if one were cut short meanwhile.
"""

import numpy as np

from gpuload.formats.array import Array
from gpuload.formats.codecs.layout import Codec
from gpuload.reading.files import Files


def dtype_of(array: Array) -> np.dtype | None:
    """The stored dtype, if the array's rows lie raw and one after another in a local file."""
    layout = array.layout
    if array.chunked or array.anchor is None or layout is None or layout.codec != Codec.RAW:
        return None
    return layout.stored_dtype if list(layout.order) == sorted(layout.order) else None


def read_rows(
    arrays: list[Array], which: np.ndarray, rows: np.ndarray | int, sizes: np.ndarray
) -> np.ndarray | None:
    """Rows of `sizes` elements, flat and concatenated. None if an array has no stored bytes.

    Args:
        arrays: All with the same `dtype_of`.
        which: Each row's array.
    """
    extents = []
    for array in arrays:
        find = array.finder()
        if find is None or (extent := find((0,) * array.ndim, [0])[0]) is None:
            return None
        extents.append(extent)
    dtype = np.dtype(dtype_of(arrays[0]))
    nbytes = sizes * dtype.itemsize
    offsets = np.array([extent.offset for extent in extents])[which] + rows * nbytes
    # Rows that follow each other in a file are read as one range.
    follows = (which[1:] == which[:-1]) & (offsets[1:] == offsets[:-1] + nbytes[:-1])
    first = np.flatnonzero(np.append(True, ~follows))
    files = Files.of([extent.file for extent in extents])
    return files.read(which[first], offsets[first], np.add.reduceat(nbytes, first)).view(dtype)

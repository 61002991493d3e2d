"""What the planner needs to know of its arrays, as one table."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuload.common.segments import Columns, c_strides
from gpuload.formats.array import Array
from gpuload.formats.codecs.layout import Codec

_PER_AXIS = 7  # how many columns have a value for each axis


@dataclass
class ArrayInfo(Columns):
    """A row for each array. One with fewer axes than the read has leading axes of length 1."""

    shape: np.ndarray  # (n, ndim), like the next six
    chunk_shape: np.ndarray
    grid: np.ndarray  # chunks in a file
    slot_stride: np.ndarray  # numbers the chunks within a file
    file_stride: np.ndarray  # numbers the files
    order: np.ndarray  # the axes, from slowest to fastest in a chunk
    byte_stride: np.ndarray  # within a decoded chunk, in that order
    chunk_nbytes: np.ndarray
    has_layout: np.ndarray
    codec: np.ndarray
    blosc: np.ndarray
    checksum: np.ndarray
    swap: np.ndarray  # 0, or the width of the numbers whose bytes are stored in reverse
    clipped: np.ndarray  # this and the rest are `Layout`'s
    row_nbytes: np.ndarray
    byte_planes: np.ndarray  # 0, or the size of a value
    delta_nbytes: np.ndarray
    delta_step: np.ndarray
    tiff_header: np.ndarray  # its address, which holds as long as the array lives


_ROWS: weakref.WeakKeyDictionary[Array, dict[int, np.ndarray]] = weakref.WeakKeyDictionary()


def array_info(arrays: Sequence[Array], ndim: int) -> ArrayInfo:
    rows = []
    for array in arrays:
        known = _ROWS.setdefault(array, {})
        if ndim not in known:
            known[ndim] = _row(array, ndim)
        rows.append(known[ndim])
    table = np.array(rows)
    per_axis = table[:, : _PER_AXIS * ndim].reshape(-1, _PER_AXIS, ndim).swapaxes(0, 1).copy()
    return ArrayInfo(*per_axis, *table[:, _PER_AXIS * ndim :].T)


def _row(array: Array, ndim: int) -> np.ndarray:
    shape, chunks, grid = (
        np.array((1,) * (ndim - len(lengths)) + lengths, np.int64)
        for lengths in (array.shape, array.chunks, array.grid)
    )
    layout = array.layout
    order = np.arange(ndim)
    itemsize = array.dtype.itemsize
    encoding = [False, Codec.OTHER] + [0] * 9
    if layout is not None:
        if array.ndim > 1:
            order[-array.ndim :] = np.add(layout.order, ndim - array.ndim)
        number = itemsize // 2 if array.dtype.kind == "c" else itemsize
        swap = 0 if layout.stored_dtype.isnative else number
        encoding = [True, layout.codec, layout.blosc, layout.checksum, swap, layout.clipped]
        encoding += [layout.row_nbytes, layout.byte_planes * itemsize]
        encoding += [layout.delta_nbytes, layout.delta_step]
        encoding += [np.frombuffer(layout.tiff_header, np.uint8).ctypes.data]
    files = np.maximum(-(-shape // (chunks * grid)), 1)
    strides = c_strides(grid), c_strides(files), order, c_strides(chunks[order]) * itemsize
    chunk_nbytes = min(array.chunk_nbytes, 2**62)  # an array in memory may be a vast broadcast
    return np.concatenate([shape, chunks, grid, *strides, [chunk_nbytes, *encoding]])

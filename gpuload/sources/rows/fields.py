"""One field of `gl.rows`, and the three ways to take its rows: preloaded, raw or planned."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuload.common.dtypes import check_exact
from gpuload.common.lazy import lazy_property
from gpuload.common.segments import c_strides, changes, run_positions, starts
from gpuload.formats.array import Array
from gpuload.formats.memory import IndexedArray
from gpuload.reading.plan.windows import Windows
from gpuload.reading.reader import Reader
from gpuload.runtime import threads
from gpuload.runtime.device import Cuda
from gpuload.sources.core import batch
from gpuload.sources.core.unread import UnreadPatches, array_version, unread_rows
from gpuload.sources.rows import raw
from gpuload.storage.files import FileChangedError

_UPLOAD_BYTES = 32 << 20


def _in_memory(array: Array) -> np.ndarray | None:
    data = array.data if isinstance(array, IndexedArray) else None
    return data if isinstance(data, np.ndarray) else None


def _read(arrays: list[Array], which: np.ndarray, rows: Any, reader: Reader) -> np.ndarray:
    """Rows of arrays of one dtype, flat and concatenated. If `rows` is None, whole arrays."""
    ndim = max(1, *[array.ndim for array in arrays])
    extent = np.array([(1,) * (ndim - a.ndim) + a.shape for a in arrays], np.int64)[which]
    origin = np.zeros_like(extent)
    if rows is not None:
        extent[:, 0] = 1
        origin[:, 0] = rows
    sizes = extent.prod(axis=1)
    windows = Windows(which, origin, extent, starts(sizes), c_strides(extent))[sizes > 0]
    return reader.on_host().read(arrays, windows, (int(sizes.sum()),)).numpy()


class Field:
    """An array for each file. A row is one *item*, or several (such as atoms) if it is ragged.

    Attributes:
        per_file: Each array holds one row, which all the rows of its file share.
        row_lengths: The number of items in a row of each file.
    """

    _promoted_name: str | None = None  # its name, if its dtype is the common one of several

    def __init__(
        self, name: str, arrays: list[Array], per_file: bool, ragged: bool, dtype: np.dtype | None
    ) -> None:
        self.arrays = arrays
        self.per_file = per_file
        self.ragged = ragged
        shapes = [array.shape if per_file else array.shape[1:] for array in arrays]  # of a row
        item_shapes = [shape[1:] if ragged else shape for shape in shapes]
        self.item_shape = item_shapes[0]
        for array, shape, item_shape in zip(arrays, shapes, item_shapes, strict=True):
            lacks_axis = ragged and not shape
            if lacks_axis or item_shape != self.item_shape:
                rule = "only its first axis may differ, and only with ragged="
                raise ValueError(
                    f"a row of {name!r} is {shapes[0]} in {arrays[0].name} and {shape} in "
                    f"{array.name}: {'it has no axis to be ragged along' if lacks_axis else rule}"
                )
        self.row_lengths = np.array([shape[0] if ragged else 1 for shape in shapes], np.int64)
        stored = np.result_type(*{array.dtype for array in arrays})
        self.dtype = stored if dtype is None else dtype
        if dtype is None and any(array.dtype != stored for array in arrays):
            self._promoted_name = name
        if not np.can_cast(stored, self.dtype, "safe" if self.dtype.kind in "biu" else "same_kind"):
            raise TypeError(f"{name!r} holds {stored}, whose values {self.dtype} may not hold")
        self._counts = self.row_lengths * [1 if per_file else array.shape[0] for array in arrays]
        self._starts = starts(self._counts)  # each file's first item
        self.nbytes = int(self._counts.sum()) * math.prod(self.item_shape) * self.dtype.itemsize

    def _check_exact(self, values: np.ndarray) -> None:
        if self._promoted_name is not None:
            check_exact(self._promoted_name, values, self.dtype)

    def _load_file(self, number: int, reader: Reader) -> np.ndarray:
        if (data := _in_memory(self.arrays[number])) is None:
            data = _read([self.arrays[number]], np.zeros(1, int), None, reader)
        self._check_exact(data)
        return data.reshape(self._counts[number], *self.item_shape)

    def version(self) -> int | None:
        """As `array_version`, for all its arrays."""
        versions = tuple(threads.map_lookups(array_version, self.arrays))
        return None if None in versions else hash(versions)

    def preload(self, reader: Reader) -> np.ndarray:
        """All the items. A single array that is in memory already is not copied."""
        if len(self.arrays) == 1:
            return np.ascontiguousarray(self._load_file(0, reader), self.dtype)
        result = np.empty((self._counts.sum(), *self.item_shape), self.dtype)
        for number, (low, count) in enumerate(zip(self._starts, self._counts, strict=True)):
            threads.check_stop()
            result[low : low + count] = self._load_file(number, reader)
        return result

    def select(self, items: Any, files: np.ndarray, rows: np.ndarray, gpu: Cuda | None) -> Any:
        """Take rows from the preloaded items, on the host or on the GPU."""
        if len(self.arrays) == 1 and not (self.per_file or self.ragged):
            return batch.take(items, rows, gpu)
        lengths = self.row_lengths[files]
        first = self._starts[files] + (0 if self.per_file else rows * lengths)
        return batch.take(items, run_positions(first, lengths) if self.ragged else first, gpu)

    def fetch(self, files: np.ndarray, rows: np.ndarray, reader: Reader) -> np.ndarray:
        """Take rows from the files. Files that are stored alike share one read."""
        if len(self.arrays) == 1 and not self.per_file:
            return self._read_alike(files, rows, reader)
        # Each file is visited once, and a row that all its samples share is read once.
        if self.per_file:
            order = np.unique(files, return_index=True)[1]
        else:
            order = files.argsort(kind="stable")
        kinds = self._kinds[files[order]]
        groups = [order[kinds == kind] for kind in np.unique(kinds)]
        parts = [self._read_alike(files[group], rows[group], reader) for group in groups]
        items = parts[0] if len(parts) == 1 else np.concatenate(parts)
        order = np.concatenate(groups)
        first = np.empty(len(self.arrays if self.per_file else files), np.int64)
        first[files[order] if self.per_file else order] = starts(self.row_lengths[files[order]])
        first = first[files] if self.per_file else first
        return items.take(run_positions(first, self.row_lengths[files]), 0)

    @lazy_property
    def _kinds(self) -> np.ndarray:
        """A number for each file, equal for those that can share a read."""
        kinds = [
            (array.dtype, str(raw.dtype_of(array))) if _in_memory(array) is None else number
            for number, array in enumerate(self.arrays)
        ]
        numbers = {kind: number for number, kind in enumerate(kinds)}
        return np.array([numbers[kind] for kind in kinds])

    def _read_alike(self, files: np.ndarray, rows: np.ndarray, reader: Reader) -> np.ndarray:
        """The items of these rows. `files` is sorted, and has one kind."""
        is_new = changes(files)
        which = is_new.cumsum() - 1
        arrays = [self.arrays[number] for number in files[is_new].tolist()]
        lengths = self.row_lengths[files]
        if (values := _in_memory(arrays[0])) is not None:
            values = values.copy() if self.per_file else values[rows]
        elif raw.dtype_of(arrays[0]) is not None:
            sizes = lengths * math.prod(self.item_shape)
            with contextlib.suppress(FileChangedError):  # the reader then tries again
                values = raw.read_rows(arrays, which, 0 if self.per_file else rows, sizes)
        if values is None:
            values = _read(arrays, which, None if self.per_file else rows, reader)
        self._check_exact(values)
        return np.asarray(values.reshape(lengths.sum(), *self.item_shape), self.dtype, order="C")

    def patches_to_read(self, files: np.ndarray, rows: np.ndarray) -> Iterator[UnreadPatches]:
        """What `fetch` would ask of the reader, apart from scalars."""
        for number, samples in batch.rows_by_value(files):
            array = self.arrays[number]
            is_planned = _in_memory(array) is None and raw.dtype_of(array) is None
            if min(array.shape, default=0) > 0 and is_planned:
                size = array.shape if self.per_file else (1, *array.shape[1:])
                first_rows = np.zeros_like(samples) if self.per_file else rows[samples]
                yield unread_rows(array, first_rows, size)


def upload(items: np.ndarray, gpu: Cuda) -> Tensor:
    """Copy a slice at a time, since torch keeps the pinned memory that a copy goes through."""
    result = gpu.empty(items.shape, getattr(torch, items.dtype.name))
    step = max(_UPLOAD_BYTES // max(items[:1].nbytes, 1), 1)
    for low in range(0, len(items), step):
        staged = gpu.pinned(items[low : low + step].shape, result.dtype)
        staged.numpy()[...] = items[low : low + step]
        gpu.copy(staged, result[low : low + step])
        gpu.block(gpu.record())  # after the last, any stream may read the result
    return result

"""One field of `gl.rows`: its arrays, and the three ways to take rows from them."""

import functools
import math
import mmap
import os
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuload.common.segments import c_strides, run_positions, starts
from gpuload.formats.array import Array
from gpuload.formats.codecs.layout import Codec
from gpuload.formats.memory import IndexedArray
from gpuload.reading.plan.windows import Windows
from gpuload.reading.reader import Reader
from gpuload.runtime import threads
from gpuload.runtime.device import Cuda
from gpuload.sources.core import batch as parts
from gpuload.storage.files import LocalFile

_MAPPED_FILES = 64  # each mapping holds a file open
_UPLOAD_BYTES = 32 << 20


@functools.lru_cache(_MAPPED_FILES)
def _mapping(path: str, stamp: Hashable) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _mapped(array: Array) -> np.ndarray | None:
    """The array in memory, as its file is now. None unless it lies plain in one local file."""
    if isinstance(array, IndexedArray) and isinstance(array.data, np.ndarray):
        return array.data
    layout = array.layout
    if array.chunked or layout is None or layout.codec != Codec.RAW or array.anchor is None:
        return None
    find = array.finder()
    extent = find((0,) * array.ndim, [0])[0] if find else None
    if extent is None or not isinstance(extent.file, LocalFile):
        return None
    status = os.stat(extent.file.name)
    memory = _mapping(extent.file.name, (status.st_ino, status.st_size, status.st_mtime_ns))
    shape = [array.shape[axis] for axis in layout.order]
    stored = np.ndarray(shape, layout.stored_dtype, memory, extent.offset)
    return stored.transpose(np.argsort(layout.order))


def _planned(arrays: list[Array], which: np.ndarray, rows: Any, reader: Reader) -> np.ndarray:
    """Rows of arrays of one dtype, or with no `rows` whole arrays, flat and end to end."""
    ndim = max(1, *[array.ndim for array in arrays])
    extent = np.array([(1,) * (ndim - a.ndim) + a.shape for a in arrays], np.int64)[which]
    origin = np.zeros_like(extent)
    if rows is not None:
        extent[:, 0], origin[:, 0] = 1, rows
    sizes = extent.prod(axis=1)
    windows = Windows(which, origin, extent, starts(sizes), c_strides(extent))[sizes > 0]
    return reader.on_host().read(arrays, windows, (int(sizes.sum()),)).numpy()


class Field:
    """Its data is a sequence of *units*: a row is one or, if the field is ragged, several.

    Attributes:
        constant: An array holds one row, which all the rows of its file share.
        widths: The units in a row of each file.
    """

    def __init__(
        self, name: str, arrays: list[Array], constant: bool, ragged: bool, dtype: np.dtype | None
    ) -> None:
        self.arrays, self.constant, self.ragged = arrays, constant, ragged
        shapes = [array.shape[not constant :] for array in arrays]
        self.unit = shapes[0][ragged:]
        for array, shape in zip(arrays, shapes, strict=True):
            if len(shape) < ragged or shape[ragged:] != self.unit:
                lone = len(shape) < ragged
                raise ValueError(
                    f"a row of {name!r} is {shapes[0]} in {arrays[0].name} and {shape} in "
                    f"{array.name}: "
                    + (
                        "it has no axis to be ragged along"
                        if lone
                        else "only its first axis may differ, and only with ragged="
                    )
                )
        self.widths = np.array([shape[0] if ragged else 1 for shape in shapes], np.int64)
        stored = np.result_type(*{array.dtype for array in arrays})
        self.dtype = stored if dtype is None else dtype
        if not np.can_cast(stored, self.dtype, "safe" if self.dtype.kind in "biu" else "same_kind"):
            raise TypeError(f"{name!r} holds {stored}, whose values {self.dtype} may not hold")
        self._counts = self.widths * [1 if constant else array.shape[0] for array in arrays]
        self._starts = starts(self._counts)
        self.nbytes = int(self._counts.sum()) * math.prod(self.unit) * self.dtype.itemsize

    def _whole(self, number: int, reader: Reader) -> np.ndarray:
        array = self.arrays[number]
        in_memory = isinstance(array, IndexedArray) and isinstance(array.data, np.ndarray)
        data = _mapped(array) if in_memory else None
        data = _planned([array], np.zeros(1, int), None, reader) if data is None else data
        return data.reshape(self._counts[number], *self.unit)

    def preload(self, reader: Reader) -> np.ndarray:
        """All the units. A lone array that is in memory already is not copied."""
        if len(self.arrays) == 1:
            return np.ascontiguousarray(self._whole(0, reader), self.dtype)
        result = np.empty((self._counts.sum(), *self.unit), self.dtype)
        for number, (low, count) in enumerate(zip(self._starts, self._counts, strict=True)):
            threads.check_stop()
            result[low : low + count] = self._whole(number, reader)
        return result

    def select(self, units: Any, files: np.ndarray, rows: np.ndarray, gpu: Cuda | None) -> Any:
        """From what `preload` gave, on the host or on the GPU."""
        if len(self.arrays) == 1 and not (self.constant or self.ragged):
            return parts.take(units, rows, gpu)
        widths = self.widths[files]
        first = self._starts[files] + (0 if self.constant else rows * widths)
        return parts.take(units, run_positions(first, widths) if self.ragged else first, gpu)

    def fetch(self, files: np.ndarray, rows: np.ndarray, reader: Reader) -> np.ndarray:
        """From the files: mapped where they are plain, and else by one plan for each dtype."""
        widths = self.widths[files]
        first, result = starts(widths), np.empty((widths.sum(), *self.unit), self.dtype)
        order = files.argsort(kind="stable")
        present, heads = np.unique(files[order], return_index=True)
        encoded: dict[np.dtype, list[np.ndarray]] = {}
        for number, samples in zip(present.tolist(), np.split(order, heads[1:]), strict=True):
            if (data := _mapped(self.arrays[number])) is None:
                encoded.setdefault(self.arrays[number].dtype, []).append(samples)
                continue
            taken = data[None][np.zeros_like(samples)] if self.constant else data[rows[samples]]
            places = run_positions(first[samples], widths[samples])
            result[places] = taken.reshape(len(places), *self.unit)
        for samples in map(np.concatenate, encoded.values()):
            present, which = np.unique(files[samples], return_inverse=True)
            arrays = [self.arrays[number] for number in present.tolist()]
            taken = _planned(arrays, which, None if self.constant else rows[samples], reader)
            places = run_positions(first[samples], widths[samples])
            result[places] = taken.reshape(len(places), *self.unit)
        return result


def upload(units: np.ndarray, gpu: Cuda) -> Tensor:
    """In pieces, since torch keeps the pinned memory that a copy goes through."""
    result = gpu.empty(units.shape, getattr(torch, units.dtype.name))
    step = max(_UPLOAD_BYTES // max(units[:1].nbytes, 1), 1)
    for low in range(0, len(units), step):
        staged = gpu.pinned(units[low : low + step].shape, result.dtype)
        staged.numpy()[...] = units[low : low + step]
        gpu.copy(staged, result[low : low + step])
        gpu.block(gpu.record())  # after the last, any stream may read it
    return result

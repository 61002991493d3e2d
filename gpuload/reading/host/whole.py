"""Decode chunks whole, in Python. A read that is too small to repay a plan does only that."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from gpuload.errors import ReadError
from gpuload.formats.array import Array
from gpuload.formats.codecs import decoders, headers
from gpuload.formats.codecs.layout import TIFF_CODECS, Codec, Layout
from gpuload.reading.host import libtiff
from gpuload.storage.files import Extent, damaged

# Planning takes about as long as looking up this many chunks, or decoding this much.
_FEW_CHUNKS = 8
_FEW_BYTES = 1 << 20


def decode(array: Array, extent: Extent, index: tuple[int, ...]) -> np.ndarray:
    """The chunk at a place in the grid of chunks. It may stop at the array's border."""
    layout = array.layout
    if layout is None:
        return array.read_chunk(extent, index)
    shape = _stored_shape(array, index)
    stored = decoded_bytes(array, extent, index).view(layout.stored_dtype)
    stored = stored.reshape([shape[axis] for axis in layout.order])
    return stored.transpose(np.argsort(layout.order))


def _stored_shape(array: Array, index: tuple[int, ...]) -> Sequence[int]:
    if not (array.layout and array.layout.clipped):
        return array.chunks
    axes = zip(index, array.chunks, array.shape, strict=True)
    return [min(step, length - i * step) for i, step, length in axes]


def decoded_bytes(array: Array, extent: Extent, index: tuple[int, ...]) -> np.ndarray:
    """A chunk of an array that has a layout, in its stored order of axes and bytes."""
    layout = array.layout
    assert layout is not None
    nbytes = math.prod(_stored_shape(array, index)) * array.dtype.itemsize
    data = extent.read()
    try:
        decompressed = _decompress(layout, data, nbytes)
    except decoders.FAULTS as fault:
        raise damaged(extent.name, fault) from None
    if decompressed is None:
        values = array.read_chunk(extent, index).astype(layout.stored_dtype)
        return values.ravel().view(np.uint8)[:nbytes]
    return decoders.unfiltered(layout, decompressed)


def _decompress(layout: Layout, data: np.ndarray, nbytes: int) -> decoders.Decoded | None:
    """None for a tile that is left to tifffile."""
    if layout.checksum:
        headers.check_crc32c(data)
        data = data[:-4]
    if layout.blosc:
        return decoders.blosc_chunk(data, nbytes)
    if layout.codec in TIFF_CODECS:
        return libtiff.decode(layout, data, nbytes)
    if layout.codec != Codec.RAW:
        return decoders.STREAM_DECODERS[layout.codec](data, np.empty(nbytes, np.uint8))
    if len(data) != nbytes:
        raise ValueError(f"an uncompressed chunk has {len(data)} bytes instead of {nbytes}")
    return data


def read_small(array: Array, origin: Sequence[int], shape: Sequence[int]) -> np.ndarray | None:
    """One window of a few small local chunks. None for anything else, which the planner serves."""
    axes = list(zip(origin, shape, array.shape, array.chunks, strict=True))
    inside = all(n > 0 and 0 <= low <= length - n for low, n, length, _ in axes)
    if not (axes and inside and array.chunked) or array.remote:
        return None
    touched = [range(low // step, (low + n - 1) // step + 1) for low, n, _, step in axes]
    count = math.prod(map(len, touched))
    if count > _FEW_CHUNKS or count * array.chunk_nbytes > _FEW_BYTES:
        return None
    find = array.finder()
    grid = array.grid or (1,) * array.ndim
    result = np.empty(shape, array.dtype)
    try:
        for index in itertools.product(*touched):
            file, inner = zip(*map(divmod, index, grid), strict=True)
            extent = find(file, [int(np.ravel_multi_index(inner, grid))])[0] if find else None
            if extent is None:
                return None
            source, target = [], []
            for i, (low, n, _, step) in zip(index, axes, strict=True):
                first, last = max(low, i * step), min(low + n, (i + 1) * step)
                source.append(slice(first - i * step, last - i * step))
                target.append(slice(first - low, last - low))
            result[tuple(target)] = decode(array, extent, index)[tuple(source)]
    except ReadError:  # the planner meets it too, and raises the same error on every route
        return None
    return result

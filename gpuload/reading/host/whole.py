"""Decode chunks whole, in Python. A read that is too small to repay a plan does only that."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from gpuload.errors import ReadError
from gpuload.formats.array import Array
from gpuload.formats.codecs import decoders, headers
from gpuload.formats.codecs.layout import Codec
from gpuload.storage.files import Extent, damaged

# Planning takes about as long as looking up this many chunks, or decoding this much.
_FEW_CHUNKS = 8
_FEW_BYTES = 1 << 20


def decode(array: Array, extent: Extent, index: tuple[int, ...]) -> np.ndarray:
    """The chunk at a place in the grid of chunks. It may stop at the array's border."""
    layout = array.layout
    if layout is None:
        return array.read_chunk(extent, index)
    stored = decoded_bytes(array, extent).view(layout.stored_dtype)
    stored = stored.reshape([array.chunks[axis] for axis in layout.order])
    return stored.transpose(np.argsort(layout.order))


def decoded_bytes(array: Array, extent: Extent) -> np.ndarray:
    """A chunk of an array that has a layout, in its stored order of axes and bytes."""
    layout, data = array.layout, extent.read()
    assert layout is not None
    try:
        if layout.checksum:
            headers.check_crc32c(data)
            data = data[:-4]
        if layout.blosc:
            data = decoders.blosc_chunk(data, array.chunk_nbytes)
        elif layout.codec != Codec.RAW:
            target = np.empty(array.chunk_nbytes, np.uint8)
            data = np.frombuffer(decoders.STREAM_DECODERS[layout.codec](data, target), np.uint8)
        elif len(data) != array.chunk_nbytes:
            raise ValueError(
                f"an uncompressed chunk has {len(data)} bytes instead of {array.chunk_nbytes}"
            )
    except decoders.FAULTS as fault:
        raise damaged(extent.name, fault) from None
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

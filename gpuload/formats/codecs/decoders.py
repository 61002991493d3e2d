"""Decompress on the CPU. Every decoder releases the GIL while it works.

A decoder returns exactly `len(target)` bytes, in `target` or in new memory, or raises a `FAULTS`.
"""

import contextlib
import threading
import zlib
from collections.abc import Callable

import numpy as np
import zstandard
from numcodecs import blosc, lz4, zstd

from gpuload.common.optional import require
from gpuload.formats.codecs import headers
from gpuload.formats.codecs.headers import BLOSC_HEADER, CODEC_SHIFT, SNAPPY, UNSPLIT
from gpuload.formats.codecs.layout import Codec, Layout

Decoded = np.ndarray | bytes
Decoder = Callable[[np.ndarray, np.ndarray], Decoded]
FAULTS = (ValueError, RuntimeError, zlib.error, zstandard.ZstdError)
_REUSED_BYTES = 1 << 20  # up to this size, the allocator hands out memory that it has used before
_THREAD = threading.local()


def _wrong_size(nbytes: int | str, target: np.ndarray) -> ValueError:
    return ValueError(f"it decodes to {nbytes} bytes instead of {len(target)}")


def _decompressor() -> zstandard.ZstdDecompressor:
    if not hasattr(_THREAD, "zstd"):
        _THREAD.zstd = zstandard.ZstdDecompressor()
    return _THREAD.zstd


def _zstd(source: np.ndarray, target: np.ndarray) -> Decoded:
    size_is_stated = zstandard.frame_content_size(source.data) == len(target)
    if size_is_stated and len(target) <= _REUSED_BYTES:
        with contextlib.suppress(zstandard.ZstdError):  # more frames may follow
            return _decompressor().decompress(source.data, allow_extra_data=False)
    zstd.decompress(source, target)  # refuses too much data and a cut frame, but not too little
    if not size_is_stated and (nbytes := len(zstd.decompress(source))) != len(target):
        raise _wrong_size(nbytes, target)
    return target


def _lz4(source: np.ndarray, target: np.ndarray) -> Decoded:
    nbytes = int.from_bytes(source[:4].tobytes(), "little")
    if nbytes != len(target):
        raise _wrong_size(nbytes, target)
    lz4.decompress(source, target)
    return target


def _inflate(source: np.ndarray, target: np.ndarray, window_bits: int) -> Decoded:
    rest: bytes | memoryview = source.data
    filled = 0
    while rest:  # a gzip file may hold several members
        stream = zlib.decompressobj(window_bits)
        data = stream.decompress(rest, len(target) - filled + 1)
        if filled + len(data) > len(target):
            raise _wrong_size(f"over {len(target)}", target)
        if not stream.eof:
            raise ValueError("its compressed stream is cut short")
        target[filled : filled + len(data)] = np.frombuffer(data, np.uint8)
        filled += len(data)
        rest = stream.unused_data.lstrip(b"\0")
    if filled != len(target):
        raise _wrong_size(filled, target)
    return target


def blosc_chunk(source: np.ndarray, nbytes: int | None = None) -> np.ndarray:
    """Check and decode a whole frame. Blosc itself would read past the end of a short one."""
    if nbytes is None:
        nbytes = int.from_bytes(source[4:8].tobytes(), "little")
    frame = headers.parse_blosc_header(source, len(source), nbytes)
    source = source[: BLOSC_HEADER.unpack_from(source.data)[-1]]  # without any spare bytes
    if frame.count == 0:
        return source[BLOSC_HEADER.size :]
    offsets = source[BLOSC_HEADER.size :][: 4 * frame.count]
    headers.parse_block_tables(offsets, np.array([frame.count]), np.array([len(source)]))
    is_snappy = source[2] >> CODEC_SHIFT == SNAPPY
    target = np.empty(nbytes, np.uint8)
    blosc.decompress(_without_snappy(source) if is_snappy else source, target)
    return target


def _without_snappy(frame: np.ndarray) -> bytes:
    """The same frame with its blocks stored raw, since numcodecs' blosc has no snappy."""
    snappy = require("imagecodecs", "decode snappy").snappy_decode
    *versions, flags, typesize, nbytes, block, _ = BLOSC_HEADER.unpack_from(frame.data)
    count = -(-nbytes // block)
    first = BLOSC_HEADER.size + 4 * count  # where the blocks begin
    # Blosc may split a full block into one stream for each byte of a value.
    split = not flags & UNSPLIT and block >= 128 * typesize and typesize <= 16
    blocks = []
    for number, at in enumerate(frame[BLOSC_HEADER.size : first].view("<u4").tolist()):
        size = min(block, nbytes - number * block)
        blocks.append(size.to_bytes(4, "little"))
        for _ in range(streams := typesize if split and size == block else 1):
            end = at + 4 + int.from_bytes(frame[at : at + 4].tobytes(), "little")
            data = frame[at + 4 : end].tobytes()
            raw = bytearray(size // streams)
            blocks.append(data if end - at - 4 == len(raw) else bytes(snappy(data, out=raw)))
            if len(blocks[-1]) != len(raw):
                raise ValueError("a snappy stream decodes to the wrong size")
            at = end
    offsets = (first + (block + 4) * np.arange(count)).astype("<u4")
    flags = flags & ~(SNAPPY << CODEC_SHIFT) | UNSPLIT
    header = BLOSC_HEADER.pack(
        *versions, flags, typesize, nbytes, block, first + 4 * count + nbytes
    )
    return b"".join([header, offsets.tobytes(), *blocks])


def unfiltered(layout: Layout, data: Decoded) -> np.ndarray:
    """Decompressed bytes, with the layout's filters undone."""
    result = np.frombuffer(data, np.uint8)
    stored = layout.stored_dtype
    if layout.delta_nbytes:
        number = np.dtype(f"{stored.byteorder}u{layout.delta_nbytes}")
        rows = result.view(number).reshape(len(result) // layout.row_nbytes, -1, layout.delta_step)
        sums = rows.cumsum(axis=1, dtype=number.name)
        result = sums.astype(number, copy=False).view(np.uint8).ravel()
    if layout.byte_planes:
        planes = result.reshape(len(result) // layout.row_nbytes, stored.itemsize, -1)
        result = np.stack(list(planes.swapaxes(0, 1)), axis=-1).ravel()
    return result


STREAM_DECODERS: dict[int, Decoder] = {
    Codec.ZSTD: _zstd,
    Codec.LZ4: _lz4,
    Codec.ZLIB: lambda source, target: _inflate(source, target, zlib.MAX_WBITS),
    Codec.GZIP: lambda source, target: _inflate(source, target, 16 + zlib.MAX_WBITS),
}

"""Host decoders. Each fills its target exactly or raises, and releases the GIL while it works."""

import zlib
from collections.abc import Callable

import numpy as np
from numcodecs import blosc, lz4, zstd

from gpuload.formats.layout import Codec

Decoder = Callable[[np.ndarray, np.ndarray], None]
FAULTS = (ValueError, RuntimeError, zlib.error)


def _wrong_size(nbytes: int | str, target: np.ndarray) -> ValueError:
    return ValueError(f"it decodes to {nbytes} bytes instead of {len(target)}")


def _zstd_content_size(header: bytes) -> int | None:
    """The decoded size that a frame states, if it does (RFC 8878, section 3.1.1.1)."""
    if len(header) < 6 or header[:4] != b"\x28\xb5\x2f\xfd":
        return None
    single_segment = header[4] >> 5 & 1
    width = (single_segment, 2, 4, 8)[header[4] >> 6]
    at = 6 - single_segment + (0, 1, 2, 4)[header[4] & 3]
    return int.from_bytes(header[at : at + width], "little") + 256 * (width == 2) if width else None


def _zstd(source: np.ndarray, target: np.ndarray) -> None:
    zstd.decompress(source, target)  # refuses too much data, but not too little
    if _zstd_content_size(source[:18].tobytes()) != len(target):
        nbytes = len(zstd.decompress(source))
        if nbytes != len(target):
            raise _wrong_size(nbytes, target)


def _lz4(source: np.ndarray, target: np.ndarray) -> None:
    nbytes = int.from_bytes(source[:4].tobytes(), "little")
    if nbytes != len(target):
        raise _wrong_size(nbytes, target)
    lz4.decompress(source, target)


def _inflate(source: np.ndarray, target: np.ndarray, window_bits: int) -> None:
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


def blosc_frame(source: np.ndarray, target: np.ndarray) -> None:
    """Decode a frame whose header this library wrote, so its sizes are known to fit."""
    blosc.decompress(source, target)


STREAM_DECODERS: dict[int, Decoder] = {
    Codec.ZSTD: _zstd,
    Codec.LZ4: _lz4,
    Codec.ZLIB: lambda source, target: _inflate(source, target, zlib.MAX_WBITS),
    Codec.GZIP: lambda source, target: _inflate(source, target, 16 + zlib.MAX_WBITS),
}

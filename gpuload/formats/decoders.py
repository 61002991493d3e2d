"""Host decoders. Each fills its target exactly or raises, and releases the GIL while it works."""

import zlib
from collections.abc import Callable

import numpy as np
from numcodecs import blosc, lz4, zstd

from gpuload.formats import framing
from gpuload.formats.layout import Codec
from gpuload.optional import require

Decoder = Callable[[np.ndarray, np.ndarray], None]
FAULTS = (ValueError, RuntimeError, zlib.error)
_SNAPPY = 2  # blosc's number for it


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
    blosc.decompress(_without_snappy(source) if source[2] >> 5 == _SNAPPY else source, target)


def blosc_chunk(source: np.ndarray, nbytes: int | None = None) -> np.ndarray:
    """Check and decode a whole frame. Blosc itself would read past the end of a short one."""
    if nbytes is None:
        nbytes = int.from_bytes(source[4:8].tobytes(), "little")
    frame = framing.parse_blosc_header(source, len(source), nbytes)
    if frame.count == 0:
        return source[framing.BLOSC_HEADER.size :]
    framing.parse_block_table(source[framing.BLOSC_HEADER.size :][: 4 * frame.count], len(source))
    blosc_frame(source, target := np.empty(nbytes, np.uint8))
    return target


def _without_snappy(frame: np.ndarray) -> bytes:
    """The same frame with its blocks stored plain, since numcodecs' blosc has no snappy."""
    snappy = require("imagecodecs", "decode snappy").snappy_decode
    *versions, flags, typesize, nbytes, block, _ = framing.BLOSC_HEADER.unpack_from(frame.data)
    count = -(-nbytes // block)
    blocks = []
    for number, at in enumerate(frame[16 : 16 + 4 * count].view("<u4").tolist()):
        size = min(block, nbytes - number * block)
        split = not flags & framing.UNSPLIT and size == block >= 128 * typesize and typesize <= 16
        blocks.append(size.to_bytes(4, "little"))
        for _ in range(streams := typesize if split else 1):
            length = int.from_bytes(frame[at : at + 4].tobytes(), "little")
            data, at = frame[at + 4 : at + 4 + length].tobytes(), at + 4 + length
            plain = bytearray(size // streams)
            blocks.append(data if length == len(plain) else bytes(snappy(data, out=plain)))
            if len(blocks[-1]) != len(plain):
                raise ValueError("a snappy stream decodes to the wrong size")
    offsets = (16 + 4 * count + (block + 4) * np.arange(count)).astype("<u4")
    flags, total = flags & 0x1F | framing.UNSPLIT, 16 + 8 * count + nbytes
    header = framing.BLOSC_HEADER.pack(*versions, flags, typesize, nbytes, block, total)
    return b"".join([header, offsets.tobytes(), *blocks])


STREAM_DECODERS: dict[int, Decoder] = {
    Codec.ZSTD: _zstd,
    Codec.LZ4: _lz4,
    Codec.ZLIB: lambda source, target: _inflate(source, target, zlib.MAX_WBITS),
    Codec.GZIP: lambda source, target: _inflate(source, target, 16 + zlib.MAX_WBITS),
}

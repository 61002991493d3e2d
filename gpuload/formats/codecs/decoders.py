"""Host decoders. They release the GIL while they work.

Each returns exactly as many bytes as its target has, in that target or not, or raises.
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
from gpuload.formats.codecs.layout import Codec

Decoded = np.ndarray | bytes
Decoder = Callable[[np.ndarray, np.ndarray], Decoded]
FAULTS = (ValueError, RuntimeError, zlib.error, zstandard.ZstdError)
_FRESH_BYTES = 1 << 20  # up to this, the allocator hands out memory that it has used before
_THREAD = threading.local()


def _wrong_size(nbytes: int | str, target: np.ndarray) -> ValueError:
    return ValueError(f"it decodes to {nbytes} bytes instead of {len(target)}")


def _context() -> zstandard.ZstdDecompressor:
    try:
        return _THREAD.zstd
    except AttributeError:
        _THREAD.zstd = zstandard.ZstdDecompressor()
        return _THREAD.zstd


def _zstd(source: np.ndarray, target: np.ndarray) -> Decoded:
    stated = zstandard.frame_content_size(source.data) == len(target)
    if stated and len(target) <= _FRESH_BYTES:
        with contextlib.suppress(zstandard.ZstdError):  # more frames may follow
            return _context().decompress(source.data, allow_extra_data=False)
    zstd.decompress(source, target)  # refuses too much data and a cut frame, but not too little
    if not stated and (nbytes := len(zstd.decompress(source))) != len(target):
        raise _wrong_size(nbytes, target)
    return target


def zstd_start(source: np.ndarray, target: np.ndarray, needed: int) -> Decoded:
    """Like the zstd decoder, but it may stop after `needed` bytes if no checksum asks for more."""
    frame = zstandard.get_frame_parameters(data := source.data)
    if frame.has_checksum or frame.content_size != len(target) or frame.window_size > 1 << 27:
        return _zstd(source, target)
    at, header = zstandard.frame_header_size(data), 0
    while not header & 1 and at < len(data):  # block headers: RFC 8878, section 3.1.1.2
        header = int.from_bytes(data[at : at + 3], "little")
        at += 3 + (1 if header >> 1 & 3 == 1 else header >> 3)
    if at != len(data) or not header & 1:
        return _zstd(source, target)
    if _context().stream_reader(data, len(data)).readinto(target[:needed]) != needed:
        raise ValueError("its compressed stream is cut short")
    return target


def zstd_frames(source: np.ndarray, target: np.ndarray) -> None:
    """Decode frames whose stated sizes are known to add up to the target's."""
    zstd.decompress(source, target)  # zstandard would take the GIL back after every frame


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


def blosc_frame(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Decode a frame whose header this library wrote, so its sizes are known to fit."""
    blosc.decompress(
        _without_snappy(source) if source[2] >> 5 == headers.SNAPPY else source, target
    )
    return target


def blosc_chunk(source: np.ndarray, nbytes: int | None = None) -> np.ndarray:
    """Check and decode a whole frame. Blosc itself would read past the end of a short one."""
    if nbytes is None:
        nbytes = int.from_bytes(source[4:8].tobytes(), "little")
    frame = headers.parse_blosc_header(source, len(source), nbytes)
    if frame.count == 0:
        return source[headers.BLOSC_HEADER.size :]
    offsets = source[headers.BLOSC_HEADER.size :][: 4 * frame.count]
    headers.parse_block_tables(offsets, np.array([frame.count]), np.array([len(source)]))
    return blosc_frame(source, np.empty(nbytes, np.uint8))


def _without_snappy(frame: np.ndarray) -> bytes:
    """The same frame with its blocks stored plain, since numcodecs' blosc has no snappy."""
    snappy = require("imagecodecs", "decode snappy").snappy_decode
    *versions, flags, typesize, nbytes, block, _ = headers.BLOSC_HEADER.unpack_from(frame.data)
    count = -(-nbytes // block)
    blocks = []
    for number, at in enumerate(frame[16 : 16 + 4 * count].view("<u4").tolist()):
        size = min(block, nbytes - number * block)
        split = not flags & headers.UNSPLIT and size == block >= 128 * typesize and typesize <= 16
        blocks.append(size.to_bytes(4, "little"))
        for _ in range(streams := typesize if split else 1):
            length = int.from_bytes(frame[at : at + 4].tobytes(), "little")
            data, at = frame[at + 4 : at + 4 + length].tobytes(), at + 4 + length
            plain = bytearray(size // streams)
            blocks.append(data if length == len(plain) else bytes(snappy(data, out=plain)))
            if len(blocks[-1]) != len(plain):
                raise ValueError("a snappy stream decodes to the wrong size")
    offsets = (16 + 4 * count + (block + 4) * np.arange(count)).astype("<u4")
    flags, total = flags & 0x1F | headers.UNSPLIT, 16 + 8 * count + nbytes
    header = headers.BLOSC_HEADER.pack(*versions, flags, typesize, nbytes, block, total)
    return b"".join([header, offsets.tobytes(), *blocks])


STREAM_DECODERS: dict[int, Decoder] = {
    Codec.ZSTD: _zstd,
    Codec.LZ4: _lz4,
    Codec.ZLIB: lambda source, target: _inflate(source, target, zlib.MAX_WBITS),
    Codec.GZIP: lambda source, target: _inflate(source, target, 16 + zlib.MAX_WBITS),
}

"""The start of a TIFF file whose one strip is a JPEG or LZW tile, so that libtiff can decode it.

`reading/native/source/libtiff.c` appends the tile, and enters its rows and its size. So the first
eight tags must keep their places.
"""

import struct

GREY, RGB, YCBCR = 1, 2, 6  # values of the photometric tag
_LONG, _BYTES = 4, 7  # types of tags
_TAG = struct.Struct("<HHII")  # code, type, count and value
_SIGNATURE = b"II*\0\x08\0\0\0"  # little-endian, with the tags at byte 8
_TABLES_AT = len(_SIGNATURE) + 2 + 9 * _TAG.size + 4


def strip_header(
    compression: int, width: int, samples: int = 1, photometric: int = GREY, tables: bytes = b""
) -> bytes:
    """For `width` pixels of `samples` bytes each. `tables` are those that JPEG tiles share."""
    numbers = {
        256: width,
        257: 0,  # rows
        258: 8,  # bits
        259: compression,
        262: photometric,
        273: _TABLES_AT + len(tables),  # where the strip starts
        277: samples,
        279: 0,  # its size
    }
    tags = [_TAG.pack(code, _LONG, 1, value) for code, value in numbers.items()]
    if len(tables) > 4:  # more than the markers at their start and end
        tags.append(_TAG.pack(347, _BYTES, len(tables), _TABLES_AT))
    header = b"".join([_SIGNATURE, struct.pack("<H", len(tags)), *tags])
    return header.ljust(_TABLES_AT, b"\0") + tables

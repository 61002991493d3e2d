"""PNG images and masks, with the values that Pillow gives."""

import functools
import io
import struct
from typing import Any

import numpy as np

from gpuload.common.optional import require
from gpuload.formats import pixel_sizes
from gpuload.formats.single_file import Contents, SingleFileArray, compact
from gpuload.formats.space import UNKNOWN, Space
from gpuload.storage.files import Extent, as_damage, damaged
from gpuload.storage.location import Location

MAGIC = b"\x89PNG"
_HEADER = struct.Struct(">12x4sIIBB")
_METRE = 1  # a unit of the chunk pHYs
_GREY, _PALETTE = 0, 3
_CHANNELS = {_GREY: (), _PALETTE: (), 2: (3,), 4: (2,), 6: (4,)}  # by colour type


def open_png(location: Location, key: str = "") -> SingleFileArray:
    if key:
        raise ValueError(f"{location.name} holds one image, so it has no key {key!r}")
    return SingleFileArray(location, parse_png)


def parse_png(extent: Extent, key: None) -> Contents:
    tag, width, height, bits, kind = _HEADER.unpack(extent.peek(_HEADER.size).ljust(_HEADER.size))
    if tag != b"IHDR" or kind not in _CHANNELS:
        raise damaged(extent.name, "it does not start with a PNG header")
    shape = (height, width, *_CHANNELS[kind])
    dtype = np.dtype("u2" if bits == 16 else bool if (bits, kind) == (1, _GREY) else "u1")
    contents = Contents(shape, dtype, shape, None, compact(0), compact(extent.nbytes))
    contents.axes = ("y", "x", "c")[: len(shape)]
    contents.attrs = {"palette": True} if kind == _PALETTE else {}
    contents.decode = functools.partial(_decode, shape, dtype)
    contents.decode_colours = _decode_colours if kind == _PALETTE else None
    contents.space = _space(extent.peek(16 << 10))
    contents.one_stream = True
    return contents


def _space(start: bytes) -> Space:
    _, _, chunk = start.partition(b"IDAT")[0].partition(b"\0\0\0\x09pHYs")
    x, y, unit = struct.unpack(">IIB", chunk[:9].ljust(9))
    return pixel_sizes.of_png({"y": y, "x": x}) if unit == _METRE else UNKNOWN


def _decode_colours(extent: Extent, index: Any) -> np.ndarray:
    plugin = require("PIL.PngImagePlugin", f"decode {extent.name}", "pillow")
    data = extent.read().tobytes()
    with as_damage(extent.name, Exception):
        picture = plugin.PngImageFile(io.BytesIO(data))
        picture.info.pop("transparency", None)  # or Pillow warns that RGB drops it
        return np.asarray(picture.convert("RGB"))


def _decode(shape: tuple[int, ...], dtype: np.dtype, extent: Extent, index: Any) -> np.ndarray:
    data, purpose = extent.read().tobytes(), f"decode {extent.name}"
    with as_damage(extent.name, Exception):  # each library has its own exception types
        if len(shape) == 3 and dtype == np.uint16:  # Pillow would keep only 8 bits
            return require("imagecodecs", purpose).png_decode(data)[..., : shape[2]]
        plugin = require("PIL.PngImagePlugin", purpose, "pillow")
        return np.asarray(plugin.PngImageFile(io.BytesIO(data))).astype(dtype, copy=False)

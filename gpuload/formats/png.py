"""PNG images and masks, with the values that Pillow gives. A palette image gives its indices."""

import functools
import io
import struct
from typing import Any

import numpy as np

from gpuload.common.optional import require
from gpuload.formats.single_file import Contents, SingleFileArray, compact
from gpuload.storage.files import Extent, as_damage, damaged
from gpuload.storage.location import Location

MAGIC = b"\x89PNG"
_HEADER = struct.Struct(">12x4sIIBB")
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
    contents.one_stream = True
    return contents


def _decode(shape: tuple[int, ...], dtype: np.dtype, extent: Extent, index: Any) -> np.ndarray:
    data, purpose = extent.read().tobytes(), f"decode {extent.name}"
    with as_damage(extent.name, Exception):  # each library has its own exception types
        if len(shape) == 3 and dtype == np.uint16:  # Pillow would keep only 8 bits
            return require("imagecodecs", purpose).png_decode(data)[..., : shape[2]]
        plugin = require("PIL.PngImagePlugin", purpose, "pillow")
        return np.asarray(plugin.PngImageFile(io.BytesIO(data))).astype(dtype, copy=False)

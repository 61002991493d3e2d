"""The `Layout` of a TIFF file's tiles or strips, if the reader can decode them as tifffile does."""

import dataclasses
import math
import re
from typing import Any

import numpy as np

from gpuload.formats.codecs import decoders
from gpuload.formats.codecs.layout import MAX_FILTERED_BYTES, TIFF_CODECS, Codec, Layout, axis_order
from gpuload.formats.codecs.tiff_header import GREY, RGB, YCBCR, strip_header
from gpuload.storage.files import File

# By the value of TIFF's compression tag.
STREAM_CODECS = {1: Codec.RAW, 8: Codec.ZLIB, 32946: Codec.ZLIB, 50000: Codec.ZSTD}
_CODECS = STREAM_CODECS | {5: Codec.LZW, 7: Codec.JPEG}
NO_PREDICTOR, INTEGER_PREDICTOR, FLOAT_PREDICTOR = 1, 2, 3
# Adobe's marker with no colour transform, or a frame header whose components are R, G and B.
_SAYS_RGB = re.compile(rb"\xff\xee\0\x0eAdobe.{6}\0|\xff[\xc0-\xc3]\0\x11.{6}R..G..B", re.DOTALL)
_MARKER_BYTES = 1024
_COMPARED_BYTES = 4 << 20
_AGREED: set[int] = set()  # the encodings of which a tile has been compared with tifffile's


def layout_of(
    pages: list[Any], dtype: np.dtype, ndim: int, tile: tuple[int, ...], sizes: np.ndarray
) -> Layout | None:
    """`tile` is on a page's five axes, and `sizes` are those of all stored tiles."""
    page = pages[0].keyframe
    codec = _CODECS.get(page.compression)
    if codec is None or page.fillorder != 1 or page.bitspersample != 8 * dtype.itemsize:
        return None
    if page.is_subsampled and codec != Codec.JPEG:
        return None
    *_, rows, width, samples = tile
    row_nbytes = width * samples * dtype.itemsize
    nbytes = math.prod(tile) * dtype.itemsize
    last_rows = 0 if page.is_tiled else page.imagelength % rows
    layout = Layout(dtype, axis_order(ndim), codec, clipped=last_rows > 0)
    if codec == Codec.RAW:
        expected = np.full(len(sizes), nbytes)
        if last_rows:
            expected.reshape(-1, page.imagelength // rows + 1)[:, -1] = last_rows * row_nbytes
        is_plain = page.predictor == NO_PREDICTOR and ((sizes == expected) | (sizes == 0)).all()
        return layout if is_plain else None
    if page.predictor == NO_PREDICTOR and codec not in TIFF_CODECS:
        return layout
    if nbytes >= MAX_FILTERED_BYTES:
        return None
    layout = dataclasses.replace(layout, row_nbytes=row_nbytes)
    if codec == Codec.JPEG:
        return _for_jpeg(layout, pages, width, samples)
    if codec == Codec.LZW:  # libtiff gives bytes, and leaves the predictor to the reader
        layout = dataclasses.replace(layout, tiff_header=strip_header(page.compression, row_nbytes))
    return _with_predictor(layout, page.predictor, samples)


def _with_predictor(layout: Layout, predictor: int, samples: int) -> Layout | None:
    dtype = layout.stored_dtype
    if predictor == INTEGER_PREDICTOR and dtype.kind in "iu":
        return dataclasses.replace(layout, delta_nbytes=dtype.itemsize, delta_step=samples)
    if predictor == FLOAT_PREDICTOR and dtype.kind == "f":
        big = dtype.newbyteorder(">")  # the highest bytes come first, whatever the file's order
        return dataclasses.replace(
            layout, stored_dtype=big, byte_planes=True, delta_nbytes=1, delta_step=samples
        )
    return layout if predictor == NO_PREDICTOR else None


def _for_jpeg(layout: Layout, pages: list[Any], width: int, samples: int) -> Layout | None:
    """For 8-bit grey or colour tiles that are whole streams, but for tables that all share."""
    page = pages[0].keyframe
    tables = {getattr(each, "jpegtables", None) or b"" for each in pages}
    is_whole = page.jpegheader is None and len(tables) == 1
    if not is_whole or layout.stored_dtype != np.uint8 or page.extrasamples:
        return None
    if samples == 1 and page.photometric <= RGB:
        colours = GREY
    elif samples == 3 and page.photometric in (RGB, YCBCR):
        # A JFIF stream holds YCbCr, whatever the tag says.
        colours = YCBCR if page.photometric == YCBCR or page.is_jfif else RGB
    else:
        return None
    shared = tables.pop()
    if page.photometric == YCBCR and _SAYS_RGB.search(shared + _start_of_a_tile(page)):
        return None  # tifffile believes the stream, and libtiff the tag
    header = strip_header(page.compression, width, samples, colours, shared)
    return dataclasses.replace(layout, tiff_header=header)


def _start_of_a_tile(page: Any) -> bytes:
    file = page.parent.filehandle
    was_closed = file.closed  # as the other files of an OME-TIFF are
    file.open()
    file.seek(next(filter(None, page.dataoffsets), 0))
    start = file.read(_MARKER_BYTES)
    if was_closed:
        file.close()
    return start


def agrees(layout: Layout, page: Any, nbytes: int, file: File) -> bool:
    """Whether tifffile decodes a page's last tile as `layout` does. Once for each encoding.

    Writers differ most in the last, which some pad and some cut short.
    """
    decode = decoders.STREAM_DECODERS.get(layout.codec)
    if decode is None or page.hash in _AGREED or file.remote or nbytes > _COMPARED_BYTES:
        return True
    try:
        data = file.read(page.dataoffsets[-1], page.databytecounts[-1])
        last = len(page.dataoffsets) - 1
        expected = page.decode(data.tobytes(), last, _fullsize=page.is_tiled)[0]
        expected = expected.astype(layout.stored_dtype)
    except Exception:  # the tile is absent or damaged, which reading it will show
        return True
    try:
        ours = decoders.unfiltered(layout, decode(data, np.empty(expected.nbytes, np.uint8)))
    except decoders.FAULTS:
        return False
    if ours.tobytes() == expected.tobytes():
        _AGREED.add(page.hash)
    return page.hash in _AGREED

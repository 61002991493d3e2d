"""TIFF, OME-TIFF and SVS. tifffile reads the structure, and decodes what the reader cannot."""

import contextlib
import functools
import logging
import math
import os
import threading
import types
from collections.abc import Iterator
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from gpuload.common.optional import require
from gpuload.errors import ReadError
from gpuload.formats.array import check_dtype, chunk_counts
from gpuload.formats.codecs.layout import Codec, Layout, axis_order
from gpuload.formats.single_file import Contents, SingleFileArray, compact
from gpuload.storage.files import Extent, LocalFile, as_damage, damaged
from gpuload.storage.location import LocalPath, Location

# By the value of TIFF's compression tag.
_CODECS = {1: Codec.RAW, 8: Codec.ZLIB, 32946: Codec.ZLIB, 50000: Codec.ZSTD}
_JPEG = (6, 7, 33007, 34892)
_JPEG_END = b"\xff\xd9"
_NO_PREDICTOR, _FLOAT_PREDICTOR = 1, 3


class Part(NamedTuple):
    """The key of an array in a TIFF file: one pyramid level of one image."""

    series: int = 0
    level: int = 0

    def __str__(self) -> str:
        return f"{self.series}/{self.level}" if self.series else str(self.level or "")


def open_tiff(location: Location, key: str) -> SingleFileArray:
    numbers = key.split("/") if key else []
    if len(numbers) > 2 or not all(each.removeprefix("-").isdigit() for each in numbers):
        raise ValueError(
            f"{location.name} is a TIFF file, so key={key!r} must be a level, such as 1, or a "
            "series and a level, such as '2/0'"
        )
    *_, series, level = 0, 0, *map(int, numbers)
    return SingleFileArray(location, parse_tiff, Part(series, level))


@contextlib.contextmanager
def _raising_logged_damage(name: str) -> Iterator[None]:
    """tifffile only logs damage, and carries on with less data. This raises `ReadError` instead."""
    messages: list[str] = []
    thread = threading.get_ident()

    def intercept(record: logging.LogRecord) -> bool:
        is_damage = record.levelno >= logging.ERROR or "corrupted file" in record.getMessage()
        if is_damage and record.thread == thread:
            messages.append(record.getMessage())
            return False
        return True

    logger = logging.getLogger("tifffile")
    logger.addFilter(intercept)
    try:
        with as_damage(name, Exception):  # tifffile raises many types for a bad file
            yield
    finally:
        logger.removeFilter(intercept)
    if messages:
        raise damaged(name, messages[0])


def parse_tiff(extent: Extent, part: Part) -> Contents:
    name = extent.name
    tifffile = require("tifffile", f"read the TIFF file {name}")
    local = isinstance(extent.file, LocalFile)
    source = name if local else extent.file.view()
    with _raising_logged_damage(name), tifffile.TiffFile(source, _multifile=local) as file:
        channels = _ome_channels(file, name, part.series)
        counts = [len(series.levels) for series in file.series]
        levels = file.series[part.series].levels if _has(counts, part.series) else []
        contents = _contents(file, levels[part.level], extent) if _has(levels, part.level) else None
    if not counts:
        raise damaged(name, "it holds no image")
    if contents is None:
        raise ValueError(
            f"{name} has no level {part.level} in series {part.series}: its series have "
            f"{counts} levels"
        )
    check_dtype(name, contents.dtype)
    contents.axes = _axes(levels[part.level].axes)
    contents.attrs = {"channel_names": channels, "levels": [list(each.shape) for each in levels]}
    # The decoder keeps its page alive. It needs neither the file nor the long lists of offsets.
    page = levels[part.level].keyframe
    page.parent = types.SimpleNamespace(byteorder=file.byteorder)
    page.dataoffsets = page.databytecounts = page.tags = ()
    return contents


def _has(items: list[Any], index: int) -> bool:
    return -len(items) <= index < len(items)


def _ome_channels(file: Any, name: str, series: int) -> list[str]:
    """The channels' names. Call it before `file.series` opens the files that the XML names."""
    if not file.is_ome:
        return []
    root = ElementTree.fromstring(file.ome_metadata)
    for element in root.iter():
        if other := element.get("FileName") or element.get("MetadataFile"):
            _ = LocalPath(os.path.dirname(name)) / other  # raises if it leaves the folder
    images = root.findall("{*}Image")[series:][:1]
    names = [each.get("Name", "") for image in images for each in image.findall(".//{*}Channel")]
    return names if all(names) else []


def _axes(letters: str) -> tuple[str, ...] | None:
    """Samples, such as RGB, are the channels unless there are others. Q and I mean unknown."""
    names = letters.lower() if "C" in letters else letters.lower().replace("s", "c")
    return None if set(names) & set("qi") else tuple(names)


def _contents(file: Any, series: Any, extent: Extent) -> Contents:
    page = series.keyframe
    name = extent.name
    shape = tuple(map(int, series.shape))
    dtype = np.dtype(series.dtype).newbyteorder(file.byteorder)
    if series.dataoffset is not None and page.parent is file and page.is_final:
        return Contents.uncompressed(extent, shape, dtype, series.dataoffset)
    pages = list(series)
    if any(each is None for each in pages):
        raise damaged(name, "some of its planes are absent, or lie in files that cannot be opened")
    tile, offsets, sizes = _tiles(page, pages)
    chunks = _chunk_shape(shape, page.shaped, tile, name)
    count = math.prod(chunk_counts(shape, chunks))
    if len(offsets) != count or len(sizes) != count:
        raise damaged(name, f"it lists {len(offsets)} tiles or strips instead of {count}")
    layout = _layout(page, dtype, chunks, tile, sizes)
    contents = Contents(shape, dtype, chunks, layout, offsets, np.where(offsets > 0, sizes, 0))
    contents.fill_value = page.nodata
    if layout is None:
        contents.decode = _TileDecoder(pages, shape, chunks, name)
    if any(each.parent is not file for each in pages):
        folder = os.path.dirname(file.filehandle.path)
        paths = [os.path.relpath(each.parent.filehandle.path, folder) for each in pages]
        names, numbers = np.unique(paths, return_inverse=True)
        contents.file_names = tuple(names.tolist())
        contents.file_numbers = compact(numbers.repeat(count // len(pages)))
    return contents


def _tiles(page: Any, pages: list[Any]) -> tuple[tuple[int, ...], np.ndarray, np.ndarray]:
    """The shape of a tile or strip on a page's five axes, and the offset and size of each."""
    if page.is_final and all(each.keyframe.is_final for each in pages):  # a page is one raw tile
        offsets = compact([each.dataoffsets[0] for each in pages])
        return page.shaped, offsets, compact([sum(each.databytecounts) for each in pages])
    offsets = compact([offset for each in pages for offset in each.dataoffsets])
    sizes = compact([size for each in pages for size in each.databytecounts])
    if page.is_tiled:
        return (1, page.tiledepth, page.tilelength, page.tilewidth, page.shaped[4]), offsets, sizes
    return (1, 1, page.rowsperstrip, page.imagewidth, page.shaped[4]), offsets, sizes


def _chunk_shape(
    shape: tuple[int, ...], page_shape: tuple[int, ...], tile: tuple[int, ...], name: str
) -> tuple[int, ...]:
    """Map a tile from a page's five axes to the series', which may add or drop axes of length 1."""
    unmatched = [(n, step) for n, step in zip(page_shape, tile, strict=True) if n > 1 or step > 1]
    chunks = []
    for length in reversed(shape):
        if unmatched and unmatched[-1][0] == length:
            chunks.append(unmatched.pop()[1])
        elif unmatched and length > 1:
            break
        else:
            chunks.append(1)
    if unmatched:
        raise ReadError(f"{name} has pages of {page_shape} that do not tile its shape, {shape}")
    return tuple(map(int, chunks[::-1]))


def _layout(
    page: Any, dtype: np.dtype, chunks: tuple[int, ...], tile: tuple[int, ...], sizes: np.ndarray
) -> Layout | None:
    """None unless the reader has the codec, and every tile decodes to a full chunk of values."""
    codec = _CODECS.get(page.compression)
    filtered = page.predictor != _NO_PREDICTOR or page.fillorder != 1 or page.is_subsampled
    if codec is None or filtered or page.bitspersample != 8 * dtype.itemsize:
        return None
    if codec == Codec.RAW:
        full = np.isin(sizes, (0, math.prod(chunks) * dtype.itemsize)).all()
    else:
        full = page.is_tiled or page.imagelength % tile[2] == 0  # or the last strip is short
    return Layout(dtype, axis_order(len(chunks)), codec) if full else None


class _TileDecoder:
    """Decodes one tile or strip with tifffile."""

    def __init__(
        self, pages: list[Any], shape: tuple[int, ...], chunks: tuple[int, ...], name: str
    ) -> None:
        page = pages[0].keyframe
        if page.compression not in _CODECS or page.predictor == _FLOAT_PREDICTOR:
            require("imagecodecs", f"decode the tiles of {name}")
        self.decode = functools.partial(page.decode, jpegheader=page.jpegheader, _fullsize=True)
        self.jpeg_tables = [getattr(each, "jpegtables", None) for each in pages]
        # NDPI has a JPEG header: its tiles are cut from one stream, and have no end marker.
        self.has_end = page.compression in _JPEG and page.jpegheader is None
        self.chunks = chunks
        self.grid = chunk_counts(shape, chunks)

    def __call__(self, extent: Extent, index: tuple[int, ...]) -> np.ndarray:
        per_page = math.prod(self.grid) // len(self.jpeg_tables)
        page, number = divmod(int(np.ravel_multi_index(index, self.grid)), per_page)
        data = extent.read().tobytes()
        if self.has_end and not (_JPEG_END in data[-64:] or data.rstrip(b"\0").endswith(_JPEG_END)):
            # libjpeg would fill the rest with grey.
            raise damaged(extent.name, f"the JPEG stream of tile {index} has no end")
        try:
            tile, *_ = self.decode(data, number, jpegtables=self.jpeg_tables[page])
            return tile.reshape(self.chunks)
        except Exception as fault:  # each codec has its own exception types
            raise damaged(extent.name, f"tile {index} cannot be decoded: {fault!r}") from fault

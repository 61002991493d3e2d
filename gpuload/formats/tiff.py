"""TIFF, OME-TIFF and SVS. tifffile reads the structure, and decodes what the planner cannot."""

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
from gpuload.formats.array import check_dtype
from gpuload.formats.codecs.layout import Codec, Layout
from gpuload.formats.single_file import Contents, compact
from gpuload.storage.files import Extent, LocalFile, damaged
from gpuload.storage.location import LocalPath

_STREAMS = {1: Codec.RAW, 8: Codec.ZLIB, 32946: Codec.ZLIB, 50000: Codec.ZSTD}
_JPEG = (6, 7, 33007, 34892)


class Part(NamedTuple):
    """One resolution of one image in a file."""

    series: int = 0
    level: int = 0

    def __str__(self) -> str:
        return f"{self.series}/{self.level}" if self.series else str(self.level or "")

    @classmethod
    def parse(cls, key: str, name: str) -> "Part":
        parts = key.split("/") if key else []
        if len(parts) > 2 or not all(part.removeprefix("-").isdigit() for part in parts):
            raise ValueError(
                f"{name} is a TIFF file, so key={key!r} must be a level, such as 1, or a series "
                "and a level, such as '2/0'"
            )
        return cls(*map(int, ["0", "0", *parts][-2:]))


@contextlib.contextmanager
def _complaints() -> Iterator[list[str]]:
    """tifffile logs damage and carries on with less data. This collects what it logs."""
    found: list[str] = []
    thread = threading.get_ident()

    def collect(record: logging.LogRecord) -> bool:
        grave = record.levelno >= logging.ERROR or "corrupted file" in record.getMessage()
        mine = grave and record.thread == thread
        found.extend([record.getMessage()] * mine)
        return not mine

    logger = logging.getLogger("tifffile")
    logger.addFilter(collect)
    try:
        yield found
    finally:
        logger.removeFilter(collect)


def parse_tiff(extent: Extent, part: Any) -> Contents:
    tifffile = require("tifffile", f"read the TIFF file {extent.name}")
    local = isinstance(extent.file, LocalFile)
    source = extent.name if local else extent.file.view()
    with _complaints() as complaints:
        try:
            with tifffile.TiffFile(source, _multifile=local) as file:
                channels = _ome_channels(file, extent.name, part.series)
                counts = [len(series.levels) for series in file.series]
                contents = None
                if -len(counts) <= part.series < len(counts):
                    levels = file.series[part.series].levels
                    if -len(levels) <= part.level < len(levels):
                        contents = _contents(file, levels[part.level], extent.name)
        except (ReadError, ImportError):
            raise
        except Exception as fault:  # tifffile raises many types for a bad file
            raise damaged(extent.name, repr(fault)) from fault
    if complaints or not counts:
        raise damaged(extent.name, complaints[0] if complaints else "it holds no image")
    if contents is None:
        raise ValueError(
            f"{extent.name} has no level {part.level} in series {part.series}: its series have "
            f"{counts} levels"
        )
    check_dtype(extent.name, contents.dtype)
    contents.attrs = {"channel_names": channels, "levels": [list(s.shape) for s in levels]}
    # The decoder keeps its page alive. It needs neither the file nor the long lists of offsets.
    page = levels[part.level].keyframe
    page.parent = types.SimpleNamespace(byteorder=file.byteorder)
    page.dataoffsets = page.databytecounts = page.tags = ()
    return contents


def _ome_channels(file: Any, name: str, series: int) -> list[str]:
    """The channels' names. Before tifffile opens any other file, the names of those are checked."""
    if not file.is_ome:
        return []
    root = ElementTree.fromstring(file.ome_metadata)
    for element in root.iter():
        if other := element.get("FileName") or element.get("MetadataFile"):
            _ = LocalPath(os.path.dirname(name)) / other
    images = root.findall("{*}Image")[series:][:1]
    names = [each.get("Name", "") for image in images for each in image.findall(".//{*}Channel")]
    return names if all(names) else []


def _contents(file: Any, series: Any, name: str) -> Contents:
    page, shape = series.keyframe, tuple(map(int, series.shape))
    dtype = np.dtype(series.dtype).newbyteorder(file.byteorder)
    plain = Layout(dtype, tuple(range(len(shape))), Codec.RAW)
    axes = _axes(series.axes)
    if series.dataoffset is not None and page.parent is file and page.is_final:
        table = np.array([series.dataoffset]), np.array([series.nbytes])
        return Contents(shape, dtype, None, plain, *table, axes=axes)

    pages = list(series)
    if any(each is None for each in pages):
        raise damaged(name, "some of its planes are absent, or lie in files that cannot be opened")
    if page.is_final and all(each.keyframe.is_final for each in pages):
        unit = page.shaped
        places = [((each.dataoffsets[0],), (sum(each.databytecounts),)) for each in pages]
    else:
        tile = (page.tiledepth, page.tilelength, page.tilewidth)
        tile = tile if page.is_tiled else (1, page.rowsperstrip, page.imagewidth)
        unit = (1, *tile, page.shaped[4])
        places = [(each.dataoffsets, each.databytecounts) for each in pages]
    chunks = _chunk_shape(shape, page.shaped, unit, name)
    offsets, sizes = (
        compact([n for each in column for n in each]) for column in zip(*places, strict=True)
    )
    count = math.prod(-(-n // c) for n, c in zip(shape, chunks, strict=True))
    if len(offsets) != count or len(sizes) != count:
        raise damaged(name, f"it lists {len(offsets)} tiles or strips instead of {count}")
    contents = Contents(shape, dtype, chunks, None, offsets, sizes * (offsets > 0), axes=axes)
    contents.fill_value = page.nodata

    codec = _STREAMS.get(page.compression)
    simple = page.predictor == 1 and page.fillorder == 1 and not page.is_subsampled
    uniform = page.is_tiled or page.imagelength % unit[2] == 0  # or the last strip is short
    if codec == Codec.RAW:
        uniform = bool(np.isin(sizes, (0, math.prod(chunks) * dtype.itemsize)).all())
    if codec is not None and simple and uniform and page.bitspersample == 8 * dtype.itemsize:
        contents.layout = Layout(dtype, plain.order, codec)
    else:
        contents.decode = _decoder(pages, shape, chunks, name)
    if any(each.parent is not file for each in pages):
        paths = [each.parent.filehandle.path for each in pages]
        folder = os.path.dirname(file.filehandle.path)
        names, owners = np.unique([os.path.relpath(p, folder) for p in paths], return_inverse=True)
        contents.neighbours = tuple(names.tolist())
        contents.owners = compact(owners.repeat(count // len(pages)))
    return contents


def _axes(letters: str) -> tuple[str, ...] | None:
    """Samples, such as RGB, are the channels unless there are others. Q and I mean unknown."""
    names = letters.lower() if "C" in letters else letters.lower().replace("s", "c")
    return None if set(names) & set("qi") else tuple(names)


def _chunk_shape(
    shape: tuple[int, ...], shaped: tuple[int, ...], unit: tuple[int, ...], name: str
) -> tuple[int, ...]:
    """Carry a unit from a page's five axes over to the series', which may add or drop ones."""
    inner = [(n, c) for n, c in zip(shaped, unit, strict=True) if n > 1 or c > 1]
    chunks = []
    for length in reversed(shape):
        if inner and inner[-1][0] == length:
            chunks.append(inner.pop()[1])
        elif inner and length > 1:
            break
        else:
            chunks.append(1)
    if inner:
        raise ReadError(f"{name} has pages of {shaped} that do not tile its shape, {shape}")
    return tuple(map(int, chunks[::-1]))


def _decoder(pages: list[Any], shape: tuple[int, ...], chunks: tuple[int, ...], name: str) -> Any:
    page = pages[0].keyframe
    if page.compression not in _STREAMS or page.predictor == 3:
        require("imagecodecs", f"decode the tiles of {name}")
    decode = page.decode
    tables = [getattr(each, "jpegtables", None) for each in pages]
    jpeg = page.compression in _JPEG
    whole = page.jpegheader is None and jpeg  # NDPI's pieces are cut from one stream
    return functools.partial(_decode, decode, tables, page.jpegheader, whole, shape, chunks)


def _decode(
    decode: Any,
    tables: list[bytes | None],
    header: bytes | None,
    whole_jpeg: bool,
    shape: tuple[int, ...],
    chunks: tuple[int, ...],
    extent: Extent,
    index: tuple[int, ...],
) -> np.ndarray:
    grid = [-(-n // c) for n, c in zip(shape, chunks, strict=True)]
    page, number = divmod(int(np.ravel_multi_index(index, grid)), math.prod(grid) // len(tables))
    data = extent.read().tobytes()
    try:
        if (
            whole_jpeg
            and b"\xff\xd9" not in data[-64:]
            and not data.rstrip(b"\0").endswith(b"\xff\xd9")
        ):
            raise ValueError("its JPEG stream has no end")  # libjpeg would fill in grey
        tile = decode(data, number, jpegtables=tables[page], jpegheader=header, _fullsize=True)[0]
        return tile.reshape(chunks)
    except Exception as fault:  # each codec has its own exception types
        raise damaged(extent.name, f"tile {index} cannot be decoded: {fault!r}") from fault

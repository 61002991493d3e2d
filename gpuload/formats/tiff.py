"""TIFF, OME-TIFF and SVS. tifffile reads the structure, and decodes what the reader cannot."""

import functools
import math
import os
import types
from typing import Any, NamedTuple

import numpy as np

from gpuload.common.optional import require
from gpuload.formats import tiff_layout, tiff_series
from gpuload.formats.array import check_dtype, chunk_counts
from gpuload.formats.codecs.layout import TIFF_CODECS
from gpuload.formats.single_file import Contents, SingleFileArray, compact
from gpuload.storage.files import Extent, LocalFile, as_damage, damaged
from gpuload.storage.location import LocalPath, Location

# Values of TIFF's compression tag.
_JPEG = (6, 7, 33007, 34892)
_APERIO_YCBCR = 33003
_YCBCR_TO_RGB = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)
_JPEG_END = b"\xff\xd9"


class Part(NamedTuple):
    """The key of an array in a TIFF file: one pyramid level of one image."""

    series: int | None = None  # None for the first of `tiff_series.main_series`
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
    level = int(numbers[-1]) if numbers else 0
    series = int(numbers[0]) if len(numbers) == 2 else None
    return SingleFileArray(location, parse_tiff, Part(series, level))


def parse_tiff(extent: Extent, part: Part) -> Contents:
    contents, faults = _parse(extent, part)
    if contents is None:
        contents, _ = _parse(extent, part, stale=faults[0])
    if contents is None:
        raise damaged(extent.name, faults[0])
    return contents


def _parse(extent: Extent, part: Part, stale: str = "") -> tuple[Contents | None, list[str]]:
    """The contents, or else the faults that tifffile logged. `stale` ignores the description."""
    name = extent.name
    tifffile = require("tifffile", f"read the TIFF file {name}")
    local = isinstance(extent.file, LocalFile)
    source = name if local else extent.file.view()
    options = tiff_series.WITHOUT_DESCRIPTION if stale else {}
    with (
        tiff_series.logged_faults(name) as faults,
        tifffile.TiffFile(source, _multifile=local, **options) as file,
    ):
        root = tiff_series.ome_root(file)
        # Before tifffile opens them. A name that leaves the folder raises.
        others = [LocalPath(os.path.dirname(name)) / n for n in tiff_series.named_files(root)]
        found = [each.find() for each in others] if local else []
        counts = [len(series.levels) for series in file.series]
        if faults or not counts:
            return None, faults or ["it holds no image"]
        first = file.series[0]
        if first.is_truncated and (first.dataoffset or 0) + first.nbytes > extent.nbytes:
            return None, [f"it has too few bytes for {first.shape} {first.dtype}"]
        if stale:
            tiff_series.accept_stale_description(file, name, stale)
        main = tiff_series.main_series(file) if part.series is None else [part.series]
        levels = file.series[main[0]].levels if _has(counts, main[0]) else []
        if _has(levels, part.level):
            contents = _contents(file, levels[part.level], extent)
            contents.space = tiff_series.space_of(file, root, main[0], part.level)
            names = tiff_series.channel_names(file, root, main[0])
            rearranged = tiff_series.rearrangement(file, levels[0].keyframe)
    if faults:
        return None, faults
    if not _has(levels, part.level):
        raise ValueError(
            f"{name} has no level {part.level} in series {main[0]}: its series have {counts} levels"
        )
    check_dtype(name, contents.dtype)
    contents.axes = _axes(levels[part.level].axes)
    contents.attrs |= {
        "channel_names": names,
        "levels": [list(each.shape) for each in levels],
    } | ({"series": main} if len(main) > 1 else {})
    contents.attrs |= {"rearranged": rearranged} if rearranged else {}
    files = {os.path.realpath(each.name): each.file for each in found if each}
    folder = os.path.dirname(os.path.realpath(name))
    paths = [os.path.realpath(os.path.join(folder, each)) for each in contents.file_names]
    contents.files = tuple(files.get(path, extent.file) for path in paths)
    # The decoder keeps its page alive. It needs neither the file nor the long lists of offsets.
    page = levels[part.level].keyframe
    page.parent = types.SimpleNamespace(byteorder=file.byteorder)
    page.dataoffsets = page.databytecounts = page.tags = ()
    return contents, []


def _has(items: list[Any], index: int) -> bool:
    return -len(items) <= index < len(items)


def _axes(letters: str) -> tuple[str, ...] | None:
    """Samples, such as RGB, are the channels unless there are others. Q and I mean unknown."""
    names = letters.lower() if "C" in letters else letters.lower().replace("s", "c")
    return None if set(names) & set("qi") else tuple(names)


def _contents(file: Any, series: Any, extent: Extent) -> Contents:
    page = series.keyframe
    name = extent.name
    shape = tuple(map(int, series.shape))
    dtype = np.dtype(series.dtype).newbyteorder(page.parent.byteorder)
    has_palette = tiff_series.has_palette(file, series)
    if series.dataoffset is not None and page.parent is file and page.is_final and not has_palette:
        return Contents.uncompressed(extent, shape, dtype, series.dataoffset)
    pages = list(series)
    if any(each is None for each in pages):
        raise damaged(name, "some of its planes are absent, or lie in files that cannot be opened")
    contents = None if has_palette and page.is_final else _by_tile(pages, shape, dtype, extent)
    contents = contents or _by_page(pages, shape, dtype, name)
    if has_palette:
        decode = contents.decode or _TileDecoder(pages, shape, contents.chunks or shape, name)
        palettes = [_palette(each.aspage().colormap) for each in pages]
        grid = chunk_counts(shape, contents.chunks or shape)
        contents.decode_colours = functools.partial(_look_up, decode, palettes, grid)
        contents.attrs = {"palette": True}
    contents.fill_value = page.nodata
    if any(each.parent is not file for each in pages):
        folder = os.path.dirname(file.filehandle.path)
        paths = [os.path.relpath(each.parent.filehandle.path, folder) for each in pages]
        names, numbers = np.unique(paths, return_inverse=True)
        contents.file_names = tuple(names.tolist())
        contents.file_numbers = compact(numbers.repeat(len(contents.sizes) // len(pages)))
    return contents


def _palette(colormap: np.ndarray) -> np.ndarray:
    """(colours, 3). TIFF asks for 16 bits, but some programs write 8."""
    return (colormap.T >> (8 if colormap.max() > 255 else 0)).astype(np.uint8)


def _look_up(
    decode: Any, palettes: list[np.ndarray], grid: tuple[int, ...], extent: Extent, index: Any
) -> np.ndarray:
    page = np.ravel_multi_index(index, grid) * len(palettes) // math.prod(grid)
    return palettes[page].take(decode(extent, index), axis=0, mode="clip")


def _by_tile(
    pages: list[Any], shape: tuple[int, ...], dtype: np.dtype, extent: Extent
) -> Contents | None:
    """None unless all pages are encoded alike, in tiles or strips that form a grid."""
    page = pages[0].keyframe
    if any(each.hash != page.hash for each in {id(p.keyframe): p.keyframe for p in pages}.values()):
        return None
    tile, offsets, sizes = _tiles(page, pages)
    if (chunks := _chunk_shape(shape, page.shaped, tile)) is None:
        return None
    count = math.prod(chunk_counts(shape, chunks))
    if len(offsets) != count or len(sizes) != count:
        raise damaged(extent.name, f"it lists {len(offsets)} tiles or strips instead of {count}")
    layout = tiff_layout.layout_of(pages, dtype, len(chunks), tile, sizes)
    if layout and pages[0].parent.filehandle.size == extent.nbytes:
        nbytes = math.prod(chunks) * dtype.itemsize
        layout = layout if tiff_layout.agrees(layout, page, nbytes, extent.file) else None
    contents = Contents(shape, dtype, chunks, layout, offsets, np.where(offsets > 0, sizes, 0))
    contents.unscanned = page.is_tiled and not contents.sizes.all()
    if layout is None or layout.codec in TIFF_CODECS:  # for tiles that libtiff refuses
        contents.decode = _TileDecoder(pages, shape, chunks, extent.name)
    return contents


def _by_page(pages: list[Any], shape: tuple[int, ...], dtype: np.dtype, name: str) -> Contents:
    """Each page is a chunk, which starts at its directory. tifffile reads it from there."""
    page_shape = pages[0].keyframe.shaped
    chunks = _chunk_shape(shape, page_shape, page_shape)
    if chunks is None or math.prod(chunk_counts(shape, chunks)) != len(pages):
        raise damaged(name, f"{len(pages)} pages of {page_shape} do not make its shape, {shape}")
    offsets = compact([each.offset for each in pages])
    contents = Contents(shape, dtype, chunks, None, offsets, np.ones_like(offsets))
    contents.decode = functools.partial(_read_page, chunks)
    return contents


def _read_page(chunks: tuple[int, ...], extent: Extent, index: tuple[int, ...]) -> np.ndarray:
    import tifffile

    with as_damage(extent.name, Exception), tifffile.TiffFile(extent.file.view()) as file:
        file.filehandle.seek(extent.offset)
        return tifffile.TiffPage(file, index=0).asarray(maxworkers=1).reshape(chunks)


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
    shape: tuple[int, ...], page_shape: tuple[int, ...], tile: tuple[int, ...]
) -> tuple[int, ...] | None:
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
    return None if unmatched or len(chunks) < len(shape) else tuple(map(int, chunks[::-1]))


class _TileDecoder:
    """Decodes one tile or strip with tifffile."""

    def __init__(
        self, pages: list[Any], shape: tuple[int, ...], chunks: tuple[int, ...], name: str
    ) -> None:
        page = pages[0].keyframe
        is_stream = page.compression in tiff_layout.STREAM_CODECS
        if not is_stream or page.predictor == tiff_layout.FLOAT_PREDICTOR:
            require("imagecodecs", f"decode the tiles of {name}")
        self.decode = functools.partial(page.decode, jpegheader=page.jpegheader, _fullsize=True)
        self.jpeg_tables = [getattr(each, "jpegtables", None) for each in pages]
        # NDPI has a JPEG header: its tiles are cut from one stream, and have no end marker.
        self.has_end = page.compression in _JPEG and page.jpegheader is None
        self.is_ycbcr = page.compression == _APERIO_YCBCR and page.shaped[-1] == 3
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
            if self.is_ycbcr and _stays_ycbcr(data):
                tile = _to_rgb(tile)
            return tile.reshape(self.chunks)
        except Exception as fault:  # each codec has its own exception types
            raise damaged(extent.name, f"tile {index} cannot be decoded: {fault!r}") from fault


def _stays_ycbcr(stream: bytes) -> bool:
    """JPEG 2000's decoder gives RGB if the chroma is subsampled, or the stream has a transform."""
    is_bare = stream.startswith(b"\xff\x4f\xff\x51")  # the markers SOC and SIZ
    is_subsampled = stream[46:48] != b"\1\1"  # the second component's steps
    has_transform = stream[stream.find(b"\xff\x52", 51) + 8]  # in the marker COD, which follows
    return is_bare and not (is_subsampled or has_transform)


def _to_rgb(ycbcr: np.ndarray) -> np.ndarray:
    centred = ycbcr - np.array([0, 128, 128], np.float32)
    return np.rint(centred @ _YCBCR_TO_RGB).clip(0, 255).astype(np.uint8)

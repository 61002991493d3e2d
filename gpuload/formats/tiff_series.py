"""What a TIFF file says about its images: which series is meant, its channels, its pixel size."""

import contextlib
import logging
import math
import re
import threading
import warnings
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

from gpuload.formats import pixel_sizes
from gpuload.formats.space import UNKNOWN, Space, level_factor
from gpuload.storage.files import as_damage, damaged

# The tags without which pixels cannot be decoded or arranged.
_NEEDED_TAGS = {*range(254, 267), 270, 273, 277, 278, 279, 284, 317, *range(322, 348), 530, 32997}
_UNKNOWN_TYPE = re.compile(r"TiffTag (\d+) @\d+> invalid data type")
_SIDE_PICTURES = ("thumbnail", "label", "macro", "overview", "map", "preview")
_PALETTE = 3  # a value of the tag PhotometricInterpretation
_OVERLAP = re.compile(r"Overlap[XY]=[\"']-?[0.]*[1-9]")
WITHOUT_DESCRIPTION = {"is_shaped": False, "is_imagej": False, "is_ome": False}


@contextlib.contextmanager
def logged_faults(name: str) -> Iterator[list[str]]:
    """tifffile only logs damage, and carries on with less data. This collects what it logs."""
    messages: list[str] = []
    thread = threading.get_ident()

    def intercept(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        is_fault = record.levelno >= logging.ERROR or "corrupted file" in message
        if not (is_fault and record.thread == thread):
            return True
        tag = _UNKNOWN_TYPE.search(message)  # TIFF 6.0 tells readers to skip such a tag
        if not tag or int(tag[1]) in _NEEDED_TAGS:
            messages.append(message)
        return False

    logger = logging.getLogger("tifffile")
    logger.addFilter(intercept)
    try:
        with as_damage(name, Exception):  # tifffile raises many types for a bad file
            yield messages
    finally:
        logger.removeFilter(intercept)


def accept_stale_description(file: Any, name: str, fault: str) -> None:
    """Programs copy a description that no longer fits. But a cut file looks much the same."""
    page = file.pages.first
    end = page.dataoffsets[-1] + page.databytecounts[-1]
    if len(file.pages) == 1 and page.offset < end < file.filehandle.size - 16:
        raise damaged(name, fault)  # a part of a further plane follows the only page
    warnings.warn(
        f"the description of {name} is invalid or does not fit its pages, so it is ignored. The "
        "pages are read as they are, with no channel names or pixel size",
        stacklevel=1,
    )


def ome_root(file: Any) -> ElementTree.Element | None:
    """None too for XML that is ill-formed, which tifffile then logs."""
    with contextlib.suppress(ElementTree.ParseError):
        return ElementTree.fromstring(file.ome_metadata) if file.is_ome else None
    return None


def named_files(root: ElementTree.Element | None) -> set[str]:
    elements = () if root is None else root.iter()
    return {name for each in elements if (name := each.get("FileName") or each.get("MetadataFile"))}


def main_series(file: Any) -> list[int]:
    """The numbers of the series that this file is about. The first is read unless one is chosen."""
    numbered = list(enumerate(file.series))
    if len(numbered) == 1:
        return [0]
    # Each file of an acquisition describes all positions, but holds only its own.
    own = [(n, each) for n, each in numbered if any(p and p.parent is file for p in each)]
    numbered = own or numbered
    if file.is_scn:  # Leica puts an overview first
        numbered.sort(key=lambda pair: -math.prod(pair[1].shape))
        numbered = [(n, each) for n, each in numbered if n or each is numbered[0][1]]
    return [n for n, each in numbered if n == numbered[0][0] or not _is_side_picture(each)]


def _is_side_picture(series: Any) -> bool:
    return series.name.lower().startswith(_SIDE_PICTURES) or series.keyframe.is_reduced


def _pixels(root: ElementTree.Element | None, series: int) -> ElementTree.Element | None:
    found = [] if root is None else root.findall("{*}Image/{*}Pixels")[series:]
    return found[0] if found else None


def channel_names(file: Any, root: ElementTree.Element | None, series: int) -> list[str]:
    if file.is_qpi:
        names = [_marker(page.description) for page in file.series[series]]
    else:
        pixels = _pixels(root, series)
        names = [] if pixels is None else [c.get("Name", "") for c in pixels.findall("{*}Channel")]
    return names if all(names) else []


def _marker(description: str) -> str:
    """Of a QPTIFF's page. Without a marker, it has the name of its dye."""
    with contextlib.suppress(ElementTree.ParseError):
        root = ElementTree.fromstring(description)
        names = [
            root.findtext(path, "").strip() for path in ("Biomarker/Name", "Biomarker", "Name")
        ]
        return next(filter(None, names), "")
    return ""


def has_palette(file: Any, series: Any) -> bool:
    """Microscopy programs store intensities, and their palette only says how to display those."""
    page = series.keyframe
    is_microscopy = file.is_imagej or file.is_ome or file.is_lsm or file.is_stk or file.is_nih
    is_indexed = page.photometric == _PALETTE and page.colormap is not None
    return is_indexed and not (is_microscopy or series.is_truncated or set(series.axes) & {*"CS"})


def rearrangement(file: Any, page: Any) -> str:
    """Why a viewer would not show the pixels where they are stored. Empty if it would."""
    if (orientation := page.tags.valueof("Orientation")) in range(2, 9):
        return (
            f"has the orientation {int(orientation)}, so some programs flip or turn it and others "
            "do not: save it upright"
        )
    if file.is_bif and page.is_tiled and _OVERLAP.search(pixel_sizes.xmp_of(file)):
        return "has tiles that overlap: stitch it first, as `vips openslideload` does"
    return ""


def space_of(file: Any, root: ElementTree.Element | None, number: int, level: int) -> Space:
    """In micrometres. A size that is absent, not positive or not a length is left out."""
    series = file.series[number]
    pixels = _pixels(root, number)
    finest = dict(zip(series.axes.lower(), series.shape, strict=True))
    chosen = dict(zip(series.axes.lower(), series.levels[level].shape, strict=False))
    sizes = {
        a: size for a, size in pixel_sizes.of_tiff(file, number, pixels).items() if a in chosen
    }
    if not sizes:
        return UNKNOWN
    scale = {axis: size * level_factor(finest[axis], chosen[axis]) for axis, size in sizes.items()}
    stage = {} if pixels is None else pixel_sizes.in_micrometres(_ome_position(pixels))
    position = {a: stage.get(a, 0) + (scale[a] - sizes[a]) / 2 for a in scale}
    return pixel_sizes.space_with(scale)._replace(position=position)


def _ome_position(pixels: ElementTree.Element) -> pixel_sizes.Stated:
    planes = [each for each in pixels.findall("{*}Plane") if each.get("TheZ", "0") == "0"]
    names = {axis: f"Position{axis.upper()}" for axis in "zyx" if planes}
    return {a: (planes[0].get(name), planes[0].get(f"{name}Unit")) for a, name in names.items()}

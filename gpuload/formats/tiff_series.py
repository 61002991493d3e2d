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

from gpuload.formats.space import UNKNOWN, Space, level_factor, micrometres_in
from gpuload.storage.files import as_damage, damaged

# The tags without which pixels cannot be decoded or arranged.
_NEEDED_TAGS = {*range(254, 267), 270, 273, 277, 278, 279, 284, 317, *range(322, 348), 530, 32997}
_UNKNOWN_TYPE = re.compile(r"TiffTag (\d+) @\d+> invalid data type")
_SIDE_PICTURES = ("thumbnail", "label", "macro", "overview", "map", "preview")
_CENTIMETRE = 3  # a value of the tag ResolutionUnit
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


def channel_names(root: ElementTree.Element | None, series: int) -> list[str]:
    pixels = _pixels(root, series)
    names = [] if pixels is None else [c.get("Name", "") for c in pixels.findall("{*}Channel")]
    return names if all(names) else []


def space_of(file: Any, root: ElementTree.Element | None, number: int, level: int) -> Space:
    """In micrometres. A size that is absent, not positive or not a length is left out."""
    series = file.series[number]
    pixels = _pixels(root, number)
    stated = _stated_sizes(file, series.keyframe) if pixels is None else _ome_sizes(pixels)
    finest = dict(zip(series.axes.lower(), series.shape, strict=True))
    chosen = dict(zip(series.axes.lower(), series.levels[level].shape, strict=False))
    sizes = {a: size for a, size in _lengths(stated).items() if size > 0 and a in chosen}
    if not sizes:
        return UNKNOWN
    scale = {axis: size * level_factor(finest[axis], chosen[axis]) for axis, size in sizes.items()}
    stage = {} if pixels is None else _lengths(_ome_position(pixels))
    position = {a: stage.get(a, 0) + (scale[a] - sizes[a]) / 2 for a in scale}
    return Space(scale, None, dict.fromkeys(scale, "micrometer"), position=position)


def _lengths(stated: dict[str, tuple[Any, Any]]) -> dict[str, float]:
    """Pairs of a number and a unit, in micrometres."""
    result: dict[str, float] = {}
    for axis, (number, unit) in stated.items():
        with contextlib.suppress(TypeError, ValueError):
            length = float(str(number).replace(",", ".")) * (micrometres_in(unit) or math.nan)
            result |= {axis: length} if math.isfinite(length) else {}
    return result


def _ome_sizes(pixels: ElementTree.Element) -> dict[str, tuple[Any, Any]]:
    names = {axis: f"PhysicalSize{axis.upper()}" for axis in "zyx"}
    return {a: (pixels.get(name), pixels.get(f"{name}Unit", "um")) for a, name in names.items()}


def _ome_position(pixels: ElementTree.Element) -> dict[str, tuple[Any, Any]]:
    planes = [each for each in pixels.findall("{*}Plane") if each.get("TheZ", "0") == "0"]
    names = {axis: f"Position{axis.upper()}" for axis in "zyx" if planes}
    return {a: (planes[0].get(name), planes[0].get(f"{name}Unit")) for a, name in names.items()}


def _stated_sizes(file: Any, page: Any) -> dict[str, tuple[Any, Any]]:
    """From SVS, ImageJ or the resolution tags. Dots per inch are for printing, so do not count."""
    if page.is_svs and (found := re.search(r"\bMPP\s*=\s*([\d.,]+)", page.description)):
        return dict.fromkeys("yx", (found[1], "um"))
    notes = (file.imagej_metadata if file.is_imagej else None) or {}
    unit = notes.get("unit") or ("cm" if page.resolutionunit == _CENTIMETRE else None)
    sizes = {"z": notes.get("spacing", 1 if "unit" in notes else None)}  # ImageJ leaves out a 1
    for axis, tag in (("y", "YResolution"), ("x", "XResolution")):
        ratio = page.tags.valueof(tag)
        sizes[axis] = ratio[1] / ratio[0] if isinstance(ratio, tuple) and ratio[0] else None
    units = {axis: str(notes.get(f"{axis}unit", unit)).replace("\\u00B5", "u") for axis in sizes}
    return {axis: (size, units[axis]) for axis, size in sizes.items()}

"""Where TIFF's dialects, PNG and the attributes of arrays keep the size of a pixel."""

import contextlib
import html
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any
from xml.etree import ElementTree

from gpuload.formats.space import UNKNOWN, Space, micrometres_in

Stated = Mapping[str, tuple[Any, Any]]  # by axis: a number and a unit, as a file spells them

_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}  # by TIFF's tag ResolutionUnit
_INCH, _CENTIMETRE = 25_400, 10_000  # in micrometres
_FINEST_PRINT = _INCH / 610  # 600 dpi, however it was rounded
# What programs write where they know no size. 25.4 dpi is one pixel per millimetre.
_PLACEHOLDERS = [_INCH / dpi for dpi in (1, 25.4, 72, 96, 100, 144, 150, 200, 300, 600)]
_PLACEHOLDERS += [_CENTIMETRE / count for count in (1, 72, 96, 300)]


def in_micrometres(stated: Stated) -> dict[str, float]:
    """Whatever is no finite length is left out."""
    result: dict[str, float] = {}
    for axis, (number, unit) in stated.items():
        with contextlib.suppress(TypeError, ValueError):
            length = float(str(number).replace(",", ".")) * (_length_of(unit) or math.nan)
            result |= {axis: length} if math.isfinite(length) else {}
    return result


def _length_of(unit: Any) -> float | None:
    """A µ may be escaped as in Java or XML, or be UTF-8 that was read as Latin-1."""
    text = re.sub(r"\\u([0-9a-fA-F]{4})", lambda found: chr(int(found[1], 16)), str(unit))
    return micrometres_in(html.unescape(text).removeprefix("Â"))


def _sizes(stated: Stated) -> dict[str, float]:
    return {axis: size for axis, size in in_micrometres(stated).items() if size > 0}


def space_with(sizes: Mapping[str, float]) -> Space:
    return Space(sizes, None, dict.fromkeys(sizes, "micrometer")) if sizes else UNKNOWN


def of_png(per_metre: Mapping[str, int]) -> Space:
    sizes = {axis: 1e6 / count for axis, count in per_metre.items() if count}
    return space_with(sizes) if max(sizes.values(), default=0) < _FINEST_PRINT else UNKNOWN


def of_attributes(attrs: Mapping[str, Any], axes: Sequence[str]) -> Space:
    """Fiji's `element_size_um`, or a size with its `units`. Both are in the array's axis order."""
    sizes, units = attrs.get("voxel_size", attrs.get("resolution")), attrs.get("units")
    if "element_size_um" in attrs:
        sizes, units = attrs["element_size_um"], "um"
    if not isinstance(sizes, list):
        return UNKNOWN
    units = units if isinstance(units, list) else [units] * len(sizes)
    named = axes if len(sizes) == len(axes) > 3 else [a for a in axes if a not in ("t", "c")]
    from_last = zip(named[::-1], sizes[::-1], units[::-1], strict=False)
    return space_with(_sizes({a: (size, unit) for a, size, unit in from_last if a != "c"}))


def of_tiff(file: Any, number: int, pixels: ElementTree.Element | None) -> dict[str, float]:
    """Of a series' finest level, in micrometres. `pixels` is its element in the OME-XML."""
    page = file.series[number].keyframe
    sizes = {} if pixels is None else _sizes(_ome(pixels))
    # Metadata that lacks a part, or is ill-formed, states no size.
    with contextlib.suppress(LookupError, TypeError, ValueError, ElementTree.ParseError):
        sizes = sizes or _sizes(_by_vendor(file, page, number))
    return sizes or _by_resolution(file, page)


def _ome(pixels: ElementTree.Element) -> Stated:
    names = {axis: f"PhysicalSize{axis.upper()}" for axis in "zyx"}
    return {a: (pixels.get(name), pixels.get(f"{name}Unit", "um")) for a, name in names.items()}


def _by_vendor(file: Any, page: Any, number: int) -> Stated:
    """Hamamatsu's NDPI and Akoya's QPTIFF use the resolution tags."""
    if page.is_svs:
        return dict.fromkeys(
            "yx", (re.findall(r"\bMPP\s*=\s*([\d.,]+)", page.description)[0], "um")
        )
    if file.is_scn:
        image = ElementTree.fromstring(file.scn_metadata).findall(".//{*}image")[number]
        view = image.findall("{*}view")[0].attrib
        lengths = {"y": page.imagelength, "x": page.imagewidth}
        return {a: (float(view[f"size{a.upper()}"]) / n, "nm") for a, n in lengths.items()}
    if number > 0 and (file.is_philips or file.is_bif or file.is_lsm):  # a label or a thumbnail
        return {}
    if file.is_philips:
        return _philips(ElementTree.fromstring(file.philips_metadata))
    if file.is_bif:
        return dict.fromkeys("yx", (re.findall(r"ScanRes=[\"']([\d.,]+)", xmp_of(file))[0], "um"))
    if file.is_lsm:
        return {axis: (file.lsm_metadata[f"VoxelSize{axis.upper()}"], "m") for axis in "zyx"}
    if file.is_stk and (notes := file.stk_metadata)["SpatialCalibration"]:
        return {a: (notes[f"{a.upper()}Calibration"], notes["CalibrationUnits"]) for a in "yx"}
    if file.is_metaseries:
        notes = file.metaseries_metadata["PlaneInfo"]
        unit = notes["spatial-calibration-state"] and notes["spatial-calibration-units"]
        return {axis: (notes[f"spatial-calibration-{axis}"], unit) for axis in "yx"}
    if file.is_micromanager and not file.is_imagej:
        return dict.fromkeys("yx", (page.tags["MicroManagerMetadata"].value["PixelSizeUm"], "um"))
    return {}


def xmp_of(file: Any) -> str:
    """Ventana spreads it over the label and the finest level."""
    return "".join(str(series.keyframe.tags.valueof("XMP", "")) for series in file.series)


def _philips(root: ElementTree.Element) -> Stated:
    scan = ".//DataObject[Attribute='WSI']/Attribute[@Name='DICOM_PIXEL_SPACING']"
    numbers = root.findtext(scan, "").replace('"', " ").split()
    return {axis: (number, "mm") for axis, number in zip("yx", numbers, strict=False)}


def _by_resolution(file: Any, page: Any) -> dict[str, float]:
    """From the resolution tags, whose unit ImageJ keeps in its description."""
    notes = (file.imagej_metadata if file.is_imagej else None) or {}
    unit = notes.get("unit") or _RESOLUTION_UNITS.get(page.resolutionunit)
    numbers = {"z": notes.get("spacing", 1 if "unit" in notes else None)}  # ImageJ leaves out a 1
    for axis, tag in (("y", "YResolution"), ("x", "XResolution")):
        ratio = page.tags.valueof(tag)
        numbers[axis] = ratio[1] / ratio[0] if isinstance(ratio, tuple) and ratio[0] else None
    sizes = _sizes({axis: (n, notes.get(f"{axis}unit", unit)) for axis, n in numbers.items()})
    return {} if _is_placeholder(sizes.get("x", 0), _length_of(unit)) else sizes


def _is_placeholder(size: float, unit: float | None) -> bool:
    if unit == _INCH:
        return size > _FINEST_PRINT
    return unit == _CENTIMETRE and any(math.isclose(size, n, rel_tol=0.015) for n in _PLACEHOLDERS)

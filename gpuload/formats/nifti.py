"""NIfTI volumes. nibabel parses the header. The values are scaled, and turned to RAS+.

An array equals `nibabel.as_closest_canonical(image).dataobj`: x runs to the right, y to the front,
and z upward.
"""

import functools
import gzip
import io
import math
import zlib
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from gpuload.common.optional import require
from gpuload.errors import ReadError
from gpuload.formats.array import check_dtype
from gpuload.formats.single_file import Contents, SingleFileArray, compact
from gpuload.formats.space import Space
from gpuload.storage.files import Extent, as_damage, damaged
from gpuload.storage.location import Location

_HEADER_BYTES = {348: "Nifti1Header", 540: "Nifti2Header"}
_GZIP = b"\x1f\x8b"
_TIME_UNITS = ("sec", "msec", "usec")


class _Encoding(NamedTuple):
    """How stored bytes become values. The file is in Fortran order."""

    stored: np.dtype
    dtype: np.dtype
    scaling: tuple[float, float] | None  # slope and intercept
    flipped: tuple[int, ...]  # stored axes
    order: tuple[int, ...]  # the stored axis of x, y, z and any others

    @property
    def colours(self) -> tuple[int, ...]:
        """The length of the further axis that RGB24 and RGBA32 have."""
        return (len(self.stored.names),) if self.stored.names else ()

    def turned(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*[shape[axis] for axis in self.order], *self.colours)

    def decode(self, data: Any, shape: tuple[int, ...], offset: int = 0) -> np.ndarray:
        values = np.frombuffer(data, self.stored, math.prod(shape), offset)
        values = np.flip(values.reshape(shape, order="F"), self.flipped).transpose(self.order)
        if self.colours:
            return structured_to_unstructured(values)
        if self.scaling is None:
            return values
        result = np.multiply(values, self.scaling[0], dtype=self.dtype)
        result += self.scaling[1]
        return result


def open_nifti(location: Location, key: str = "") -> SingleFileArray:
    if key:
        raise ValueError(f"{location.name} holds one volume, so it has no key {key!r}")
    return SingleFileArray(location, parse_nifti)


def parse_nifti(extent: Extent, key: None) -> Contents:
    nibabel = require("nibabel", f"read the NIfTI file {extent.name}")
    zipped = extent.peek(2) == _GZIP
    with as_damage(extent.name, Exception):  # nibabel and gzip raise many types
        header = _header(nibabel, extent, zipped)
        shape = _shape(header, extent.name)
        turns, space = _orientation(nibabel, header)
        slope, intercept = header.get_slope_inter()
        offset = max(header.get_data_offset(), header.single_vox_offset)
    stored = header.get_data_dtype()
    in_colour = bool(stored.names) and len(shape) < 5
    check_dtype(extent.name, dtype := np.dtype(np.uint8) if in_colour else stored)
    is_scaled = not (in_colour or slope is None or (slope, intercept) == (1, 0))
    scaling = (slope, intercept or 0) if is_scaled else None
    dtype = np.result_type(dtype, np.float32) if is_scaled else dtype
    flipped = tuple(np.flatnonzero(turns[:, 1] < 0).tolist())
    order = (*turns[:, 0].argsort().tolist(), *range(3, len(shape)))
    encoding = _Encoding(stored, dtype, scaling, flipped, order)
    if zipped:
        contents = _whole(extent, shape, encoding, offset)
    else:
        contents = Contents.uncompressed(extent, shape, stored, offset, fortran=True)
        if scaling or in_colour or flipped or order != tuple(sorted(order)):
            contents = _by_slice(shape, encoding, offset)
    contents.axes, contents.space = _axes(header, len(shape), in_colour), space
    contents.attrs = {"stored_orientation": "".join(nibabel.orientations.ornt2axcodes(turns))}
    if is_scaled and stored.kind in "iu":
        contents.attrs["quantization_step"] = abs(slope)
    return contents


def _header(nibabel: Any, extent: Extent, zipped: bool) -> Any:
    start = extent.peek(16 << 10)
    start = zlib.decompressobj(31).decompress(start, max(_HEADER_BYTES)) if zipped else start
    for order in ("little", "big"):
        if (nbytes := int.from_bytes(start[:4], order)) in _HEADER_BYTES:
            return getattr(nibabel, _HEADER_BYTES[nbytes]).from_fileobj(
                io.BytesIO(start[:nbytes] + bytes(4))  # without its extensions
            )
    raise damaged(extent.name, "it does not start with a NIfTI header")


def _shape(header: Any, name: str) -> tuple[int, ...]:
    """At least three axes, and no further one of length 1 at the end."""
    shape = [*map(int, header.get_data_shape()), 1, 1]
    while len(shape) > 3 and shape[-1] == 1:
        shape.pop()
    if len(shape) > 5:
        raise ReadError(f"{name} has the shape {tuple(shape)}, but at most five axes are read")
    return tuple(shape)


def _axes(header: Any, ndim: int, in_colour: bool) -> tuple[str, ...]:
    """A unit of time leaves a fourth axis open, since ITK writes one for modalities too."""
    if in_colour or ndim == 5:
        return (*"xyzt"[:ndim], "c")
    return tuple("xyz?" if header.get_xyzt_units()[1] in _TIME_UNITS else "xyzc")[:ndim]


def _orientation(nibabel: Any, header: Any) -> tuple[np.ndarray, Space]:
    """For each stored axis, the axis that it becomes and its direction; and where voxels lie."""
    unit = header.get_xyzt_units()[0]
    units = dict.fromkeys("xyz", "mm" if unit == "unknown" else unit)
    if not (header["sform_code"] or header["qform_code"]):  # the file has no orientation
        sizes = zip("xyz", header["pixdim"][1:4].tolist(), strict=True)
        return np.array([[0, 1], [1, 1], [2, 1]]), Space(_rounded(dict(sizes)), None, units)
    affine = header.get_best_affine()
    turns = nibabel.io_orientation(affine)
    affine = affine @ nibabel.orientations.inv_ornt_aff(turns, (*header.get_data_shape(), 1, 1)[:3])
    sizes = np.linalg.norm(affine[:3, :3], axis=0)
    directions = affine[:3, :3] / sizes
    start = np.linalg.solve(directions, affine[:3, 3])
    scale, translation = (dict(zip("xyz", each.tolist(), strict=True)) for each in (sizes, start))
    vectors = dict(zip("xyz", map(tuple, directions.T.tolist()), strict=True))
    stored = {"xyz"[int(to)]: ("xyz"[at], bool(way < 0)) for at, (to, way) in enumerate(turns)}
    space = Space(_rounded(scale), _rounded(translation), units, directions=vectors, stored=stored)
    return turns, space


def _rounded(values: dict[str, float]) -> dict[str, float]:
    """The header holds float32, in which 0.7 is 0.699999988."""
    return {axis: float(f"{value:.7g}") for axis, value in values.items()}


def _whole(extent: Extent, shape: tuple[int, ...], encoding: _Encoding, offset: int) -> Contents:
    turned = encoding.turned(shape)
    contents = Contents(turned, encoding.dtype, turned, None, compact(0), compact(extent.nbytes))
    contents.decode = functools.partial(_inflate, encoding, shape, offset)
    contents.one_stream = True
    return contents


def _inflate(
    encoding: _Encoding, shape: tuple[int, ...], offset: int, extent: Extent, index: Any
) -> np.ndarray:
    nbytes = offset + math.prod(shape) * encoding.stored.itemsize
    stream = gzip.GzipFile(fileobj=io.BytesIO(extent.read().data))
    with as_damage(extent.name, OSError, EOFError, zlib.error, ValueError):
        return encoding.decode(stream.read(nbytes + 1), shape, offset)  # the 1 reaches the checksum


def _by_slice(shape: tuple[int, ...], encoding: _Encoding, offset: int) -> Contents:
    """Each stored plane is a chunk."""
    plane = (*shape[:2], *[1] * (len(shape) - 2))
    nbytes = math.prod(plane) * encoding.stored.itemsize
    numbers = np.arange(math.prod(shape[2:])).reshape(1, 1, *shape[2:], order="F")
    offsets = compact(
        offset + nbytes * np.flip(numbers, encoding.flipped).transpose(encoding.order)
    )
    turned, chunks = encoding.turned(shape), encoding.turned(plane)
    contents = Contents(
        turned, encoding.dtype, chunks, None, offsets, np.full(len(offsets), nbytes)
    )
    contents.decode = functools.partial(_read_plane, encoding, plane)
    return contents


def _read_plane(
    encoding: _Encoding, plane: tuple[int, ...], extent: Extent, index: Any
) -> np.ndarray:
    return encoding.decode(extent.read(), plane)

"""HDF5 datasets. h5py finds the chunks, and decodes only those with filters that are unknown here.

h5py runs one call at a time, so whatever is decoded without it can use every core. Its list of
chunks is wrong for some files, so the list is checked on opening, and h5py reads those files.
"""

import contextlib
import dataclasses
import functools
import io
import json
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuload.common.optional import require
from gpuload.errors import ReadError
from gpuload.formats.array import check_dtype, chunk_counts
from gpuload.formats.cf import NetcdfText
from gpuload.formats.codecs.layout import MAX_FILTERED_BYTES, Codec, Layout, axis_order
from gpuload.formats.single_file import Contents, SingleFileArray, compact
from gpuload.storage.files import Extent, File, as_damage
from gpuload.storage.location import NAMES_SHOWN, Location

_DEFLATE, _SHUFFLE, _BLOSC, _ZSTD = 1, 2, 32001, 32015  # HDF5's filter IDs
_CODECS = {(): Codec.RAW, (_DEFLATE,): Codec.ZLIB, (_ZSTD,): Codec.ZSTD}
_SHUFFLED = ((_SHUFFLE, _DEFLATE), (_SHUFFLE, _ZSTD))
_BLOSC_CODECS = {1: Codec.LZ4, 2: Codec.LZ4, 4: Codec.ZLIB, 5: Codec.ZSTD}
_FAULTS = (OSError, RuntimeError, KeyError, OverflowError)
_MAX_SOFT_LINKS = 16
_AXIS_ATTRIBUTES = ("axes", "axis_order", "axisorder", "dimension_names", "dimension_order", "dims")
# Formats that share a suffix with HDF5, by their first bytes.
_NAMESAKES = {
    b"CDF": "netCDF-3: convert it with `nccopy -k nc4`, or pass what xarray.open_dataset gives",
    b"\x0e\x03\x13\x01": "HDF4: convert it with `h4toh5`",
    b"MATLAB 5": "an older MAT-file: save it with -v7.3, or pass an array from scipy.io.loadmat",
}


def open_hdf5(location: Location, key: str) -> SingleFileArray:
    return SingleFileArray(location, parse_hdf5, key)


def is_stored_dataset(value: Any) -> bool:
    """Whether `value` is an open h5py dataset that can be read from its file, without h5py."""
    if "h5py" not in sys.modules or not isinstance(value, sys.modules["h5py"].Dataset):
        return False
    file = value.file
    # A file that is open for writing may not have all of its data on disk yet.
    on_disk = file.mode == "r" and file.driver in ("sec2", "windows") and not file.swmr_mode
    return bool(on_disk and value.name and not (value.is_virtual or value.external))


def dataset_names(location: Location) -> list[str]:
    with _opened(location.find_again().file) as root:
        return _names(root)


@contextlib.contextmanager
def _opened(file: File, view: io.BufferedReader | None = None) -> Iterator[Any]:
    """Through a Python file object, HDF5 takes no lock and can reach no other file."""
    h5py = require("h5py", f"read the HDF5 file {file.name}")
    view = view or file.view()
    start = view.read(8)
    for magic, format in _NAMESAKES.items():
        if start.startswith(magic):
            raise ReadError(f"{file.name} is not HDF5, but {format}")
    with as_damage(file.name, ValueError, *_FAULTS):
        root = h5py.File(view)
    with as_damage(file.name, *_FAULTS, unless=FileNotFoundError), root:
        yield root


def _names(group: Any) -> list[str]:
    names: list[str] = []
    group.visititems(lambda name, item: names.append(name) if hasattr(item, "dtype") else None)
    return names


def _dataset(root: Any, key: str, name: str) -> Any:
    """Follow `key` one link at a time, so that no external link is followed."""
    import h5py

    node = root
    parts = [part for part in key.split("/") if part]
    soft_links = 0
    while parts:
        part = parts.pop(0)
        link = node.get(part, getlink=True) if isinstance(node, h5py.Group) else None
        if isinstance(link, h5py.ExternalLink):
            raise _stored_elsewhere(f"{name}/{key}", link.filename)
        if isinstance(link, h5py.SoftLink):
            soft_links += 1
            node = root if link.path.startswith("/") else node
            parts[:0] = [step for step in link.path.split("/") if step not in ("", ".")]
        elif link is not None:
            node = node[part]
        if link is None or soft_links > _MAX_SOFT_LINKS:
            known = _names(root)[:NAMES_SHOWN]
            raise FileNotFoundError(f"{name} has no {key!r}; its datasets include {known}")
    if isinstance(node, h5py.Dataset):
        return node
    names = _names(node) if isinstance(node, h5py.Group) else []
    if len(names) == 1 and not key:
        return node[names[0]]
    raise ValueError(
        f"{f'{name}/{key}'.rstrip('/')} is an HDF5 group, not an array: pass key= with one of "
        f"its datasets ({', '.join(map(repr, names[:NAMES_SHOWN])) or 'none found'})"
    )


def _stored_elsewhere(name: str, other: Any) -> ReadError:
    return ReadError(
        f"{name} keeps its data outside its file, in {other!r}, and such names are not followed: "
        "open that file itself, or open the dataset with h5py and pass it"
    )


def parse_hdf5(extent: Extent, key: str | None) -> Contents:
    view = extent.file.view()
    with _opened(extent.file, view) as root:
        dataset = _dataset(root, key or "", extent.name)
        name = extent.name + dataset.name
        if dataset.is_virtual or dataset.external:
            sources = dataset.external or [(s.file_name,) for s in dataset.virtual_sources()]
            raise _stored_elsewhere(name, sources[0][0] if sources else "")
        check_dtype(name, dataset.dtype)
        if dataset.shape is None:
            raise ValueError(f"{name} has an empty dataspace: it holds no array")
        contents = _chunked(dataset, name, view) if dataset.chunks else _contiguous(dataset)
        if contents.layout is None and contents.decode is None:
            contents.decode = functools.partial(_decode_with_h5py, dataset.name, contents.chunks)
        with contextlib.suppress(RuntimeError):  # raised where none is defined
            contents.fill_value = dataset.fillvalue
        contents.attrs = _attributes(dataset)
        axes = tuple(map(_axis_name, dataset.dims))
        contents.axes = axes if axes and all(axes) else _axes_in(contents.attrs, dataset.ndim)
        return contents


def read_text(location: Location, key: str) -> np.ndarray:
    """A whole dataset that holds no numbers, such as the names along an axis."""
    with _opened(location.find_again().file) as root:
        return np.asarray(_dataset(root, key, location.name)[()])


def _attributes(dataset: Any) -> dict[str, Any]:
    """Those that hold numbers or text."""
    result = {}
    stored = dataset.attrs
    for name in stored:
        try:
            value = stored[name]
        except ReadError:
            raise
        except (OSError, TypeError):  # a type that h5py cannot read
            continue
        values = np.asarray(value)
        if isinstance(value, str) or values.dtype.kind in "biuf":
            result[name] = values.tolist()
        elif all(isinstance(each, bytes | str) for each in values.flat):
            texts = [v.decode(errors="replace") if isinstance(v, bytes) else v for v in values.flat]
            result[name] = NetcdfText(texts[0]) if len(texts) == 1 else texts
    return result


def _axes_in(attrs: dict[str, Any], ndim: int) -> tuple[str, ...] | None:
    """The axis names that attributes give."""
    if "axistags" in attrs:  # from ilastik or VIGRA
        try:
            axes = tuple(str(axis["key"]) for axis in json.loads(attrs["axistags"])["axes"])
        except (ValueError, TypeError, KeyError):
            axes = ()
        return axes if len(axes) == ndim else ("?",) * ndim  # `gl.images` then asks for axes=
    names = attrs.get("_ARRAY_DIMENSIONS")
    if isinstance(names, list) and len(names) == ndim:
        return tuple(map(str, names))
    # These have no standard, so they count only if they spell an image's axes, as "zyx" does.
    for attribute in _AXIS_ATTRIBUTES:
        letters = [each for each in str(attrs.get(attribute, "")).lower() if each.isalnum()]
        if letters and len(letters) == ndim and set(letters) <= set("tczyx"):
            return tuple(letters)
    return None


def _axis_name(dimension: Any) -> str:
    """Its label or, as in netCDF files, the name of its scale."""
    with contextlib.suppress(RuntimeError, OSError):
        return dimension.label or (dimension[0].name.rpartition("/")[2] if len(dimension) else "")
    return ""


def _has_numpy_bytes(dataset: Any) -> bool:
    """Whether values are stored as NumPy's are, with no padding bits or unusual floats."""
    return dataset.id.get_type() == sys.modules["h5py"].h5t.py_create(dataset.dtype, logical=True)


def _contiguous(dataset: Any) -> Contents:
    dtype = np.dtype(dataset.dtype.str)  # without h5py's metadata
    offset, nbytes = dataset.id.get_offset(), dataset.id.get_storage_size()
    direct = offset is not None and _has_numpy_bytes(dataset)  # a compact dataset has no offset
    layout = Layout(dtype, axis_order(dataset.ndim), Codec.RAW) if direct or not nbytes else None
    offsets = np.array([offset if direct and nbytes else 0])
    return Contents(dataset.shape, dtype, None, layout, offsets, np.array([nbytes]))


def _is_read_from(dataset: Any, view: Any, chunk: Any) -> bool:
    """Whether h5py, asked for a listed chunk, reads the bytes that the list gives for it.

    That read is noted and left out, so a huge or remote chunk costs nothing.
    """
    agreed = False
    read = view.readinto

    def watch(buffer: Any) -> int:
        nonlocal agreed
        agreed = (view.tell(), len(buffer)) == (chunk.byte_offset, chunk.size)
        return len(buffer) if agreed else read(buffer)

    view.readinto = watch
    try:
        dataset.id.read_direct_chunk(chunk.chunk_offset)
    except ReadError:
        raise
    except (*_FAULTS, ValueError, MemoryError):  # there is no such chunk
        return False
    finally:
        del view.readinto
    return agreed


def _chunked(dataset: Any, name: str, view: io.BufferedReader) -> Contents:
    shape, chunks = dataset.shape, dataset.chunks
    dtype = np.dtype(dataset.dtype.str)
    stored: list[Any] = []
    dataset.id.chunk_iter(stored.append)
    properties = dataset.id.get_create_plist()
    filters = [properties.get_filter(i) for i in range(properties.get_nfilters())]
    ids = tuple(each[0] for each in filters)

    # HDF5 misplaces chunks if a later axis is unlimited, and 1.14.2 forgets the user block.
    # A wrong order of axes leaves the first chunk in its place, and moves the last the farthest.
    probes = {1, len(stored) // 2, len(stored) - 1} if len(stored) > 1 else range(len(stored))
    if not all(_is_read_from(dataset, view, stored[number]) for number in probes):
        _require_plugins(ids, name)
        return Contents(shape, dtype, chunks, None, compact([]), compact([]), located=False)

    corners = np.array([each.chunk_offset for each in stored], np.int64).reshape(-1, dataset.ndim)
    slots = np.ravel_multi_index(tuple((corners // chunks).T), chunk_counts(shape, chunks), "clip")
    inside = np.flatnonzero((corners < shape).all(axis=1))  # the dataset may have shrunk
    order = inside[slots[inside].argsort()]
    offsets = compact([each.byte_offset for each in stored])[order]
    sizes = compact([each.size for each in stored])[order]
    contents = Contents(shape, dtype, chunks, None, offsets, sizes, slots[order])

    # A chunk may skip a filter, and a file may leave border chunks unfiltered without saying so.
    at_border = (corners[order] + chunks > shape).any(axis=1)
    nbytes = math.prod(chunks) * dtype.itemsize
    unfiltered = ids and (sizes[at_border] == nbytes).any()
    if _has_numpy_bytes(dataset) and not (unfiltered or any(each.filter_mask for each in stored)):
        if ids in _CODECS:
            contents.layout = Layout(dtype, axis_order(len(shape)), _CODECS[ids])
        elif ids == (_BLOSC,):
            values = filters[0][2]  # the seventh, if present, names the compressor
            codec = _BLOSC_CODECS.get(values[6] if len(values) > 6 else 0, Codec.OTHER)
            contents.layout = Layout(dtype, axis_order(len(shape)), codec, blosc=True)
        elif (
            ids in _SHUFFLED and filters[0][2] == (dtype.itemsize,) and nbytes < MAX_FILTERED_BYTES
        ):
            plain = Layout(dtype, axis_order(len(shape)), _CODECS[ids[1:]])
            contents.layout = dataclasses.replace(plain, row_nbytes=nbytes, byte_planes=True)
    if contents.layout is None:
        _require_plugins(ids, name)
    return contents


def _require_plugins(filter_ids: tuple[int, ...], name: str) -> None:
    is_available = sys.modules["h5py"].h5z.filter_avail
    for number in filter_ids:
        if not is_available(number):
            require("hdf5plugin", f"decode the HDF5 filter {number} of {name}")  # registers filters
        if not is_available(number):
            raise ReadError(f"{name} uses the HDF5 filter {number}, for which h5py has no plugin")


def _decode_with_h5py(
    key: str, chunks: tuple[int, ...] | None, extent: Extent, index: tuple[int, ...]
) -> np.ndarray:
    window = [slice(i * n, (i + 1) * n) for i, n in zip(index, chunks or (), strict=False)]
    with _opened(extent.file) as root:
        return np.asarray(root[key][tuple(window)])

"""HDF5 datasets. h5py finds the chunks, and decodes only those with filters that are unknown here.

h5py runs one call at a time, so whatever is decoded without it can use every core.
"""

import contextlib
import functools
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuload.common.optional import require
from gpuload.errors import ReadError
from gpuload.formats.array import check_dtype
from gpuload.formats.codecs.layout import Codec, Layout
from gpuload.formats.single_file import Contents, compact
from gpuload.storage.files import Extent, File, damaged

_DEFLATE, _SHUFFLE, _BLOSC, _ZSTD = 1, 2, 32001, 32015
_STREAMS = {(): Codec.RAW, (_DEFLATE,): Codec.ZLIB, (_ZSTD,): Codec.ZSTD}
_IN_BLOSC = {1: Codec.LZ4, 2: Codec.LZ4, 4: Codec.ZLIB, 5: Codec.ZSTD}
_LINK_HOPS = 16
_NAMES_SHOWN = 8


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Any]:
    """Through a Python file object, HDF5 takes no lock and can reach no other file."""
    h5py = require("h5py", f"read the HDF5 file {file.name}")
    try:
        with h5py.File(file.view(), "r") as root:
            yield root
    except (ReadError, FileNotFoundError):
        raise
    except (OSError, RuntimeError, KeyError, OverflowError) as fault:
        raise damaged(file.name, fault) from fault


def dataset_names(file: File) -> list[str]:
    """The path of every dataset in a file."""
    with _opened(file) as root:
        return _names(root)


def _names(group: Any) -> list[str]:
    names: list[str] = []
    group.visititems(lambda name, item: names.append(name) if hasattr(item, "dtype") else None)
    return names


def _dataset(root: Any, key: str, name: str) -> Any:
    import h5py

    node, parts, hops = root, [part for part in key.split("/") if part], 0
    while parts:
        part = parts.pop(0)
        link = node.get(part, getlink=True) if isinstance(node, h5py.Group) else None
        if isinstance(link, h5py.ExternalLink):
            raise _elsewhere(f"{name}/{key}", link.filename)
        if link is None or (hops := hops + isinstance(link, h5py.SoftLink)) > _LINK_HOPS:
            raise FileNotFoundError(
                f"{name} has no {key!r}; its datasets include {_names(root)[:_NAMES_SHOWN]}"
            )
        if isinstance(link, h5py.SoftLink):
            node = root if link.path.startswith("/") else node
            parts[:0] = [step for step in link.path.split("/") if step not in ("", ".")]
        else:
            node = node[part]
    if isinstance(node, h5py.Dataset):
        return node
    names = _names(node) if isinstance(node, h5py.Group) else []
    if len(names) == 1 and not key:
        return node[names[0]]
    raise ValueError(
        f"{f'{name}/{key}'.rstrip('/')} is an HDF5 group, not an array: pass key= with one of "
        f"its datasets ({', '.join(map(repr, names[:_NAMES_SHOWN])) or 'none found'})"
    )


def _elsewhere(name: str, other: Any) -> ReadError:
    return ReadError(
        f"{name} keeps its data outside its file, in {other!r}, and such names are not followed: "
        "open that file itself, or open the dataset with h5py and pass it"
    )


def parse_hdf5(extent: Extent, key: Any) -> Contents:
    with _opened(extent.file) as root:
        dataset = _dataset(root, key or "", extent.name)
        name = extent.name + dataset.name
        if dataset.is_virtual or dataset.external:
            sources = dataset.external or [(s.file_name,) for s in dataset.virtual_sources()]
            raise _elsewhere(name, sources[0][0] if sources else "")
        check_dtype(name, dataset.dtype)
        if dataset.shape is None:
            raise ValueError(f"{name} has an empty dataspace: it holds no array")
        contents = _chunked(dataset, name) if dataset.chunks else _contiguous(dataset)
        with contextlib.suppress(RuntimeError):  # raised where none is defined
            contents.fill_value = dataset.fillvalue
        for attribute in dataset.attrs:
            with contextlib.suppress(OSError, TypeError):  # a type that h5py cannot read
                value = dataset.attrs[attribute]
                if isinstance(value, str) or np.asarray(value).dtype.kind in "biuf":
                    contents.attrs[attribute] = np.asarray(value).tolist()
        labels = tuple(map(_axis_name, dataset.dims))
        contents.axes = labels if labels and all(labels) else None
        if contents.layout is None and contents.decode is None:
            contents.decode = functools.partial(_through_h5py, dataset.name, contents.chunks)
        return contents


def _axis_name(dimension: Any) -> str:
    """Its label or, as in netCDF files, the name of its scale."""
    with contextlib.suppress(RuntimeError, OSError):
        return dimension.label or (dimension[0].name.rpartition("/")[2] if len(dimension) else "")
    return ""


def _plain_type(dataset: Any) -> bool:
    """Whether the stored bytes are NumPy's, with no padding bits or unusual floats."""
    import h5py

    return dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True)


def _layout(dataset: Any, codec: Codec, *, blosc: bool = False) -> Layout:
    return Layout(np.dtype(dataset.dtype.str), tuple(range(dataset.ndim)), codec, blosc)


def _contiguous(dataset: Any) -> Contents:
    offset, nbytes = dataset.id.get_offset(), dataset.id.get_storage_size()
    direct = offset is not None and _plain_type(dataset)  # a compact dataset has no offset
    layout = _layout(dataset, Codec.RAW) if direct or not nbytes else None
    table = np.array([offset if direct and nbytes else 0]), np.array([nbytes])
    return Contents(dataset.shape, np.dtype(dataset.dtype.str), None, layout, *table)


def _chunked(dataset: Any, name: str) -> Contents:
    found: list[Any] = []
    dataset.id.chunk_iter(found.append)
    grid = [max(-(-n // c), 1) for n, c in zip(dataset.shape, dataset.chunks, strict=True)]
    corners = np.array([each.chunk_offset for each in found], np.int64).reshape(-1, dataset.ndim)
    slots = np.ravel_multi_index(tuple((corners // dataset.chunks).T), grid, mode="clip")
    order = np.flatnonzero((corners < dataset.shape).all(axis=1))
    order = order[slots[order].argsort()]
    offsets = compact([each.byte_offset for each in found])[order]
    sizes = compact([each.size for each in found])[order]
    dtype = np.dtype(dataset.dtype.str)
    contents = Contents(dataset.shape, dtype, dataset.chunks, None, offsets, sizes, slots[order])

    properties = dataset.id.get_create_plist()
    filters = [properties.get_filter(i) for i in range(properties.get_nfilters())]
    numbers = tuple(each[0] for each in filters)
    # A chunk may skip a filter, and a file may leave border chunks unfiltered without saying so.
    border = (corners[order] + dataset.chunks > dataset.shape).any(axis=1)
    unfiltered = numbers and (sizes[border] == np.prod(dataset.chunks) * dtype.itemsize).any()
    if _plain_type(dataset) and not (unfiltered or any(each.filter_mask for each in found)):
        if numbers in _STREAMS:
            contents.layout = _layout(dataset, _STREAMS[numbers])
        elif numbers == (_BLOSC,):
            codec = _IN_BLOSC.get((*filters[0][2][6:7], 0)[0], Codec.OTHER)
            contents.layout = _layout(dataset, codec, blosc=True)
        elif numbers == (_SHUFFLE, _DEFLATE):
            contents.decode = functools.partial(_unshuffled, dtype, dataset.chunks)
    if contents.layout is None:
        import h5py

        for number in numbers:
            if not h5py.h5z.filter_avail(number):
                require("hdf5plugin", f"decode the HDF5 filter {number} of {name}")
            if not h5py.h5z.filter_avail(number):
                raise ReadError(
                    f"{name} uses the HDF5 filter {number}, for which h5py has no plugin"
                )
    return contents


def _unshuffled(
    dtype: np.dtype, chunks: tuple[int, ...], extent: Extent, index: tuple[int, ...]
) -> np.ndarray:
    result = np.empty(chunks, dtype)
    stream = zlib.decompressobj()
    try:
        data = stream.decompress(extent.read().data, result.nbytes + 1)
    except zlib.error as fault:
        raise damaged(extent.name, fault) from None
    if len(data) != result.nbytes or not stream.eof:
        raise damaged(extent.name, f"chunk {index} does not decode to {result.nbytes} bytes")
    target = result.reshape(-1).view(np.uint8).reshape(-1, dtype.itemsize)
    for byte, plane in enumerate(np.frombuffer(data, np.uint8).reshape(dtype.itemsize, -1)):
        target[:, byte] = plane
    return result


def _through_h5py(
    key: str, chunks: tuple[int, ...] | None, extent: Extent, index: tuple[int, ...]
) -> np.ndarray:
    region = [slice(i * n, (i + 1) * n) for i, n in zip(index, chunks or (), strict=False)]
    with _opened(extent.file) as root:
        return np.asarray(root[key][tuple(region)])

"""`gl.open_array`: from what the user points at to a format, and from there to an `Array`."""

import copy
import os
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, get_args

import torch

from gpuload.common.options import check_choice
from gpuload.errors import ReadError
from gpuload.formats import hdf5
from gpuload.formats.array import Array, Missing
from gpuload.formats.memory import DeviceArray, IndexedArray
from gpuload.formats.registry import FOLDER, FORMATS, ZIP, Format, format_of
from gpuload.formats.zarr.nodes import METADATA_FILES, read_node
from gpuload.storage import paths
from gpuload.storage.archive import ZipPath
from gpuload.storage.files import damaged
from gpuload.storage.location import Hint, LocalPath, Location
from gpuload.storage.urls import url_location

_MAGIC_BYTES = 64


class _Sliceable(Protocol):
    """An array of NumPy, torch, zarr, h5py and the like."""

    @property
    def shape(self) -> Any: ...

    def __getitem__(self, index: Any, /) -> Any: ...


class _OnGpu(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...


class _ZarrGroup(Protocol):
    @property
    def store_path(self) -> Any: ...


class _ZarrStore(Protocol):
    @property
    def supports_listing(self) -> bool: ...


_Group = _ZarrGroup | _ZarrStore | Mapping[str, Any]  # the last is h5py's, or an open .npz file
ArrayLike = str | os.PathLike[str] | Location | Array | _Sliceable | _OnGpu | _Group


class Target(NamedTuple):
    """Where an array or a zarr group is stored."""

    format: Format
    location: Location
    key: str = ""  # inside a file. In a folder or an archive, the key is part of the location

    def open(self) -> Array:
        return self.format.open(self.location, self.key)

    def is_group(self) -> bool:
        node = read_node(self.location) if self.format is FOLDER else None
        return node is not None and node.kind == "group"


def open_array(
    where: ArrayLike,
    key: str | int | None = None,
    *,
    missing: Missing | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Array:
    """Open an array read-only. Only its metadata is read.

    Args:
        where: The path or URL of a zarr store (also zipped), or of a `.npy`, `.npz`, HDF5 or TIFF
            file. Or an open `zarr.Array`, a tensor, or any array with a shape, dtype and slicing.
        key: The array's path inside a group, zip, `.npz` or HDF5 file; it may also be joined to
            `where`. For TIFF, the pyramid level, or "series/level".
        missing: "error" makes a chunk that was never written raise `ReadError`. By default it
            gives the "fill" value, and counts in `missing_chunks`.
        storage_options: For a URL: `deadline` in seconds, `retries` and `headers`. For a bucket
            also `anon`, `profile` and obstore's own options, such as `endpoint`.
    """
    if missing is not None:
        check_choice("missing", missing, get_args(Missing))
    target = target_of(where, key, storage_options)
    array = target.open() if target else _open_object(where, key)
    if missing not in (None, array.missing):
        array = copy.copy(array)
        array.missing = missing
    return array


def target_of(
    where: Any, key: Any = None, options: Mapping[str, Any] | None = None
) -> Target | None:
    """Where something is stored. None for an object that only its own indexing can read."""
    if isinstance(where, str | os.PathLike):
        return _resolve(where, "" if key is None else str(key).strip("/"), options)
    if "zarr" in sys.modules and not isinstance(where, Location | Array):
        from gpuload.storage.zarr_store import location_of

        where = location_of(where)
    if isinstance(where, Location):
        return Target(FOLDER, where if key is None else where / str(key).strip("/"))
    return None


def datasets_in(path: str) -> list[str] | None:
    """The sorted paths of the datasets in an HDF5 file. None for a file of another format."""
    format, location, _ = _resolve(path, "", None)
    return sorted(hdf5.dataset_names(location)) if format.open is hdf5.open_hdf5 else None


def _resolve(where: str | os.PathLike[str], key: str, options: Mapping[str, Any] | None) -> Target:
    """A path or URL may lead on into a file, and may end with the name of a metadata file."""
    if paths.is_url(where):
        format, location, inner = _split_url(url_location(os.fspath(where), options))
    else:
        format, location, inner = _split_path(paths.local_path(where))
    if format is FOLDER and location.name.replace("\\", "/").rpartition("/")[2] in METADATA_FILES:
        location = location.parent() or location
    if inner and inner[-1] in METADATA_FILES:
        inner.pop()
    key = "/".join(filter(None, [*inner, key]))
    if format is ZIP:
        return Target(FOLDER, ZipPath(location) / key if key else _content_of(ZipPath(location)))
    if format is FOLDER:
        return Target(FOLDER, location / key if key else location)
    return Target(format, location, key)


def _content_of(folder: ZipPath) -> ZipPath:
    """Skip lone folders: an archive that was made from outside a store holds only its folder."""
    while len(names := folder.children() or []) == 1:
        if names[0] in METADATA_FILES or names[0].endswith(".npy"):
            break
        folder = folder.child(names[0])
    return folder


def _split_url(location: Location) -> tuple[Format, Location, list[str]]:
    """Like `_split_path`. The outermost part with a known suffix is taken for a file."""
    chain = [location]
    while (above := chain[0].parent()) is not None:
        chain.insert(0, above)
    for each in chain[1:]:
        if format := format_of(each.name):
            return format, each, location.name[len(each.name) :].split("/")[1:]
    is_zarr = any(each.name.endswith((".zarr", *METADATA_FILES)) for each in chain[1:])
    return FOLDER if is_zarr or len(chain) == 1 else _format_at(location), location, []


def _format_at(location: Location) -> Format:
    """The format of a URL whose name does not tell it, by its first bytes."""
    try:
        extent = location.find(Hint(_MAGIC_BYTES))
    except ReadError:  # servers answer for a folder in many ways, and a real fault will recur
        return FOLDER
    return (extent and format_of("", extent.peek(_MAGIC_BYTES))) or FOLDER


def _split_path(path: str) -> tuple[Format, Location, list[str]]:
    """The format, the file or folder that exists, and the rest of the path inside that file."""
    existing = path
    while not os.path.exists(existing) and os.path.dirname(existing) != existing:
        existing = os.path.dirname(existing)
    location = LocalPath(existing)
    if os.path.isdir(existing) or os.path.basename(existing) in METADATA_FILES:
        if existing != path:
            raise LocalPath(path).not_found()
        return FOLDER, location, []
    if (extent := location.find()) is None:
        raise location.not_found()
    if extent.nbytes == 0:
        raise damaged(existing, "it is empty")
    if (format := format_of(existing, extent.peek(_MAGIC_BYTES))) is None:
        raise ValueError(
            f"{existing} is not a zarr store or a known file ({', '.join(f.name for f in FORMATS)})"
            ". Pickles are never loaded: open other formats yourself, and pass the array"
        )
    return format, location, path[len(existing) :].split(os.sep)[1:]


def _open_object(where: Any, key: Any) -> Array:
    if key is not None:
        if not isinstance(where, Mapping):
            raise TypeError(f"key={key!r} needs a path or a group, not a {type(where).__name__}")
        return open_array(where[key])
    if isinstance(where, Array):
        return where
    if hasattr(where, "__cuda_array_interface__"):
        return DeviceArray(where)
    if isinstance(where, torch.Tensor):
        return IndexedArray(where.detach().cpu().resolve_conj().resolve_neg().numpy())
    if hdf5.is_stored_dataset(where):
        path = LocalPath(os.path.abspath(where.file.filename))
        return hdf5.open_hdf5(path, where.name.strip("/"))
    if all(hasattr(where, name) for name in ("shape", "dtype", "__getitem__")):
        return IndexedArray(where)
    raise TypeError(
        f"cannot open a {type(where).__name__}: give a path, a URL, or an array with a shape, a "
        "dtype and slicing"
    )

"""Choose the format for what the user points at."""

import copy
import os
import sys
from collections.abc import Mapping
from typing import Any

import torch

from gpuload.formats.array import Array
from gpuload.formats.hdf5 import dataset_names, parse_hdf5
from gpuload.formats.memory import DeviceArray, IndexedArray
from gpuload.formats.npy import parse_npy
from gpuload.formats.single_file import PackedArray
from gpuload.formats.sparse import SparseArray
from gpuload.formats.tiff import Part, parse_tiff
from gpuload.formats.zarr.nodes import members, read_node
from gpuload.storage import paths
from gpuload.storage.archive import ZipPath
from gpuload.storage.location import LocalPath, Location
from gpuload.storage.paths import Target

_ARRAYS_TO_SUGGEST = 8
_NODES_SEARCHED = 64
MISSING = ("fill", "error")


def open_array(
    where: Any,
    key: str | int | None = None,
    *,
    missing: str | None = None,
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
        storage_options: For a URL: `deadline` in seconds, `retries`, `headers`, `anon`, `profile`,
            and obstore's own options, such as `endpoint`.
    """
    if missing is not None and missing not in MISSING:
        raise ValueError(f"missing={missing!r} is not one of {MISSING}")
    target = target_of(where, key, storage_options)
    array = open_target(target) if target else _open_object(where, key)
    if missing not in (None, array.missing):
        array = copy.copy(array)
        array.missing = missing
    return array


def target_of(
    where: Any, key: Any = None, options: Mapping[str, Any] | None = None
) -> Target | None:
    """Where something is stored. None for an object that only its own indexing can read."""
    if isinstance(where, str | os.PathLike):
        return paths.resolve(where, key, options)
    if "zarr" in sys.modules and not isinstance(where, Location | Array):
        from gpuload.storage.zarr_store import location_of

        where = location_of(where)
    if isinstance(where, Location):
        return Target("folder", where if key is None else where / str(key).strip("/"))
    return None


def datasets_in(path: str) -> list[str] | None:
    """The sorted paths of the datasets in an HDF5 file. None for a file of another format."""
    target = paths.resolve(path)
    extent = target.location.find() if target.format == "hdf5" else None
    return sorted(dataset_names(extent.file)) if extent else None


def is_group(target: Target) -> bool:
    node = read_node(target.location) if target.format == "folder" else None
    return node is not None and node.kind == "group"


def open_target(target: Target) -> Array:
    kind, location, key = target
    if kind == "npy":
        return PackedArray(location, parse_npy)
    if kind == "hdf5":
        return PackedArray(location, parse_hdf5, key or None)
    if kind == "tiff":
        return PackedArray(location, parse_tiff, Part.parse(key, location.name))
    node = read_node(location)
    if node is None:
        return _open_member(location)
    if node.kind == "group":
        found = ", ".join(map(repr, _arrays_below(location))) or "none found"
        raise ValueError(
            f"{location.name} is a zarr group, not an array: pass key= with one of its arrays "
            f"({found}), or open an OME-Zarr image or plate with gl.images"
        )
    # zarr is slow to import, and imports CuPy where that is installed.
    from gpuload.formats.zarr.array import ZarrArray

    return ZarrArray(location, node)


def _open_member(location: Location) -> Array:
    """What is not zarr may be an `.npz` file, or an array in one."""
    names = location.children()
    if isinstance(location, ZipPath):
        if not names and (folder := location.parent()) is not None:
            stem = location.name.rpartition("/")[2].removesuffix(".npy")
            if f"{stem}.npy" in (folder.children() or ()):
                return PackedArray(folder.child(f"{stem}.npy"), parse_npy)
        stems = [name.removesuffix(".npy") for name in names or () if name.endswith(".npy")]
        if len(stems) == 1:
            return PackedArray(location.child(f"{stems[0]}.npy"), parse_npy)
        if {"format", "shape", "data"} <= set(stems):
            return SparseArray(location.archive)
        if stems:
            raise ValueError(f"{location.name} holds several arrays: pass key= with one of {stems}")
    if not names and not (isinstance(location, LocalPath) and os.path.isdir(location.name)):
        raise paths.missing(location)
    raise ValueError(
        f"{location.name} is not a zarr array: it has no zarr.json or .zarray, but "
        f"{(names or [])[:_ARRAYS_TO_SUGGEST]}"
    )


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
        return IndexedArray(where.detach().cpu().resolve_conj().numpy())
    if "h5py" in sys.modules and isinstance(where, sys.modules["h5py"].Dataset):
        file = where.file
        # One that is open for writing may hold data that its file does not have yet.
        settled = file.mode == "r" and file.driver in ("sec2", "windows") and not file.swmr_mode
        if settled and where.name and not (where.is_virtual or where.external):
            path = LocalPath(os.path.abspath(file.filename))
            return open_target(Target("hdf5", path, where.name.strip("/")))
    if all(hasattr(where, name) for name in ("shape", "dtype", "__getitem__")):
        return IndexedArray(where)
    raise TypeError(
        f"cannot open a {type(where).__name__}: give a path, a URL, or an array with a shape, a "
        "dtype and slicing"
    )


def _arrays_below(root: Location) -> list[str]:
    found: list[str] = []
    waiting = members(root)
    for _ in range(_NODES_SEARCHED):
        if not waiting or len(found) == _ARRAYS_TO_SUGGEST:
            break
        node = read_node(root.child(key := waiting.pop(0)))
        if node is not None and node.kind == "array":
            found.append(key)
        elif node is not None:
            waiting[:0] = [f"{key}/{name}" for name in members(root.child(key))]
    return found

"""Open the array in a folder or a zip archive: a zarr array, or a member of an `.npz` file."""

import itertools
import os

from gpuload.formats.array import Array
from gpuload.formats.memory import SparseArray
from gpuload.formats.npy import open_npy
from gpuload.formats.zarr.nodes import arrays_below, read_node
from gpuload.storage.archive import ZipPath
from gpuload.storage.location import NAMES_SHOWN, LocalPath, Location


def open_folder(location: Location, key: str) -> Array:
    node = read_node(location)
    if node is not None and node.kind == "array":
        # zarr is slow to import, and imports CuPy where that is installed.
        from gpuload.formats.zarr.array import ZarrArray

        return ZarrArray(location, node)
    if node is not None:
        arrays = itertools.islice(arrays_below(location), NAMES_SHOWN)
        raise ValueError(
            f"{location.name} is a zarr group, not an array: pass key= with one of its arrays "
            f"({', '.join(map(repr, arrays)) or 'none found'}), or open an OME-Zarr image or plate "
            "with gl.images"
        )
    names = location.children() or []
    if isinstance(location, ZipPath) and (array := _open_npz(location, names)):
        return array
    if not names and not (isinstance(location, LocalPath) and os.path.isdir(location.name)):
        raise location.not_found()
    raise ValueError(
        f"{location.name} is not a zarr array: it has no zarr.json or .zarray, but "
        f"{names[:NAMES_SHOWN]}"
    )


def _open_npz(location: ZipPath, names: list[str]) -> Array | None:
    """`location` is an archive whose members are `names`, or else a member itself."""
    if not names and (folder := location.parent()) is not None:
        member = folder.child(location.name.rpartition("/")[2].removesuffix(".npy") + ".npy")
        return open_npy(member) if member.exists() else None
    keys = [name.removesuffix(".npy") for name in names if name.endswith(".npy")]
    if {"format", "shape", "data"} <= set(keys):
        return SparseArray(location.archive)
    if len(keys) > 1:
        raise ValueError(f"{location.name} holds several arrays: pass key= with one of {keys}")
    return open_npy(location.child(f"{keys[0]}.npy")) if keys else None

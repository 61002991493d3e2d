"""From what people type to a location, and the key inside it."""

import os
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from gpuload.storage.archive import ZipPath
from gpuload.storage.files import damaged
from gpuload.storage.location import LocalPath, Location
from gpuload.storage.objects import url_location

_METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")
_SIGNATURES = {
    "zip": (b"PK",),
    "npy": (b"\x93NUMPY",),
    "hdf5": (b"\x89HDF",),
    "tiff": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
}
_SUFFIXES = {
    "zip": (".zip", ".ozx", ".npz"),
    "npy": (".npy",),
    "hdf5": (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".ims", ".mat", ".nc", ".nxs"),
    "tiff": (".tif", ".tiff", ".btf", ".tf8", ".svs", ".ndpi", ".scn", ".qptiff", ".bif"),
}
_NAMES_SHOWN = 8


class Target(NamedTuple):
    format: str  # "folder", which may lie in an archive; or "npy", "hdf5" or "tiff"
    location: Location
    key: str = ""  # within an HDF5 or TIFF file


def is_url(where: str | os.PathLike[str]) -> bool:
    return isinstance(where, str) and "://" in where and not where.lower().startswith("file://")


def local_path(where: str | os.PathLike[str]) -> str:
    """An absolute path. An accent may be typed in another form than the folder stores it."""
    text = os.fsdecode(where)
    if text.lower().startswith("file://"):
        parts = urlsplit(text, allow_fragments=False)
        if parts.netloc not in ("", "localhost"):
            raise ValueError(f"{text} names a host: write file:///, with three slashes")
        from urllib.request import url2pathname  # slow to import

        text = url2pathname(parts.path + f"?{parts.query}" * bool(parts.query))
    path = os.path.abspath(os.path.expanduser(text))
    if path.isascii():
        return path
    forms = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
    return next(filter(os.path.exists, forms), path)


def resolve(
    where: str | os.PathLike[str], key: object = None, options: Mapping[str, Any] | None = None
) -> Target:
    """What a path or URL points at. It may lead on into a zip, HDF5 or TIFF file."""
    if is_url(where):
        found, location, inner = _split_url(url_location(os.fspath(where), options))
    else:
        found, location, inner = _split_path(local_path(where))
    if found == "folder" and location.name.replace("\\", "/").rpartition("/")[2] in _METADATA:
        location = location.parent() or location
    if inner and inner[-1] in _METADATA:
        inner.pop()
    name = "/".join(filter(None, [*inner, "" if key is None else str(key).strip("/")]))
    if found == "npy" and name:
        raise ValueError(f"{location.name} holds one array, so it has no key {name!r}")
    if found not in ("zip", "folder"):
        return Target(found, location, name)
    location = ZipPath(location) if found == "zip" else location
    if name:
        return Target("folder", location / name)
    # An archive that was made from outside a store holds that store's folder, and nothing else.
    while isinstance(location, ZipPath) and len(names := location.children() or []) == 1:
        (only,) = names
        if only in _METADATA or only.endswith(".npy"):
            break
        location = location.child(only)
    return Target("folder", location)


def _by_suffix(name: str) -> str | None:
    return next((kind for kind, ends in _SUFFIXES.items() if name.lower().endswith(ends)), None)


def _split_url(location: Location) -> tuple[str, Location, list[str]]:
    """The outermost part that is named like a file is taken for one, if it is there."""
    chain = [location]
    while (above := chain[0].parent()) is not None:
        chain.insert(0, above)
    for each in chain[1:]:
        if found := _by_suffix(each.name):
            return found, each, location.name[len(each.name) :].split("/")[1:]
    return "folder", location, []


def _split_path(path: str) -> tuple[str, Location, list[str]]:
    existing = path
    while not os.path.exists(existing) and os.path.dirname(existing) != existing:
        existing = os.path.dirname(existing)
    if os.path.isdir(existing) or os.path.basename(existing) in _METADATA:
        if existing != path:
            raise missing(LocalPath(path))
        return "folder", LocalPath(path), []
    location = LocalPath(existing)
    extent = location.find()
    if extent is None:
        raise missing(location)
    start = extent.peek(8)
    signed = (kind for kind, starts in _SIGNATURES.items() if start.startswith(starts))
    found = next(signed, None) or _by_suffix(existing)
    if extent.nbytes == 0:
        raise damaged(existing, "it is empty")
    if found is None:
        raise ValueError(
            f"{existing} is not a zarr store or a zip, .npy, .npz, HDF5 or TIFF file. Pickles are "
            "never loaded: open other formats yourself, and pass the array"
        )
    return found, location, path[len(existing) :].split(os.sep)[1:]


def missing(location: Location) -> FileNotFoundError:
    """The error for a place that does not exist, with what the nearest folder does hold."""
    folder = location.parent()
    while folder is not None and not (names := folder.children()):
        folder = folder.parent()
    if folder is None or not names:
        return FileNotFoundError(f"{location.name} does not exist")
    names = [name for name in names if not name.startswith(".")]
    held = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
    return FileNotFoundError(
        f"{location.name} does not exist; {folder.name} holds {held or 'nothing'}"
    )

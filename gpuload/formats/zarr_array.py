"""Zarr v2 and v3 arrays. zarr-python parses the metadata, and decodes what the planner cannot."""

import json
import math
import os
from typing import Any

import numpy as np
import zarr
from zarr.storage import LocalStore, StorePath

from gpuload.errors import ReadError
from gpuload.formats.array import Array
from gpuload.formats.zarr_layout import layout_of

MAX_CHUNK_BYTES = 16 << 30
_ARRAYS_TO_SUGGEST = 8


class ZarrArray(Array):
    """A zarr array, through a read-only handle."""

    def __init__(self, array: zarr.Array) -> None:
        self._array = array
        self._root = None
        if type(array.store) is LocalStore:
            self._root = os.path.abspath(os.path.join(array.store.root, array.path))
        name = self._root or str(array.store_path)
        metadata: dict[str, Any] = array.metadata.to_dict()
        dtype = np.dtype(array.dtype)
        chunks = tuple(array.chunks)
        if min(chunks, default=1) < 1 or math.prod(chunks) * dtype.itemsize > MAX_CHUNK_BYTES:
            raise ReadError(
                f"{name} has chunks of shape {chunks}: a chunk must hold between one element "
                f"and {MAX_CHUNK_BYTES >> 30} GiB"
            )
        names: Any = metadata.get("dimension_names") or array.attrs.get("_ARRAY_DIMENSIONS")
        local = self._root is not None and not metadata.get("storage_transformers")
        super().__init__(
            name,
            tuple(array.shape),
            dtype,
            chunks,
            axes=tuple(names) if names and all(names) else None,
            fill_value=0 if array.fill_value is None else array.fill_value,
            layout=layout_of(metadata, dtype, array.ndim) if local else None,
        )

    @property
    def anchor(self) -> str:
        return f"{self.name}/{'zarr.json' if self._array.metadata.zarr_format == 3 else '.zarray'}"

    def file_of(self, index: tuple[int, ...]) -> str:
        return f"{self.name}/{self._array.metadata.encode_chunk_key(index)}"

    def check_absent(self, path: str) -> None:
        if not os.path.isfile(self.anchor):
            raise ReadError(f"{path} is gone: its array was removed or renamed after it was opened")
        while not os.path.lexists(path):
            path = os.path.dirname(path)
        if not os.path.exists(path):
            raise ReadError(f"{path} is a link to {os.readlink(path)}, which does not exist")

    def read_region(self, region: tuple[slice, ...]) -> np.ndarray:
        per_file = self._array.shards or self.chunks
        path = self.file_of(tuple(s.start // n for s, n in zip(region, per_file, strict=True)))
        try:
            data = np.asarray(self._array[region])
        except Exception as error:  # each codec has its own exception types
            raise ReadError(f"{path} cannot be decoded: {error!r}") from error
        # zarr-python gives fill values for a file that has vanished, and for an empty shard.
        if self._root is not None:
            if not os.path.exists(path):
                self.check_absent(path)
            elif not os.path.isfile(path) or os.path.getsize(path) == 0:
                raise ReadError(f"{path} is empty")
        return data


def read_json(path: str) -> dict[str, Any]:
    """A metadata file's content, which is empty if there is no such file."""
    try:
        with open(path, "rb") as file:
            content = json.load(file)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except ValueError as error:
        raise ReadError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ReadError(f"{path} must hold a JSON object, not a {type(content).__name__}")
    return content


def node_kind(path: str) -> str | None:
    """Whether a folder is a zarr "array", a "group" or neither."""
    if kind := read_json(f"{path}/zarr.json").get("node_type"):
        return kind
    if os.path.isfile(f"{path}/.zarray"):
        return "array"
    return "group" if any(os.path.isfile(f"{path}/{n}") for n in (".zgroup", ".zattrs")) else None


def open_zarr(path: str) -> ZarrArray:
    """Open the array in a local folder."""
    kind = node_kind(path)
    if kind == "group":
        found = ", ".join(map(repr, _arrays_below(path))) or "none found"
        raise ValueError(
            f"{path} is a zarr group, not an array: pass key= with one of its arrays ({found}), "
            "or open an OME-Zarr image or plate with gl.images"
        )
    if kind is None:
        raise ValueError(f"{path} is not a zarr array: it has no zarr.json or .zarray")
    metadata = read_json(f"{path}/zarr.json")
    if not metadata:
        metadata = read_json(f"{path}/.zarray") | {"attributes": read_json(f"{path}/.zattrs")}
        metadata["filters"] = metadata.get("filters") or None  # zarr warns about an empty list
    try:
        array = zarr.Array.from_dict(StorePath(LocalStore(path, read_only=True)), metadata)
    except Exception as error:
        raise ReadError(f"the metadata of {path} cannot be used: {error!r}") from error
    return ZarrArray(array)


def _arrays_below(root: str) -> list[str]:
    found: list[str] = []
    for folder, children, _ in os.walk(root):
        kind = node_kind(folder)
        children[:] = sorted(children) if kind == "group" else []
        if kind == "array":
            found.append(os.path.relpath(folder, root))
        if len(found) == _ARRAYS_TO_SUGGEST:
            break
    return found

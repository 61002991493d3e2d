"""Choose the format for what the user points at."""

import os
from typing import Any

import numpy as np
import torch
import zarr

from gpuload.formats.array import Array, local_path
from gpuload.formats.memory import DeviceArray, MemoryArray
from gpuload.formats.npy import NpyArray
from gpuload.formats.zarr_array import ZarrArray, open_zarr


def open_array(where: Any, key: str | None = None) -> Array:
    """Open an array read-only. Only its metadata is read.

    Args:
        where: The path of a zarr array (v2 or v3, sharded or not) or of a `.npy` file; or an
            open `zarr.Array`, a NumPy array, a torch tensor or a CuPy array.
        key: The array's path inside `where`, when that is a zarr group.
    """
    if isinstance(where, str | os.PathLike):
        path = local_path(where)
        if key is not None and os.path.exists(path):
            path = os.path.join(path, str(key).strip("/"))
        if not os.path.exists(path):
            raise missing(path)
        return NpyArray(path) if path.endswith(".npy") and os.path.isfile(path) else open_zarr(path)
    if key is not None:
        if not isinstance(where, zarr.Group):
            raise TypeError(f"key={key!r} needs a path or a group, not a {type(where).__name__}")
        where = where[key]
    if isinstance(where, Array):
        return where
    if isinstance(where, zarr.Array):
        return ZarrArray(where)
    if isinstance(where, zarr.Group):
        raise ValueError(f"{where} is a zarr group, not an array: pass key= with one of its arrays")
    if hasattr(where, "__cuda_array_interface__"):
        return DeviceArray(where)
    if isinstance(where, torch.Tensor):
        return MemoryArray(where.detach().numpy())
    if isinstance(where, np.ndarray):
        return MemoryArray(where)
    raise TypeError(
        f"cannot open a {type(where).__name__}: give a path, a zarr.Array, a NumPy or CuPy "
        "array, or a tensor"
    )


def missing(path: str) -> FileNotFoundError:
    """The error for a path that does not exist, with what the nearest folder does hold."""
    folder = os.path.dirname(path)
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    held = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
    return FileNotFoundError(f"{path} does not exist; {folder} holds {held or 'nothing'}")

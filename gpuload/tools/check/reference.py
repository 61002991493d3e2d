"""Read a window with the format's own library, for `gpuload check` to compare with."""

import os

import numpy as np
import zarr

from gpuload.formats.array import Array
from gpuload.formats.hdf5 import open_hdf5
from gpuload.formats.npy import open_npy
from gpuload.formats.open import target_of
from gpuload.formats.tiff import open_tiff
from gpuload.formats.tiff_series import main_series

Window = tuple[slice, ...]


def reference_window(array: Array, window: Window) -> np.ndarray | None:
    """None for a remote or zipped store."""
    if os.path.isdir(array.name):
        return np.asarray(zarr.open_array(array.name, mode="r")[window])
    target = target_of(array.name) if array.anchor else None
    if target is None or not os.path.isfile(path := target.location.name):
        return None
    if target.format.open is open_npy:
        return np.load(path, mmap_mode="r")[window]
    if target.format.open is open_hdf5:
        return _from_h5py(path, target.key, window)
    if target.format.open is open_tiff:
        return _from_tifffile(path, target.key, window)
    return None


def _from_h5py(path: str, key: str, window: Window) -> np.ndarray:
    import h5py

    with h5py.File(path, "r", locking=False) as file:
        key = key or file.visititems(lambda name, item: name if hasattr(item, "dtype") else None)
        return file[key][window]


def _from_tifffile(path: str, key: str, window: Window) -> np.ndarray:
    import tifffile

    *series, level = map(int, (key or "0").split("/"))
    with tifffile.TiffFile(path) as file:
        chosen = file.series[(series or main_series(file))[0]].levels[level]
        with chosen.aszarr(level=0) as store:  # so that a slide is not read whole
            return np.asarray(zarr.open_array(store, mode="r")[window])

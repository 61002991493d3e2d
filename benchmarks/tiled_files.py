"""TIFF and HDF5 files as scanners and labs write them. They are made once."""

import functools
import os

import numpy as np

import gpuload as gl
from benchmarks import jpeg_slide, stores


def write_tiff(path, **options):
    import tifffile

    plane = stores.image((8192, 8192), np.random.default_rng(0), 500).astype(np.uint16)
    tifffile.imwrite(path, plane, **options)


def write_hdf5(path):
    import h5py

    volume = stores.image((64, 1024, 1024), np.random.default_rng(0), 500).astype(np.uint16)
    with h5py.File(path, "w") as file:
        file.create_dataset("a", data=volume, chunks=(16, 64, 64), compression="gzip", shuffle=True)


def kept(name, write, **options):
    path = stores.FOLDER / name
    if not path.exists():
        stores.FOLDER.mkdir(parents=True, exist_ok=True)
        write(partial := path.with_suffix(".partial"), **options)
        partial.rename(path)
    return path


def tiff(name, **options):
    return functools.partial(kept, name, write_tiff, **options)


TILE = (256, 256)
# What gives the path, a window's shape, and the windows in a batch.
LAYOUTS = {
    "deflate and predictor": (
        tiff("predictor.tif", tile=TILE, compression="zlib", predictor=True),
        (224, 224),
        128,
    ),
    "LZW tiles": (tiff("lzw_tiles.tif", tile=TILE, compression="lzw"), (224, 224), 64),
    "LZW strips": (tiff("lzw_strips.tif", rowsperstrip=1, compression="lzw"), (224, 224), 16),
    "HDF5 gzip and shuffle": (
        functools.partial(kept, "shuffle.h5", write_hdf5),
        (32, 128, 128),
        16,
    ),
}
if os.environ.get("GPULOAD_SLIDE"):
    LAYOUTS["JPEG tiles"] = (jpeg_slide.slide, (224, 224, 3), 128)


def reads_of(name):
    """A function that reads one fresh batch of a layout on the CPU."""
    make, window, batch = LAYOUTS[name]
    array, rng = gl.open_array(make()), np.random.default_rng(0)
    places = np.subtract(array.shape, window) + 1

    def read():
        return gl.read(array, rng.integers(0, places, (batch, array.ndim)), window, "cpu")

    read()
    return read

"""The table of formats. To add one, write a module that opens it, and add a row to `FORMATS`."""

from collections.abc import Callable
from typing import NamedTuple

from gpuload.formats import png
from gpuload.formats.array import Array
from gpuload.formats.folder import open_folder
from gpuload.formats.hdf5 import open_hdf5
from gpuload.formats.nifti import open_nifti
from gpuload.formats.npy import open_npy
from gpuload.formats.tiff import open_tiff
from gpuload.storage.location import Location


class Format(NamedTuple):
    name: str  # for messages
    magic: tuple[bytes, ...]  # a local file that starts with one of these has this format
    suffixes: tuple[str, ...]  # in lower case; for URLs, and for files that match no magic
    open: Callable[[Location, str], Array]  # takes the file, and the key inside it or ""
    # If true, `gl.images` passes `level=` as the key, and reads `attrs["channel_names"]`.
    is_image: bool = False


FOLDER = Format("zarr", (), (), open_folder)  # also a folder inside a zip archive
ZIP = Format("zip, .npz", (b"PK",), (".zip", ".ozx", ".npz"), open_folder)
FORMATS = [
    ZIP,
    Format(".npy", (b"\x93NUMPY",), (".npy",), open_npy),
    Format(
        "HDF5",
        (b"\x89HDF",),
        (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".ims", ".mat", ".nc", ".nc4", ".nxs"),
        open_hdf5,
    ),
    Format(
        "TIFF",
        (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
        (".tif", ".tiff", ".btf", ".tf8", ".svs", ".ndpi", ".scn", ".qptiff", ".bif"),
        open_tiff,
        is_image=True,
    ),
    Format("NIfTI", (), (".nii", ".nii.gz"), open_nifti),
    Format("PNG", (png.MAGIC,), (".png",), png.open_png),
]


def format_of(name: str, start: bytes = b"") -> Format | None:
    """The format of a file, by its first bytes or else by its name."""
    by_magic = [each for each in FORMATS if start.startswith(each.magic)]
    by_suffix = [each for each in FORMATS if name.lower().endswith(each.suffixes)]
    return next(iter(by_magic + by_suffix), None)

"""`.npy` files and the members of `.npz` archives, read by byte range."""

import io
import os
import threading

import numpy as np

from gpuload.errors import ReadError
from gpuload.formats.array import check_dtype
from gpuload.formats.single_file import Contents, SingleFileArray
from gpuload.storage.files import Extent
from gpuload.storage.location import Location

_HEADER_BYTES = 10_012  # NumPy's own limit

# NumPy parses a header with `ast`, which in Python 3.11 can fail if two threads use it at once.
_PARSING = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child must not begin with the lock taken
    os.register_at_fork(
        before=_PARSING.acquire, after_in_parent=_PARSING.release, after_in_child=_PARSING.release
    )


def open_npy(location: Location, key: str = "") -> SingleFileArray:
    if key:
        raise ValueError(f"{location.name} holds one array, so it has no key {key!r}")
    return SingleFileArray(location, parse_npy)


def parse_npy(extent: Extent, key: None) -> Contents:
    header = io.BytesIO(extent.peek(_HEADER_BYTES))
    try:
        major, _ = np.lib.format.read_magic(header)
        if major not in (1, 2, 3):
            raise ValueError(f"its format version, {major}, is unknown")
        parse = getattr(np.lib.format, f"read_array_header_{min(major, 2)}_0")
        with _PARSING:
            shape, fortran, dtype = parse(header)
    except Exception as error:  # the header is a Python literal, which can fail in many ways
        raise ReadError(f"{extent.name} is not a valid .npy file: {error}") from error
    check_dtype(extent.name, dtype)
    # More bytes may follow: `numpy.save` can append arrays, and `numpy.load` gives the first.
    return Contents.uncompressed(extent, shape, dtype, header.tell(), fortran=fortran)

"""`.npy` files and the members of `.npz` archives, read by byte range."""

import io
import math
from collections.abc import Hashable

import numpy as np

from gpuload.errors import ReadError
from gpuload.formats.array import check_dtype
from gpuload.formats.codecs.layout import Codec, Layout
from gpuload.formats.single_file import Contents
from gpuload.storage.files import Extent, damaged

_HEADER_BYTES = 10_012  # NumPy's own limit


def parse_npy(extent: Extent, key: Hashable) -> Contents:
    header = io.BytesIO(extent.peek(_HEADER_BYTES))
    try:
        major, _ = np.lib.format.read_magic(header)
        if major not in (1, 2, 3):
            raise ValueError(f"its format version, {major}, is unknown")
        parse = getattr(np.lib.format, f"read_array_header_{min(major, 2)}_0")
        shape, fortran, dtype = parse(header)
    except Exception as error:  # the header is a Python literal, which can fail in many ways
        raise ReadError(f"{extent.name} is not a valid .npy file: {error}") from error
    check_dtype(extent.name, dtype)
    nbytes, present = math.prod(shape) * dtype.itemsize, extent.nbytes - header.tell()
    # More is fine: `numpy.save` can append further arrays, and `numpy.load` gives the first.
    if nbytes > present or min(shape, default=0) < 0:
        raise damaged(extent.name, f"{present} bytes are too few for {shape} {dtype}")
    order = tuple(range(len(shape)))[:: -1 if fortran else 1]
    offsets, sizes = np.array([header.tell()]), np.array([nbytes])
    return Contents(
        tuple(map(int, shape)), dtype, None, Layout(dtype, order, Codec.RAW), offsets, sizes
    )

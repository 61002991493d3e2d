"""The dtype that a collection delivers: the stored one, a wider one, or the one asked for."""

from typing import Any

import numpy as np

from gpuload.common.options import as_dtype
from gpuload.formats.array import Array, check_dtype


def checked_dtype(given: Any) -> np.dtype:
    try:
        dtype = np.dtype(as_dtype(given))
    except TypeError:
        raise TypeError(f"dtype={given!r} is not one of NumPy's, such as 'int64'") from None
    check_dtype("dtype=", dtype)
    return dtype.newbyteorder("=")


def check_conversion(array: Array, dtype: np.dtype) -> None:
    """Rounding to float32 is allowed, and so is int64 for uint64, which keeps labels distinct."""
    stored = array.dtype
    rounds = dtype == np.float32 and stored.kind != "c"
    if not (np.can_cast(stored, dtype) or rounds or (stored, dtype) == (np.uint64, np.int64)):
        raise TypeError(
            f"{array.name} holds {stored}, whose values dtype={dtype.name!r} cannot all hold: "
            f"use {np.result_type(stored, dtype).name!r}"
        )


def is_scan(array: Array) -> bool:
    """Whether it is from a NIfTI file, whose values have one scale whatever their dtype."""
    return "stored_orientation" in array.attrs


def widen(dtype: np.dtype, array: Array, first: Array, is_label: bool) -> np.dtype:
    """A dtype that also holds `array`. Programs store masks in the narrowest integers that fit.

    Pictures with 8 and 16 bits, or with integers and floats, have different ranges, so they raise.
    """
    common = np.result_type(dtype, array.dtype)
    could_be_pictures = not is_label and min(dtype.itemsize, array.dtype.itemsize) == 1
    if common.kind == "f" and is_scan(array) and is_scan(first) and not could_be_pictures:
        return np.dtype(np.float32)
    if common.kind not in "iu" or could_be_pictures:
        raise TypeError(
            f"{array.name} holds {array.dtype}, but {first.name} holds {first.dtype}. If their "
            f"values mean the same, give the collection one dtype, such as dtype={common.name!r}"
        )
    return common

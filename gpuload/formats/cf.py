"""The CF conventions: packed numbers and missing values, and times, which cftime decodes."""

import base64
import re
import warnings
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np

_GREGORIAN = ("standard", "gregorian", "proleptic_gregorian")
_MILLISECOND = timedelta(milliseconds=1)
# What netCDF puts where nothing was written. Bytes have none, since any value may be data.
_NETCDF_FILLS = {
    "int16": -32767,
    "uint16": 65535,
    "int32": -2147483647,
    "uint32": 4294967295,
    "int64": -9223372036854775806,
    "uint64": 18446744073709551614,
    "float32": 9.969209968386869e36,
    "float64": 9.969209968386869e36,
}


class NetcdfText(str):
    """A text attribute, stored as netCDF stores them. The first release did not read these."""

    __slots__ = ()


class Packing(NamedTuple):
    """A stored value means `value * scale + offset`, unless it is one of `missing`."""

    scale: float
    offset: float
    missing: tuple[float, ...]
    wrap: int  # added to a value whose top bit is set, where the stored type has the wrong sign


def packing(name: str, attrs: Mapping[str, Any], dtype: np.dtype, fill: Any = None) -> Packing:
    """`fill` marks missing values too. It comes from `zarr_fill` or `netcdf_fill`."""
    missing = _numbers(name, "fill value", fill)
    for attribute in ("_FillValue", "missing_value"):
        missing += _numbers(name, attribute, attrs.get(attribute))
    direction = {("i", "true"): 1, ("u", "false"): -1}.get((dtype.kind, _unsigned(attrs)), 0)
    wrap = direction * 256**dtype.itemsize
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            missing = [dtype.type(value) for value in missing]
    elif dtype.kind in "iu":
        missing += [value - wrap for value in missing]  # it may be given with either sign
        missing = [int(v) for v in missing if np.iinfo(dtype).min <= v <= np.iinfo(dtype).max]
    scales = _numbers(name, "scale_factor", attrs.get("scale_factor")) or [1]
    offsets = _numbers(name, "add_offset", attrs.get("add_offset")) or [0]
    if len(set(scales)) > 1 or len(set(offsets)) > 1:
        raise ValueError(
            f"{name} has scale_factor={scales} and add_offset={offsets}, but CF allows only one "
            "of each: give one with attributes=, or unpack it yourself and pass an xarray.Dataset"
        )
    marks = sorted({float(value) for value in missing if value == value})  # without NaN
    return Packing(float(scales[0]), float(offsets[0]), tuple(marks), wrap)


def _unsigned(attrs: Mapping[str, Any]) -> str:
    return str(attrs.get("_Unsigned")).lower()


def _numbers(name: str, attribute: str, value: Any) -> list[Any]:
    if isinstance(value, str) and value.endswith("="):  # zarr v3: the base64 of a float64
        value = np.frombuffer(base64.b64decode(value), "<f8")
    values = [] if value is None else np.ravel(value).tolist()
    try:
        return [float(each) if isinstance(each, str | bytes) else each for each in values]
    except ValueError:
        raise ValueError(
            f"{name} has {attribute}={value!r}, which is not a number: give one, or None, with "
            f"{_override(name, attribute, '...')}"
        ) from None


def _override(name: str, attribute: str, value: str) -> str:
    return f"attributes={{{name!r}: {{{attribute!r}: {value}}}}}"


def netcdf_fill(attrs: Mapping[str, Any], fill: np.ndarray) -> np.ndarray | None:
    """An HDF5 dataset's fill value, if it is netCDF's own mark for what was never written."""
    applies = "_FillValue" not in attrs and _unsigned(attrs) != "true"
    return fill if applies and fill.item() == _NETCDF_FILLS.get(fill.dtype.name) else None


def zarr_fill(name: str, attrs: Mapping[str, Any], fill: Any) -> Any:
    """A zarr v2 array's fill value, if it marks missing values.

    xarray keeps `_FillValue` there. But 0 is also what zarr-python puts there unasked.
    """
    if fill is None or fill != 0:
        return fill
    if attrs.keys() & {"_FillValue", "missing_value"}:
        return None
    problem = (
        f"{name} has the fill value 0, which is zarr's default but may also mark missing values: "
        f"pass {_override(name, 'missing_value', '0')} if its zeros are missing, and None in place "
        "of 0 if they are data"
    )
    if attrs.keys() & {"scale_factor", "add_offset"}:  # xarray packs with a _FillValue
        raise ValueError(problem)
    warnings.warn(f"{problem}. They are delivered as they are stored", stacklevel=1)
    return None


def calendar_of(attrs: Mapping[str, Any]) -> str:
    return str(attrs.get("calendar", "standard")).lower()


def calendar_date(value: float, attrs: Mapping[str, Any]) -> Any:
    """cftime's date for one stored time. None if the attributes do not define one."""
    import cftime

    # cftime has no nanoseconds, and overlooks an hour with no minutes and a zone of one digit.
    units, is_nano = re.subn(r"^nano", "micro", " ".join(str(attrs.get("units")).split()))
    units = re.sub(r"(\d-\d+[ T]\d\d?)(?![\d:])", r"\1:00", units)
    units = re.sub(r"(:[\d.]+ ?[+-])(\d)(?!\d)", r"\g<1>0\2", units)
    try:
        return cftime.num2date(value / 1000 if is_nano else value, units, calendar_of(attrs))
    except (ValueError, TypeError, OverflowError):
        return None


def as_dates(values: np.ndarray, attrs: Mapping[str, Any]) -> np.ndarray | None:
    """A time coordinate as datetime64[ms]. None if its units or its calendar do not allow that."""
    if values.dtype.kind == "M":
        return values.astype("datetime64[ms]")
    is_gregorian = values.dtype.kind in "iuf" and calendar_of(attrs) in _GREGORIAN
    if not is_gregorian or (origin := calendar_date(0, attrs)) is None:
        return None
    # cftime gives only the origin and the unit, since an object for each time would take seconds.
    unit = (calendar_date(1000, attrs) - origin) / _MILLISECOND / 1000
    epoch = origin.replace(year=1970, month=1, day=1, hour=0, minute=0, second=0, microsecond=0)
    start = (origin - epoch) / _MILLISECOND
    milliseconds = np.round(values.astype(np.float64) * unit + start % 1) + start // 1
    return milliseconds.astype("datetime64[ms]")

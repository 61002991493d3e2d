"""The CF conventions as xarray writes them: packed numbers, missing values and times."""

import base64
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

_SECONDS = {"d": 86400, "h": 3600, "min": 60, "s": 1, "mil": 1e-3, "mic": 1e-6, "n": 1e-9}
_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")


class Packing(NamedTuple):
    """A stored value means `value * scale + offset`, unless it is one of `missing`."""

    scale: float
    offset: float
    missing: tuple[float, ...]
    wrap: int  # added to a negative value, where unsigned numbers are stored as signed


def packing(attrs: Mapping[str, Any], dtype: np.dtype, declared_fill: Any = None) -> Packing:
    """`declared_fill` is a zarr v2 array's fill value, which is where xarray keeps the sentinel."""
    missing: list[Any] = []
    for value in (declared_fill, attrs.get("_FillValue"), attrs.get("missing_value")):
        if isinstance(value, str) and value.endswith("="):  # zarr v3: the base64 of a float64
            value = np.frombuffer(base64.b64decode(value), "<f8")
        if value is not None:
            missing += np.ravel(float(value) if isinstance(value, str) else value).tolist()
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            missing = [float(dtype.type(value)) for value in missing]
    elif dtype.kind in "iu":
        missing = [int(v) for v in missing if np.iinfo(dtype).min <= v <= np.iinfo(dtype).max]
    unsigned = dtype.kind == "i" and str(attrs.get("_Unsigned")).lower() == "true"
    return Packing(
        scale=float(np.ravel(attrs.get("scale_factor", 1))[0]),
        offset=float(np.ravel(attrs.get("add_offset", 0))[0]),
        missing=tuple({value for value in missing if value == value}),  # without NaN
        wrap=256**dtype.itemsize if unsigned else 0,
    )


def as_dates(values: np.ndarray, attrs: Mapping[str, Any]) -> np.ndarray | None:
    """A time coordinate as datetime64[ms]. None if its units or its calendar do not allow that."""
    if values.dtype.kind == "M":
        return values.astype("datetime64[ms]")
    units = re.fullmatch(
        r"\s*(d|h|min|mil|mic|s|n)\w* since (\d+)-(\d+)-(\d+)"
        r"(?:[ T](\d+)(?::(\d+)(?::([\d.]+))?)?)?\s*(?:Z|UTC|\+?00?:?(?:00)?)?\s*",
        str(attrs.get("units")),
    )
    calendar = str(attrs.get("calendar", "standard")).lower()
    if units is None or calendar not in _CALENDARS:
        return None
    year, month, day = map(int, units.groups()[1:4])
    if year < 1583 and calendar != "proleptic_gregorian":  # then the count starts in Julian days
        return None
    hour, minute, second = (float(part or 0) for part in units.groups()[4:])
    seconds = values * float(_SECONDS[units[1]]) + (hour * 60 + minute) * 60 + second
    start = np.datetime64(f"{year:04}-{month:02}-{day:02}", "ms")
    return start + np.round(seconds * 1000).astype("timedelta64[ms]")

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
    marks: list[Any] = []
    for mark in (declared_fill, attrs.get("_FillValue"), attrs.get("missing_value")):
        if isinstance(mark, str):  # in zarr v3, a float is the base64 of its eight bytes
            mark = (
                np.frombuffer(base64.b64decode(mark), "<f8") if mark.endswith("=") else float(mark)
            )
        marks += [] if mark is None else np.ravel(mark).tolist()
    with np.errstate(over="ignore"):
        marks = [float(dtype.type(mark)) if dtype.kind == "f" else mark for mark in marks]
    if dtype.kind in "iu":
        marks = [int(m) for m in marks if np.iinfo(dtype).min <= m <= np.iinfo(dtype).max]
    unsigned = dtype.kind == "i" and str(attrs.get("_Unsigned")).lower() == "true"
    return Packing(
        float(np.ravel(attrs.get("scale_factor", 1))[0]),
        float(np.ravel(attrs.get("add_offset", 0))[0]),
        tuple({mark for mark in marks if mark == mark}),
        unsigned << 8 * dtype.itemsize,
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

"""The variables, the coordinates and the time axis of a store in xarray's layout."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuload.formats import cf
from gpuload.formats.array import Array
from gpuload.formats.cf import Packing
from gpuload.formats.open import open_array
from gpuload.reading.read import read

_GAP_RATIO = 1.5  # a step this much longer or shorter than usual is a gap; months differ by less


class Variable(NamedTuple):
    array: Array
    axes: tuple[str, ...]  # the one that gives its channels, such as its levels, is called "c"
    channels: tuple[int, ...]
    names: list[str]  # such as "temperature_850"
    packing: Packing

    def unpack(self, stored: Tensor) -> Tensor:
        """float32, with NaN where a value is missing."""
        scale, offset, missing, wrap = self.packing
        fits = stored.element_size() <= 2 or stored.dtype == torch.float32
        exact = stored.to(torch.float32 if fits else torch.float64)
        values = torch.where(exact < 0, exact + wrap, exact) if wrap else exact
        if (scale, offset) != (1, 0):
            values = values * scale + offset
        for mark in missing:
            values = torch.where(exact == mark, torch.nan, values)
        return values.float()


class Store:
    """A zarr group, a netCDF-4 file, or an open `xarray.Dataset`."""

    def __init__(self, where: Any, options: Mapping[str, Any] | None) -> None:
        self._where = where
        self._options = options
        self._is_xarray = isinstance(where, Mapping) and hasattr(where, "coords")
        self.name = "the store"
        if isinstance(where, str | os.PathLike):
            self.name = os.path.basename(os.fspath(where).partition("?")[0].rstrip("/"))

    def array(self, name: str) -> tuple[Array, Mapping[str, Any]]:
        if self._is_xarray and name not in self._where:
            raise FileNotFoundError(f"{self.name} has no {name!r}, only {list(self._where)}")
        array = open_array(self._where, name, storage_options=self._options)
        return array, self._where[name].attrs if self._is_xarray else array.attrs

    def coordinate(self, axis: str, length: int) -> tuple[np.ndarray, Mapping[str, Any]]:
        """Its values, or its positions where the store has none."""
        if self._is_xarray:
            return np.asarray(self._where[axis]), self._where[axis].attrs
        try:
            array, attrs = self.array(axis)
        except (FileNotFoundError, TypeError):  # absent, or text
            return np.arange(length), {}
        if array.shape != (length,):
            raise ValueError(f"{array.name} has shape {array.shape}, but its axis is {length} long")
        return read(array, [[0]], [length], "cpu").numpy()[0], attrs

    def variable(self, name: str, grid: tuple[str, ...], select: Mapping[str, Any]) -> Variable:
        """`grid` names the axes of time and space. Of the others, one may give channels."""
        array, attrs = self.array(name)
        if array.axes is None:
            raise ValueError(f"nothing names the axes of {array.name}, as xarray would")
        extra = [axis for axis in array.axes if axis not in grid]
        if len(extra) > 1:
            raise ValueError(
                f"{name!r} has the axes {array.axes}, and only one beside {grid} can give "
                "channels: name the time axis with time=, and any others in size="
            )
        channels = [0]
        names = [name]
        for axis in extra:
            values = self.coordinate(axis, array.shape[array.axes.index(axis)])[0]
            if isinstance(select.get(axis), slice):
                raise TypeError(f"select[{axis!r}] must list values, from {values.tolist()}")
            wanted = np.ravel(select[axis]) if axis in select else values
            channels = [_position(values, each, axis) for each in wanted.tolist()]
            spec = "g" if values.dtype.kind in "iuf" else ""
            names = [f"{name}_{values[channel]:{spec}}" for channel in channels]
        axes = tuple("c" if axis in extra else axis for axis in array.axes)
        packing = cf.packing(attrs, array.dtype, getattr(array, "declared_fill", None))
        return Variable(array, axes, tuple(channels), names, packing)


def _position(values: np.ndarray, wanted: Any, axis: str) -> int:
    inexact = values.dtype.kind == "f" and not isinstance(wanted, str)
    found = np.flatnonzero(np.isclose(values, wanted, 1e-6, 0) if inexact else values == wanted)
    if not len(found):
        raise ValueError(f"there is no {axis}={wanted!r}, only {values.tolist()}")
    return int(found[0])


class Timeline:
    """A time axis.

    Attributes:
        times: datetime64 if the store's attributes give dates, and otherwise the stored numbers.
        gaps_before: For each time, how many gaps lie before it.
    """

    def __init__(self, values: np.ndarray, attrs: Mapping[str, Any]) -> None:
        dates = cf.as_dates(values, attrs)
        self.times = values if dates is None else dates
        if self.times.dtype.kind == "O":  # cftime's dates
            self.times = np.array([(each - values[0]).total_seconds() for each in values])
        steps = np.diff(self.times.astype(np.float64))
        if (bad := np.flatnonzero(~(steps > 0))).size:
            before, after = self.times[bad[0] : bad[0] + 2]
            raise ValueError(
                f"time must rise, but at position {bad[0] + 1}, {after} follows {before}"
            )
        usual = np.sort(steps)[(len(steps) - 1) // 2] if len(steps) else 1
        uneven = (steps > _GAP_RATIO * usual) | (steps < usual / _GAP_RATIO)
        self.gaps_before = np.append(0, np.cumsum(uneven))

    def period(self, between: Any) -> tuple[int, int]:
        """The start and stop positions for a slice, or for (first, last). Either may be None."""
        if between is None or isinstance(between, slice | range):
            part = slice(None) if between is None else slice(between.start, between.stop)
            if not isinstance(part.start, str) and not isinstance(part.stop, str):
                return part.indices(len(self.times))[:2]
            between = part.start, part.stop
        first, last = between
        low = 0 if first is None else self.times.searchsorted(self._time(first))
        if last is None:
            return int(low), len(self.times)
        if self.times.dtype.kind == "M":  # "2017" goes on to the end of that year
            end = self._time(last)
            end += np.ones((), end.dtype.str.replace("M8", "m8"))  # one of its own unit
            return int(low), int(self.times.searchsorted(end))
        return int(low), int(self.times.searchsorted(self._time(last), "right"))

    def _time(self, value: Any) -> Any:
        dated = self.times.dtype.kind == "M"
        is_number = isinstance(value, int | float | np.integer | np.floating)
        if dated == is_number:
            kind = "dates, such as '2017-12'" if dated else "numbers with no calendar that is known"
            raise TypeError(
                f"between has {value!r}, but the times are {kind}. For positions, give a slice"
            )
        return np.datetime64(value) if dated else value

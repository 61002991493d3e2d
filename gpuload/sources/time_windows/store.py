"""The variables and the coordinates of a store in xarray's layout."""

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuload.formats import cf, hdf5
from gpuload.formats.array import Array, chunk_counts
from gpuload.formats.cf import Packing
from gpuload.formats.open import open_array, target_of
from gpuload.formats.registry import FOLDER
from gpuload.formats.single_file import SingleFileArray
from gpuload.formats.zarr.nodes import read_node
from gpuload.reading.read import read
from gpuload.storage.location import Location

# netCDF stores an axis with no coordinate as a dataset of zeros, with this in its attribute NAME.
_BARE_AXIS = "This is a netCDF dimension but not a netCDF variable"


Overrides = Mapping[str, Mapping[str, Any]]  # attributes, by variable or coordinate


class Variable(NamedTuple):
    array: Array
    axes: tuple[str, ...]  # the one that gives its channels, such as its levels, is called "c"
    channels: tuple[int, ...]
    names: list[str]  # such as "temperature_850"
    packing: Packing
    numbered_names: tuple[str, ...] = ()  # its names in saved states, if those go by position

    def unpack(self, stored: Tensor) -> Tensor:
        """float32, with NaN where a value is missing."""
        fits = stored.element_size() <= 2 or stored.dtype == torch.float32
        return _unpack(stored.to(torch.float32 if fits else torch.float64), self.packing).float()


def _unpack(exact: Tensor, packing: Packing) -> Tensor:
    scale, offset, missing, wrap = packing
    values = exact
    if wrap:
        top_bit = exact < 0 if wrap > 0 else exact >= -wrap / 2
        values = torch.where(top_bit, exact + float(wrap), exact)
    if (scale, offset) != (1, 0):
        values = values * scale + offset
    for mark in missing:
        values = torch.where(exact == mark, torch.nan, values)
    return values


class Coordinate(NamedTuple):
    values: np.ndarray
    attrs: Mapping[str, Any]
    numbered: bool = False  # it is stored as text or dates, and can be addressed by position too


class Store:
    """A zarr group, a netCDF-4 file, or an open `xarray.Dataset`."""

    def __init__(
        self, where: Any, options: Mapping[str, Any] | None, attributes: Overrides
    ) -> None:
        self._attributes = attributes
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
        if _is_bare_axis(array):  # a variable of the same name is stored under another
            array = open_array(self._where, f"_nc4_non_coord_{name}", storage_options=self._options)
        return array, self._attrs(name, self._where[name] if self._is_xarray else array)

    def _attrs(self, name: str, array: Any) -> dict[str, Any]:
        return {**array.attrs, **self._attributes.get(name, {})}

    def coordinate(self, axis: str, length: int) -> Coordinate:
        """Its values, or its positions where the store has none."""
        if self._is_xarray:
            values, attrs = np.asarray(self._where[axis]), self._attrs(axis, self._where[axis])
            found: Coordinate | None = Coordinate(_decoded(axis, values, attrs), attrs)
        else:
            found = self._stored_coordinate(axis)
        if found is None:
            return Coordinate(np.arange(length), {})
        if found.values.shape != (length,):
            raise ValueError(
                f"{axis!r} in {self.name} has shape {found.values.shape}, but its axis is "
                f"{length} long"
            )
        return found

    def _stored_coordinate(self, axis: str) -> Coordinate | None:
        target = target_of(self._where, axis, self._options)
        if target is None:  # an open h5py group
            if axis not in self._where:
                return None
            if self._where[axis].dtype.kind in "OS":
                return Coordinate(_decoded(axis, self._where[axis][()], {}), {}, numbered=True)
            return self._read_coordinate(axis, open_array(self._where, axis))
        groups = target.key.split("/")[:-1]
        for depth in range(len(groups), -1, -1):  # a netCDF group also has its parents' axes
            key = "/".join([*groups[:depth], axis])
            try:
                array = target.format.open(target.location, key if target.key else "")
            except FileNotFoundError:
                continue
            except TypeError:  # it holds no numbers, so its own library reads it
                if target.format is FOLDER:
                    values = _read_with_zarr(target.location)
                else:
                    values = hdf5.read_text(target.location, key)
                return Coordinate(_decoded(axis, values, {}), {}, numbered=True)
            return self._read_coordinate(axis, array)
        return None

    def _read_coordinate(self, axis: str, array: Array) -> Coordinate | None:
        if _is_bare_axis(array):
            return None
        if array.ndim != 1:
            raise ValueError(f"{array.name} has shape {array.shape}, but a coordinate has one axis")
        values = read(array, [[0]], array.shape, "cpu").numpy()[0]
        attrs = self._attrs(axis, array)
        fill = cf.netcdf_fill(attrs, array.fill_value)
        return Coordinate(_decoded(axis, values, attrs, fill), attrs)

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
        numbered_names: tuple[str, ...] = ()
        for axis in extra:
            coordinate = self.coordinate(axis, array.shape[array.axes.index(axis)])
            values = coordinate.values
            if isinstance(select.get(axis), slice):
                raise TypeError(f"select[{axis!r}] must list values, from {values.tolist()}")
            channels = list(range(len(values)))
            if axis in select:
                channels = [_position(coordinate, each, axis) for each in np.ravel(select[axis])]
            spec = "g" if values.dtype.kind in "iuf" else ""
            names = [f"{name}_{values[channel]:{spec}}" for channel in channels]
            if coordinate.numbered:
                numbered_names = tuple(f"{name}_{channel}" for channel in channels)
        axes = tuple("c" if axis in extra else axis for axis in array.axes)
        if isinstance(array, SingleFileArray):
            fill = cf.netcdf_fill(attrs, array.fill_value)
        else:
            fill = cf.zarr_fill(name, attrs, getattr(array, "declared_fill", None))
        packing = cf.packing(name, attrs, array.dtype, fill)
        return Variable(array, axes, tuple(channels), names, packing, numbered_names)


def _is_bare_axis(array: Array) -> bool:
    return str(array.attrs.get("NAME")).startswith(_BARE_AXIS)


def _read_with_zarr(location: Location) -> np.ndarray:
    """A small array, whose codecs have been checked. zarr-python gets a copy of its files."""
    import zarr
    from zarr.core.buffer.cpu import Buffer

    if (node := read_node(location)) is None:
        raise location.not_found()
    document = "zarr.json" if "node_type" in node.metadata else ".zarray"
    files: dict[str, Any] = {document: Buffer.from_bytes(json.dumps(node.metadata).encode())}
    array = zarr.open_array(zarr.storage.MemoryStore(files, read_only=True), mode="r")
    for index in np.ndindex(chunk_counts(array.shape, array.shards or array.chunks)):
        key = array.metadata.encode_chunk_key(index)
        if (extent := location.child(key).find()) is not None:
            files[key] = Buffer.from_bytes(extent.read().tobytes())
    return np.asarray(array[...])


def _decoded(
    name: str, values: np.ndarray, attrs: Mapping[str, Any], fill: Any = None
) -> np.ndarray:
    """A coordinate's numbers unpacked, or its text as `str`."""
    if values.dtype.kind in "iuf":
        packing = cf.packing(name, attrs, values.dtype, fill)
        exact = values.astype(np.float64)
        unpacked = _unpack(torch.from_numpy(exact), packing).numpy()
        return values if np.array_equal(unpacked, exact) else unpacked
    items = values.tolist()
    if values.dtype == "S1" and values.ndim == 2:  # netCDF's rows of characters
        items = [b"".join(row) for row in items]
    if all(isinstance(each, bytes | str) for each in items):
        return np.array([v.decode(errors="replace") if isinstance(v, bytes) else v for v in items])
    return values


def _position(coordinate: Coordinate, wanted: Any, axis: str) -> int:
    values = coordinate.values
    if isinstance(wanted, np.generic) and wanted.dtype.kind not in "mM":
        wanted = wanted.item()
    if coordinate.numbered and isinstance(wanted, int):
        if str(wanted) in values.tolist() and values.tolist().index(str(wanted)) != wanted:
            raise ValueError(
                f"{axis}={wanted} could be a name or a position: give select= one of the names "
                f"{values.tolist()}, in quotes"
            )
        if 0 <= wanted < len(values):
            return wanted
    is_date = values.dtype.kind == "M" and isinstance(wanted, str)
    found = np.flatnonzero(values == (np.datetime64(wanted) if is_date else wanted))
    if not len(found) and values.dtype.kind == "f" and not isinstance(wanted, str):
        found = np.flatnonzero(np.isclose(values, wanted, 1e-6, 0))
    if not len(found):
        raise ValueError(f"there is no {axis}={wanted!r}, only {values.tolist()}")
    if len(found) > 1:
        raise ValueError(
            f"{axis}={wanted!r} is at each of the positions {found.tolist()}: leave it out of "
            "select= to take all, or choose with xarray's isel and pass the dataset"
        )
    return int(found[0])

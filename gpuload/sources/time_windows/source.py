"""`gl.time_windows`: several variables of a grid, at times around each sample's own."""

import copy
import functools
import itertools
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from gpuload import random
from gpuload.common.fingerprint import digest
from gpuload.common.moments import Moments
from gpuload.common.options import as_names, check_int
from gpuload.common.progress import progress
from gpuload.formats.array import Array
from gpuload.formats.open import ArrayLike, target_of
from gpuload.reading.reader import Reader
from gpuload.sources.core import tree
from gpuload.sources.core.batch import Entries
from gpuload.sources.core.builtin import BuiltinSource, Partition
from gpuload.sources.core.details import Details
from gpuload.sources.core.unread import UnreadPatches, patch_windows, read_all
from gpuload.sources.images import scan
from gpuload.sources.images.image import Image
from gpuload.sources.time_windows.store import Overrides, Store, Variable
from gpuload.sources.time_windows.timeline import Timeline
from gpuload.storage import paths
from gpuload.tables.column import Column


class TimeWindows(BuiltinSource):
    """See `gl.time_windows`. It has no samples until `during` gives it a period.

    Attributes:
        channels: For each entry, the names of its channels, such as "temperature_850".
        times: The whole time axis, which the batch's `t` indexes.
    """

    _shares_data = True
    _reads_storage = True
    _open_again: Callable[[], "TimeWindows"] | None = None  # if its store can be rewritten
    _reads_only_patches = True

    def __init__(
        self,
        name: str,
        variables: dict[str, list[Variable]],
        offsets: dict[str, np.ndarray],
        timeline: Timeline,
        lengths: dict[str, int],
        size: dict[str, int],
        wrap: str | None,
    ) -> None:
        self._name = name
        self._variables = variables
        self._offsets = offsets
        self._timeline = timeline
        self._size = size
        self._wrap = wrap
        self._axes = (*size, *(lengths.keys() - size.keys()))  # the last is time
        # How many origins a patch can have along each axis.
        room = {axis: lengths[axis] - size[axis] + 1 for axis in size}
        self._room = np.array([lengths[a] if a == wrap and n > 1 else n for a, n in room.items()])
        self._period = (0, 0)
        self._centres = np.empty(0, np.int64)  # each sample's `t`
        self.channels = {e: [n for v in listed for n in v.names] for e, listed in variables.items()}
        self.times = timeline.times

    def _during(self, low: int, high: int) -> "TimeWindows":
        """The windows that lie wholly between these positions in time, and have no gap in them."""
        offsets = np.concatenate([[0], *self._offsets.values()])
        before, after = int(offsets.min()), int(offsets.max())
        centres = np.arange(low - before, high - after)
        gaps = self._timeline.gaps_before
        result = copy.copy(self)
        result._period = low, high
        result._centres = centres[gaps[centres + before] == gaps[centres + after]]
        if not len(result):
            raise ValueError(
                f"no window of {after - before + 1} evenly spaced times fits in the "
                f"{max(high - low, 0)} from position {low} on; the store has {self.times[0]} to "
                f"{self.times[-1]}"
            )
        return result

    def __len__(self) -> int:
        return len(self._centres)

    def __repr__(self) -> str:
        first, last = self.times[self._centres[[0, -1]]]
        lines = [f"\n    {e}: {self.channels[e]} at {o.tolist()}" for e, o in self._offsets.items()]
        return f"{len(self):,} time windows of {self._size}, {first} to {last}{''.join(lines)}"

    def _refresh(self) -> None:
        """Values are read for each batch, but what they mean was read once."""
        if self._open_again is None:
            return
        if self._meaning(self._open_again()) != self._meaning(self):
            raise ValueError(
                f"the times, levels or packing of {self._name} have changed since it was opened: "
                "call gl.time_windows again, and make a new loader"
            )

    def _meaning(self, source: "TimeWindows") -> tuple[Any, ...]:
        """The times of this period in `source`, and its variables."""
        times = source.times[slice(*self._period)].tobytes()
        variables = [source._describe(v) for listed in source._variables.values() for v in listed]
        return times, source._timeline.calendar_date(0), variables

    def identity(self) -> dict[str, Any]:
        timeline = self._timeline
        # "times" and "channels" are as the first release hashed them, for the states that it saved.
        times = self.times if timeline.numbers is None else timeline.numbers
        channels = {
            entry: [name for each in variables for name in each.numbered_names or each.names]
            for entry, variables in self._variables.items()
        }
        result = {
            "kind": "time_windows",
            "store": self._name,
            "times": digest(times[self._centres].astype(np.float64)),
            "size": self._size,
            "channels": digest(channels),
            "offsets": {entry: offsets.tolist() for entry, offsets in self._offsets.items()},
        }
        if timeline.was_rounded:
            del result["times"]
        return result

    def _details(self) -> Details:
        variables = [each for listed in self._variables.values() for each in listed]
        return {
            "dates": self._hash_dates,
            "variables": lambda: (self._wrap, [*map(self._describe, variables)]),
            "voxels": lambda: tree.probe_voxels(self),
        }

    def _hash_dates(self) -> str:
        used = np.zeros(len(self.times), bool)
        for step in np.unique(np.concatenate([[0], *self._offsets.values()])):
            used[self._centres + step] = True
        ends = [self._timeline.calendar_date(position) for position in self._centres[[0, -1]]]
        return digest(self._centres, self.times[used].astype(np.float64), ends)

    def _describe(self, variable: Variable) -> tuple[Any, ...]:
        """All that decides a variable's samples, but not its length in time: a store may grow."""
        array, axes, channels, names, (scale, offset, missing, wrap), _ = variable
        shape = [n for axis, n in zip(axes, array.shape, strict=True) if axis != self._axes[-1]]
        marks = sorted(map(float, missing))
        return names, axes, shape, channels, array.dtype.name, scale, offset, marks, wrap

    def column(self, name: str) -> Column:
        return Column(self._centres) if name == "t" else super().column(name)

    def _partition(self, by: tuple[str, ...]) -> Partition:
        if by not in ((), ("t",)):
            raise ValueError("time windows overlap, so they can only be split into periods")
        low, high = self._period

        def build(kept: np.ndarray) -> TimeWindows:
            first, last = np.flatnonzero(kept)[[0, -1]].tolist()
            return self._during(low + first, low + last + 1)

        return Partition([Column(self.times[low:high].astype(np.float64))], build, consecutive=True)

    def _origins(self, keys: np.ndarray) -> np.ndarray:
        return random.below(random.fold(keys[:, None], np.arange(len(self._size))), self._room)

    def _patches(self, t: np.ndarray, origins: np.ndarray) -> list[UnreadPatches]:
        """For each variable of each entry, a patch for each sample and each of its times."""
        size = tuple(self._size.values())
        pad: Any = "wrap" if self._wrap else None
        result = []
        for entry, variables in self._variables.items():
            steps = len(self._offsets[entry])
            times = t[:, None] + self._offsets[entry]
            timed = np.column_stack([origins.repeat(steps, 0), times.ravel()])
            for array, axes, channels, *_ in variables:
                corners = timed if self._axes[-1] in axes else timed[::steps]  # a static one, once
                inputs = [(array, patch_windows(axes, channels, self._axes, size))] * len(corners)
                shape = (len(channels), *size)
                pads = [pad] * len(corners)
                result.append(UnreadPatches(inputs, corners, shape, pads, array.dtype))
        return result

    def _patches_to_read(self, indices: np.ndarray, keys: np.ndarray) -> list[UnreadPatches]:
        return self._patches(self._centres[indices], self._origins(keys))

    def _gather_entries(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Entries:
        t = self._centres[indices]
        origins = self._origins(keys)
        packed = iter(read_all(self._patches(t, origins), reader, together=True))
        entries: Entries = {}
        for entry, variables in self._variables.items():
            shape = (len(t), -1, len(self._offsets[entry]), *self._size.values())  # (B, C, T, ...)
            values = [each.unpack(next(packed)).unflatten(0, (len(t), -1)) for each in variables]
            values = [each.transpose(1, 2).expand(shape) for each in values]
            entries[entry] = torch.cat(values, 1).contiguous()
        return entries | {"t": t, "origin": origins}

    def statistics(self) -> dict[str, dict[str, list[float]]]:
        """For each entry, the "mean", "std", "min" and "max" of each channel, ignoring NaN.

        They cover the whole grid, but only this source's period, so nothing leaks across a split.
        """
        summaries: dict[tuple[str, str], list[dict[str, float]]] = {}
        result = {}
        for entry, variables in self._variables.items():
            channels = []
            for variable in variables:
                if (key := (variable.array.name, variable.names[0])) not in summaries:
                    summaries[key] = [each.summary() for each in self._moments(variable)]
                channels += summaries[key]
            result[entry] = {
                n: [each[n] for each in channels] for n in ("mean", "std", "min", "max")
            }
        return result

    def _moments(self, variable: Variable) -> list[Moments]:
        axes = self._axes
        image = Image(variable.array, variable.axes, variable.channels, ())
        low = np.zeros(len(axes), np.int64)
        high = np.array([image.lengths.get(axis, 1) for axis in axes])
        if axes[-1] in variable.axes:
            low[-1], high[-1] = self._period
        moments = [Moments() for _ in variable.channels]
        blocks = list(scan.blocks(image, axes, low, high))
        for block in progress(blocks, variable.names[0], "block"):
            values = variable.unpack(torch.from_numpy(scan.read_patches([block], axes)[0]))
            for each, channel in zip(moments, values.numpy(), strict=True):
                each.add(channel)
        return moments


def _parse_offsets(entry: str, given: Any) -> np.ndarray:
    offsets = np.ravel(given)
    if not len(offsets) or not all(isinstance(each, numbers.Integral) for each in offsets):
        raise ValueError(f"the offsets of {entry!r}, {given!r}, must be integers, in time steps")
    if entry in ("t", "origin", "index"):
        raise ValueError(f"an entry cannot be named {entry!r}: the batch uses that name")
    return offsets.astype(np.int64)


def _names_by_entry(variables: Any, offsets: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    by_entry = variables if isinstance(variables, Mapping) else dict.fromkeys(offsets, variables)
    names = {entry: as_names(each) for entry, each in by_entry.items()}
    if names.keys() != offsets.keys() or not all(names.values()):
        raise ValueError(f"variables={variables!r} must name some for each of {list(offsets)}")
    return names


def _axis_lengths(arrays: list[Array]) -> dict[str, int]:
    lengths: dict[str, int] = {}
    for array in arrays:
        for axis, length in zip(array.axes or (), array.shape, strict=False):
            if lengths.setdefault(axis, length) != length:
                raise ValueError(f"{array.name} has {length} along {axis!r}, not {lengths[axis]}")
    return lengths


def _patch_size(
    arrays: list[Array], lengths: dict[str, int], size: Mapping[str, int], time: str, select: Any
) -> dict[str, int]:
    """The grid is the last two spatial axes that every variable has, and any others in `size`."""
    not_spatial = (time, *select)
    shared = [axis for axis in lengths if all(axis in (array.axes or ()) for array in arrays)]
    plane = [axis for axis in shared if axis not in not_spatial][-2:]
    patch = {axis: size.get(axis, lengths[axis]) for axis in lengths if axis in (*plane, *size)}
    for axis, length in patch.items():
        if check_int(f"size[{axis!r}]", length) > lengths[axis] or axis in not_spatial:
            raise ValueError(f"size has {axis}={length}, which does not fit the grid, {lengths}")
    if not patch or time in select or not patch.keys() <= set(shared):
        found = {array.name: array.axes for array in arrays}
        raise ValueError(f"the variables need a grid in common beside {time!r}, but have {found}")
    return patch


def time_windows(
    store: ArrayLike,
    variables: str | Sequence[str] | Mapping[str, Sequence[str]],
    offsets: Mapping[str, int | Sequence[int]],
    *,
    select: Mapping[str, npt.ArrayLike] | None = None,
    between: tuple[Any, Any] | slice | None = None,
    size: Mapping[str, int] | None = None,
    wrap: str | None = None,
    time: str = "time",
    attributes: Overrides | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> TimeWindows:
    """A sample for each time that has all its neighbours, with no gap between them.

    Each entry is float32, (B, C, T, Y, X), unpacked, with NaN for missing values. Each level of
    each variable is a channel. A variable with no time axis is repeated. The batch also holds `t`
    and `origin`.

    Args:
        store: The path or URL of a zarr group or a netCDF-4 file, or an `xarray.Dataset`.
        variables: Their names, or a dict with the names for each entry.
        offsets: For each entry its times in steps, as in `{"input": [-1, 0], "target": [1, 2]}`.
        select: The levels to take, by their values, as in `{"level": [500, 850]}`.
        between: The first and last time, as in `("1979", "2017")`, or a slice of positions.
        size: Take a patch of this size, by axis names, at a random place. The default is the whole
            grid.
        wrap: A periodic axis, such as "longitude". A patch may cross its end.
        time: The name of the time axis.
        attributes: Those to use in place of a variable's or a coordinate's stored ones, as in
            `{"rain": {"missing_value": 0}}`.
    """
    if not isinstance(offsets, Mapping) or not offsets:
        raise TypeError("offsets must name each entry, as in {'input': [-1, 0], 'target': [1]}")
    names = _names_by_entry(variables, offsets)
    distinct_names = dict.fromkeys(itertools.chain(*names.values()))
    select = select or {}
    size = size or {}
    attributes = attributes or {}

    opened = Store(store, storage_options, attributes)
    arrays = [opened.array(name)[0] for name in distinct_names]
    lengths = _axis_lengths(arrays)
    if unknown := {time, *select, *size, *as_names(wrap)} - lengths.keys():
        raise ValueError(f"no variable has the axis {min(unknown)!r}: they have {list(lengths)}")
    if unknown := attributes.keys() - {*distinct_names, *lengths}:
        raise ValueError(f"attributes= names {min(unknown)!r}, which is no variable or axis in use")
    patch = _patch_size(arrays, lengths, size, time, select)
    axes = (time, *patch)
    by_name = {name: opened.variable(name, axes, select) for name in distinct_names}
    timeline = Timeline(*opened.coordinate(time, lengths[time]))

    source = TimeWindows(
        opened.name,
        {entry: [by_name[name] for name in names[entry]] for entry in offsets},
        {entry: _parse_offsets(entry, given) for entry, given in offsets.items()},
        timeline,
        {axis: lengths[axis] for axis in axes},
        patch,
        wrap,
    )
    if target_of(store, options=storage_options) is not None:
        is_local = isinstance(store, str | os.PathLike) and not paths.is_url(store)
        where = paths.local_path(store) if is_local else store  # type: ignore[arg-type]
        options = {"select": select, "size": size, "wrap": wrap, "time": time}
        source._open_again = functools.partial(
            time_windows,
            where,
            names,
            dict(offsets),
            attributes=attributes,
            storage_options=storage_options,
            **copy.deepcopy(options),  # type: ignore[arg-type]
        )
    return source._during(*timeline.period(between))

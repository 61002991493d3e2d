"""`gl.time_windows`: several variables of a grid, at times around each sample's own."""

import copy
import itertools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gpuload import random
from gpuload.common.fingerprint import digest
from gpuload.common.moments import Moments
from gpuload.common.options import as_names, check_int
from gpuload.common.progress import progress
from gpuload.reading.reader import Reader
from gpuload.sources.core import cutouts
from gpuload.sources.core.batch import Parts
from gpuload.sources.core.cutouts import Cutouts
from gpuload.sources.core.source import Source
from gpuload.sources.images import scan
from gpuload.sources.images.collection import Image
from gpuload.sources.time_windows.store import Store, Timeline, Variable
from gpuload.tables.column import Column


class TimeWindows(Source):
    """See `gl.time_windows`.

    Attributes:
        channels: For each entry, the names of its channels, such as "temperature_850".
        times: The whole time axis, which the batch's `t` indexes.
    """

    entangled = in_periods = reads_storage = True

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
        self._name, self._variables, self._offsets = name, variables, offsets
        self._timeline, self._lengths, self._size, self._wrap = timeline, lengths, size, wrap
        self._axes = (*size, *(lengths.keys() - size.keys()))  # the last is time
        room = [
            lengths[a] if a == wrap and n < lengths[a] else lengths[a] - n + 1
            for a, n in size.items()
        ]
        self._room = np.array(room)
        self.channels = {
            entry: [n for v in own for n in v.names] for entry, own in variables.items()
        }
        self.times = timeline.times
        self._period, self._centres = (0, 0), np.empty(0, np.int64)

    def during(self, low: int, high: int) -> "TimeWindows":
        """The windows that lie wholly within these positions, and have no gap in them."""
        every = np.concatenate([[0], *self._offsets.values()])
        before, after = int(every.min()), int(every.max())
        centres, stretch = np.arange(low - before, high - after), self._timeline.stretch
        result = copy.copy(self)
        result._period = low, high
        result._centres = centres[stretch[centres + before] == stretch[centres + after]]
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

    def identity(self) -> dict[str, Any]:
        return {
            "kind": "time_windows",
            "store": self._name,
            "times": digest(self.times[self._centres].astype(np.float64)),
            "size": self._size,
            "channels": digest(self.channels),
            "offsets": {entry: offsets.tolist() for entry, offsets in self._offsets.items()},
        }

    def column(self, name: str) -> Column:
        return Column(self._centres) if name == "t" else super().column(name)

    def units(self, by: tuple[str, ...]) -> list[Column]:
        if by not in ((), ("t",)):
            raise ValueError("time windows overlap, so they can only be split into periods")
        return [Column(self.times[slice(*self._period)].astype(np.float64))]

    @property
    def unit_count(self) -> int:
        return self._period[1] - self._period[0]

    def part(self, kept: np.ndarray) -> Source:
        first, last = (self._period[0] + np.flatnonzero(kept)[[0, -1]]).tolist()
        return self.during(first, last + 1)

    def gather(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Parts:
        t, size = self._centres[indices], tuple(self._size.values())
        origin = random.below(random.fold(keys[:, None], np.arange(len(size))), self._room)
        wanted = []
        for entry, variables in self._variables.items():
            times = t[:, None] + self._offsets[entry]
            corners = np.column_stack([origin.repeat(times.shape[1], 0), times.ravel()])
            for array, axes, channels, *_ in variables:
                own = corners if self._axes[-1] in axes else corners[:: times.shape[1]]
                origins = [(array, cutouts.template(axes, channels, self._axes, size))] * len(own)
                pads: list[Any] = ["wrap" if self._wrap else None] * len(own)
                wanted.append(Cutouts(origins, own, (len(channels), *size), pads))
        stored = iter(cutouts.read_all(wanted, reader, together=True))
        found: Parts = {}
        for entry, variables in self._variables.items():
            steps = len(self._offsets[entry])
            layers = [each.unpack(next(stored)).unflatten(0, (len(t), -1)) for each in variables]
            layers = [each.transpose(1, 2).expand(-1, -1, steps, *size) for each in layers]
            found[entry] = torch.cat(layers, 1).contiguous()
        return found | {"t": t, "origin": origin}

    def statistics(self) -> dict[str, dict[str, list[float]]]:
        """For each entry, the "mean", "std", "min" and "max" of each channel, ignoring NaN.

        They cover the whole grid and only this source's period, so none leaks across a split.
        """
        every = {
            each.array.name + each.names[0]: each
            for own in self._variables.values()
            for each in own
        }
        found = {key: self._moments(each) for key, each in every.items()}
        return {
            entry: {
                name: [m.summary()[name] for v in own for m in found[v.array.name + v.names[0]]]
                for name in ("mean", "std", "min", "max")
            }
            for entry, own in self._variables.items()
        }

    def _moments(self, variable: Variable) -> list[Moments]:
        image, axes = Image(variable.array, variable.axes, variable.channels, ()), self._axes
        low, high = np.zeros(len(axes), np.int64), np.array([image.lengths.get(a, 1) for a in axes])
        if axes[-1] in variable.axes:
            low[-1], high[-1] = self._period
        moments = [Moments() for _ in variable.channels]
        for box in progress(list(scan.blocks(image, axes, low, high)), variable.names[0], "block"):
            values = variable.unpack(torch.from_numpy(scan.read_boxes([box], axes)[0]))
            for each, channel in zip(moments, values.numpy(), strict=True):
                each.add(channel)
        return moments


def _offsets(entry: str, given: Any) -> np.ndarray:
    offsets = np.ravel(given)
    if not len(offsets) or not all(isinstance(each, numbers.Integral) for each in offsets):
        raise ValueError(
            f"the offsets of {entry!r}, {given!r}, must be whole numbers of time steps"
        )
    if entry in ("t", "origin", "index"):
        raise ValueError(f"an entry cannot be named {entry!r}: the batch uses that name")
    return offsets.astype(np.int64)


def time_windows(
    store: Any,
    variables: str | Sequence[str] | Mapping[str, Sequence[str]],
    offsets: Mapping[str, int | Sequence[int]],
    *,
    select: Mapping[str, Any] | None = None,
    between: Any = None,
    size: Mapping[str, int] | None = None,
    wrap: str | None = None,
    time: str = "time",
    storage_options: Mapping[str, Any] | None = None,
) -> TimeWindows:
    """A sample for each time that has all its neighbours, with no gap between them.

    Each entry is float32, (B, C, T, Y, X), unpacked, with NaN for missing values. Each level of
    each variable is a channel, and a variable with no time axis is repeated. With them come `t` and
    `origin`.

    Args:
        store: The path or URL of a zarr group or a netCDF-4 file, or an `xarray.Dataset`.
        variables: Their names; or a dict with those for each entry.
        offsets: For each entry its times in steps, as in `{"input": [-1, 0], "target": [1, 2]}`.
        select: The levels to take, by their values, as in `{"level": [500, 850]}`.
        between: The first and last time, as in `("1979", "2017")`; or a slice of positions.
        size: Take a crop at a random place, by axis names. The default is the whole grid.
        wrap: An axis that goes round, such as "longitude", so that a crop may cross its end.
        time: The name of the time axis.
    """
    if not isinstance(offsets, Mapping) or not offsets:
        raise TypeError("offsets must name each entry, as in {'input': [-1, 0], 'target': [1]}")
    listed = variables if isinstance(variables, Mapping) else dict.fromkeys(offsets, variables)
    names = {entry: as_names(own) for entry, own in listed.items()}
    if names.keys() != offsets.keys() or not all(names.values()):
        raise ValueError(f"variables={variables!r} must name some for each of {list(offsets)}")
    opened, select, size = Store(store, storage_options), select or {}, size or {}
    lengths: dict[str, int] = {}
    arrays = [opened.array(name)[0] for name in dict.fromkeys(itertools.chain(*names.values()))]
    for array in arrays:
        for axis, length in zip(array.axes or (), array.shape, strict=False):
            if lengths.setdefault(axis, length) != length:
                raise ValueError(f"{array.name} has {length} along {axis!r}, not {lengths[axis]}")
    if unknown := {time, *select, *size, *as_names(wrap)} - lengths.keys():
        raise ValueError(f"no variable has the axis {min(unknown)!r}: they have {list(lengths)}")
    # The grid is the last two axes of those that every variable has.
    common = [
        a for a in lengths if a not in (time, *select) and all(a in (x.axes or ()) for x in arrays)
    ]
    crop = {axis: lengths[axis] for axis in lengths if axis in (*common[-2:], *size)} | dict(size)
    for axis, length in crop.items():
        if check_int(f"size[{axis!r}]", length) > lengths[axis] or axis in (time, *select):
            raise ValueError(f"size has {axis}={length}, which does not fit the grid, {lengths}")
    if not crop or time in select or any(not crop.keys() <= set(x.axes or ()) for x in arrays):
        found = {array.name: array.axes for array in arrays}
        raise ValueError(f"the variables need a grid in common beside {time!r}, but have {found}")
    outer = (time, *crop)
    made = {n: opened.variable(n, outer, select) for n in set(itertools.chain(*names.values()))}
    timeline = Timeline(*opened.coordinate(time, lengths[time]))
    source = TimeWindows(
        opened.name,
        {entry: [made[name] for name in names[entry]] for entry in offsets},
        {entry: _offsets(entry, given) for entry, given in offsets.items()},
        timeline,
        {axis: lengths[axis] for axis in outer},
        crop,
        wrap,
    )
    return source.during(*timeline.span(between))

"""`Image`: one array of a collection, with what its axes and channels mean."""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gpuload.formats.array import Array
from gpuload.formats.space import UNKNOWN, Space
from gpuload.reading.reader import Reader
from gpuload.sources.core.unread import PatchWindows, UnreadPatches, patch_windows, read_all

_AXIS_ALIASES = {"channel": "c", "channels": "c"}


class Line(NamedTuple):
    """Along one axis, a grid's voxel `i` starts at `start + i * ratio` in the array's voxels.

    A negative ratio is a flip.
    """

    start: float
    ratio: float

    def in_whole_voxels(self) -> "Line":
        return Line(round(self.start), math.copysign(1, self.ratio))


_AS_STORED = Line(0, 1)


@functools.lru_cache(4096)
def _shifts_and_flips(lines: tuple[Line, ...]) -> tuple[tuple[int, ...], tuple[bool, ...]]:
    """What the reader does. A shift is the whole voxels of a start, in the line's own direction."""
    shifts = tuple(math.floor(start if ratio > 0 else -start) for start, ratio in lines)
    return shifts, tuple(ratio < 0 for _, ratio in lines)


class Grid(NamedTuple):
    """The voxels that an image is delivered as, where those are not its array's."""

    lengths: dict[str, int]
    lines: dict[str, Line]
    spans: dict[str, tuple[int, ...]]  # where the array starts and ends, unless the grid does too
    repeated: tuple[str, ...] = ()  # the axes along which its one plane holds everywhere

    def line(self, axis: str) -> Line:
        return self.lines.get(axis, _AS_STORED)


class Image(NamedTuple):
    """One array, with what its axes and channels mean. `numpy.asarray` reads all of it."""

    array: Array
    axes: tuple[str, ...]  # lower case; "c" is the channel axis
    channels: tuple[int, ...]  # the numbers of the chosen channels, in output order
    channel_names: tuple[str, ...]  # of the chosen ones; empty if the store names none
    implied: bool = False  # nothing names the axes, so they are taken to be the usual ones
    statistics: np.ndarray | None = None  # (timepoints or 1, statistics, channels)
    by_timepoint: bool = False
    space: Space = UNKNOWN
    is_label: bool = False  # by its OME-Zarr metadata
    dtype: np.dtype | None = None  # to deliver, if not the stored one
    grid: Grid | None = None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """The chosen channels, with the axes in the order of `axes`."""
        spatial = tuple(axis for axis in self.axes if axis != "c")
        size = tuple(self.lengths.values())
        inputs = [(self.array, self.windows(spatial, size))]
        corner = np.zeros((1, len(size)), np.int64)
        shape = (len(self.channels), *size)
        unread = UnreadPatches(inputs, corner, shape, [None], self.dtype or self.array.dtype)
        values = read_all([unread], Reader(None))[0].numpy()[0]
        values = np.moveaxis(values, 0, self.axes.index("c")) if "c" in self.axes else values[0]
        return np.asarray(values, dtype)

    @property
    def spacing(self) -> dict[str, float]:
        """The voxel size in micrometres, along each axis for which it is known."""
        sizes = self.space.in_micrometres(self.space.scale)
        return {axis: sizes[axis] for axis in self.axes if axis != "c" and sizes.get(axis, 0) > 0}

    @property
    def offset(self) -> dict[str, float]:
        """Where the first voxel's centre lies, in micrometres, along the axes of `spacing`."""
        starts = self.space.in_micrometres(self.space.translation or self.space.position or {})
        return {axis: starts.get(axis, 0.0) for axis in self.spacing}

    @property
    def lengths(self) -> dict[str, int]:
        """The length of each axis but the channels'."""
        if self.grid is not None:
            return self.grid.lengths
        return {a: n for a, n in zip(self.axes, self.array.shape, strict=True) if a != "c"}

    def windows(self, axes: tuple[str, ...], size: tuple[int, ...]) -> PatchWindows:
        """The windows of a patch at the origin. The arguments are those of `patch_windows`."""
        if self.grid is None:
            return patch_windows(self.axes, self.channels, axes, size)
        stored = self.axes
        if self.grid.repeated:
            stored = tuple("" if axis in self.grid.repeated else axis for axis in stored)
        shift, flipped = _shifts_and_flips(tuple(map(self.grid.line, self.axes)))
        return patch_windows(stored, self.channels, axes, size, shift, flipped)

    @property
    def channel_keys(self) -> list[str]:
        """What statistics call the channels: by name if all have their own, else by number."""
        names = self.channel_names
        distinct = all(names) and len(set(names)) == len(set(self.channels))
        return list(names) if distinct else [str(channel) for channel in self.channels]

    def pick(self, channel: str | int | None) -> "Image":
        """One of the chosen channels, by name or position. None keeps them all."""
        if channel is None:
            return self
        at = channel_number(channel, self.channel_names, len(self.channels), self.array.name)
        return self._replace(
            channels=self.channels[at : at + 1],
            channel_names=self.channel_names[at : at + 1],
            statistics=None if self.statistics is None else self.statistics[..., at : at + 1],
        )

    def statistics_at(self, t: int) -> np.ndarray:
        assert self.statistics is not None
        values = self.statistics[t if self.by_timepoint else 0 :][:1]
        if not len(values) or np.isnan(values).any():
            raise ValueError(f"{self.array.name} lacks some of its statistics at t={t}")
        return values[0]


def axis_names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(_AXIS_ALIASES.get(name.lower(), name.lower()) for name in names)


def channel_number(wanted: str | int, names: tuple[str, ...], count: int, where: str) -> int:
    if isinstance(wanted, str):
        if names.count(wanted) == 1:
            return names.index(wanted)
    elif -count <= wanted < count:
        return int(wanted) % count
    problem = "more than one" if wanted in names else "no"
    known = f"one of {list(names)}, or " if names else ""
    raise ValueError(
        f"{where} has {problem} channel {wanted!r}: give {known}a number from 0 to {count - 1}"
    )

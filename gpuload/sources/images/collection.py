"""`gl.images`: a lazy, named collection of images."""

import copy
import numbers
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuload.common.fingerprint import digest
from gpuload.common.options import check_choice
from gpuload.formats.array import Array
from gpuload.formats.open import is_group, open_array, open_target, target_of
from gpuload.formats.zarr import ome
from gpuload.sources.images import stored_stats
from gpuload.sources.images.discover import Entry, find_entries, path_of
from gpuload.storage.location import Location

_IMPLIED_AXES = {2: "yx", 5: "tczyx"}
_AXIS_ALIASES = {"channel": "c", "channels": "c"}


class AxesError(ValueError):
    """An array's axes are not named, each once."""

    def __init__(self, message: str, ndim: int = 0) -> None:
        super().__init__(message)
        self.ndim = ndim


class Image(NamedTuple):
    """One array, with what its axes and channels mean."""

    array: Array
    axes: tuple[str, ...]  # lower case; "c" is the channel axis
    channels: tuple[int, ...]  # the chosen ones, in output order
    channel_names: tuple[str, ...]  # of the chosen ones; empty if the store names none
    implied: bool = False  # nothing names the axes, which are taken to be the usual ones
    statistics: np.ndarray | None = None  # (timepoints or 1, statistics, channels)
    by_timepoint: bool = False

    @property
    def lengths(self) -> dict[str, int]:
        """The length of each axis but the channels'."""
        return {a: n for a, n in zip(self.axes, self.array.shape, strict=True) if a != "c"}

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
        at = _channel(channel, self.channel_names, len(self.channels), self.array.name)
        return self._replace(
            channels=self.channels[at : at + 1],
            channel_names=self.channel_names[at : at + 1],
            statistics=None if self.statistics is None else self.statistics[..., at : at + 1],
        )

    def statistics_at(self, t: int) -> np.ndarray:
        assert self.statistics is not None
        values = self.statistics[t * self.by_timepoint :][:1]
        if not len(values) or np.isnan(values).any():
            raise ValueError(f"{self.array.name} lacks some of its statistics at t={t}")
        return values[0]


class _Options(NamedTuple):
    channels: tuple[str | int, ...] | None
    label: str | None
    level: int | str | None
    axes: tuple[str, ...] | None
    missing: str | None
    storage: Mapping[str, Any] | None
    statistics: str | None
    side_file: stored_stats.SideFile | None


class Images:
    """See `gl.images`. Each image is opened when it is first needed.

    Attributes:
        names: For a plate, each image's place in it, such as "A/1/0"; otherwise its path.
        statistic_names: The stored statistics that come with each sample, such as "mean".
    """

    def __init__(self, entries: list[Entry], options: _Options) -> None:
        self._entries, self._options, self.statistics = entries, options, options.statistics
        self._aligned = True
        self._opened: dict[int, Image] = {}
        self.names = [entry.name for entry in entries]
        self.places = [entry.place for entry in entries]
        self.keys = ["/".join(filter(None, [e.key, e.place])) or None for e in entries]
        self.paths = [path_of(entry) for entry in entries]
        self.statistic_names: tuple[str, ...] = ()
        self[0]

    def endings(self, above: int = 1) -> list[str]:
        """The end of each path: its place, `above` more names, and what makes all distinct.

        Images in memory have their numbers instead.
        """
        paths = [(path or "").replace(os.sep, "/").strip("/").split("/") for path in self.paths]
        least = max(max(place.count("/") + 1 if place else 0 for place in self.places) + above, 1)
        for depth in range(least, max(least, *map(len, paths)) + 1):
            names = ["/".join(parts[-depth:]) for parts in paths]
            if all(names) and len(set(names)) == len(names):
                return names
        return [str(number) for number in range(len(self))]

    @property
    def ordered_by_store(self) -> bool:
        """Whether the order of a batch's channels is simply the stored one."""
        return self._options.channels is None and self._aligned

    def unaligned(self) -> "Images":
        """A copy whose images may differ in their channels, for samples that each name one."""
        result = copy.copy(self)
        result._aligned, result._opened = False, {0: self[0]}
        return result

    def identities(self) -> np.ndarray:
        """For each image, something that is equal in any collection that has it."""
        pairs = zip(self.paths, self._entries, strict=True)
        return np.array([path or str(id(entry.where)) for path, entry in pairs], object)

    def identity(self) -> dict[str, Any]:
        """It leaves out the folder that they all lie in, so the data may be moved."""
        first, names = self[0], self.endings()
        return {
            "images": f"{len(self)} from {names[0]} on ({digest(names)})",
            "shape": list(first.array.shape),
            "channels": list(first.channel_names or first.channels),
            "label": self._options.label,
        }

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Image:
        index = range(len(self))[operator.index(index)]
        if index not in self._opened:
            image = self._open(self._entries[index])
            if index:
                self._compare(image, self[0])
            self._opened[index] = image
        return self._opened[index]

    @property
    def labels(self) -> list[str]:
        """The values that `label=` can take for the first image."""
        target = target_of(self._entries[0].where, options=self._options.storage)
        return ome.label_names(target.location) if target and target.format == "folder" else []

    def __repr__(self) -> str:
        first = self[0]
        channels = list(first.channel_names or first.channels)
        return (
            f"<Images: {len(self)}; the first, {self.names[0]}, is {first.array.dtype} "
            f"{first.lengths} with channels {channels}>"
        )

    def _stored(
        self, entry: Entry
    ) -> tuple[Array, Sequence[str] | None, tuple[str, ...], Location | None]:
        """An image's array, the names that are stored for its axes and channels, and its group."""
        target = target_of(entry.where, options=self._options.storage)
        if target is not None and is_group(target):
            if entry.place is None and "multiscales" not in ome.attributes(target.location):
                found = ome.find_images(target.location)
                raise ValueError(
                    f"{entry.name} holds {len(found)} images, but the list starts with a single "
                    "one: give plates a list of their own"
                )
            image = ome.multiscale(target.location)
            level = ome.pick_level(image, self._options.level)
            if self._options.label is not None:
                label = ome.label_of(image, self._options.label)
                image, level = label, _paired_level(image, level, label)
            return open_array(level.path), image.axes, image.channel_names, target.location
        pyramid = target is not None and target.format == "tiff" and not target.key
        if self._options.label is not None or not (pyramid or self._options.level in (None, 0)):
            raise ValueError(
                f"{entry.name} is a bare array, which has no labels or levels: give the "
                "OME-Zarr image, or the path of the array that you want"
            )
        if target is not None and pyramid:
            target = target._replace(key=str(self._options.level or 0))
        array = open_target(target) if target else open_array(entry.where)
        names = tuple(array.attrs["channel_names"]) if target and target.format == "tiff" else ()
        return array, array.axes, names, None

    def _open(self, entry: Entry) -> Image:
        array, stored, names, group = self._stored(entry)
        array = open_array(array, missing=self._options.missing)
        axes = self._options.axes or axis_names(stored or _IMPLIED_AXES.get(array.ndim, ()))
        if len(axes) != array.ndim or len(set(axes)) != len(axes):
            found = f"the axes {axes} do not name each once" if axes else "nothing names its axes"
            example = "tczyx"[-array.ndim :]
            raise AxesError(
                f"{array.name} has shape {array.shape}, and {found}: pass axes=, like {example!r}",
                array.ndim,
            )
        count = array.shape[axes.index("c")] if "c" in axes else 1
        names = names if len(names) == count else ()
        wanted = range(count) if self._options.channels is None else self._options.channels
        channels = tuple(_channel(each, names, count, array.name) for each in wanted)
        implied = not (self._options.axes or stored)
        image = Image(array, axes, channels, tuple(names[c] for c in channels if names), implied)
        if (scope := self.statistics) is None:
            return image
        values = (
            stored_stats.in_store(group, scope) if group else array.attrs.get("normalization", {})
        )
        where = entry.name
        if (file := self._options.side_file) is not None:
            values, where = values | file.of(path_of(entry) or "", array), f"{where} in {file.name}"
        self.statistic_names, table = stored_stats.tabulate(
            values, scope, image.channel_keys, self.statistic_names or None, where
        )
        return image._replace(statistics=table, by_timepoint=scope == "timepoint")

    def _compare(self, image: Image, first: Image) -> None:
        names, expected = image.channel_names, first.channel_names
        shuffled = (
            self._options.channels is None
            and names != expected
            and sorted(names) == sorted(expected)
        )
        if self._aligned and (len(image.channels) != len(first.channels) or (shuffled and names)):
            raise ValueError(
                f"{image.array.name} has the channels {list(names or image.channels)}, but "
                f"{first.array.name} has {list(expected or first.channels)}: choose with channels="
            )
        if image.array.dtype != first.array.dtype:
            raise TypeError(
                f"{image.array.name} holds {image.array.dtype}, but {first.array.name} holds "
                f"{first.array.dtype}: the images of one collection must have one dtype"
            )


def axis_names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(_AXIS_ALIASES.get(name.lower(), name.lower()) for name in names)


def _channel(wanted: str | int, names: tuple[str, ...], count: int, where: str) -> int:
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


def _paired_level(image: ome.Multiscale, level: ome.Level, label: ome.Multiscale) -> ome.Level:
    """The label's level with the image level's scale; where none has, the one with its shape."""
    for candidate in label.levels:
        if ome.same_scale(level, candidate):
            return candidate

    def extent(owner: ome.Multiscale, level: ome.Level) -> dict[str, int]:
        lengths = zip(owner.axes, open_array(level.path).shape, strict=False)
        return {axis: n for axis, n in lengths if axis not in ("t", "c") and n > 1}

    wanted = extent(image, level)
    for candidate in label.levels:
        if extent(label, candidate) == wanted:
            return candidate
    raise ValueError(
        f"no level of {label.path} has the scale {level.scale} or the size {wanted} of "
        f"{level.path}; it has {[extent(label, each) for each in label.levels]}: pass the same "
        "level= for the image and the label, choosing one that both have"
    )


def images(
    where: Any,
    channels: str | int | Sequence[str | int] | None = None,
    label: str | None = None,
    level: int | str | None = None,
    axes: str | Sequence[str] | None = None,
    *,
    statistics: str | None = None,
    statistics_file: str | os.PathLike[str] | None = None,
    missing: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Images:
    """A lazy collection of images. Only the first is opened now, so that mistakes show at once.

    Args:
        where: An OME-Zarr image, well or plate; anything that `open_array` takes; a glob or a
            template, such as "slides/{ID}.zarr"; or a list of these.
        channels: Names or numbers, in output order. Names are looked up in each image.
        label: Take this label image instead of the image itself.
        level: The pyramid level, by position (0 is the finest) or, as text, by path. For a label
            it still means the image's level: the label's is paired with it by scale.
        axes: Axis names for arrays that have none, such as "zyx". Letter case is ignored.
        statistics: Deliver stored statistics with each sample, as "image_mean" and the like, (B,
            C): those of the "dataset", of the "image" (also called "fov"), or of the "timepoint".
        statistics_file: Take them from a file that `gl.stats` wrote. By default they come from
            STORE.stats.json if that has them, and else from the store's `normalization` attributes.
        missing, storage_options: As in `open_array`.
    """
    chosen = None
    if channels is not None:
        chosen = (
            tuple(channels)
            if isinstance(channels, Iterable) and not isinstance(channels, str)
            else (channels,)
        )
        if not chosen or not all(isinstance(each, str | numbers.Integral) for each in chosen):
            raise TypeError(f"channels={channels!r} must be one or more names or numbers")
    entries = find_entries(where, storage_options)
    if not entries:
        raise ValueError(f"there are no images in {where!r}")
    named = None if axes is None else axis_names(axes)
    scope = check_choice("statistics", statistics, (None, *stored_stats.SCOPES))
    beside = stored_stats.default_file(where) if scope else None
    statistics_file = statistics_file or (beside if beside and os.path.exists(beside) else None)
    file = None if statistics_file is None else stored_stats.SideFile(statistics_file)
    scope = scope or ("dataset" if file else None)
    label = None if label is None else str(label)
    options = _Options(chosen, label, level, named, missing, storage_options, scope, file)
    return Images(entries, options)

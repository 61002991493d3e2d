"""`gl.images`: a lazy, named collection of images."""

import copy
import numbers
import operator
import os
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuload.common.fingerprint import digest
from gpuload.common.options import check_choice
from gpuload.formats.array import Array
from gpuload.formats.open import Target, open_array, target_of
from gpuload.formats.registry import FOLDER
from gpuload.formats.space import UNKNOWN, Space
from gpuload.formats.tiff_series import other_series_warning
from gpuload.formats.zarr import ome
from gpuload.runtime import threads
from gpuload.sources.core.details import describe_array, evenly_spaced
from gpuload.sources.core.unread import PatchWindows, patch_windows
from gpuload.sources.images import dtypes, stored_stats
from gpuload.sources.images.discover import ImageRef, find_images
from gpuload.storage import pairing
from gpuload.storage.location import Location

_IMPLIED_AXES = {2: "yx", 5: "tczyx"}
_AXIS_ALIASES = {"channel": "c", "channels": "c"}
_WIDENING = threading.Lock()
_IMAGES_DESCRIBED = 1024


class AxesError(ValueError):
    """An array's axes do not each have a name of their own. `problem` leaves out the remedy."""

    def __init__(self, message: str, ndim: int = 0, problem: str = "", example: str = "") -> None:
        super().__init__(message)
        self.ndim = ndim
        self.problem, self.example = problem, example


class Overlay(NamedTuple):
    """How an image lies over another, whose coordinates it then takes."""

    lengths: dict[str, int]
    shift: dict[str, int]  # the other's voxel at which it starts
    repeated: tuple[str, ...] = ()  # the axes along which its one plane holds everywhere


class Image(NamedTuple):
    """One array, with what its axes and channels mean."""

    array: Array
    axes: tuple[str, ...]  # lower case; "c" is the channel axis
    channels: tuple[int, ...]  # the numbers of the chosen channels, in output order
    channel_names: tuple[str, ...]  # of the chosen ones; empty if the store names none
    implied: bool = False  # nothing names the axes, so they are taken to be the usual ones
    statistics: np.ndarray | None = None  # (timepoints or 1, statistics, channels)
    by_timepoint: bool = False
    space: Space = UNKNOWN
    is_label: bool = False  # by its OME-Zarr metadata
    overlay: Overlay | None = None

    @property
    def lengths(self) -> dict[str, int]:
        """The length of each axis but the channels'."""
        if self.overlay is not None:
            return self.overlay.lengths
        return {a: n for a, n in zip(self.axes, self.array.shape, strict=True) if a != "c"}

    def windows(self, axes: tuple[str, ...], size: tuple[int, ...]) -> PatchWindows:
        """The windows of a patch at the origin. The arguments are those of `patch_windows`."""
        if self.overlay is None:
            return patch_windows(self.axes, self.channels, axes, size)
        stored = tuple("" if axis in self.overlay.repeated else axis for axis in self.axes)
        shift = tuple(self.overlay.shift.get(axis, 0) for axis in self.axes)
        return patch_windows(stored, self.channels, axes, size, shift)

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
        at = _channel_number(channel, self.channel_names, len(self.channels), self.array.name)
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


class _Options(NamedTuple):
    """The arguments of `gl.images`, after checking."""

    channels: tuple[str | int, ...] | None
    label: str | None
    level: int | str | None
    axes: tuple[str, ...] | None
    missing: str | None
    storage: Mapping[str, Any] | None
    statistics: str | None
    side_file: stored_stats.SideFile | None
    dtype: np.dtype | None = None


class Images:
    """See `gl.images`. Each image is opened when it is first needed.

    Attributes:
        names: For a plate, each image's place in it, such as "A/1/0"; otherwise its path.
        statistic_names: The stored statistics that come with each sample, such as "mean".
    """

    _widened: np.dtype | None = None  # a dtype for all images so far, once they have differed
    _channels_differ = _has_other_series = False  # each is warned of once

    def __init__(self, refs: list[ImageRef], options: _Options) -> None:
        self._refs = refs
        self._options = options
        self._aligned = True  # whether all images must have the same channels
        self._opened: dict[int, Image] = {}
        self.names = [ref.name for ref in refs]
        self.places = [ref.place for ref in refs]
        self.keys = ["/".join(filter(None, [ref.key, ref.place])) or None for ref in refs]
        self.paths = [ref.path for ref in refs]
        self.statistics = options.statistics
        self.statistic_names: tuple[str, ...] = ()
        self[0]  # so that mistakes show at once

    def endings(self, above: int = 1) -> list[str]:
        """Short, distinct names: the ends of the paths, or numbers for images in memory.

        Each has the image's place in its plate, and at least `above` more parts of its path.
        """
        paths = [(path or "").replace(os.sep, "/").strip("/").split("/") for path in self.paths]
        place_depth = max(len(place.split("/")) if place else 0 for place in self.places)
        least = max(place_depth + above, 1)
        for depth in range(least, max(least, *map(len, paths)) + 1):
            names = ["/".join(parts[-depth:]) for parts in paths]
            if all(names) and len(set(names)) == len(names):
                return names
        return [str(number) for number in range(len(self))]

    @property
    def dtype(self) -> np.dtype:
        """What batches hold."""
        known = (self._options.dtype, self._widened, self[0].array.dtype)
        return next(dtype for dtype in known if dtype is not None)

    def listing(self, field: str) -> pairing.Listing:
        return pairing.Listing(field, self.keys, self.paths)

    @property
    def ordered_by_store(self) -> bool:
        """Whether the order of a batch's channels is simply the stored one."""
        return self._options.channels is None and self._aligned

    def unaligned(self) -> "Images":
        """A copy whose images may differ in their channels, for samples that each name one."""
        result = copy.copy(self)
        result._aligned = False
        result._opened = {0: self[0]}
        return result

    def identities(self) -> np.ndarray:
        """For each image, something that is equal in any collection that has it."""
        return np.array([ref.path or str(id(ref.where)) for ref in self._refs], object)

    def identity(self) -> dict[str, Any]:
        """What a saved state records. It leaves out the common folder, so the data may move."""
        names = self.endings()
        return {
            "images": f"{len(self)} from {names[0]} on ({digest(names)})",
            "shape": list(self[0].array.shape),
            "channels": _shown_channels(self[0]),
            "label": self._options.label,
        }

    def describe(self) -> list[Any]:
        """Each image's file, shape and channels, for a saved state. Of very many, only some."""
        numbers = evenly_spaced(len(self), _IMAGES_DESCRIBED).tolist()
        found = threads.map_lookups(self.__getitem__, numbers)
        return [(describe_array(each.array), each.axes, each.channels) for each in found]

    def __len__(self) -> int:
        return len(self._refs)

    def __getitem__(self, index: int) -> Image:
        index = range(len(self))[operator.index(index)]
        if index not in self._opened:
            image = self._open(self._refs[index])
            if self._options.dtype is not None:
                dtypes.check_conversion(image.array, self._options.dtype)
            if index:
                self._check_channels(image, self[0])
                self._widen(image, self[0])
            self._opened[index] = image
        return self._opened[index]

    @property
    def labels(self) -> list[str]:
        """The values that `label=` can take for the first image."""
        target = target_of(self._refs[0].where, options=self._options.storage)
        return ome.label_names(target.location) if target and target.format is FOLDER else []

    def __repr__(self) -> str:
        first = self[0]
        return (
            f"<Images: {len(self)}; the first, {self.names[0]}, is {first.array.dtype} "
            f"{first.lengths} with channels {_shown_channels(first)}>"
        )

    def _open(self, ref: ImageRef) -> Image:
        options = self._options
        target = target_of(ref.where, options=options.storage)
        group = target.location if target and target.is_group() else None
        stored = _open_ome(ref, group, options) if group else _open_bare(ref, target, options)
        image = _select(stored, options)
        if target and target.format.is_image:
            self._warn_of_other_series(image.array)
        if (scope := self.statistics) is None:
            return image
        values = stored_stats.in_store(group, image.array, scope)
        where = ref.name
        if (file := options.side_file) is not None:
            values = values | file.of(ref.path or "", image.array)
            where += f" in {file.name}"
        self.statistic_names, statistics = stored_stats.as_array(
            values, scope, image.channel_keys, self.statistic_names or None, where
        )
        return image._replace(statistics=statistics, by_timepoint=scope == "timepoint")

    def _warn_of_other_series(self, array: Array) -> None:
        if "series" in array.attrs and not self._has_other_series:
            self._has_other_series = True
            warnings.warn(other_series_warning(array.name, array.attrs["series"]), stacklevel=1)

    def _check_channels(self, image: Image, first: Image) -> None:
        names, expected = image.channel_names, first.channel_names
        other_count = len(image.channels) != len(first.channels)
        renamed = {a for a, b in zip(names, expected, strict=False) if a and b and a != b}
        if not (self._aligned and other_count) and not (self.ordered_by_store and renamed):
            return
        message = (
            f"{image.array.name} has the channels {_shown_channels(image)}, but "
            f"{first.array.name} has {_shown_channels(first)}: choose with channels=, by name, or "
            "by number if the same stains have other names"
        )
        if other_count or renamed & set(expected):
            raise ValueError(message)
        if not self._channels_differ:
            self._channels_differ = True
            warnings.warn(message, stacklevel=1)

    def _widen(self, image: Image, first: Image) -> None:
        if self._options.dtype is None and image.array.dtype != self.dtype:
            with _WIDENING:
                self._widened = dtypes.widen(self.dtype, image.array, first.array, image.is_label)


class _Stored(NamedTuple):
    """An array, and what its file says about it."""

    array: Array
    axes: Sequence[str] | None
    channel_names: tuple[str, ...]
    space: Space = UNKNOWN
    is_label: bool = False


def _open_ome(ref: ImageRef, group: Location, options: _Options) -> _Stored:
    if ref.place is None and not ome.is_image(group):
        raise ValueError(
            f"{ref.name} holds {len(ome.find_images(group))} images, but the list starts with a "
            "single one: give plates a list of their own"
        )
    image = ome.multiscale(group)
    level = ome.pick_level(image, options.level)
    array = open_array(level.path)
    if options.label is not None:
        label = ome.label_of(image, options.label)
        level, array = _paired_level(image, level, array, label)
        image = label
    axes = image.axes or array.axes
    return _Stored(array, axes, image.channel_names, level.space, image.is_label)


def _open_bare(ref: ImageRef, target: Target | None, options: _Options) -> _Stored:
    """Anything but OME-Zarr. Only an image format, such as TIFF, has levels and channel names."""
    is_image = target is not None and target.format.is_image
    if target and is_image and not target.key and options.label is None:
        target = target._replace(key=str(options.level or 0))
    elif options.label is not None or options.level not in (None, 0):
        raise ValueError(
            f"{ref.name} is a bare array, which has no labels or levels: give the "
            "OME-Zarr image, or the path of the array that you want"
        )
    array = target.open() if target else open_array(ref.where)
    names = tuple(array.attrs.get("channel_names", ())) if is_image else ()
    return _Stored(array, array.axes, names, array.space)


def _select(stored: _Stored, options: _Options) -> Image:
    """Name the axes, and choose the channels."""
    array, stored_axes, names, space, is_label = stored
    axes = options.axes or axis_names(stored_axes or _IMPLIED_AXES.get(array.ndim, ()))
    if len(axes) != array.ndim or len(set(axes)) != len(axes):
        fault = f"the axes {axes} do not name each once" if axes else "nothing names its axes"
        problem = f"{array.name} has shape {array.shape}, and {fault}"
        example = "tczyx"[-array.ndim :]
        raise AxesError(f"{problem}: pass axes=, like {example!r}", array.ndim, problem, example)
    count = array.shape[axes.index("c")] if "c" in axes else 1
    names = names if len(names) == count else ()
    wanted = range(count) if options.channels is None else options.channels
    channels = tuple(_channel_number(each, names, count, array.name) for each in wanted)
    names = tuple(names[c] for c in channels) if names else ()
    implied = not (options.axes or stored_axes)
    if options.axes and stored_axes:
        space = space.renamed(dict(zip(axis_names(stored_axes), axes, strict=False)))
    array = open_array(array, missing=options.missing)
    return Image(array, axes, channels, names, implied, space=space, is_label=is_label)


def _shown_channels(image: Image) -> list[Any]:
    return list(image.channel_names or image.channels)


def axis_names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(_AXIS_ALIASES.get(name.lower(), name.lower()) for name in names)


def _channel_number(wanted: str | int, names: tuple[str, ...], count: int, where: str) -> int:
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


def _paired_level(
    image: ome.Multiscale, level: ome.Level, array: Array, label: ome.Multiscale
) -> tuple[ome.Level, Array]:
    """The label's level that fits the image's. Size counts before scale, which writers omit."""

    def lengths_of(owner: ome.Multiscale, array: Array) -> dict[str, int]:
        lengths = zip(owner.axes or _IMPLIED_AXES[5], array.shape, strict=False)
        return {axis: n for axis, n in lengths if axis not in ("t", "c") and n > 1}

    wanted = lengths_of(image, array)
    found = []
    for each in sorted(label.levels, key=lambda each: not ome.same_scale(level, each)):
        found.append((each, candidate := open_array(each.path)))
        # Halving an odd length rounds up in some writers, and down in others.
        lengths = lengths_of(label, candidate).items()
        fits = all(
            abs(wanted.get(axis, 1) - n) <= ome.same_scale(level, each) for axis, n in lengths
        )
        is_cutout = each.space.translation and each.space.translation != level.space.translation
        if (fits and lengths) or (is_cutout and ome.same_scale(level, each)):
            return found[-1]
    if found and ome.same_scale(level, found[0][0]):
        return found[0]
    raise ValueError(
        f"no level of {label.path} has the scale {level.space.scale} or the size {wanted} of "
        f"{level.path}; it has {[lengths_of(label, each) for _, each in found]}: pass the "
        "same level= for the image and the label, choosing one that both have"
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
    dtype: Any = None,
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
            it still means the image's level: the label's is paired with it by size and scale.
        axes: Axis names for arrays that have none, such as "zyx". Letter case is ignored.
        statistics: Add stored statistics to each batch, such as "image_mean" of shape (B, C).
            Choose those of the "dataset", the "image" (also called "fov") or the "timepoint".
        statistics_file: A file that `gl.stats` wrote, to take them from. The default is
            STORE.stats.json. What the file lacks comes from the store's `normalization` attributes.
        dtype: Deliver this dtype in place of the stored one, converted on the device. For example,
            torch cannot compare uint16 labels, but can compare "int32" or "int64".
        missing, storage_options: As in `open_array`.
    """
    chosen: Any = None
    if channels is not None:
        several = isinstance(channels, Iterable) and not isinstance(channels, str)
        chosen = tuple(channels) if several else (channels,)  # type: ignore[arg-type]
        if not chosen or not all(isinstance(each, str | numbers.Integral) for each in chosen):
            raise TypeError(f"channels={channels!r} must be one or more names or numbers")
    if not (refs := find_images(where, storage_options)):
        raise ValueError(f"there are no images in {where!r}")
    scope = check_choice("statistics", statistics, (None, *stored_stats.SCOPES))
    if scope and not statistics_file:
        beside = stored_stats.default_file(where)
        statistics_file = beside if beside and os.path.exists(beside) else None
    file = stored_stats.SideFile(statistics_file) if statistics_file else None
    scope = scope or ("dataset" if file else None)
    label = None if label is None else str(label)
    axes = None if axes is None else axis_names(axes)
    dtype = None if dtype is None else dtypes.checked_dtype(dtype)
    options = _Options(chosen, label, level, axes, missing, storage_options, scope, file, dtype)
    return Images(refs, options)

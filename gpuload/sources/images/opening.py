"""Open one image of a collection: choose its level, name its axes, and pick its channels."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuload.formats import meaning, pixel_sizes
from gpuload.formats.array import Array, Missing, replaced
from gpuload.formats.open import Target, open_array, target_of
from gpuload.formats.space import UNKNOWN, Space
from gpuload.formats.zarr import ome
from gpuload.sources.images import stored_stats
from gpuload.sources.images.discover import ImageRef
from gpuload.sources.images.image import Image, axis_names, channel_number
from gpuload.sources.images.stacked import StackedArray
from gpuload.storage.location import Location

_IMPLIED_AXES = {2: "yx", 5: "tczyx"}


class AxesError(ValueError):
    """An array's axes do not each have a name of their own. `problem` leaves out the remedy."""

    def __init__(self, message: str, ndim: int = 0, problem: str = "", example: str = "") -> None:
        super().__init__(message)
        self.ndim = ndim
        self.problem, self.example = problem, example


class Options(NamedTuple):
    """The arguments of `gl.images`, after checking."""

    channels: tuple[str | int, ...] | None
    label: str | None
    level: int | str | None
    axes: tuple[str, ...] | None
    missing: Missing | None
    storage: Mapping[str, Any] | None
    statistics: str | None
    side_file: stored_stats.SideFile | None
    dtype: np.dtype | None = None
    spacing: Mapping[str, float | str] | None = None  # a number in `unit`, or a column's name
    unit: str | None = None
    is_mask: bool = False  # by its use. If so, a palette gives indices and not colours
    is_member: bool = False  # one channel of an image, so it has no colours either


class _Stored(NamedTuple):
    """An array, and what its file says about it."""

    array: Array
    axes: Sequence[str] | None
    channel_names: tuple[str, ...]
    space: Space = UNKNOWN
    is_label: bool = False
    is_stacked: bool = False


def open_image(ref: ImageRef, options: Options) -> tuple[Image, Location | None]:
    """The image, and its OME-Zarr group if it has one."""
    if ref.channels:
        return _select(_open_stacked(ref, options), options), None
    target = target_of(ref.where, options=options.storage)
    group = target.location if target and target.is_group() else None
    stored = _open_ome(ref, group, options) if group else _open_bare(ref, target, options)
    return _select(stored, options), group


def level_count(ref: ImageRef, image: Image, options: Options) -> int:
    """How many levels the pyramid of an open image has."""
    target = None if ref.channels else target_of(ref.where, options=options.storage)
    if target and target.is_group():
        return len(ome.pyramid(ome.multiscale(target.location)))
    return (
        len(image.array.attrs["levels"])
        if target and target.format.is_image and not target.key
        else 1
    )


def _open_stacked(ref: ImageRef, options: Options) -> _Stored:
    """`axes=` names the axes of each file."""
    of_member = options._replace(channels=None, is_member=True)
    members = [open_image(each, of_member)[0] for _, each in ref.channels]
    for member in members:
        if "c" in member.axes:
            raise ValueError(f"{member.array.name} has a channel axis, so it cannot be one channel")
    array = StackedArray([member.array for member in members])
    names = tuple(name for name, _ in ref.channels)
    return _Stored(array, ("c", *members[0].axes), names, members[0].space, is_stacked=True)


def _open_ome(ref: ImageRef, group: Location, options: Options) -> _Stored:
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
    array.check_group = functools.partial(_check_group, image, level)
    axes = image.axes or array.axes
    return _Stored(array, axes, image.channel_names, level.space, image.is_label)


def _check_group(opened: ome.Multiscale, level: ome.Level) -> None:
    """An image that is written again may differ only in its axes, channels or voxel size."""
    current = ome.multiscale(opened.path)
    spaces = {each.name: each.space for each in current.levels}
    same_names = (current.axes, current.channel_names) == (opened.axes, opened.channel_names)
    if not same_names or repr(spaces.get(level.name)) != repr(level.space):  # NaN equals NaN
        raise replaced(opened.path.name)


def _open_bare(ref: ImageRef, target: Target | None, options: Options) -> _Stored:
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
    if array.attrs.keys() >= {"series", "levels"}:
        series = array.attrs["series"]
        raise ValueError(
            f"{array.name} holds {len(series)} images, the series {series[:8]}: choose one with "
            f"level='{series[0]}/0', or list several, as in '{ref.name}/{series[1]}/0'"
        )
    if is_image and "rearranged" in array.attrs:
        raise ValueError(
            f"{array.name} {array.attrs['rearranged']}. To read its pixels as they are stored, "
            "pass gl.open_array(path) in place of the path"
        )
    names = tuple(array.attrs.get("channel_names", ())) if is_image else ()
    array = _with_meaning(array, options)
    return _Stored(array, array.axes, names, array.space)


def _with_meaning(array: Array, options: Options) -> Array:
    """Apply a picture's palette, and make labels whole that were stored with a slope."""
    if meaning.has_palette(array) and not (options.is_mask or options.is_member):
        return meaning.in_colour(array)
    if meaning.has_slope(array) and options.dtype is not None and options.dtype.kind in "iu":
        return meaning.as_labels(array, options.dtype)
    if meaning.has_slope(array) and options.is_mask:
        return meaning.as_labels(array, array.dtype)
    return array


def _select(stored: _Stored, options: Options) -> Image:
    """Name the axes, and choose the channels."""
    array, stored_axes, names, space, is_label, is_stacked = stored
    options = options._replace(axes=None) if is_stacked else options
    axes = options.axes or axis_names(stored_axes or _IMPLIED_AXES.get(array.ndim, ()))
    if meaning.has_palette(array):  # `axes=` may name its indices or its colours
        axes = (*[axis for axis in axes if axis != "c"], "c")[: array.ndim] if axes else ()
    if len(axes) != array.ndim or len(set(axes)) != len(axes):
        fault = f"the axes {axes} do not name each once" if axes else "nothing names its axes"
        problem = f"{array.name} has shape {array.shape}, and {fault}"
        example = "tczyx"[-array.ndim :]
        raise AxesError(f"{problem}: pass axes=, like {example!r}", array.ndim, problem, example)
    if axes[3:] == ("?",):
        raise ValueError(
            f"{array.name} has the shape {array.shape}, and its last axis may be time or channels: "
            "pass axes='xyzt' or axes='xyzc' to gl.images"
        )
    count = array.shape[axes.index("c")] if "c" in axes else 1
    names = names if len(names) == count else ()
    wanted = range(count) if options.channels is None else options.channels
    channels = tuple(channel_number(each, names, count, array.name) for each in wanted)
    names = tuple(names[c] for c in channels) if names else ()
    implied = not (options.axes or stored_axes)
    if options.axes and stored_axes:
        space = space.renamed(dict(zip(axis_names(stored_axes), axes, strict=False)))
    if space == UNKNOWN:
        space = pixel_sizes.of_attributes(array.attrs, axes)
    array = open_array(array, missing=options.missing)
    return Image(
        array, axes, channels, names, implied, space=space, is_label=is_label, dtype=options.dtype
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
